"""Selects a representative subset of recordings, such that the remainder still covers every condition."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgediag.signals.recording import Recording
from edgediag.spec.statistics import Float64Array

_BAND_COUNT, _MAX_FRAMES = 16, 32


def compute_signature(recordings: Sequence[Recording], window: int) -> Float64Array:
    """Return each channel's log energy in `_BAND_COUNT` bands, averaged over `recordings`, as one vector."""
    spectra = []
    for recording in recordings[:: -(-len(recordings) // _MAX_FRAMES)]:
        frame_count = min(recording.length // window, _MAX_FRAMES)
        samples = recording.slice_samples(0, frame_count * window).stacked(list(recording.signals))
        power = np.abs(np.fft.rfft(samples.reshape(len(samples), frame_count, window).astype(np.float64))[..., 1:]) ** 2
        edges = np.unique(np.linspace(0, power.shape[2], _BAND_COUNT, endpoint=False).astype(int))
        spectra.append(np.log(np.add.reduceat(power.mean(1), edges, axis=1) + 1e-30).ravel())
    mean: Float64Array = np.mean(spectra, axis=0)
    return mean


def sort_representatives_first(signatures: Float64Array, fraction: float) -> list[int]:
    """Return all row indices of `signatures`, starting with a representative `fraction` of them.

    The rows are divided into clusters, and each is represented by the row that is closest to its nearest neighbor.
    """
    order = _sort_by_cluster(signatures, np.arange(len(signatures)))
    representatives = []
    for cluster in np.array_split(order, max(round(fraction * len(order)), 1)):
        distances = np.linalg.norm(signatures[cluster, None] - signatures[cluster], axis=2)
        np.fill_diagonal(distances, np.inf)
        representatives.append(int(cluster[distances.min(1).argmin()]))
    return list(dict.fromkeys([*representatives, *order.tolist()]))


def _sort_by_cluster(signatures: Float64Array, indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return `indices` ordered so that clusters are contiguous, by recursive bisection along the principal axis."""
    if len(indices) <= 2:
        return indices
    centered = signatures[indices] - signatures[indices].mean(0)
    is_positive = centered @ np.linalg.svd(centered, full_matrices=False)[2][0] > 0
    if is_positive.all() or not is_positive.any():
        return indices
    return np.concatenate([_sort_by_cluster(signatures, indices[is_positive == value]) for value in (False, True)])
