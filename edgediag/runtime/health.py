"""Detects dead sensors and wrong units from their levels. A level is a channel's standard deviation in a window."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from edgediag.spec.errors import format_setting
from edgediag.spec.model import Samples
from edgediag.spec.sensors import FLAT_LEVEL, CalibratedSensor

# A sensor is dead this many times below the quietest calibration window: far enough that a tenth of the gain is still
# diagnosed, and near enough to catch a converter's own noise under a signal that spans a hundred of its steps.
DEAD_FACTOR = 40
# This far outside the calibrated levels, other units are likelier than another load or mounting.
UNITS_FACTOR = 10
# Replaces UNITS_FACTOR for a model whose outputs depend on the level.
UNITS_FACTOR_UNNORMALIZED = 3
MAX_SAMPLE_MAGNITUDE = (
    1e12  # with larger samples float32 may overflow inside a model, and engines handle that differently
)

SensorState = Literal["not finite", "huge", "flat", "faint", "quiet", "loud"]


class Finding(Struct, frozen=True):
    """What is wrong with one sensor in one window."""

    sensor: str
    state: SensorState
    ratio: float = 0.0  # its level over the middle of the calibrated range

    @property
    def dead(self) -> bool:
        return self.state not in ("quiet", "loud")

    @property
    def message(self) -> str:
        if self.state == "not finite":
            return f"{self.sensor} is dead: it gives NaN or infinite samples."
        if self.state == "huge":
            return f"{self.sensor} is dead: it gives samples beyond ±{MAX_SAMPLE_MAGNITUDE:g}. Check the sample format."
        if self.state == "flat":
            return f"{self.sensor} is dead: it gives a flat line."
        cause = "is dead, or in other units than" if self.dead else "seems to be in other units than"
        return (
            f"{self.sensor} {cause} the calibration set: its level is about {self.ratio:.2g} times the calibrated one. "
            f"If the units differ, give the converting factor: {format_setting('scale', {self.sensor: 'FACTOR'})}."
        )


class LevelLimits(Struct, frozen=True):
    """The thresholds on one channel's level."""

    dead: float  # below this level, the channel is dead
    quiet: float  # below this level, it seems to be in other units
    nominal: float  # the middle of the calibrated range
    loud: float  # above this level, it seems to be in other units


def compute_level_limits(sensor: CalibratedSensor, ignores_gain: bool) -> list[LevelLimits | None]:
    """Return the limits of each channel, or None for one that was flat in calibration, such as an unused axis."""
    factor = UNITS_FACTOR if ignores_gain else UNITS_FACTOR_UNNORMALIZED
    return [
        LevelLimits(max(low / DEAD_FACTOR, FLAT_LEVEL), max(low / factor, FLAT_LEVEL), (low + high) / 2, high * factor)
        if high > FLAT_LEVEL
        else None
        for low, high in sensor.levels
    ]


def classify_sensor(
    sensor: str, peak: float, levels: Iterable[float], limits: Sequence[LevelLimits | None]
) -> Finding | None:
    """Return the worst state among a sensor's channels, or None if all are normal. One dead channel makes it dead.

    Args:
        sensor: The sensor's name.
        peak: The largest absolute sample, in the calibration set's units.
        levels: Each channel's level, in the same units. They are not read if `peak` is out of range.
        limits: Each channel's limits.
    """
    if not peak < MAX_SAMPLE_MAGNITUDE:
        return Finding(sensor, "huge" if math.isfinite(peak) else "not finite")
    finding = None
    for level, limit in zip(levels, limits, strict=True):
        if limit is None:
            continue
        if level < limit.dead:
            return Finding(sensor, "faint", level / limit.nominal) if level > FLAT_LEVEL else Finding(sensor, "flat")
        if not limit.quiet <= level <= limit.loud:
            finding = Finding(sensor, "quiet" if level < limit.quiet else "loud", level / limit.nominal)
    return finding


def check_sensor(sensor: str, samples: Samples, limits: Sequence[LevelLimits | None], scale: float) -> Finding | None:
    """Measure the (channels, length) `samples`, multiplied by `scale`, and return `classify_sensor`'s result."""
    gain = abs(scale)
    return classify_sensor(sensor, float(np.abs(samples).max()) * gain, _iterate_levels(samples, gain), limits)


def _iterate_levels(samples: Samples, gain: float) -> Iterator[float]:
    """Yield `gain` times each channel's `statistics.compute_level`, which is several times slower for one window."""
    for channel in samples:
        centered = channel.astype(np.float64)
        centered -= centered.sum() / len(centered)
        yield math.sqrt(centered.dot(centered) / len(centered)) * gain
