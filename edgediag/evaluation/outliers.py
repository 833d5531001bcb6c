"""Finds the standstills and transients in recordings of one class, which are not operating conditions.

A transient, such as a knock or a run-up, is unlike every state that the machine holds for a while.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgediag.evaluation.novelty import FeatureExtractor
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.statistics import Float64Array, compute_level
from edgediag.storage.baseline import ExcludedSpan, OutlierKind

Mask = NDArray[np.bool_]

_BATCH_SIZE = 512  # windows
# A standstill or a dropout has a level below this fraction of the channel's upper quartile.
_STANDSTILL_FRACTION = 0.1
# All counts are of windows at a hop of half a window.
_STATE_WINDOW_COUNT = 17  # a state is the running median of this many windows' features
_MIN_CONDITION_WINDOW_COUNT = 31  # a recording of this length can be a condition by itself, however rare
_MAX_STATE_COUNT = 1024  # bounds the time; further states are subsampled
_MIN_CONDITION_SHARE = 0.07  # of all states, for a condition that does not fill a recording
_MIN_SCATTER = 1e-2  # of a feature from one window to the next
# A window is a transient if its distance to the states exceeds this multiple of that quantile of all distances. So
# impacts that recur in more than 15% of the windows belong to the machine.
_OUTLIER_FACTOR, _OUTLIER_QUANTILE = 2, 0.85


def exclude_outliers(
    dataset: Dataset, window: int, extract_features: FeatureExtractor
) -> tuple[Dataset, list[ExcludedSpan]]:
    """Return `dataset` with its recordings split around standstills and transients, and the spans that were removed.

    `extract_features` gives the features of windows of `window` samples that have every sensor's channels.
    """
    starts = [_list_window_starts(recording.length, window) for recording in dataset.recordings]
    measurements = [
        _measure_windows(recording, indices, window, extract_features)
        for recording, indices in zip(dataset.recordings, starts, strict=True)
    ]
    min_levels = _STANDSTILL_FRACTION * np.quantile(
        np.concatenate([levels for levels, _ in measurements]), 0.75, axis=0
    )
    standstills = [(levels < min_levels).any(axis=1) for levels, _ in measurements]
    running_features = [features[~mask] for (_, features), mask in zip(measurements, standstills, strict=True)]

    fragments, excluded = [], []
    for recording, indices, is_standstill, is_transient in zip(
        dataset.recordings, starts, standstills, _find_transients(running_features), strict=True
    ):
        is_outlier, position = is_standstill.copy(), 0
        is_outlier[~is_standstill] = is_transient
        # Two outliers with one normal window between them share a boundary, so they form one span.
        outliers = np.flatnonzero(is_outlier)
        for group in np.split(outliers, np.flatnonzero(np.diff(outliers) > 2) + 1) if len(outliers) else ():
            start, stop = int(indices[group[0]]), int(indices[group[-1]]) + window
            fragments.append(recording.slice_samples(position, start))
            position = stop
            kind: OutlierKind = "standstill" if is_standstill[group].any() else "transient"
            excluded.append(ExcludedSpan(recording.source, start, stop, kind))
        fragments.append(recording.slice_samples(position, recording.length))
    return replace(dataset, recordings=tuple(fragment for fragment in fragments if fragment.length >= window)), excluded


def find_atypical_recordings(dataset: Dataset, window: int, extract_features: FeatureExtractor) -> list[str]:
    """Return the sources of the three recordings whose windows are farthest from the median window of `dataset`."""
    features = [
        _measure_windows(recording, _list_window_starts(recording.length, window), window, extract_features)[1]
        for recording in dataset.recordings
    ]
    center = np.median(np.concatenate(features), axis=0)
    distances = [np.linalg.norm(values - center, axis=1).mean() for values in features]
    return list(dict.fromkeys(dataset.recordings[index].source for index in np.argsort(distances)[::-1].tolist()))[:3]


def _list_window_starts(length: int, window: int) -> NDArray[np.intp]:
    """Return the starts of half-overlapping windows. The last one ends at `length`, so every sample is covered."""
    return np.append(np.arange(0, length - window, window // 2), length - window)


def _measure_windows(
    recording: Recording, starts: NDArray[np.intp], window: int, extract_features: FeatureExtractor
) -> tuple[Float64Array, Float64Array]:
    """Return the levels (windows, channels) and the features (windows, features) of the windows at `starts`."""
    views = [make_sliding_windows(signal, window, 1) for signal in recording.signals.values()]
    levels, features = [], []
    for first in range(0, len(starts), _BATCH_SIZE):
        windows = np.concatenate([view[starts[first : first + _BATCH_SIZE]] for view in views], axis=1)
        levels.append(compute_level(windows))
        features.append(extract_features(windows)[1])
    return np.concatenate(levels), np.concatenate(features, dtype=np.float64)


def _find_transients(features_per_recording: Sequence[Float64Array]) -> list[Mask]:
    """Return, per recording, whether each row of its features is far from every condition."""
    all_features = np.concatenate(features_per_recording)
    if len(all_features) < _STATE_WINDOW_COUNT:
        return [np.zeros(len(features), bool) for features in features_per_recording]
    scatter = np.maximum(np.median(np.abs(all_features[2:] - all_features[:-2]), axis=0), _MIN_SCATTER)
    points_per_recording = [(features - all_features[0]) / scatter for features in features_per_recording]
    step = -(-len(all_features) // _MAX_STATE_COUNT)
    half = _STATE_WINDOW_COUNT // 2
    centers = [(points, index) for points in points_per_recording for index in range(len(points))][::step]
    states = np.array([np.median(points[max(index - half, 0) : index + half + 1], axis=0) for points, index in centers])
    distances = [_compute_state_distances(points, states) for points in points_per_recording]
    limit = _OUTLIER_FACTOR * np.quantile(np.concatenate(distances), _OUTLIER_QUANTILE)
    masks = [values > max(limit, 1) for values in distances]
    # A recording that is unlike the others throughout is a rare condition, so it is compared only with itself.
    return [
        _find_transients([features])[0]
        if len(mask) >= _MIN_CONDITION_WINDOW_COUNT and mask.mean() > _OUTLIER_QUANTILE
        else mask
        for features, mask in zip(features_per_recording, masks, strict=True)
    ]


def _compute_state_distances(points: Float64Array, states: Float64Array) -> Float64Array:
    """Return, for each of `points`, the radius around it that contains `_MIN_CONDITION_SHARE` of `states`."""
    rank, squared_norms = int(_MIN_CONDITION_SHARE * len(states)), np.square(states).sum(axis=1)
    squared_distances = np.square(points).sum(axis=1)
    for first in range(0, len(points), _BATCH_SIZE):
        batch = np.s_[first : first + _BATCH_SIZE]
        squared_distances[batch] += np.partition(squared_norms - 2 * points[batch] @ states.T, rank, axis=1)[:, rank]
    return np.sqrt(np.maximum(squared_distances, 0))
