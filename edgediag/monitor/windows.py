"""Mapping of diagnosed windows to machine conditions, and the window counts of a summary interval."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.records import CLIPPED, GUESS, NOVELTY
from edgediag.monitor.setup import MachineSetup
from edgediag.monitor.states import SENSOR_FAULT, STOPPED, UNFAMILIAR, Condition
from edgediag.runtime.modes import Block
from edgediag.spec.model import Samples
from edgediag.spec.statistics import center, compute_kurtosis_from_moments, compute_mean_square

# A window's code is its class index, or one of these.
UNFAMILIAR_CODE, STOPPED_CODE, NO_SIGNAL_CODE = -1, -2, -3
_CONDITIONS_BY_CODE = {UNFAMILIAR_CODE: UNFAMILIAR, STOPPED_CODE: STOPPED, NO_SIGNAL_CODE: SENSOR_FAULT}
_MAX_STOPPED_KURTOSIS = 6  # Gaussian noise has 3


class WindowRun(NamedTuple):
    """Consecutive windows of a block that have the same condition."""

    first_index: int
    window_count: int
    condition: Condition
    has_dead_sensor: bool


class WindowCounter:
    """Counts the windows of one summary interval by class, code, dead sensor and clipped sensor."""

    def __init__(self) -> None:
        self.window_count = 0
        self.label_counts, self.code_counts = Counter[str](), Counter[int]()
        self.dead_counts, self.clipped_counts = Counter[str](), Counter[str]()
        self.novelties: list[Samples] = []

    def add(self, block: Block, setup: MachineSetup) -> Iterator[WindowRun]:
        """Count the windows of `block`, whose hop must be one window, and yield them as runs of equal conditions."""
        student, records = block.student, block.records
        if student is None or records is None:
            codes = np.full(block.count, NO_SIGNAL_CODE)
        else:
            codes = np.where(records[:, NOVELTY] > 1, UNFAMILIAR_CODE, records[:, GUESS].astype(np.intp))
            if (flags := records[:, student.columns[CLIPPED]]).any():
                self.clipped_counts.update(
                    {name: int(flags[:, rows].any(1).sum()) for name, rows in student.sensors.items()}
                )
        # A level below the default limits always causes a finding, so other blocks need no check.
        if block.findings or setup.config.stopped_below:
            codes[_detect_stopped_windows(block, setup)] = STOPPED_CODE
        if student and student.novelty and records is not None:
            self.novelties.append(records[codes != STOPPED_CODE, NOVELTY])
        self.window_count += block.count
        dead_sensors, first_index = _get_dead_sensors(block), 0
        for code, group in groupby(codes.tolist()):
            count = len(list(group))
            self.code_counts[code] += count
            if code >= 0:
                self.label_counts[setup.diagnoser.classes[code]] += count
            if dead_sensors and code != STOPPED_CODE:
                self.dead_counts.update(dict.fromkeys(dead_sensors, count))
            condition = setup.conditions[code] if code >= 0 else _CONDITIONS_BY_CODE[code]
            yield WindowRun(
                first_index, count, condition, code == NO_SIGNAL_CODE or (bool(dead_sensors) and code != STOPPED_CODE)
            )
            first_index += count


def _get_dead_sensors(block: Block) -> list[str]:
    """Return the names of the dead sensors, which are the same for every window of `block`."""
    return [finding.sensor for finding in block.findings[0] if finding.dead] if block.findings else []


def _detect_stopped_windows(block: Block, setup: MachineSetup) -> NDArray[np.bool_]:
    """Return, per window of `block`, whether every sensor in `setup.stopped_below` is below its limits.

    A sensor whose channels are all constant does not qualify, since a stopped machine still leaves sensor noise.
    """
    is_stopped = np.ones(block.count, np.bool_)
    for name, limits in setup.stopped_below.items():
        windows = block.signals[name][:, : block.count * block.hop].reshape(len(limits), block.count, block.hop)
        with np.errstate(all="ignore"):
            # The variance and the kurtosis share `squares`; `compute_kurtosis` would center the windows again.
            squares = center(windows)
            squares *= squares
            variances = squares.mean(2)
            is_stopped &= (variances < np.square(limits)[:, None]).all(0) & variances.any(0)
            # Low-level impacts may be a fault, measured through a loose sensor.
            if not setup.config.stopped_below and is_stopped.any():
                kurtoses = compute_kurtosis_from_moments(variances, compute_mean_square(squares))
                is_stopped &= ~(kurtoses > _MAX_STOPPED_KURTOSIS).any(0)  # a constant channel's kurtosis is NaN
    return is_stopped
