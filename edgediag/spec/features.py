"""The names and reference definitions of the features that novelty is scored on.

A feature is named `NAME[INDEX]`. For a signal feature, the index is the channel within the mode.
docs/unfamiliar.md describes them, and `export/features.py` renders them in ONNX.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgediag.spec.statistics import Float64Array, compute_kurtosis, compute_mean_square, compute_zscores

LOG_EPSILON = 1e-9  # keeps the logarithm finite for a constant channel
MIN_ROUGHNESS = 1e-5  # keeps a smoothness finite, and above the rounding error of 16-bit z-scores
_BLOCK_SIZE, _MIN_BLOCK_COUNT = 16, 8


@dataclass(frozen=True)
class SignalFeature:
    """A statistic of each channel's z-scores. It may have several components, which a renderer computes together."""

    names: tuple[str, ...]  # one per component
    compute: Callable[[Float64Array], list[Float64Array]]  # from z-scores (..., window), each component (...)


def get_block_size(window: int) -> int:
    """Return the number of samples per mean in `block_smoothness`, for windows of `window` samples."""
    return max(1, min(_BLOCK_SIZE, window // _MIN_BLOCK_COUNT))


def _compute_kurtosis(zscores: Float64Array) -> list[Float64Array]:
    """Return the mean fourth power. The variance of the z-scores is (n − 1) / n, so it is just below the kurtosis."""
    return [compute_kurtosis(zscores) * np.square(compute_mean_square(zscores))]


def _compute_slope_power(zscores: Float64Array) -> list[Float64Array]:
    return [compute_mean_square(np.diff(zscores))]


def _compute_log_slope_power(zscores: Float64Array) -> list[Float64Array]:
    return [np.log(power + LOG_EPSILON) for power in _compute_slope_power(zscores)]


def _compute_smoothness(zscores: Float64Array) -> list[Float64Array]:
    *leading_shape, window = zscores.shape
    block_size = get_block_size(window)
    block_means = zscores[..., : window - window % block_size].reshape(*leading_shape, -1, block_size).mean(axis=-1)
    return [(compute_mean_square(np.diff(values, 2)) + MIN_ROUGHNESS) ** -0.5 for values in (zscores, block_means)]


KURTOSIS = SignalFeature(("kurtosis",), _compute_kurtosis)
SLOPE_POWER = SignalFeature(("slope_power",), _compute_slope_power)
LOG_SLOPE_POWER = SignalFeature(("log_slope_power",), _compute_log_slope_power)
SMOOTHNESS = SignalFeature(("smoothness", "block_smoothness"), _compute_smoothness)
# Only one is a logarithm, since a logarithm also shrinks the distance of an unfamiliar signal.
SIGNAL_FEATURES = KURTOSIS, SLOPE_POWER, LOG_SLOPE_POWER, SMOOTHNESS


def compute_signal_features(samples: ArrayLike) -> Float64Array:
    """Return the features of `samples` (..., channels, window), in the order of `list_signal_feature_names`."""
    zscores = compute_zscores(samples)
    return np.concatenate([values for feature in SIGNAL_FEATURES for values in feature.compute(zscores)], axis=-1)


def format_feature_name(name: str, index: int) -> str:
    return f"{name}[{index}]"


def expand_feature_names(names: Iterable[str], count: int) -> list[str]:
    """Return each of `names` with each index below `count`. The index varies fastest."""
    return [format_feature_name(name, index) for name in names for index in range(count)]


def list_signal_feature_names(channel_count: int) -> list[str]:
    return expand_feature_names((name for feature in SIGNAL_FEATURES for name in feature.names), channel_count)


def prepend_layer_feature_names(signal_names: list[str], feature_count: int) -> list[str]:
    """Return the names of a student's `feature_count` features: the means of its layers, then `signal_names`."""
    return expand_feature_names(["layer_mean"], feature_count - len(signal_names)) + signal_names
