"""Fits one Gaussian to each operating condition of each class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgediag.augmentation.sampler import Indices
from edgediag.spec.model import Samples
from edgediag.spec.statistics import Float64Array
from edgediag.storage.novelty import NoveltyModel

_SHRINKAGE = 0.1  # of each covariance, toward the mean covariance
_RIDGE = 0.05  # added to each variance, as a fraction of that feature's mean within-class variance
_MIN_DEVIATION = 1e-2  # as a fraction of the median feature's, since a unit that was always 0 may become active
_EMPHASIS = 2  # without it, a large error in a few features is lost in the scatter of the others
_DIRECTION_WEIGHT = 0.15  # `emphasize_directions` increases the mean squared distance by this fraction
_MIN_CLUSTER_GAP = 2.5  # between the means of two conditions, in sums of their standard deviations
MIN_CLUSTER_SIZE = 50  # windows
_MAX_SPLIT_DEPTH = 3  # so a class has up to 8 conditions


def fit_gaussians(
    features: Samples,
    labels: Indices,
    feature_names: Sequence[str] = (),
    emphasized_count: int = 0,
    min_cluster_size: int = MIN_CLUSTER_SIZE,
) -> NoveltyModel:
    """Return a model of `features` (windows, features) whose limits are 1, so its scores are Mahalanobis distances.

    The distance in the last `emphasized_count` features counts twice. A Gaussian has at least `min_cluster_size` rows.
    """
    values, classes = features.astype(np.float64), np.unique(labels)
    deviations = np.sqrt(np.mean([values[labels == label].var(0) for label in classes], 0))
    deviations = np.maximum(deviations, max(_MIN_DEVIATION * np.median(deviations), 1e-6))
    clusters = [
        (label, points)
        for label in classes
        for points in _split_clusters(values[labels == label] / deviations, min_cluster_size)
    ]
    covariances = np.array([np.cov(points, rowvar=False, bias=True) for _, points in clusters])
    covariances += _SHRINKAGE * (covariances.mean(0) - covariances) + _RIDGE * np.eye(len(deviations))
    if emphasized_count:
        precisions, block = np.linalg.inv(covariances), np.s_[:, -emphasized_count:, -emphasized_count:]
        precisions[block] += (_EMPHASIS**2 - 1) * np.linalg.inv(covariances[block])
        covariances = np.linalg.inv(precisions)
    return NoveltyModel(
        classes=np.array([label for label, _ in clusters], np.int32),
        means=np.array([points.mean(0) * deviations for _, points in clusters], np.float32),
        whiteners=(np.tril(np.linalg.inv(np.linalg.cholesky(covariances))) / deviations).astype(np.float32),
        run_limits=np.ones(len(classes), np.float32),
        limits=np.ones(len(classes)),
        feature_names=tuple(feature_names),
    )


def emphasize_directions(model: NoveltyModel, label: int, points: Samples) -> NoveltyModel:
    """Return `model` with the Gaussians of class `label` narrowed in the directions of `points` (rows, features).

    Each point affects the Gaussian that is nearest to it.
    """
    components, whiteners = np.flatnonzero(model.classes == label), model.whiteners.copy()
    offsets = np.array([(points - model.means[index]) @ whiteners[index].T for index in components], np.float64)
    distances, feature_count = np.linalg.norm(offsets, axis=2, keepdims=True), points.shape[1]
    nearest = distances[..., 0].argmin(axis=0)
    for index in np.unique(nearest):
        directions = (offsets[index] / (distances[index] + 1e-12))[nearest == index]
        weights = _DIRECTION_WEIGHT * feature_count * directions.T @ directions / len(directions)
        # A product of lower triangular matrices is lower triangular.
        factor = np.linalg.inv(np.linalg.cholesky(np.linalg.inv(np.eye(feature_count) + weights)))
        whiteners[components[index]] = np.tril(factor @ whiteners[components[index]])
    return replace(model, whiteners=whiteners)


def _split_clusters(points: Float64Array, min_size: int, max_depth: int = _MAX_SPLIT_DEPTH) -> list[Float64Array]:
    """Split `points` recursively at each clear gap. One Gaussian over two loads would also cover the gap."""
    if not max_depth or len(points) < 2 * min_size:
        return [points]
    centered = points - points.mean(0)
    directions = np.linalg.eigh(centered.T @ centered)[1].T[-3:]
    splits = (_run_two_means(centered, centered @ direction > 0, min_size) for direction in directions)
    gap, is_first = max(splits, key=lambda split: split[0])
    if gap < _MIN_CLUSTER_GAP:
        return [points]
    return _split_clusters(points[is_first], min_size, max_depth - 1) + _split_clusters(
        points[~is_first], min_size, max_depth - 1
    )


def _run_two_means(points: Float64Array, is_first: NDArray[np.bool_], min_size: int) -> tuple[float, NDArray[np.bool_]]:
    """Run k-means with two clusters from the assignment `is_first`. Return their gap and the final assignment."""
    for _ in range(6):
        if is_first.all() or not is_first.any():
            return 0, is_first
        first_mean, second_mean = points[is_first].mean(0), points[~is_first].mean(0)
        projections = (points - (first_mean + second_mean) / 2) @ (first_mean - second_mean)
        is_first = projections > 0
    if min(is_first.sum(), (~is_first).sum()) < min_size:
        return 0, is_first
    first, second = projections[is_first], projections[~is_first]
    return (first.mean() - second.mean()) / (first.std() + second.std() + 1e-12), is_first
