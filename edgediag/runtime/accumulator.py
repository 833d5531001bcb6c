"""Accumulates the windows of a recording, from which `summary.py` computes its result."""

import copy
from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgediag.backends.records import CLIPPED, GUESS, NOVELTY
from edgediag.runtime.diagnosis import Notes
from edgediag.runtime.modes import Block, Modes, Signals
from edgediag.runtime.novelty import compute_softmax, get_run_length, score_runs
from edgediag.runtime.student import Student
from edgediag.spec.model import LOGITS, Samples
from edgediag.storage.novelty import RUN_WINDOWS

_BATCH_WINDOWS = 2048  # windows that are counted at once
_MAX_BUFFERED_SAMPLES = 2**18  # per channel: unfamiliar windows that have not yet run in the smaller modes


class Votes:
    """Per class, the number of windows that guessed it and sums of its probabilities."""

    def __init__(self, class_count: int) -> None:
        self.counts = np.zeros(class_count, np.intp)
        self.probabilities = np.zeros(class_count)  # over all windows
        self.guess_probabilities = np.zeros(class_count)  # over the windows that guessed the class

    def add(self, guesses: NDArray[np.intp], probabilities: NDArray[np.float64]) -> None:
        self.counts += np.bincount(guesses, minlength=len(self.counts))
        self.probabilities += probabilities.sum(axis=0)
        self.guess_probabilities += np.bincount(guesses, probabilities.max(axis=1), len(self.counts))

    def __add__(self, other: "Votes") -> "Votes":
        total = Votes(len(self.counts))
        total.counts, total.probabilities = self.counts + other.counts, self.probabilities + other.probabilities
        total.guess_probabilities = self.guess_probabilities + other.guess_probabilities
        return total

    def get_winner(self, excluded: int | None = None) -> int:
        """Return the index of the class with the most windows, other than `excluded`."""
        return next(
            index for index in np.lexsort((self.probabilities, self.counts))[::-1].tolist() if index != excluded
        )


class Accumulator:
    """Accumulates a recording's blocks. Its memory grows by about ten bytes per window. `hop` is in samples."""

    def __init__(self, modes: Modes, hop: int, *, tries_smaller_modes: bool = True) -> None:
        manifest = modes.manifest
        self._modes, self._window, self._hop_samples = modes, manifest.window, hop
        self.hop, self._run_length = hop / self._window, get_run_length(hop / self._window)  # in window lengths
        self._pending: dict[Student, list[Samples]] = {}
        self._pending_count = 0
        self._tries_smaller_modes = tries_smaller_modes and manifest.healthy is not None and len(manifest.classes) > 1
        self.windows, self.notes = 0, Notes()
        self.modes, self.dead, self.clipped = Counter[str](), Counter[str](), Counter[str]()
        self.diagnosed, self.guessed = (Votes(len(manifest.classes)) for _ in range(2))
        self._headers = array("f")  # the guess and the novelty of each window with a signal, in order
        self.healthy = None if manifest.healthy is None else manifest.classes.index(manifest.healthy)
        self.run_novelties = list[Samples]()
        self.is_mixed_run = list[NDArray[np.bool_]]()  # per run, whether it has both healthy and other guesses
        # Per mode, the first few windows and the first few unfamiliar ones, from which an explanation is computed.
        self.examples: dict[tuple[Student, bool], list[dict[str, Samples]]] = {}
        self.unfamiliar_windows: dict[Student, UnfamiliarWindows] = {}  # per mode with several sensors

    @property
    def guesses(self) -> NDArray[np.intp]:
        """The guess of each window with a signal, in order."""
        return np.frombuffer(self._headers, np.float32)[GUESS :: NOVELTY + 1].astype(np.intp)

    @property
    def novelties(self) -> Samples:
        """The novelty of each window with a signal, in order. Without a novelty model it is NaN, unless over 1."""
        return np.frombuffer(self._headers, np.float32)[NOVELTY :: NOVELTY + 1]

    def add(self, block: Block) -> None:
        self.windows += block.count
        for findings in block.findings:
            if findings or block.reason:
                self.notes.add(findings, block.reason)
                self.dead.update(finding.sensor for finding in findings if finding.dead)
        if (student := block.student) is None or block.records is None:
            return
        first_index = self.modes.total()
        self.modes[student.mode] += block.count
        self._headers.frombytes(block.records[:, : NOVELTY + 1].tobytes())
        self._pending.setdefault(student, []).append(block.records)
        self._pending_count += block.count
        if self._pending_count > _BATCH_WINDOWS + self._run_length * len(self._pending):
            self.flush(final=False)
        if student.novelty is None and student.healthy_limits is None:
            return
        self._add_examples((student, False), block, range(min(block.count, RUN_WINDOWS)))
        if len(indices := (block.records[:, NOVELTY] > self._modes.novelty_limit).nonzero()[0]):
            self._add_examples((student, True), block, indices[:RUN_WINDOWS].tolist())
            if self._tries_smaller_modes and len(student.sensors) > 1:
                if student not in self.unfamiliar_windows:
                    self.unfamiliar_windows[student] = UnfamiliarWindows(self._modes, student, self._hop_samples)
                self.unfamiliar_windows[student].add(block, indices, first_index)

    def flush(self, final: bool) -> None:
        """Count the pending records. Unless `final`, keep those of an incomplete run pending."""
        self._pending_count = 0
        for student, pending in self._pending.items():
            records = np.concatenate(pending)
            records, remainder = np.split(records, [len(records) - (0 if final else len(records) % self._run_length)])
            pending[:] = [remainder]
            guesses = records[:, GUESS].astype(np.intp)
            probabilities = compute_softmax(records[:, student.columns[LOGITS]])
            is_diagnosed = ~(records[:, NOVELTY] > self._modes.novelty_limit)
            self.guessed.add(guesses, probabilities)
            self.diagnosed.add(guesses[is_diagnosed], probabilities[is_diagnosed])
            flags = records[:, student.columns[CLIPPED]]
            self.clipped += Counter({name: int(flags[:, rows].any(1).sum()) for name, rows in student.sensors.items()})
            if student.novelty and (len(records) >= self._run_length or len(records) == self.modes.total()):
                self.run_novelties.append(scores := score_runs(student, records, self.hop))
                length = min(self._run_length, len(records))
                is_healthy = (guesses[: len(scores) * length] == self.healthy).reshape(len(scores), length)
                self.is_mixed_run.append(is_healthy.any(axis=1) & ~is_healthy.all(axis=1))

    def get_example_signals(self, student: Student, is_unfamiliar: bool) -> Signals:
        """Return the first windows of `student`, or with `is_unfamiliar` its first unfamiliar ones, concatenated."""
        windows = self.examples[student, is_unfamiliar]
        return {name: np.hstack([window[name] for window in windows]) for name in student.sensors}

    def replace_unfamiliar_windows(self, student: Student, replacement: "Accumulator") -> "Accumulator":
        """Return a copy in which the unfamiliar windows of `student` have the results in `replacement`.

        Both accumulators must be flushed. Only the runs of `replacement` are kept, since the others mix both modes.
        """
        merged = copy.copy(self)
        merged._headers = copy.copy(self._headers)
        headers = np.frombuffer(merged._headers, np.float32).reshape(-1, NOVELTY + 1)
        indices = self.unfamiliar_windows[student].indices
        headers[indices, GUESS], headers[indices, NOVELTY] = replacement.guesses, replacement.novelties
        merged.modes = replacement.modes + self.modes - Counter({student.mode: len(indices)})
        merged.diagnosed = self.diagnosed + replacement.diagnosed
        merged.run_novelties, merged.is_mixed_run = replacement.run_novelties, replacement.is_mixed_run
        return merged

    def _add_examples(self, key: tuple[Student, bool], block: Block, indices: Iterable[int]) -> None:
        examples = self.examples.setdefault(key, [])
        for index in indices:
            if len(examples) == RUN_WINDOWS:
                break
            examples.append({name: samples.copy() for name, samples in block.get_window(index, self._window).items()})


class UnfamiliarWindows:
    """Runs the unfamiliar windows of `student` in each mode that has a subset of its sensors.

    The windows wait in a bounded buffer, so a recording with few of them runs no other mode.
    """

    def __init__(self, modes: Modes, student: Student, hop: int) -> None:
        self._modes, self._student, self._window = modes, student, modes.manifest.window
        self._accumulators = {
            other: Accumulator(modes, hop, tries_smaller_modes=False)
            for other in modes.students.values()
            if other.novelty and set(other.sensors) < set(student.sensors)
        }
        self._buffer: list[dict[str, Samples]] = []
        self._buffered_count = 0
        self.indices = array("q")  # among the recording's windows with a signal

    def add(self, block: Block, indices: NDArray[np.intp], first_index: int) -> None:
        """Add the windows of `block` at `indices`. `first_index` is the index of the block's first window."""
        self.indices.extend((indices + first_index).tolist())
        if not self._accumulators:
            return
        views = {name: sliding_window_view(block.signals[name], self._window, axis=1) for name in self._student.sensors}
        batch_size = max(1, _MAX_BUFFERED_SAMPLES // self._window)
        for offset in range(0, len(indices), batch_size):
            starts = indices[offset : offset + batch_size] * block.hop
            self._buffer.append({name: view[:, starts].reshape(len(view), -1) for name, view in views.items()})
            self._buffered_count += len(starts)
            if self._buffered_count >= batch_size or self._modes.manifest.auxiliary_inputs:  # which a chunk may change
                self._run_buffer()

    def finish(self) -> dict[Student, Accumulator]:
        """Return the results of each smaller mode that has a guess for every window."""
        self._run_buffer()
        for accumulator in self._accumulators.values():
            accumulator.flush(final=True)
        return self._accumulators

    def _run_buffer(self) -> None:
        if not (count := self._buffered_count):
            return
        signals = {name: np.hstack([batch[name] for batch in self._buffer]) for name in self._student.sensors}
        self._buffer, self._buffered_count = [], 0
        for student, accumulator in list(self._accumulators.items()):
            records = student.run(signals, self._window, count)
            if (records[:, GUESS] < 0).any():
                del self._accumulators[student]
            else:
                accumulator.add(Block(student, records, count, signals, 0, self._window))
