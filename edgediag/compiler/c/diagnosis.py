"""The C rendering of `runtime/verdict.py`: the sensor checks, the likeliest class and the novelty.

The functions take their tables as arguments, as the network takes its weights.
"""

import math
from collections.abc import Mapping, Sequence

from edgediag.compiler.memory import round_up
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, SAMPLES

NORMAL_LEVELS = """
/* Returns whether each channel's inverse level lies strictly between its two `bounds`. NaN does not. */
static int has_normal_levels(const float *scratch, const float *bounds) {
    int is_normal = 1;
    for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
        float inverse_level = scratch[INVERSE_LEVELS_OFFSET + channel];
        is_normal &= (inverse_level > bounds[2 * channel]) & (inverse_level < bounds[2 * channel + 1]);
    }
    return is_normal;
}
"""

HEALTHY_LEVELS = """
/* Returns `novelty`, raised to the largest factor by which a channel's inverse level is outside its two `bounds`. */
static float apply_healthy_bounds(const float *scratch, const float *bounds, float novelty) {
    for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
        float inverse_level = scratch[INVERSE_LEVELS_OFFSET + channel];
        float lower = bounds[2 * channel], upper = bounds[2 * channel + 1];
        if (inverse_level < lower || inverse_level > upper) {
            float excess = inverse_level < lower ? lower / inverse_level : inverse_level / upper;
            if (!(novelty >= excess)) novelty = excess;  /* NaN stands for no novelty model */
        }
    }
    return novelty;
}
"""

BEST_CLASS = """
/* Returns the class with the highest logit, or -1 if any logit is not finite. */
static int find_best_class(const float *scratch) {
    const float *logits = scratch + LOGITS_OFFSET;
    float max_logit = logits[0];
    int best_index = 0, is_finite = 1;
    for (int index = 0; index < CLASSES; index++) {
        is_finite &= logits[index] - logits[index] == 0.0f;
        best_index = logits[index] > max_logit ? index : best_index;
        max_logit = logits[index] > max_logit ? logits[index] : max_logit;
    }
    return is_finite ? best_index : -1;
}
"""

SQUARED_NOVELTY = """
/* Returns the minimum squared distance from the features to a Gaussian of the class `guess`, or infinity.
   `class_offsets` has the index of each class's first Gaussian. A Gaussian is stored as its mean and then its
   whitener, in bands of LANES rows, each column by column up to the diagonal. */
static float compute_squared_novelty(
    const float *scratch, int guess, const int32_t *class_offsets, const float *gaussians
) {
    float min_distance = INFINITY, centered[PADDED_FEATURES + 1];
    for (ptrdiff_t gaussian = class_offsets[guess]; gaussian < class_offsets[guess + 1]; gaussian++) {
        const float *table = gaussians + gaussian * (PADDED_FEATURES + PADDED_FEATURES * (PADDED_FEATURES + LANES) / 2);
        for (ptrdiff_t index = 0; index < FEATURES; index += LANES) {
            vec difference = load(scratch + FEATURES_OFFSET + index) - load(table + index);
            store(centered + index,
                  index + LANES > FEATURES ? mask_lanes(FEATURES % LANES, difference, 0.0f) : difference);
        }
        table += PADDED_FEATURES;
        vec squares = splat(0.0f);
        for (ptrdiff_t end = LANES; end <= PADDED_FEATURES; end += LANES) {
            vec sums[NOVELTY_SUMS];
            UNROLL(8) for (int term = 0; term < NOVELTY_SUMS; term++) sums[term] = splat(0.0f);
            UNROLL(1) for (ptrdiff_t column = 0; column < end; column += NOVELTY_SUMS, table += NOVELTY_SUMS * LANES) {
                UNROLL(8) for (int term = 0; term < NOVELTY_SUMS; term++)
                    sums[term] += load(table + term * LANES) * splat(centered[column + term]);
            }
            UNROLL(8) for (int term = 1; term < NOVELTY_SUMS; term++) sums[0] += sums[term];
            squares += sums[0] * sums[0];
        }
        float distance = reduce_sum(squares);
        min_distance = distance < min_distance ? distance : min_distance;
    }
    return min_distance;
}
"""

# The rendering of `spec.clipping.is_clipped`.
CLIPPING = """
/* Returns whether at least `min_count` samples equal `rail`, and over three times as many as equal the next value. */
NOINLINE int is_clipped_at_rail(const float *samples, ptrdiff_t length, float rail, ptrdiff_t min_count) {
    ptrdiff_t rail_count = 0, next_count = 0;
    float min_distance = INFINITY;
    for (ptrdiff_t index = 0; index < length; index++) {
        float distance = fabsf(samples[index] - rail);
        if (distance == 0.0f) rail_count++;
        else if (distance < min_distance) min_distance = distance, next_count = 1;
        else if (distance == min_distance) next_count++;
    }
    return rail_count >= min_count && rail_count < length && rail_count > 3 * next_count;
}

/* Stores the lane-wise extrema of each block of four vectors in the workspace `extrema`. They give an upper bound on
   the number of samples at each rail, so the exact count is rarely needed. */
static int is_clipped(const float *samples, ptrdiff_t length, float *extrema) {
    ptrdiff_t block_count = length / (4 * LANES), min_count = length / 200 > 8 ? length / 200 : 8;
    vec maxima = splat(samples[0]), minima = maxima;
    for (ptrdiff_t block = 0; block < block_count; block++) {
        const float *start = samples + block * 4 * LANES;
        vec a = load(start), b = load(start + LANES), c = load(start + 2 * LANES), d = load(start + 3 * LANES);
        vec block_max = vmax(vmax(a, b), vmax(c, d)), block_min = vmin(vmin(a, b), vmin(c, d));
        store(extrema + 2 * block * LANES, block_max);
        store(extrema + (2 * block + 1) * LANES, block_min);
        maxima = vmax(maxima, block_max);
        minima = vmin(minima, block_min);
    }
    float upper_rail = reduce_max(maxima), lower_rail = reduce_min(minima);
    for (ptrdiff_t index = block_count * 4 * LANES; index < length; index++) {
        upper_rail = samples[index] > upper_rail ? samples[index] : upper_rail;
        lower_rail = samples[index] < lower_rail ? samples[index] : lower_rail;
    }
    vec upper_counts = splat(0.0f), lower_counts = upper_counts;
    for (ptrdiff_t block = 0; block < block_count; block++) {
        upper_counts += where(load(extrema + 2 * block * LANES) == upper_rail, splat(4.0f), splat(0.0f));
        lower_counts += where(load(extrema + (2 * block + 1) * LANES) == lower_rail, splat(4.0f), splat(0.0f));
    }
    float max_upper_count = reduce_sum(upper_counts), max_lower_count = reduce_sum(lower_counts);
    for (ptrdiff_t index = block_count * 4 * LANES; index < length; index++) {
        max_upper_count += samples[index] == upper_rail;
        max_lower_count += samples[index] == lower_rail;
    }
    return (max_upper_count >= min_count && is_clipped_at_rail(samples, length, upper_rail, min_count))
        || (max_lower_count >= min_count && is_clipped_at_rail(samples, length, lower_rail, min_count));
}
"""


def render_diagnosis(
    shapes: Mapping[str, tuple[int, ...]],
    outputs: Mapping[str, int],
    lanes: int,
    functions: Sequence[str] = (NORMAL_LEVELS, HEALTHY_LEVELS, BEST_CLASS, SQUARED_NOVELTY),
) -> str:
    """Return the C source of `functions`, preceded by the macros that they use.

    `shapes` has the model's tensor shapes, and `outputs` has each output's offset in the scratch memory.
    """
    feature_count = math.prod(shapes.get(FEATURES, [0]))
    constants = {
        "CHANNELS": shapes[SAMPLES][1],
        "WINDOW": shapes[SAMPLES][2],
        "CLASSES": math.prod(shapes[LOGITS]),
        "FEATURES": feature_count,
        "PADDED_FEATURES": round_up(feature_count, lanes),
        "NOVELTY_SUMS": min(lanes, 4),
        "LOGITS_OFFSET": outputs[LOGITS],
        "INVERSE_LEVELS_OFFSET": outputs[INVERSE_LEVELS],
        "FEATURES_OFFSET": outputs.get(FEATURES, 0),
    }
    return "".join(f"#define {name} {value}\n" for name, value in constants.items()) + "".join(functions)
