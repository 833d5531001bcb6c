"""The processor properties that the C renderer tunes its kernels for."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class VectorUnit:
    """With more than one lane, the code uses the vector extensions of GCC and Clang. With one, it is plain C99."""

    name: str
    lanes: int  # floats per register
    register_count: int
    load_cost: float = 1.0  # the time of a load, in multiply-adds
    latency: int = 8  # the number of independent accumulators that saturates the multipliers
    flags: tuple[str, ...] = ()  # for the C compiler
    # Assembly for the operators that the vector extensions lack. The intrinsics' headers would double the build time.
    assembly: dict[str, str] = field(default_factory=dict, hash=False)
    register_constraint: str = ""  # for the operands of inline assembly


# If an operand is NaN, x86 returns its last source, which is %1 here.
_X86 = {"Max": "vmaxps %1, %2, %0", "Min": "vminps %1, %2, %0", "Sqrt": "vsqrtps %1, %0"}
_ARM = {"Max": "fmax %0.4s, %1.4s, %2.4s", "Min": "fmin %0.4s, %1.4s, %2.4s", "Sqrt": "fsqrt %0.4s, %1.4s"}

AVX512 = VectorUnit("AVX-512", 16, 32, flags=("-mavx512f", "-mfma"), assembly=_X86, register_constraint="v")
AVX2 = VectorUnit("AVX2", 8, 16, flags=("-mavx2", "-mfma"), assembly=_X86, register_constraint="x")
NEON = VectorUnit("NEON", 4, 32, latency=12, assembly=_ARM, register_constraint="w")
SSE2 = VectorUnit("SSE2", 4, 16)
# Fits the 32 float registers of a Cortex-M4, where a load costs about as much as a multiply-add.
SCALAR = VectorUnit("none", 1, 26, latency=2)
VECTOR_UNITS = {unit.name: unit for unit in (AVX512, AVX2, NEON, SSE2, SCALAR)}
