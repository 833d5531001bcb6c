"""Unlabelled recordings: the last quarter of each is held out, and the teacher labels them segment by segment."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from edgediag.datasets.overlap import align_recordings
from edgediag.datasets.split import split_dataset
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import ModelSpec, Samples
from edgediag.spec.sensors import CalibratedSensor

_WINDOWS_PER_SEGMENT = 4
_MAX_LEVEL_RATIO = 5
_MAX_SEGMENTS = 3000  # in each of the two splits; a larger set is sampled evenly


def split_unlabelled(unlabelled: Dataset, held_out: Dataset, window: int) -> tuple[Dataset, Dataset]:
    """Split `unlabelled` by time, and return the fitting set and the held-out set.

    A recording that repeats samples of `held_out` is excluded, since training on it would invalidate the guards.
    """
    held_out_count = len(held_out.recordings)
    alignments = align_recordings(held_out.recordings + unlabelled.recordings, window)[held_out_count:]
    distinct_recordings = [
        recording
        for recording, (timeline, _) in zip(unlabelled.recordings, alignments, strict=True)
        if timeline >= held_out_count
    ]
    try:
        return split_dataset(replace(unlabelled, recordings=tuple(distinct_recordings)), window, by_time=True)
    except InputError as error:
        raise InputError(
            f"{format_setting('unlabelled')} needs a recording of at least {2 * window:,} samples, "
            "or two shorter ones, that "
            "the labelled sets do not hold. Add some, or leave it out."
        ) from error


def label_segments(
    predict_logits: Callable[[Samples], Samples], dataset: Dataset, spec: ModelSpec, sensors: Sequence[CalibratedSensor]
) -> Dataset:
    """Cut `dataset` into segments, and return them with the label that `predict_logits` gives each middle window.

    A segment is only a few windows long, since a machine's state may change within a recording.
    """
    all_segments = _split_into_segments(dataset.recordings, _WINDOWS_PER_SEGMENT * spec.window)
    segments = [
        segment
        for segment in all_segments
        if all(_has_calibrated_level(segment, sensor, spec.window) for sensor in sensors)
    ]
    if not segments:
        raise InputError(
            f"The {format_setting('unlabelled')} recordings, or their last quarter, are over {_MAX_LEVEL_RATIO} times "
            "louder or quieter than the calibration set. Give recordings of a running machine, in the same units."
        )
    if len(segments) < len(all_segments):
        warnings.warn(
            f"Parts of the unlabelled recordings are left out, because they are over {_MAX_LEVEL_RATIO} times "
            "louder or quieter than the calibration set, as a stopped machine is.",
            stacklevel=2,
        )
    starts = [(segment.length - spec.window) // 2 for segment in segments]
    middle_windows = [
        segment.slice_samples(start, start + spec.window).stacked(list(spec.channels))
        for segment, start in zip(segments, starts, strict=True)
    ]
    predictions = predict_logits(np.stack(middle_windows)).argmax(1)
    labelled = (
        replace(segment, label=spec.classes[label_index])
        for segment, label_index in zip(segments, predictions, strict=True)
    )
    return Dataset(tuple(labelled), spec.classes, dataset.rate)


def _has_calibrated_level(segment: Recording, sensor: CalibratedSensor, window: int) -> bool:
    """Return whether every window of `segment` is within `_MAX_LEVEL_RATIO` of the calibrated levels of `sensor`.

    The teacher also labels a stopped machine or a dead sensor, which the novelty model would then accept as familiar.
    """
    levels, (low, high) = (
        make_sliding_windows(segment.signals[sensor.name], window, window).std(2),
        np.transpose(sensor.levels),
    )
    return bool(((levels >= low / _MAX_LEVEL_RATIO) & (levels <= high * _MAX_LEVEL_RATIO) | (high == 0)).all())


def _split_into_segments(recordings: Sequence[Recording], length: int) -> list[Recording]:
    """Return `recordings` cut into segments of about `length` samples."""
    spans = [
        (recording, int(start), int(stop))
        for recording in recordings
        for edges in [np.linspace(0, recording.length, max(recording.length // length, 1) + 1)]
        for start, stop in pairwise(edges)
    ]
    return [
        recording.slice_samples(start, stop) for recording, start, stop in spans[:: -(-len(spans) // _MAX_SEGMENTS)]
    ]
