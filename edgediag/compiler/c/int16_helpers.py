"""The C helper functions of the 16-bit form: for Helium, for the DSP instructions of a Cortex-M4, and in plain C.

The C preprocessor chooses among them. Their sums are exact, so all three give the same bits.
"""

_HELIUM_CONDITION = "defined(__GNUC__) && defined(__ARM_FEATURE_MVE) && !defined(__ARM_BIG_ENDIAN)"
_DSP_CONDITION = (
    "defined(__GNUC__) && defined(__ARM_FEATURE_SIMD32) && defined(__thumb2__) && !defined(__ARM_BIG_ENDIAN)"
)
_DSP_CONDITION += " && defined(__OPTIMIZE__)"  # at -O0, GCC has too few registers for a tile


def _format_per_core(helium: str, dsp: str, portable: str) -> str:
    return f"#if HAS_HELIUM\n{helium}\n#elif HAS_DSP\n{dsp}\n#else\n{portable}\n#endif"


def _format_function(signature: str, helium: str, dsp: str, portable: str) -> str:
    bodies = ("    " + body.replace("\n", "\n    ") for body in (helium, dsp, portable))
    return f"INLINE {signature} {{\n{_format_per_core(*bodies)}\n}}"


_TYPES = f"""#if {_HELIUM_CONDITION}
#define HAS_HELIUM 1
#else
#define HAS_HELIUM 0
#endif
#if {_DSP_CONDITION}
#define HAS_DSP 1
#else
#define HAS_DSP 0
#endif
#if defined(__GNUC__)
typedef int16_t aliased_int16 __attribute__((may_alias));  /* it aliases the float scratch memory */
#else
typedef int16_t aliased_int16;
#endif
/* The adjacent int16 values that the core multiplies at a time. */
""" + _format_per_core(
    "#define PACK_SIZE 8\ntypedef int16_t int16_pack __attribute__((vector_size(16), aligned(2), may_alias));",
    "#define PACK_SIZE 4\ntypedef struct { uint32_t low, high; } int16_pack;\n"
    "typedef uint32_t int16_pair __attribute__((aligned(2), may_alias));\n"
    "typedef uint64_t int16_quad __attribute__((aligned(4), may_alias));",
    "#define PACK_SIZE 2\ntypedef struct { int32_t low, high; } int16_pack;",
)
_PORTABLE_LOAD = "int16_pack x = {source[0], source[1]};\nreturn x;"

INT16_HELPERS = {
    "aliased_int16": _TYPES,
    # Volatile stops compilers from splitting a load, and from hoisting it, which would exhaust the registers.
    "load_pack": _format_function(
        "int16_pack load_pack(const aliased_int16 *source)",
        "return *(const volatile int16_pack *)source;",
        "int16_pack x = {((const volatile int16_pair *)source)[0], ((const volatile int16_pair *)source)[1]};\n"
        "return x;",
        _PORTABLE_LOAD,
    ),
    "load_aligned_pack": _format_function(
        "int16_pack load_aligned_pack(const aliased_int16 *source)",
        "return *(const volatile int16_pack *)source;",
        "uint64_t bits = *(const volatile int16_quad *)source;\n"
        "int16_pack x = {(uint32_t)bits, (uint32_t)(bits >> 32)};\nreturn x;",
        _PORTABLE_LOAD,
    ),
    "accumulate_dot": "/* The sum wraps around, as it does in the instructions. */\n"
    + _format_function(
        "int32_t accumulate_dot(int32_t sum, int16_pack x, int16_pack y)",
        '__asm__ volatile("vmlava.s16 %0, %q1, %q2" : "+Te"(sum) : "w"(x), "w"(y));\nreturn sum;',
        '__asm__ volatile("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(x.low), "r"(y.low));\n'
        '__asm__ volatile("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(x.high), "r"(y.high));\nreturn sum;',
        "return (int32_t)((uint32_t)sum + (uint32_t)(x.low * y.low) + (uint32_t)(x.high * y.high));",
    ),
    "subtract_packs": _format_function(
        "int16_pack subtract_packs(int16_pack x, int16_pack y)",
        '__asm__("vsub.i16 %q0, %q0, %q1" : "+w"(x) : "w"(y));\nreturn x;',
        '__asm__("ssub16 %0, %0, %1" : "+r"(x.low) : "r"(y.low) : "cc");\n'
        '__asm__("ssub16 %0, %0, %1" : "+r"(x.high) : "r"(y.high) : "cc");\nreturn x;',
        "x.low = (int16_t)(x.low - y.low);\nx.high = (int16_t)(x.high - y.high);\nreturn x;",
    ),
    "rescale": """/* The upper 32 bits of sum * multiplier, plus the bias. */
INLINE int32_t rescale(int32_t sum, int32_t multiplier, int32_t bias) {
#if HAS_DSP
    __asm__("smmla %0, %1, %2, %3" : "=r"(sum) : "r"(sum), "r"(multiplier), "r"(bias));
    return sum;
#else
    return (int32_t)((int64_t)sum * multiplier >> 32) + bias;
#endif
}""",
    "max_int32": "INLINE int32_t max_int32(int32_t x, int32_t y) { return x > y ? x : y; }",
    "to_int16": "/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */\n"
    "INLINE int16_t to_int16(float x) { return (int16_t)(uint16_t)float_to_bits(x + 12582912.0f); }",
    "to_int32": "/* Returns 0 for NaN and for values out of range, whose cast is undefined. */\n"
    "INLINE int32_t to_int32(float x) { return (float_to_bits(x) & 0x7fffffff) < 0x4f000000 ? (int32_t)x : 0; }",
    "uint64_to_float": "/* A cast would link the soft-float library, which the program may not otherwise need. */\n"
    "INLINE float uint64_to_float(uint64_t x) {\n"
    "    return (float)(uint32_t)(x >> 32) * 4294967296.0f + (float)(uint32_t)x;\n}",
}
