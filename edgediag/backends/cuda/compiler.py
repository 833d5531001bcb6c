"""Compiles a launch to a cubin. Only Triton's compiler is used: its launcher would need torch and a C compiler."""

from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from edgediag.compiler.triton.kernels import run_launch
from edgediag.compiler.triton.schedule import MEMORIES, WARP_COUNT, Launch
from edgediag.spec.errors import InputError, format_setting

TRITON_VERSION: str = triton.__version__


class Binary(NamedTuple):
    cubin: bytes
    name: str
    thread_count: int
    shared_bytes: int
    parameter_count: int  # the memories, then Triton's internal pointers, which these kernels do not use


def compile_launch(launch: Launch, architecture: int) -> Binary:
    """Compile `launch` for `architecture`, which is 90 for compute capability 9.0. Triton caches the result."""
    try:
        *memory_names, launch_name = run_launch.arg_names
        signature = dict.fromkeys(memory_names, "*fp32") | {launch_name: "constexpr"}
        alignment_attributes = {(index,): [["tt.divisibility", 16]] for index in MEMORIES}
        # More stages would prefetch into shared memory, for loops that mostly run once.
        options = {"num_warps": WARP_COUNT, "num_stages": 1, "enable_fp_fusion": True}
        source = ASTSource(run_launch, signature, {launch_name: launch}, alignment_attributes)
        kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    except Exception as error:  # Triton's errors share no narrower base
        raise InputError(
            f"Triton {TRITON_VERSION} cannot compile a kernel for sm_{architecture}: {error}\n"
            "Check that TRITON_CACHE_DIR (default ~/.triton) can be written, "
            f"or use another {format_setting('backend')}."
        ) from error
    parameter_list = kernel.asm["ptx"].partition(f".entry {kernel.name}(")[2].partition(")")[0]
    thread_count = 32 * kernel.metadata.num_warps
    return Binary(
        kernel.asm["cubin"], kernel.name, thread_count, kernel.metadata.shared, parameter_list.count(".param")
    )
