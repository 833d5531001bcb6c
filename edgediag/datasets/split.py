"""Splits a data set so that the held-out subset shares no sample with the subset that a student is fitted on."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgediag.datasets.listing import normalize_name
from edgediag.datasets.overlap import align_recordings, find_overlaps
from edgediag.datasets.similarity import compute_signature, sort_representatives_first
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError, format_setting

MIN_RECORDINGS_FOR_GROUP_SPLIT = 5
_SORT_KEY_SAMPLES = 65_536


@dataclass(frozen=True)
class _Segment:
    """A recording with its position on the timeline that it shares with the recordings it overlaps."""

    recording: Recording
    timeline: int
    start: int
    group: Hashable

    @property
    def stop(self) -> int:
        return self.start + self.recording.length

    def slice_timeline(self, start: int, stop: int) -> "_Segment":
        start = max(start, self.start)
        recording = self.recording.slice_samples(start - self.start, max(stop - self.start, 0))
        return replace(self, recording=recording, start=start)


def split_dataset(
    dataset: Dataset,
    window: int,
    held_out_fraction: float = 0.25,
    by_time: bool = False,
    fit_machines: Collection[str] = (),
) -> tuple[Dataset, Dataset]:
    """Return (fit, held out), with about `held_out_fraction` of each class held out, whatever the recordings' order.

    Whole machines, other than `fit_machines`, are held out where every class that they have keeps another machine. Of
    the classes that this leaves, one with five or more recordings is split by group (else by file), unless `by_time`.
    Any other is split by time, holding out the end of each recording. Ready windows that overlap count as the one
    recording they were cut from.
    """
    if not 0 < held_out_fraction < 1:
        raise InputError(f"held_out_fraction must be between 0 and 1, got {held_out_fraction}.")
    if not dataset.recordings:
        raise InputError("There are no recordings to split. Add some.")
    dataset = sort_recordings(dataset)
    by_class: dict[str | None, list[_Segment]] = defaultdict(list)
    for recording, (timeline, start) in zip(
        dataset.recordings, align_recordings(dataset.recordings, window), strict=True
    ):
        group = _get_group(dataset.recordings[timeline]) or timeline
        by_class[recording.label].append(_Segment(recording, timeline, start, group))
    held_out_machines = _choose_held_out_machines(by_class.values(), window, held_out_fraction, fit_machines)
    split_by_machine = {recording.label for recording in dataset.recordings if recording.machine in held_out_machines}
    time_splits = {label: _split_by_time(segments, window, held_out_fraction) for label, segments in by_class.items()}
    split_by_group = {
        label: segments
        for label, segments in by_class.items()
        if label not in split_by_machine
        and ((_can_split_by_group(segments) and not by_time) or not time_splits[label][1])
    }
    held_out_groups = _choose_held_out_groups(list(split_by_group.values()), window, held_out_fraction)
    fit: list[_Segment] = []
    held_out: list[_Segment] = []
    for label, segments in by_class.items():
        if label in split_by_machine:
            for segment in segments:
                (held_out if segment.recording.machine in held_out_machines else fit).append(segment)
        elif label in split_by_group:
            for segment in segments:
                (held_out if segment.group in held_out_groups else fit).append(segment)
        else:
            fit += time_splits[label][0]
            held_out += time_splits[label][1]
    fit = _drop_overlapping(fit, held_out)
    for subset in (fit, held_out):
        if missing := by_class.keys() - {segment.recording.label for segment in subset}:
            min_length = f"{2 * window:,} samples"
            if dataset.rate:
                min_length = f"{math.ceil(2000 * window / dataset.rate) / 1000:g} s ({min_length})"
            raise InputError(
                f"There is too little of {', '.join(sorted(map(str, missing)))} to hold out a part: a class needs two "
                f"separate recordings, or one of at least {min_length}. "
                f"Record more of it, or give a separate set with {format_setting('validation')}."
            )
    return _to_dataset(fit, dataset), _to_dataset(held_out, dataset)


def sort_recordings(dataset: Dataset) -> Dataset:
    """Return `dataset` sorted by class and content, so that no result depends on file names or listing order."""

    def compute_sort_key(recording: Recording) -> tuple[str, bytes]:
        samples = recording.slice_samples(0, _SORT_KEY_SAMPLES).stacked(list(recording.signals))
        return str(recording.label), hashlib.sha256(samples.tobytes() + bytes(str(recording.length), "ascii")).digest()

    return replace(dataset, recordings=tuple(sorted(dataset.recordings, key=compute_sort_key)))


def check_no_overlap(calibration: Dataset, validation: Dataset, window: int) -> None:
    """Raise InputError if the validation set repeats samples of the calibration set."""
    recordings, calibration_count = calibration.recordings + validation.recordings, len(calibration.recordings)
    for first, second, _ in find_overlaps(recordings, window):
        if min(first, second) < calibration_count <= max(first, second):
            raise InputError(
                f"The validation set repeats samples of the calibration set: {recordings[max(first, second)].source} "
                f"overlaps {recordings[min(first, second)].source}. The guards need independent data. "
                f"Use separate recordings, or leave out {format_setting('validation')} to split the calibration set."
            )


def _get_group(recording: Recording) -> str | None:
    """Return the group of `recording`, or None if that is its machine: `_choose_held_out_machines` handles those."""
    return None if recording.machine and recording.group == normalize_name(recording.machine) else recording.group


def _choose_held_out_machines(
    classes: Iterable[Sequence[_Segment]], window: int, held_out_fraction: float, fit_machines: Collection[str]
) -> set[Hashable]:
    """Return the machines to hold out in every class. None is from a class that does not name several machines."""
    splittable, excluded = [], set[Hashable](fit_machines)
    for segments in classes:
        machines = {segment.recording.machine for segment in segments}
        if len(machines) > 1 and None not in machines:
            splittable.append([replace(segment, group=segment.recording.machine) for segment in segments])
        else:
            excluded |= machines
    return _choose_held_out_groups(splittable, window, held_out_fraction, excluded)


def _can_split_by_group(segments: Sequence[_Segment]) -> bool:
    return (
        len({segment.timeline for segment in segments}) >= MIN_RECORDINGS_FOR_GROUP_SPLIT
        and len({segment.group for segment in segments}) > 1
    )


def _to_dataset(segments: Iterable[_Segment], dataset: Dataset) -> Dataset:
    return replace(dataset, recordings=tuple(segment.recording for segment in segments))


def _group_by_timeline(segments: Iterable[_Segment]) -> dict[int, list[_Segment]]:
    timelines = defaultdict(list)
    for segment in segments:
        timelines[segment.timeline].append(segment)
    return timelines


def _split_by_time(
    segments: Sequence[_Segment], window: int, held_out_fraction: float
) -> tuple[list[_Segment], list[_Segment]]:
    """Return (fit, held out), holding out the end of each timeline that is at least two windows long."""
    fit, held_out = [], []
    for timeline in _group_by_timeline(segments).values():
        start, stop = min(segment.start for segment in timeline), max(segment.stop for segment in timeline)
        if stop - start < 2 * window:
            fit += timeline
            continue
        boundary = max(stop - max(round(held_out_fraction * (stop - start)), window), start + window)
        fit += [segment.slice_timeline(start, boundary) for segment in timeline]
        held_out += [segment.slice_timeline(boundary, stop) for segment in timeline]
    fit = [segment for segment in fit if segment.recording.length >= window]
    held_out = [segment for segment in held_out if segment.recording.length >= window]
    return fit, held_out


def _choose_held_out_groups(
    classes: Sequence[Sequence[_Segment]], window: int, held_out_fraction: float, excluded: Collection[Hashable] = ()
) -> set[Hashable]:
    """Return the groups to hold out, none of them `excluded`. One choice serves all classes, which may share groups."""
    lengths_by_class: list[Counter[Hashable]] = []
    for segments in classes:
        lengths_by_class.append(Counter())
        for segment in segments:
            lengths_by_class[-1][segment.group] += segment.recording.length
    held_out: set[Hashable] = set()

    def can_hold_out(group: Hashable) -> bool:
        return group not in excluded and all(
            any(other != group and other not in held_out for other in group_lengths)
            for group_lengths in lengths_by_class
            if group in group_lengths
        )

    # The class with the fewest groups has the fewest options, so it chooses first.
    for group_lengths, segments in sorted(zip(lengths_by_class, classes, strict=True), key=lambda pair: len(pair[0])):
        held_out_length = sum(group_lengths[group] for group in held_out)
        target_length = held_out_fraction * group_lengths.total()
        groups = _rank_groups(segments, window, held_out_fraction)
        for group in groups:
            if (
                group not in held_out
                and held_out_length + group_lengths[group] / 2 <= target_length
                and can_hold_out(group)
            ):
                held_out.add(group)
                held_out_length += group_lengths[group]
        if not held_out_length:
            held_out.update(sorted(filter(can_hold_out, groups), key=group_lengths.__getitem__)[:1])
    return held_out


def _rank_groups(segments: Sequence[_Segment], window: int, held_out_fraction: float) -> list[Hashable]:
    members = defaultdict(list)
    for segment in segments:
        members[segment.group].append(segment.recording)
    groups = list(members)
    signatures = np.array([compute_signature(recordings, window) for recordings in members.values()])
    return [groups[index] for index in sort_representatives_first(signatures, held_out_fraction)]


def _drop_overlapping(fit: Sequence[_Segment], held_out: Sequence[_Segment]) -> list[_Segment]:
    """Return the segments of `fit` that overlap none of `held_out`.

    Classes are split separately, but windows on both sides of a label change can overlap too.
    """
    timelines = _group_by_timeline(held_out)
    return [
        segment
        for segment in fit
        if not any(segment.start < other.stop and other.start < segment.stop for other in timelines[segment.timeline])
    ]
