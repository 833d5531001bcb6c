"""One launch in Triton's interpreter. Only a process with TRITON_INTERPRET=1 may import this."""

from dataclasses import replace

import numpy as np
import triton
import triton.language as tl

from edgediag.compiler.triton.kernels import run_launch

_GUARD_FLOATS = 4096  # floats on each side of each memory


@triton.jit
def launch_at_addresses(addresses, LAUNCH: tl.constexpr):
    run_launch(*(address.to(tl.int64).to(tl.pointer_type(tl.float32)) for address in addresses), LAUNCH)


@np.errstate(all="ignore")  # a tile's padding may hold anything
def run_in_interpreter(launch, blocks, memories):
    """Run `launch` and return the new contents of `memories`. Out of bounds, a read gives NaN and a write fails."""
    guarded = [np.pad(memory, _GUARD_FLOATS, constant_values=np.nan) for memory in memories]
    launch_at_addresses[(blocks,)](
        tuple(memory[_GUARD_FLOATS:].ctypes.data for memory in guarded), _reorder_jobs(launch)
    )
    assert all(np.isnan(memory[:_GUARD_FLOATS]).all() for memory in guarded)
    assert all(np.isnan(memory[-_GUARD_FLOATS:]).all() for memory in guarded)
    return [memory[_GUARD_FLOATS:-_GUARD_FLOATS] for memory in guarded]


def _reorder_jobs(launch):
    """Reverse the blocks, and the jobs between barriers. A GPU guarantees neither order, so none may matter."""
    waves = [[]]
    for job in launch.jobs:
        waves += [[]] * job.has_barrier
        waves[-1].insert(0, replace(job, first_block=launch.block_count - job.first_block - job.tile_count))
    return replace(launch, jobs=tuple(job for wave in waves for job in wave))
