"""The quantized novelty model of the int16 form. As floats, its whiteners alone would fill a small flash memory.

A whitener is stored as 6-bit values, five to a word, times a factor for its row, one for its Gaussian, and one for each
feature that all Gaussians share. A mean is stored in 16 bits.
"""

import numpy as np
from numpy.typing import NDArray

from edgediag.compiler.c.code import format_table
from edgediag.storage.novelty import NoveltyModel

COMPACT_SQUARED_NOVELTY = """
/* Returns the minimum squared distance from the features to a Gaussian of the class `guess`, or infinity. */
static float compute_squared_novelty(const float *scratch, int guess) {
    float min_distance = INFINITY, centered[FEATURES];
    int16_t quantized[FEATURES + 4] = {0};
    for (ptrdiff_t gaussian = first_gaussians[guess]; gaussian < first_gaussians[guess + 1]; gaussian++) {
        const uint32_t *word = whiteners + gaussian * WHITENER_WORDS;
        int32_t peak = 0x0d000000;  /* the float bits of the largest magnitude; the floor keeps 1 / scale finite */
        for (ptrdiff_t index = 0; index < FEATURES; index++) {
            float mean = (float)means[gaussian * FEATURES + index] * gaussian_scales[2 * gaussian];
            centered[index] = scratch[FEATURES_OFFSET + index] * feature_factors[index] - mean;
            peak = max_int32(peak, (int32_t)(float_to_bits(centered[index]) & 0x7fffffff));
        }
        float scale = bits_to_float((uint32_t)peak) / (float)(FEATURES > 2048 ? 0x3ffffff / FEATURES : 32767);
        float inverse_scale = 1.0f / scale, squares = 0.0f;
        scale *= gaussian_scales[2 * gaussian + 1];
        for (ptrdiff_t row = 0; row < FEATURES && !(squares >= min_distance); row++) {
            int32_t sum = 0;
            quantized[row] = to_int16(centered[row] * inverse_scale);
            for (const int16_t *value = quantized; value <= quantized + row; value += 5, word++) {
                UNROLL(5) for (int field = 0; field < 5; field++)
                    sum += ((int32_t)(*word << (26 - 6 * field)) >> 26) * value[field];
            }
            float whitened = (float)sum * ((float)row_factors[gaussian * FEATURES + row] * scale);
            squares += whitened * whitened;
        }
        min_distance = squares < min_distance ? squares : min_distance;
    }
    return min_distance;
}
"""


def _make_word_mask(feature_count: int) -> NDArray[np.bool_]:
    """Return the (rows, words) mask of the words that are stored: those that start on or before the diagonal."""
    return np.arange(0, feature_count, 5) <= np.arange(feature_count)[:, None]


def _quantize_whiteners(whiteners: NDArray[np.float64], row_steps: NDArray[np.float64]) -> NDArray[np.int64]:
    """Round `whiteners` to 6-bit multiples of `row_steps`, a column at a time from the last.

    Each column compensates for the rounding errors of the later ones, as far as its Gaussian's features are correlated.
    """
    covariance_roots, quantized, errors = (
        np.linalg.inv(whiteners),
        np.zeros(whiteners.shape, np.int64),
        np.zeros(whiteners.shape),
    )
    for column in reversed(range(whiteners.shape[2])):
        compensation = (
            np.einsum("grc,gc->gr", errors, covariance_roots[:, :, column]) / covariance_roots[:, column, column, None]
        )
        quantized[:, :, column] = np.clip(np.rint((whiteners[:, :, column] - compensation) / row_steps), -32, 31)
        errors[:, :, column] = quantized[:, :, column] * row_steps - whiteners[:, :, column]
    return quantized


def count_compact_bytes(gaussian_count: int, feature_count: int) -> int:
    """Return the total size in bytes of the tables from `render_compact_tables`."""
    return gaussian_count * (4 * int(_make_word_mask(feature_count).sum()) + 3 * feature_count + 8) + 4 * feature_count


def render_compact_tables(model: NoveltyModel) -> str:
    """Return the C definitions of the tables that `COMPACT_SQUARED_NOVELTY` reads, except `first_gaussians`."""
    whiteners, epsilon = model.scaled_whiteners.astype(np.float64), 1e-30
    feature_factors = np.maximum(np.median(np.abs(whiteners).max(axis=1), axis=0), epsilon).astype(np.float32)
    whiteners, means = whiteners / feature_factors, model.means.astype(np.float64) * feature_factors
    row_steps = np.abs(whiteners).max(axis=2) / 31
    mean_scales, whitener_scales = np.abs(means).max(axis=1) / 32767 + epsilon, row_steps.max(axis=1) / 255 + epsilon
    row_factors = np.clip(np.ceil(row_steps / whitener_scales[:, None]), 1, 255)
    quantized, (gaussian_count, feature_count) = (
        _quantize_whiteners(whiteners, row_factors * whitener_scales[:, None]),
        means.shape,
    )
    groups = np.pad(quantized & 63, ((0, 0), (0, 0), (0, -feature_count % 5))).reshape(
        gaussian_count, feature_count, -1, 5
    )
    words = (groups << 6 * np.arange(5)).sum(axis=3)[:, _make_word_mask(feature_count)]
    tables = {
        "feature_factors": feature_factors,
        "gaussian_scales": np.stack([mean_scales, whitener_scales], axis=1).astype(np.float32),
        "means": np.rint(means / mean_scales[:, None]).astype(np.int16),
        "row_factors": row_factors.astype(np.uint8),
        "whiteners": words.astype(np.uint32),
    }
    definitions = (f"{format_table(name, values)}\n" for name, values in tables.items())
    return f"#define WHITENER_WORDS {words.shape[1]}\n{''.join(definitions)}"
