"""The reference definition of a window's verdict, in plain NumPy.

`predict` does not call it. It runs one of two renderings, which are tested against it: `backends/slot.py` in Python and
`compiler/c/diagnosis.py` in C. They only detect that a level may be abnormal; `runtime/health.py` then decides.
The exported C of `firmware/source.py` is built from the same C functions; `firmware/clipping.py` adds clipping.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgediag.backends.records import MAX_NOVELTY
from edgediag.runtime.health import Finding, LevelLimits, classify_sensor
from edgediag.spec.clipping import is_clipped
from edgediag.spec.model import FEATURES, LOGITS, Samples
from edgediag.spec.sensors import HealthyLimits
from edgediag.spec.statistics import compute_level
from edgediag.storage.novelty import NoveltyModel


class Verdict(NamedTuple):
    """The verdict on one window in one mode. If a sensor is dead, the caller tries a mode without that sensor."""

    findings: tuple[Finding, ...]  # the sensors that are dead, or that seem to be in other units
    clipped: tuple[str, ...]  # the sensors with a clipped channel
    guess: int | None  # the likeliest class's index; None if a sensor is dead or a logit is not finite
    novelty: float | None  # over 1 is unfamiliar; None without a guess, or with neither a model nor an excess level

    @property
    def dead(self) -> tuple[str, ...]:
        return tuple(finding.sensor for finding in self.findings if finding.dead)


def compute_verdict(
    window: Mapping[str, Samples],
    outputs: Mapping[str, Samples],
    limits: Mapping[str, Sequence[LevelLimits | None]],
    novelty_model: NoveltyModel | None,
    healthy_limits: HealthyLimits | None = None,
) -> Verdict:
    """Return the verdict on one window.

    Args:
        window: The (channels, length) samples of each sensor of the mode, in the calibration set's units.
        outputs: The model's outputs for `window`, by name: `logits`, and `features` if there is a novelty model.
        limits: The level limits of each sensor's channels.
        novelty_model: The mode's novelty model, if it has one.
        healthy_limits: The mode's limits for the healthy class, if it has any. If the guess is that class and a level
            is outside them, the novelty is at least the factor by which it is.
    """
    with np.errstate(all="ignore"):
        sensor_findings = [
            classify_sensor(name, float(np.abs(samples).max()), compute_level(samples).tolist(), limits[name])
            for name, samples in window.items()
        ]
        clipped = tuple(name for name, samples in window.items() if is_clipped(samples))
    findings = tuple(finding for finding in sensor_findings if finding)
    if any(finding.dead for finding in findings) or not np.isfinite(outputs[LOGITS]).all():
        return Verdict(findings, clipped, None, None)
    guess = int(np.argmax(outputs[LOGITS]))
    novelties = []
    if novelty_model:
        novelties.append(float(novelty_model.score_windows(outputs[FEATURES].reshape(1, -1), np.array([guess]))[0]))
    if healthy_limits and guess == healthy_limits.class_index:
        levels, (lower, upper) = compute_level(np.concatenate([*window.values()])), np.transpose(healthy_limits.levels)
        with np.errstate(all="ignore"):
            novelties += [float(excess) for excess in np.fmax(levels / upper, lower / levels) if excess > 1]
    return Verdict(findings, clipped, guess, min(max(novelties), MAX_NOVELTY) if novelties else None)
