"""Finds recordings that share samples, even if each was normalized separately.

Short probes are taken from every recording and searched for at every position of the others. A probe is described by
the direction of its first differences, which is invariant to gain and offset.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from edgediag.signals.recording import Recording

PROBE_LENGTH = 32  # samples; a shorter overlap is not detected
PROJECTIONS = np.random.default_rng(0).standard_normal((3, PROBE_LENGTH - 1))
DIRECTION_TOLERANCE = (
    5e-3  # between unit vectors: far above float32 rounding, far below the distance between recordings
)


def find_overlaps(recordings: Sequence[Recording], window: int) -> Iterator[tuple[int, int, int]]:
    """Yield (i, j, shift) for each match, where recording j overlaps recording i and starts `shift` samples later."""
    probes: dict[int, list[tuple[int, int, NDArray[np.float64]]]] = defaultdict(list)
    for index, recording in enumerate(recordings):
        differences = _compute_differences(recording)
        if (last_start := len(differences) - (PROBE_LENGTH - 1)) < 0:
            continue
        for start in {*range(0, last_start, max(window, PROBE_LENGTH)), last_start}:
            probe = differences[start : start + PROBE_LENGTH - 1].copy()
            if np.count_nonzero(probe) > PROBE_LENGTH // 2:  # silence would match any other silence
                probes[int(_hash_directions(probe)[0])].append((index, start, probe))
    probe_keys = np.array(sorted(probes), np.int64)
    hits = []
    for recording in recordings if probes else ():
        keys = _hash_directions(_compute_differences(recording))
        positions = np.flatnonzero(probe_keys[np.searchsorted(probe_keys, keys) % len(probe_keys)] == keys)
        hits.append((positions, keys[positions]))
    for index, (positions, keys) in enumerate(hits):
        differences = _compute_differences(recordings[index])
        # A segment that recurs within one recording (a pure tone, a ramp) does not identify its source.
        is_unique = np.bincount(inverse := np.unique(keys, return_inverse=True)[1])[inverse] <= 2
        for position, key in zip(positions[is_unique].tolist(), keys[is_unique].tolist(), strict=True):
            for other_index, start, probe in probes[key]:
                if other_index != index and _has_same_direction(
                    differences[position : position + PROBE_LENGTH - 1], probe
                ):
                    yield index, other_index, position - start


def align_recordings(recordings: Sequence[Recording], window: int) -> list[tuple[int, int]]:
    """Return, per recording, the lowest index connected to it by overlaps, and its start relative to that recording."""
    neighbors = defaultdict(list)
    for first, second, shift in find_overlaps(recordings, window):
        neighbors[first].append((second, shift))
        neighbors[second].append((first, -shift))
    positions: dict[int, tuple[int, int]] = {}
    for root in range(len(recordings)):
        pending = [(root, 0)]
        while pending:
            index, start = pending.pop()
            if index not in positions:
                positions[index] = (root, start)
                pending += [(other_index, start + shift) for other_index, shift in neighbors[index]]
    return [positions[index] for index in range(len(recordings))]


def _compute_differences(recording: Recording) -> NDArray[np.float64]:
    """Return the first differences of the first channel that is not constant."""
    channels = [channel for samples in recording.signals.values() for channel in samples]
    active_channel = next((channel for channel in channels if channel.min() < channel.max()), channels[0])
    return np.asarray(np.diff(active_channel.astype(np.float64)))


def _hash_directions(differences: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return a hash of the direction of the probe at each position of `differences`."""
    keys = np.zeros(max(len(differences) - PROBE_LENGTH + 2, 0), np.int64)
    if keys.size:
        norms = np.sqrt(np.correlate(differences**2, np.ones(PROBE_LENGTH - 1))) + 1e-300
        for projection in PROJECTIONS:
            keys = keys * 2**16 + np.rint(256 * np.correlate(differences, projection) / norms).astype(np.int64)
    return keys


def _has_same_direction(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    return bool(first @ second > (1 - DIRECTION_TOLERANCE**2 / 2) * np.sqrt((first @ first) * (second @ second)))
