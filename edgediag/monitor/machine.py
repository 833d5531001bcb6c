"""Diagnosis of one machine: turns its queued samples into state changes, summaries and alarm clips."""

import math
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from edgediag.monitor.clips import ALARMS_DIRECTORY, LEAD_UPS_DIRECTORY, ClipStore, SampleHistory, encode_clip
from edgediag.monitor.events import Notify, StateChange, Summary
from edgediag.monitor.sample_queue import Chunk, SampleQueue
from edgediag.monitor.setup import MachineSetup
from edgediag.monitor.states import NO_DATA, SENSOR_FAULT, STOPPED, UNFAMILIAR, Condition, StateTracker
from edgediag.monitor.statistics import SensorStatistics, round_significant
from edgediag.monitor.windows import NO_SIGNAL_CODE, STOPPED_CODE, UNFAMILIAR_CODE, WindowCounter
from edgediag.runtime.modes import Block
from edgediag.runtime.novelty import explain_unfamiliar
from edgediag.signals.resample import is_same_rate
from edgediag.spec.errors import InputError

_MAX_CHUNK_SAMPLES = 1 << 16  # processed at once, so that they stay in the CPU cache
_MAX_ONSET_SECONDS = 30.0  # how much of `on_delay` an alarm's clip includes
_SUMMARY_GRACE_SECONDS = 1.0  # wall-clock time past `interval` after which an incomplete interval is summarized


class _PendingClip(NamedTuple):
    """An alarm's clip whose last samples have not been diagnosed yet. Times are in seconds of signal."""

    condition: Condition
    stem: str
    onset: float
    end: float


class _Segment:
    """A contiguous part of the signal that is diagnosed with one bundle, from `start` seconds on."""

    def __init__(self, setup: MachineSetup, rate: float, start: float) -> None:
        self.stream, self.rate, self.start, self.sample_count = setup.diagnoser.stream(rate=rate), rate, start, 0
        bundle_rate = setup.diagnoser.sample_rate
        self.model_rate = bundle_rate if bundle_rate and not is_same_rate(bundle_rate, rate) else rate


class Machine:
    """One machine's diagnosis and state. It passes state changes and summaries to `emit`."""

    def __init__(
        self,
        setup: MachineSetup,
        sample_queue: SampleQueue,
        clips: ClipStore,
        last_change: StateChange | None,
        emit: Callable[[StateChange | Summary], None],
        notify: Notify,
    ) -> None:
        self.setup, self.sample_queue, self._clip_store = setup, sample_queue, clips
        self._emit, self._notify = emit, notify
        config, self._state = setup.config, Condition(last_change.state, last_change.fault) if last_change else None
        self._tracker = StateTracker(config.on_delay, config.off_delay, config.least_share, self._state)
        self._statistics = {
            name: SensorStatistics(name, channel_count, setup.units[name])
            for name, channel_count in setup.channels.items()
        }
        self._counter, self._history, self._pending_clips = WindowCounter(), SampleHistory(), list[_PendingClip]()
        self._segment: _Segment | None = None
        self._condition_ends: dict[Condition, float] = {}  # the end of each condition's last window, in seconds
        self._received_seconds = self._diagnosed_seconds = self._summarized_seconds = 0.0  # positions in the signal
        self._last_window_time = self._last_summary_time = time.monotonic()
        self._onset_seconds = min(config.on_delay, _MAX_ONSET_SECONDS)
        self._history_seconds = self._onset_seconds + clips.config.before if clips.config.max_megabytes else 0

    def process_queue(self) -> None:
        """Diagnose the queued samples, then check the wall-clock timeouts for `no data` and for the summary."""
        now = time.monotonic()
        for item in self.sample_queue.drain():
            if isinstance(item, Chunk):
                self._process_chunk(item)
            elif item is None:
                self._end_segment()
            else:
                item()
        if now - self._last_window_time > self.setup.no_data_after and self._state != NO_DATA:
            self._save_clips(math.inf)
            self._tracker.mark_no_data()
            self._emit_state_change(NO_DATA, f"No window has arrived for {self.setup.no_data_after:g} s.")
        if now - self._last_summary_time > self.setup.config.interval + _SUMMARY_GRACE_SECONDS:
            self._emit_summary()

    def replace_bundle(self, setup: MachineSetup) -> None:
        """Switch to the bundle of `setup`, which continues at the end of the last diagnosed window.

        Raise InputError if it needs different sensors or columns.
        """
        if (setup.channels, setup.columns) != (self.setup.channels, self.setup.columns):
            raise InputError("Its sensors or columns differ from the running bundle's, which needs a restart.")
        self.setup = setup
        if old_segment := self._segment:
            self._diagnosed_seconds = max(self._diagnosed_seconds, old_segment.start)
            self._segment = _Segment(setup, old_segment.rate, self._diagnosed_seconds)
            for remainder in self._history.get_chunks(self._diagnosed_seconds, math.inf):
                self._feed_segment(self._segment, remainder)

    def finish(self) -> None:
        """Diagnose the remaining samples, save the pending clips and emit the last summary."""
        self.process_queue()
        self._end_segment()
        self._save_clips(math.inf)
        if self._counter.window_count:
            self._emit_summary()

    def _process_chunk(self, chunk: Chunk) -> None:
        segment = self._segment = self._segment or _Segment(self.setup, chunk.rate, self._received_seconds)
        offset, interval = 0, self.setup.config.interval
        while offset < chunk.length:
            samples_until_summary = max(
                round((self._summarized_seconds + interval - self._received_seconds) * chunk.rate), 1
            )
            sub_chunk = chunk.slice(offset, offset + min(samples_until_summary, _MAX_CHUNK_SAMPLES))
            self._history.add(sub_chunk, self._received_seconds)
            for name, statistics in self._statistics.items():
                statistics.add(sub_chunk.signals[name], chunk.rate)
            self._feed_segment(segment, sub_chunk)
            offset += sub_chunk.length
            if sub_chunk.length == samples_until_summary:
                self._emit_summary()
            self._save_clips(self._diagnosed_seconds)
            onsets = (clip.onset - self._clip_store.config.before for clip in self._pending_clips)
            self._history.discard_before(min([self._diagnosed_seconds - self._history_seconds, *onsets]))

    def _feed_segment(self, segment: _Segment, sub_chunk: Chunk) -> None:
        segment.sample_count += sub_chunk.length
        self._received_seconds = segment.start + segment.sample_count / segment.rate
        self._update_state(segment, segment.stream.feed_blocks(sub_chunk.signals))

    def _end_segment(self) -> None:
        if segment := self._segment:
            self._update_state(segment, segment.stream.finish_blocks())
            self._segment, self._diagnosed_seconds = None, self._received_seconds
            self._history.mark_gap()
            for statistics in self._statistics.values():
                statistics.mark_gap()

    def _update_state(self, segment: _Segment, blocks: Iterable[Block]) -> None:
        for block in blocks:
            start, seconds = segment.start + block.start / segment.model_rate, block.hop / segment.model_rate
            for first_index, count, condition, has_dead_sensor in self._counter.add(block, self.setup):
                self._condition_ends[condition] = start + (first_index + count) * seconds
                for index in range(first_index, first_index + count):
                    if not self._tracker.update(condition, has_dead_sensor, seconds):
                        break
                    if (state := self._tracker.state) and state != self._state:
                        self._diagnosed_seconds = start + (index + 1) * seconds
                        self._emit_state_change(state, self._explain_change(state, condition, block, index))
            self._diagnosed_seconds, self._last_window_time = start + block.count * seconds, time.monotonic()

    def _explain_change(self, state: Condition, window_condition: Condition, block: Block, index: int) -> str | None:
        """Return the `reason` of the change to `state` that window `index` of `block` caused, or None."""
        notes = [finding.message for finding in block.findings[index]] if block.findings else []
        if state == STOPPED:
            notes = [] if self.setup.config.stopped_below else ["If it is running, check its sensors and `scale`."]
            notes.insert(0, f"The level of {' and '.join(self.setup.stopped_below)} is that of a standstill.")
        elif state == window_condition == UNFAMILIAR and block.student:
            notes.insert(
                0, explain_unfamiliar(self.setup.diagnoser.modes, block.student, block.get_window(index, block.hop))
            )
        elif state == SENSOR_FAULT and not notes:
            notes = [block.reason or "A sensor keeps dropping out."]
        return " ".join(notes) or None

    def _emit_state_change(self, state: Condition, reason: str | None) -> None:
        previous, self._state = self._state, state
        change = StateChange(
            machine=self.setup.name,
            state=state.state,
            fault=state.fault,
            previous=previous.state if previous else None,
            reason=reason,
            signal_seconds=round(self._diagnosed_seconds, 3),
        )
        self._emit(change)
        if state.is_alarm and self._clip_store.config.max_megabytes:
            stem, now = f"{re.sub('[-:]', '', change.time)}-{change.sequence}", self._diagnosed_seconds
            clip = _PendingClip(state, stem, now - self._onset_seconds, now + self._clip_store.config.after)
            self._pending_clips.append(clip)

    def _save_clips(self, until_seconds: float) -> None:
        """Save the pending clips that end by `until_seconds`.

        An alarm's file excludes the samples before and after its condition, so it can serve as a training example.
        """
        name, diagnoser = self.setup.name, self.setup.diagnoser
        while self._pending_clips and self._pending_clips[0].end <= until_seconds:
            condition, stem, onset, end = self._pending_clips.pop(0)
            label, end = condition.fault or condition.state, min(end, self._condition_ends.get(condition, end))
            spans = (
                ((LEAD_UPS_DIRECTORY, name), onset - self._clip_store.config.before, onset),
                ((ALARMS_DIRECTORY, name, label), onset, end),
            )
            for path_components, *span in spans:
                for index, (signals, rate) in enumerate(self._history.get_chunks(*span)):
                    scaled = Chunk(
                        {sensor: samples * np.float32(diagnoser.scales[sensor]) for sensor, samples in signals.items()},
                        rate,
                    )
                    if scaled.length * (diagnoser.sample_rate or rate) / rate > diagnoser.window:
                        encode = partial(encode_clip, scaled, diagnoser.manifest.sensors)
                        self._clip_store.save(
                            path_components, f"{stem}-{index + 1}" if index else stem, encode, self._notify
                        )

    def _emit_summary(self) -> None:
        counter, self._counter, state = self._counter, WindowCounter(), self._state
        novelties = np.concatenate([*counter.novelties, np.empty(0, np.float32)])

        def compute_fraction(count: int) -> float:
            return round(count / max(counter.window_count, 1), 5)

        summary = Summary(
            machine=self.setup.name,
            state=state.state if state else None,
            fault=state.fault if state else None,
            seconds=round(self._received_seconds - self._summarized_seconds, 3),
            windows=counter.window_count,
            shares={
                name: compute_fraction(counter.label_counts[name])
                for name in (*self.setup.diagnoser.classes, *counter.label_counts)
            },
            unfamiliar=compute_fraction(counter.code_counts[UNFAMILIAR_CODE]),
            stopped=compute_fraction(counter.code_counts[STOPPED_CODE]),
            no_signal=compute_fraction(counter.code_counts[NO_SIGNAL_CODE]),
            dead={name: compute_fraction(counter.dead_counts[name]) for name in self._statistics},
            clipped={name: compute_fraction(counter.clipped_counts[name]) for name in self._statistics},
            novelty=round_significant(float(np.median(novelties))) if len(novelties) else None,
            peak_novelty=round_significant(float(novelties.max())) if len(novelties) else None,
            channels=[channel for statistics in self._statistics.values() for channel in statistics.flush()],
        )
        self._summarized_seconds, self._last_summary_time = self._received_seconds, time.monotonic()
        self._emit(summary)
