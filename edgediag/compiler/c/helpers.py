"""The C helper functions on vectors that the generated code calls. A file includes only those that it uses."""

import re

from edgediag.compiler.c.int16_helpers import INT16_HELPERS
from edgediag.compiler.c.machine import VectorUnit

_PREAMBLE = """#include <stddef.h>
#include <stdint.h>
#include <math.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define NOINLINE static __attribute__((noinline))
#else
/* With noinline alone, GCC 12 treats some strided copies as having no side effects, and drops the calls. */
#define NOINLINE static __attribute__((noipa))
#endif
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(GCC unroll count)
#define RESTRICT __restrict__
#define ALIGNED __attribute__((aligned(4)))
#else
#define INLINE static inline
#define NOINLINE static
#define UNROLL(count)
#define RESTRICT
#define ALIGNED
#endif
"""

# x = n ln 2 + r with |r| <= ln 2 / 2, and the Taylor series for e^r. Adding 1.5 * 2^23 rounds to an integer.
_EXP_TEMPLATE = """static inline vec vexp(vec x) {
    vec clamped = vmin(vmax(x, splat(-87.0f)), splat(88.0f));
    vec shifted = clamped * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
    vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    vec high = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    vec series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * high)));
    vec power = %s;
    return where(x > 88.0f, splat(INFINITY), series * power);
}"""
# x = m 2^n with m between 1/sqrt 2 and sqrt 2, and ln m = 2 artanh((m - 1) / (m + 1)).
_LOG_SERIES = """    vec s = (m - 1.0f) / (m + 1.0f), q = s * s;
    vec y = n * 0.693147181f + s * (2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9)))));
    vec special = where(x == 0.0f, splat(-INFINITY), where(x < 0.0f, splat(NAN), x));
    return where((x > 0.0f) & (x < INFINITY), y, special);
}"""

_SCALAR_HELPERS = {
    "splat": "INLINE vec splat(float x) { return x; }",
    "load": "INLINE vec load(const float *source) { return *source; }",
    "store": "INLINE void store(float *target, vec x) { *target = x; }",
    "lane": "#define lane(x, index) (x)",
    "mask_lanes": "#define mask_lanes(count, x, fill) (x)",
    "where": "#define where(condition, if_true, if_false) ((condition) ? (if_true) : (if_false))",
    "float_to_bits": "INLINE uint32_t float_to_bits(float x) "
    "{ union { float f; uint32_t u; } cast; cast.f = x; return cast.u; }",
    "bits_to_float": "INLINE float bits_to_float(uint32_t x) "
    "{ union { float f; uint32_t u; } cast; cast.u = x; return cast.f; }",
    "vabs": "INLINE vec vabs(vec x) { return fabsf(x); }",
    "vsqrt": """INLINE vec vsqrt(vec x) {
#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)
    __asm__("vsqrt.f32 %0, %0" : "+t"(x));  /* sqrtf would link errno */
    return x;
#else
    return sqrtf(x);
#endif
}""",
    # These three avoid libm, whose last bit differs between implementations.
    "vexp": _EXP_TEMPLATE % "bits_to_float(((float_to_bits(shifted) + 127) & 255) << 23)",
    "vlog": """static vec vlog(vec x) {
    int is_tiny = x < 1.17549435e-38f;
    uint32_t bits = float_to_bits(is_tiny ? x * 8388608.0f : x) + (0x3f800000 - 0x3f3504f3);
    vec n = (float)((int32_t)(bits >> 23) - 127 - 23 * is_tiny), m = bits_to_float((bits & 0x7fffff) + 0x3f3504f3);
"""
    + _LOG_SERIES,
    # Formula 7.1.26 of Abramowitz and Stegun.
    "verf": """static vec verf(vec x) {
    vec t = 1.0f / (1.0f + 0.3275911f * vabs(x));
    vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec y = 1.0f - series * vexp(-x * x);
    return x < 0.0f ? -y : y;
}""",
    **{f"reduce_{reduction}": f"#define reduce_{reduction}(x) (x)" for reduction in ("sum", "max", "min")},
}

_VECTOR_HELPERS = {
    "splat": "INLINE vec splat(float x) { return x - (vec){0}; }",
    "load": "INLINE vec load(const float *source) { return *(const unaligned_vec *)source; }",
    "store": "INLINE void store(float *target, vec x) { *(unaligned_vec *)target = x; }",
    "gather": """INLINE vec gather(const float *source, ptrdiff_t stride, int count) {
    vec x = {0};
    UNROLL(16) for (int i = 0; i < count; i++) x[i] = source[i * stride];
    return x;
}""",
    "scatter": """INLINE void scatter(float *target, ptrdiff_t stride, int count, vec x) {
    UNROLL(16) for (int i = 0; i < count; i++) target[i * stride] = x[i];
}""",
    "lane": "#define lane(x, index) ((x)[index])",
    "where": "INLINE vec where(ivec condition, vec if_true, vec if_false) {\n"
    "    return (vec)(((ivec)if_true & condition) | ((ivec)if_false & ~condition));\n}",
    "vabs": "INLINE vec vabs(vec x) { return (vec)((ivec)x & 0x7fffffff); }",
    **{
        f"v{name}": f"static vec v{name}(vec x) {{\n    for (int i = 0; i < LANES; i++) x[i] = {name}f(x[i]);\n"
        "    return x;\n}"
        for name in ("sqrt", "erf")
    },
    "vexp": _EXP_TEMPLATE % "(vec)((((ivec)shifted + 127) & 255) << 23)",
    "vlog": """static inline vec vlog(vec x) {
    ivec is_tiny = x < 1.17549435e-38f;
    ivec bits = ((ivec)where(is_tiny, x * 8388608.0f, x) & 0x7fffffff) - 0x3f3504f3;
    vec n = __builtin_convertvector((bits >> 23) - (is_tiny & 23), vec), m = (vec)((bits & 0x7fffff) + 0x3f3504f3);
"""
    + _LOG_SERIES,
}

_COMMON_HELPERS = {
    # Both propagate a NaN in their first operand.
    "vmax": "INLINE vec vmax(vec x, vec y) { return where(y > x, y, x); }",
    "vmin": "INLINE vec vmin(vec x, vec y) { return where(y < x, y, x); }",
    "vprelu": "INLINE vec vprelu(vec x, vec slope) { return where(x < 0.0f, x * slope, x); }",
    "velu": "INLINE vec velu(vec x, vec alpha) { return where(x < 0.0f, (vexp(x) - 1.0f) * alpha, x); }",
    "vsigmoid": "INLINE vec vsigmoid(vec x) { return 1.0f / (1.0f + vexp(-x)); }",
    "vtanh": "INLINE vec vtanh(vec x) { return 2.0f * vsigmoid(2.0f * x) - 1.0f; }",
    "vsign": "INLINE vec vsign(vec x) { return where(x > 0.0f, splat(1.0f), where(x < 0.0f, splat(-1.0f), x)); }",
}


def _build_vector_helpers(unit: VectorUnit) -> dict[str, str]:
    """Return the source of each helper by name, for a `unit` of several lanes."""
    lanes, helpers, constraint = range(unit.lanes), _COMMON_HELPERS | _VECTOR_HELPERS, unit.register_constraint
    for op, assembly in unit.assembly.items():
        names = "xy" if "%2" in assembly else "x"
        parameters = ", ".join(f"vec {name}" for name in names)
        inputs = ", ".join(f'"{constraint}"({name})' for name in names)
        helpers[f"v{op.lower()}"] = (
            f"INLINE vec v{op.lower()}({parameters}) {{\n    vec z;\n"
            f'    __asm__("{assembly}" : "={constraint}"(z) : {inputs});\n    return z;\n}}'
        )
    helpers["mask_lanes"] = (
        "INLINE vec mask_lanes(int count, vec x, float fill) {\n"
        f"    return where((ivec){{{', '.join(map(str, lanes))}}} < count, x, splat(fill));\n}}"
    )
    distances = [1 << exponent for exponent in range(unit.lanes.bit_length() - 1)]
    swaps = [f"SHUFFLE(x, x, {', '.join(str(lane ^ distance) for lane in lanes)})" for distance in distances]
    for reduction, template in {"sum": "x + {}", "max": "vmax(x, {})", "min": "vmin(x, {})"}.items():
        body = "".join(f"    x = {template.format(swap)};\n" for swap in reversed(swaps))
        helpers[f"reduce_{reduction}"] = f"INLINE float reduce_{reduction}(vec x) {{\n{body}    return x[0];\n}}"
    # They interleave the even or the odd blocks of `distance` lanes of x and y, like Arm's TRN1 and TRN2.
    for distance in distances:
        for name, offset in ((f"interleave_even{distance}", 0), (f"interleave_odd{distance}", distance)):
            indices = ", ".join(str((lane & ~distance | offset) + unit.lanes * bool(lane & distance)) for lane in lanes)
            helpers[name] = f"INLINE vec {name}(vec x, vec y) {{ return SHUFFLE(x, y, {indices}); }}"
    return helpers


_VECTOR_TYPES = """typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
#if defined(__clang__)
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (ivec){__VA_ARGS__})
#endif"""


def prepend_helpers(code: str, unit: VectorUnit) -> str:
    """Return a complete C file: `code`, preceded by the types and the helpers that it uses."""
    helpers = _build_vector_helpers(unit) if unit.lanes > 1 else _COMMON_HELPERS | _SCALAR_HELPERS | INT16_HELPERS
    used_helpers: dict[str, str] = {}

    def include_dependencies(source: str, defined_name: str = "") -> None:
        for name in dict.fromkeys(re.findall(r"\b(\w+)(?:\(| \*)", source)):
            if name in helpers and name not in used_helpers and name != defined_name:
                include_dependencies(helpers[name], name)
                used_helpers[name] = helpers[name]

    include_dependencies(code)
    types = _VECTOR_TYPES if unit.lanes > 1 else "typedef float vec;"
    return "\n".join([_PREAMBLE, f"#define LANES {unit.lanes}", types, "", *used_helpers.values(), "", code])
