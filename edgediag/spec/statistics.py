"""The reference definitions of the signal statistics. Each ONNX, C and Triton rendering is tested against them.

Every function reduces or transforms the last axis, in float64.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Float64Array = NDArray[np.float64]

VARIANCE_EPSILON = 1e-30  # keeps the z-scores of a constant signal finite


def center(samples: ArrayLike) -> Float64Array:
    """Return `samples` minus their mean."""
    values = np.asarray(samples, np.float64)
    centered: Float64Array = values - values.mean(axis=-1, keepdims=True)
    return centered


def compute_mean_square(values: ArrayLike) -> Float64Array:
    return np.asarray(np.square(np.asarray(values), dtype=np.float64).mean(axis=-1))


def compute_level(samples: ArrayLike) -> Float64Array:
    """Return the standard deviation of `samples`, with n as the divisor."""
    return np.sqrt(compute_mean_square(center(samples)))


def compute_zscores(samples: ArrayLike) -> Float64Array:
    """Return `samples` with a mean of 0 and a standard deviation of 1, with n − 1 as the divisor, as in PyTorch."""
    centered = center(samples)
    length = centered.shape[-1]
    scale = np.sqrt((length - 1) / length / (compute_mean_square(centered) + VARIANCE_EPSILON))
    zscores: Float64Array = centered * scale[..., None]
    return zscores


def compute_kurtosis(samples: ArrayLike) -> Float64Array:
    """Return the kurtosis of `samples`: 3 for Gaussian noise, more with impacts, and NaN for a constant signal."""
    squares = np.square(center(samples))
    return compute_kurtosis_from_moments(squares.mean(axis=-1), compute_mean_square(squares))


def compute_kurtosis_from_moments(variance: Float64Array, fourth_moment: Float64Array) -> Float64Array:
    """Return the kurtosis for the second and fourth central moments, which a stream can accumulate."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(fourth_moment / np.square(variance))
