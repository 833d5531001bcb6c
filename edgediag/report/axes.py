"""Axes for the report's charts. Positions are percentages, so a chart fits any width without scaling its text."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from edgediag.storage.evidence import Evidence

_MAX_INTERVALS = 5
_RATE_TICK_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


@dataclass(frozen=True)
class Axis:
    ticks: list[float]  # the first and the last are the axis limits
    scale: Callable[[float], float] = float

    def to_percent(self, value: float) -> float:
        """Return the position of `value` as a percentage of the axis length, clamped to the limits."""
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return round(100 * min(max((self.scale(value) - low) / (high - low), 0), 1), 1)


def make_drop_axis(evidence: Evidence) -> Axis:
    """Return an axis for the guards of `evidence`, from 0 or the largest gain to the largest bound or allowed drop."""
    low = min(0, *(guard.reference - guard.student for guard in evidence.guards))
    return _make_rate_axis(low, max(0.01, *(max(guard.drop_bound, guard.allowed_drop) for guard in evidence.guards)))


def make_recall_axis(recalls: Iterable[float]) -> Axis:
    return _make_rate_axis(min(0.96, *recalls), 1)


def make_speed_axis(speeds: Iterable[float]) -> Axis:
    """Return a logarithmic axis that spans `speeds` and the teacher's relative speed of 1."""
    exponents = [0, *map(math.log2, speeds)]
    stride = max(math.ceil((max(exponents) - min(exponents)) / _MAX_INTERVALS), 1)
    first = math.floor(min(exponents) / stride)
    last = max(math.ceil(max(exponents) / stride), first + 1)
    return Axis([2.0 ** (stride * step) for step in range(first, last + 1)], math.log)


def _make_rate_axis(low: float, high: float) -> Axis:
    step = next(step for step in _RATE_TICK_STEPS if round((high - low) / step, 6) <= _MAX_INTERVALS)
    first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
    return Axis([round(index * step, 6) for index in range(first, last + 1)])
