"""Runs each window in the mode of its live sensors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby

from msgspec import Struct

from edgediag.backends.records import GUESS, SUSPECT
from edgediag.backends.window_runner import AuxiliaryValues
from edgediag.runtime.health import Finding, LevelLimits, check_sensor
from edgediag.runtime.student import Student
from edgediag.spec.model import Samples
from edgediag.storage.manifest import Manifest

Signals = Mapping[str, Samples]  # (channels, length) per sensor
_NOT_FINITE_REASON = "The model's output is not finite, so there is no diagnosis."


class Block(Struct, frozen=True):
    """Consecutive windows that ran in one mode. If they have no signal, `student` and `records` are None."""

    student: Student | None
    records: Samples | None
    count: int
    signals: Signals  # views of the caller's samples from the first window on, valid only until the next block
    start: int  # the first window's first sample in the stream
    hop: int
    findings: Sequence[tuple[Finding, ...]] = ()  # per window, or empty
    reason: str | None = None  # why there is no diagnosis, or why a live sensor was not used

    def get_window(self, index: int, length: int) -> dict[str, Samples]:
        """Return views of the first `length` samples of the window at `index`, per sensor."""
        return {name: signal[:, index * self.hop : index * self.hop + length] for name, signal in self.signals.items()}


class Modes:
    """The students of a bundle by mode, and the choice among them."""

    def __init__(
        self,
        manifest: Manifest,
        students: Mapping[str, Student],
        limits: Mapping[str, list[LevelLimits | None]],
        scales: Mapping[str, float],
        novelty_limit: float,
    ) -> None:
        self.manifest, self.students, self.scales, self.novelty_limit = manifest, students, scales, novelty_limit
        self._limits, self.choose_student = limits, cache(self._choose_student)

    @property
    def auxiliary(self) -> AuxiliaryValues:
        """The values of the auxiliary inputs, which all students share."""
        return next(iter(self.students.values())).auxiliary

    def with_auxiliary(self, auxiliary: AuxiliaryValues) -> "Modes":
        """Return a copy that shares the models, and reads `auxiliary` on each run."""
        if not self.manifest.auxiliary_inputs:
            return self
        students = {mode: student.with_auxiliary(auxiliary) for mode, student in self.students.items()}
        return Modes(self.manifest, students, self._limits, self.scales, self.novelty_limit)

    def check_sensors(self, signals: Signals) -> tuple[Finding, ...]:
        """Return a finding for each sensor in `signals` that is dead or seems to be in other units."""
        findings = (
            check_sensor(name, samples, self._limits[name], self.scales[name]) for name, samples in signals.items()
        )
        return tuple(finding for finding in findings if finding)

    def run(self, signals: Signals, hop: int, count: int, start: int = 0) -> Iterator[Block]:
        """Yield the first `count` windows of `signals` in blocks. Only suspect levels are measured again exactly."""
        student, reason = self.choose_student(tuple(signals))
        records = student.run(signals, hop, count) if student else None
        block = Block(student, records, count, signals, start, hop)
        if records is not None and not reason and not any(records[:, SUSPECT].tolist()):
            yield block
            return
        window, findings = self.manifest.window, []
        is_normal = student.check_levels(records) if student and records is not None else {}
        for index in range(count):
            suspects = [name for name in signals if name not in is_normal or not is_normal[name][index]]
            findings.append(
                self.check_sensors({name: signals[name][:, index * hop :][:, :window] for name in suspects})
            )
        yield from self.split_by_mode(block, findings)

    def split_by_mode(self, block: Block, findings: Sequence[tuple[Finding, ...]]) -> Iterator[Block]:
        """Split `block` wherever its windows' `findings` change the live sensors, and run each part in its mode.

        The records of `block` are reused for the parts whose mode is unchanged.
        """
        first_index, hop = 0, block.hop
        dead_per_window = ([finding.sensor for finding in window if finding.dead] for window in findings)
        for dead_sensors, group in groupby(dead_per_window):
            count = len(list(group))
            student, reason = self.choose_student(tuple(name for name in block.signals if name not in dead_sensors))
            records = None
            if student is block.student and block.records is not None:
                records = block.records[first_index : first_index + count]
            elif student:
                records = student.run(_skip_samples(block.signals, first_index * hop), hop, count)
            has_guesses = [False] * count if records is None else (records[:, GUESS] >= 0).tolist()
            for has_guess, subgroup in groupby(has_guesses):
                size, start = len(list(subgroup)), block.start + first_index * hop
                signals = _skip_samples(block.signals, first_index * hop)
                group_findings = findings[first_index : first_index + size]
                if has_guess and records is not None:
                    yield Block(student, records[:size], size, signals, start, hop, group_findings, reason)
                else:
                    no_signal_reason = _NOT_FINITE_REASON if student else reason
                    yield Block(None, None, size, signals, start, hop, group_findings, no_signal_reason)
                records, first_index = None if records is None else records[size:], first_index + size

    def _choose_student(self, live_sensors: tuple[str, ...]) -> tuple[Student | None, str | None]:
        """Return the student that uses the most of `live_sensors`, or None; and a reason unless it uses them all."""
        if not live_sensors:
            return None, "No sensor is live, so there is no diagnosis."
        usable = [student for student in self.students.values() if set(student.sensors) <= set(live_sensors)]
        best = max(usable, key=lambda student: len(student.sensors), default=None)
        if best and len(best.sensors) == len(live_sensors):
            return best, None
        missing_mode = "+".join(sensor.name for sensor in self.manifest.sensors if sensor.name in live_sensors)
        cause = self.manifest.left_out.get(missing_mode, "no student was made for it")
        return best, f"The bundle has no {missing_mode} mode: {cause.rstrip('.')}."


def _skip_samples(signals: Signals, count: int) -> Signals:
    return {name: signal[:, count:] for name, signal in signals.items()}
