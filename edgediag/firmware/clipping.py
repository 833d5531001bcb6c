"""The scalar C rendering of `spec.clipping.is_clipped`, for float and for int16 samples. It needs no workspace.

The predict functions do not call it, since its pass over the samples would add over 5% to a small student's time.
"""

from string import Template

_FUNCTION = Template("""
int ${name}_$function(const $sample_type *samples) {
    $value_type rails[2] = {samples[0], samples[0]};
    ptrdiff_t rail_counts[2] = {0, 0};
    for (ptrdiff_t index = 0; index < ${NAME}_WINDOW; index++) {
        $value_type sample = samples[index];
        if (sample >= rails[0]) { rail_counts[0] = sample > rails[0] ? 1 : rail_counts[0] + 1; rails[0] = sample; }
        if (sample <= rails[1]) { rail_counts[1] = sample < rails[1] ? 1 : rail_counts[1] + 1; rails[1] = sample; }
    }
    for (int side = 0; side < 2; side++) {
        if (rail_counts[side] < $min_count || rail_counts[side] == ${NAME}_WINDOW) continue;
        /* A steady tone or a coarse converter repeats its peak too, but the next value about as often. */
        $value_type next_value = rails[!side];
        ptrdiff_t next_count = 0;
        for (ptrdiff_t index = 0; index < ${NAME}_WINDOW; index++) {
            $value_type sample = samples[index];
            if (sample == rails[side]) continue;
            if (side ? sample < next_value : sample > next_value) { next_value = sample; next_count = 0; }
            next_count += sample == next_value;
        }
        if (rail_counts[side] > 3 * next_count) return 1;
    }
    return 0;
}
""")


def render_clipping_functions(name: str, window: int) -> str:
    """Return the definitions of `NAME_is_clipped` and `NAME_int16_is_clipped`, for `window` samples of one channel."""
    return "".join(
        _FUNCTION.substitute(
            name=name,
            NAME=name.upper(),
            function=function,
            sample_type=sample_type,
            value_type=value_type,
            min_count=max(8, window // 200),
        )
        for function, sample_type, value_type in (
            ("is_clipped", "float", "float"),
            ("int16_is_clipped", "int16_t", "int32_t"),
        )
    )
