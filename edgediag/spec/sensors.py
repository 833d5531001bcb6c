"""The statistics and column layout of each sensor's calibration recordings, as a bundle stores them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

FLAT_LEVEL = 1e-14  # a graph's epsilon makes a flat line's level 1e-15
HEALTHY_LEVEL_FACTOR = 2.5  # a level that is outside `healthy_levels` by more than this factor is never healthy


class CalibratedSensor(Struct, frozen=True):
    name: str
    columns: tuple[str, ...]  # as the user chose them in the `modality` setting
    levels: tuple[tuple[float, float], ...]  # per channel, the lowest and highest deviation of a calibration window
    column_names: tuple[str, ...] = ()  # empty unless all calibration files with column names agree on them
    other_column_names: tuple[str, ...] = ()  # the names of the other signal columns in those files
    column_counts: tuple[int, ...] = ()  # how many signal columns the calibration files had
    recorded_rate: float | None = None  # the lowest of its calibration files, before they were resampled
    # As `levels`, for the healthy class and without outliers. Empty without a healthy class; (0, 0) for a flat channel.
    healthy_levels: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        if len(self.healthy_levels) not in (0, len(self.levels)):  # compiled code reads one pair per channel
            raise ValueError(f"healthy_levels has {len(self.healthy_levels)} channels, expected {len(self.levels)}")


class HealthyLimits(NamedTuple):
    """The levels at which a window of one mode may be labelled with the healthy class."""

    class_index: int
    levels: tuple[tuple[float, float], ...]  # per channel, the minimum and the maximum; (0, inf) if it is not checked

    def compute_inverse_bounds(self) -> NDArray[np.float32]:
        """Return the (channels, 2) minimum and maximum of 1 / level, which is what a model outputs."""
        return np.array([(1 / high, 1 / low if low else math.inf) for low, high in self.levels], np.float32)


def compute_healthy_limits(
    sensors: Iterable[CalibratedSensor], classes: Sequence[str], healthy: str | None
) -> HealthyLimits | None:
    """Return the limits for the channels of `sensors`, or None if `healthy` is None or none has `healthy_levels`."""
    ranges = [pair for sensor in sensors for pair in sensor.healthy_levels or [(0.0, 0.0)] * len(sensor.levels)]
    if healthy is None or not any(high > FLAT_LEVEL for _, high in ranges):
        return None
    limits = tuple(
        (low / HEALTHY_LEVEL_FACTOR, high * HEALTHY_LEVEL_FACTOR) if high > FLAT_LEVEL else (0.0, math.inf)
        for low, high in ranges
    )
    return HealthyLimits(classes.index(healthy), limits)
