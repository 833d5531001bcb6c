"""Converts chunks of any length and sample rate to a diagnosis per window, in constant memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from edgediag.backends.records import CLIPPED
from edgediag.runtime.auxiliary import parse_auxiliary, require_auxiliary, split_auxiliary
from edgediag.runtime.diagnosis import Diagnosis
from edgediag.runtime.modes import Block, Modes, Signals
from edgediag.runtime.results import DiagnosisBuilder
from edgediag.runtime.samples import parse_samples
from edgediag.runtime.summary import Summary, summarize
from edgediag.spec.clipping import is_clipped
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import Samples

Chunks = Iterable[Mapping[str, Any]]
_RESAMPLE_BLOCK_SAMPLES = 2**17
_MAX_WINDOWS_PER_RUN = 1024  # per call of the backend


class _Windower:
    """Cuts chunks into windows and runs them in place. Only windows that span a chunk boundary are copied."""

    def __init__(self, modes: Modes, hop: int) -> None:
        self._modes, self._hop, self._window = modes, hop, modes.manifest.window
        self.next_start = 0  # the next window's first sample
        self.sample_count = 0  # received so far
        self._remainder: Signals = {}  # the samples from `next_start` to `sample_count`

    def add(self, chunk: Signals, length: int) -> Iterator[Block]:
        """Yield the windows that `chunk` completes. It must have every sensor of the previous chunks."""
        chunk_start, remainder_length = self.sample_count, self.sample_count - self.next_start
        self.sample_count += length
        if remainder_length > 0:
            copied_length = length if length <= 4 * self._window else self._window - 1
            joined = {}
            for name, samples in chunk.items():
                is_known = name in self._remainder
                remainder = self._remainder[name] if is_known else _make_nan_samples(len(samples), remainder_length)
                joined[name] = np.concatenate([remainder, samples[:, :copied_length]], axis=1)
            if copied_length == length:
                chunk, chunk_start = joined, self.next_start
            else:
                yield from self._run_windows(joined, self.next_start, chunk_start + copied_length)
        yield from self._run_windows(chunk, chunk_start, self.sample_count)
        if self.next_start < self.sample_count:
            offset = self.next_start - chunk_start
            self._remainder = {name: samples[:, offset:].copy() for name, samples in chunk.items()}

    def _run_windows(self, signals: Signals, signals_start: int, signals_end: int) -> Iterator[Block]:
        while (count := min((signals_end - self._window - self.next_start) // self._hop + 1, _MAX_WINDOWS_PER_RUN)) > 0:
            start, self.next_start = self.next_start, self.next_start + count * self._hop
            offset = start - signals_start
            remaining = {name: samples[:, offset:] for name, samples in signals.items()} if offset else signals
            yield from self._modes.run(remaining, self._hop, count, start)


def _make_nan_samples(channel_count: int, length: int) -> Samples:
    """Return the samples that stand for an absent sensor, which then counts as dead."""
    return np.full((channel_count, length), np.nan, np.float32)


class _Resampler:
    """Converts chunks to the model's rate. That smooths clipped peaks, so clipping is checked on the input samples."""

    def __init__(self, modes: Modes, windower: _Windower, rate: float, model_rate: float) -> None:
        from edgediag.signals.resample import resample_blocks

        spec = modes.manifest.spec
        self._windower, self._window, self._rows = windower, spec.window, spec.get_channel_slices()
        self._rate_ratio = rate / model_rate
        self._input, self._input_start = _make_nan_samples(spec.total_channels, 0), 0
        self._queue: deque[Samples | None] = deque()
        # The generator yields one block for each that it takes, so it never finds the queue empty.
        self._resampled_blocks = resample_blocks(self._drain_until_none(self._queue), rate, model_rate)

    def add(self, chunk: Signals, length: int) -> Iterator[Block]:
        for start in range(0, length, _RESAMPLE_BLOCK_SAMPLES):
            block = _make_nan_samples(len(self._input), min(_RESAMPLE_BLOCK_SAMPLES, length - start))
            for name, samples in chunk.items():
                block[self._rows[name]] = samples[:, start : start + _RESAMPLE_BLOCK_SAMPLES]
            self._input = np.concatenate([self._input, block], axis=1)
            self._queue.append(block)
            yield from self._run_resampled(next(self._resampled_blocks), chunk)

    def finish(self, sensors: Iterable[str]) -> Iterator[Block]:
        self._queue.append(None)
        for resampled in self._resampled_blocks:
            yield from self._run_resampled(resampled, sensors)

    def _run_resampled(self, resampled: Samples, sensors: Iterable[str]) -> Iterator[Block]:
        for block in self._windower.add({name: resampled[self._rows[name]] for name in sensors}, resampled.shape[1]):
            if block.student and block.records is not None:
                rows = [row for name in block.student.sensors for row in range(len(resampled))[self._rows[name]]]
                for index, flags in enumerate(block.records[:, block.student.columns[CLIPPED]]):
                    window_start = block.start + index * block.hop
                    start = int(window_start * self._rate_ratio) - self._input_start
                    end = math.ceil((window_start + self._window) * self._rate_ratio) - self._input_start
                    input_window = self._input[:, None, start:end]
                    flags[:] = [is_clipped(input_window[row]) for row in rows]
            yield block
        consumed = min(int(self._windower.next_start * self._rate_ratio) - self._input_start, self._input.shape[1])
        self._input, self._input_start = self._input[:, consumed:], self._input_start + consumed

    @staticmethod
    def _drain_until_none(queue: deque[Samples | None]) -> Iterator[Samples]:
        while (block := queue.popleft()) is not None:
            yield block


class Stream:
    """One continuous signal, fed from one thread. `Diagnoser.stream` creates it."""

    def __init__(
        self, modes: Modes, rate: float | None, hop: int | None, auxiliary: Mapping[str, Any] | None = None
    ) -> None:
        manifest = modes.manifest
        self._channels, self._hop = manifest.spec.channels, manifest.window if hop is None else hop
        if self._hop < 1:
            raise InputError(f"{format_setting('hop')} must be at least 1 sample, got {hop}.")
        self._auxiliary = {**modes.auxiliary, **parse_auxiliary(manifest.auxiliary_inputs, auxiliary)}
        self._modes = modes = modes.with_auxiliary(self._auxiliary)  # chunks update the values in place
        self._windower, self._builder = _Windower(modes, self._hop), DiagnosisBuilder(modes)
        self._seen_sensors: list[str] = []
        self._is_finished = False
        self._resampler: _Resampler | None = None
        self._band_checks: dict[str, Callable[[], None]] = {}
        if rate is not None:
            from edgediag.signals.resample import check_rate, is_same_rate  # lazily, since it imports soxr

            if check_rate(rate, "The stream") and manifest.sample_rate and not is_same_rate(rate, manifest.sample_rate):
                self._resampler = _Resampler(modes, self._windower, rate, manifest.sample_rate)
                if rate < manifest.sample_rate:
                    from edgediag.datasets.calibration import build_bundle_modalities
                    from edgediag.readers.reading import check_band

                    modalities = build_bundle_modalities(manifest.sensors, manifest.sample_rate).items()
                    self._band_checks = {
                        name: partial(check_band, rate, modality, "The signal") for name, modality in modalities
                    }

    def feed(self, /, **sensors: Any) -> list[Diagnosis]:
        """Add (length,) or (channels, length) samples per sensor, and return the windows that they complete.

        A sensor that is left out of a chunk counts as dead there. The keyword `auxiliary` changes the values of
        auxiliary inputs, for the windows that this and later chunks complete.
        """
        self._check_bands(sensors)
        return [diagnosis for block in self.feed_blocks(sensors) for diagnosis in self._builder.build(block)]

    def finish(self) -> list[Diagnosis]:
        """End the stream, and return the windows that the resampler still held. A partial window is dropped."""
        return [diagnosis for block in self.finish_blocks() for diagnosis in self._builder.build(block)]

    def iterate_diagnoses(self, chunks: Chunks) -> Iterator[Diagnosis]:
        """Feed all `chunks`, finish, and yield each diagnosis. Raise InputError if they are shorter than a window."""
        for block in self._iterate_blocks(chunks):
            yield from self._builder.build(block)

    def summarize(self, chunks: Chunks) -> Summary:
        """Feed all `chunks`, finish, and return one result. Raise InputError if they are shorter than a window."""
        return summarize(self._modes, self._iterate_blocks(chunks), self._hop)

    def feed_blocks(self, chunk: Mapping[str, Any]) -> Iterator[Block]:
        """Add `chunk`, which has the keywords of `feed`, and return the completed windows as blocks of records."""
        if self._is_finished:
            raise InputError("This stream is finished. Start another with `Diagnoser.stream`.")
        sensors, overrides = split_auxiliary(chunk, self._channels)
        signals = {
            name: parse_samples(self._channels, name, values) for name, values in sensors.items() if values is not None
        }
        if len(distinct_lengths := {samples.shape[1] for samples in signals.values()}) != 1:
            lengths = {name: samples.shape[1] for name, samples in signals.items()}
            raise InputError(f"The sensors' lengths are {lengths}. Give at least one sensor, and all of one length.")
        (length,) = distinct_lengths
        if (inputs := self._modes.manifest.auxiliary_inputs) or overrides is not None:
            self._auxiliary.update(parse_auxiliary(inputs, overrides))
            require_auxiliary(inputs, self._auxiliary)
        if list(signals) != self._seen_sensors:
            self._seen_sensors = [name for name in self._channels if name in signals or name in self._seen_sensors]
            signals = {
                name: signals[name] if name in signals else _make_nan_samples(self._channels[name], length)
                for name in self._seen_sensors
            }
        return (self._resampler or self._windower).add(signals, length)

    def finish_blocks(self) -> Iterator[Block]:
        """Flush the resampler and return the remaining blocks."""
        was_open, self._is_finished = not self._is_finished, True
        if self._resampler and was_open and self._seen_sensors:
            return self._resampler.finish(self._seen_sensors)
        return iter(())

    def _iterate_blocks(self, chunks: Chunks) -> Iterator[Block]:
        for chunk in chunks:
            self._check_bands(chunk)
            yield from self.feed_blocks(chunk)
        yield from self.finish_blocks()
        if not self._windower.next_start:
            raise InputError(
                f"The recording has {self._windower.sample_count:,} samples at the model's rate, "
                f"less than a window of {self._modes.manifest.window:,}. Give a longer one."
            )

    def _check_bands(self, sensors: Mapping[str, Any]) -> None:
        for name, check in self._band_checks.items():
            if sensors.get(name) is not None:
                check()
