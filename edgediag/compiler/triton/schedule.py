"""Groups steps into launches. A launch costs more than a small layer, so consecutive small layers share one block.

The limits come from the compiled kernels' registers and shared memory, and from estimates; none from a timing.
This module does not import Triton.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Generic

import numpy as np

from edgediag.compiler.memory import assign_offsets, compute_lifetimes
from edgediag.compiler.plan import Plan
from edgediag.compiler.steps import (
    Capabilities,
    GroupedConvolution,
    MatMul,
    Pointwise,
    Pooling,
    Step,
    StepT,
    View,
    ZScore,
)
from edgediag.spec.model import Samples

# In a launch, a view's `buffer` is one of these memories. They are in the order of the kernel's arguments.
IN_TENSORS, IN_CONSTANTS, IN_SCRATCH = MEMORIES = range(3)
WARP_COUNT = 8
# A small layer's time is dominated by memory round trips. A launch is assumed to cost as much as this many.
TRIPS_PER_LAUNCH = 4
_MAX_MATMUL_TILE_COLUMNS = 64  # the columns that an epilogue pools or reduces together must lie in one tile
_MAX_TILE_FLOATS = 16 * 32 * WARP_COUNT  # 16 per thread
_ALIGNMENT = 32  # floats in a cache line


@dataclass(frozen=True)
class Job:
    """A step and its division into tiles."""

    step: Step
    tile_rows: int
    tile_columns: int
    tile_depth: int
    has_barrier: bool = False  # in a single-block launch, whether a barrier separates it from the earlier jobs
    first_block: int = 0  # in a multi-block launch

    @property
    def tiles_per_row(self) -> int:
        return -(-self.step.column_count // self.tile_columns)

    @property
    def tile_count(self) -> int:
        return -(-self.step.row_count // self.tile_rows) * self.tiles_per_row


@dataclass(frozen=True)
class Launch:
    """Either one block that runs its jobs in order, or one block per tile of jobs that are independent."""

    jobs: tuple[Job, ...]
    block_count: int


@dataclass(frozen=True)
class Schedule:
    launches: list[Launch]
    constants: Samples
    scratch_bytes: int


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _get_max_tile_floats(is_single_block: bool) -> int:
    """A single block gets large tiles. Where each tile gets a block, they are smaller."""
    return _MAX_TILE_FLOATS if is_single_block else _MAX_TILE_FLOATS // 2


def _split_into_full_rows(step: Step, is_single_block: bool) -> Job:
    row_count, column_count = map(_round_up_to_power_of_two, (step.row_count, step.column_count))
    return Job(step, min(row_count, max(1, _get_max_tile_floats(is_single_block) // column_count)), column_count, 1)


def _split_elementwise(step: Step, is_single_block: bool) -> Job:
    job = _split_into_full_rows(step, is_single_block)
    if step.has_row_reduction:
        return job
    return replace(job, tile_columns=min(job.tile_columns, _get_max_tile_floats(is_single_block)))


def _split_matmul(step: MatMul, is_single_block: bool) -> Job:
    row_count, column_count, depth = map(_round_up_to_power_of_two, (step.row_count, step.column_count, step.depth))
    if column_count == 1:
        max_floats = _get_max_tile_floats(is_single_block)
        depth = min(depth, max_floats)
        return Job(step, min(row_count, max_floats // depth), 1, depth)
    # `tl.dot` needs a depth of at least 16, and divides a tile among the warps only if it is wider than it is high.
    is_tall = is_single_block and row_count > 16
    needs_wide_tile = step.has_row_reduction or any(epilogue.pool_width > 32 for epilogue in step.epilogues)
    is_wide = is_tall or (column_count > 32 and (is_single_block or needs_wide_tile))
    return Job(step, 32 if is_tall else 16, _MAX_MATMUL_TILE_COLUMNS if is_wide else 32, min(max(depth, 16), 64))


@dataclass(frozen=True)
class Tiling(Generic[StepT]):
    """How one operator is scheduled. None needs a workspace. `kernels.get_tile_function` has its arithmetic."""

    split: Callable[[StepT, bool], Job]  # its second argument is whether one block runs all the tiles
    get_depth: Callable[[StepT], int]  # the cost: a tile makes one memory round trip per `Job.tile_depth` of this


OPERATORS: dict[type[Step], Tiling[Any]] = {
    Pointwise: Tiling(_split_elementwise, lambda step: 1),
    ZScore: Tiling(_split_into_full_rows, lambda step: 1),
    MatMul: Tiling(_split_matmul, lambda step: step.depth),
    GroupedConvolution: Tiling[GroupedConvolution](_split_elementwise, lambda step: step.depth),
    Pooling: Tiling[Pooling](_split_elementwise, lambda step: step.depth),
}
CAPABILITIES = Capabilities(
    "cuda",
    frozenset(OPERATORS),
    fused_pool_widths=(2, 4, 8, 16, 32, 64),
    max_fused_reduction_length=_MAX_MATMUL_TILE_COLUMNS,
)


def build_schedule(plan: Plan, tensor_offsets: Mapping[str, int]) -> Schedule:
    """Return the launches for `plan`. `tensor_offsets` locates each input and output in one array, in floats."""
    waves = _group_into_waves(plan.steps)
    lifetimes, constants = compute_lifetimes(waves), [np.zeros(_ALIGNMENT, np.float32)]
    locations: dict[int, tuple[int, int]] = {}  # per buffer, its memory and its offset there
    scratch_sizes: dict[int, int] = {}
    for index in lifetimes:
        buffer = plan.buffers[index]
        if buffer.name:
            locations[index] = IN_TENSORS, tensor_offsets[buffer.name]
        elif buffer.values is not None:
            locations[index] = IN_CONSTANTS, sum(map(len, constants))
            constants.append(np.pad(buffer.values.ravel(), (0, -buffer.values.size % _ALIGNMENT)))
        else:
            scratch_sizes[index] = buffer.row_count * buffer.column_count
    scratch_offsets, scratch_floats = assign_offsets(scratch_sizes, lifetimes, _ALIGNMENT)
    locations |= {index: (IN_SCRATCH, offset) for index, offset in scratch_offsets.items()}

    def resolve_view(view: View) -> View:
        memory, offset = locations[view.buffer]
        return replace(view, buffer=memory, offset=offset + view.offset)

    launches = _build_launches([[step.map_views(resolve_view) for step in wave] for wave in waves])
    return Schedule(launches, np.concatenate(constants), 4 * max(scratch_floats, _ALIGNMENT))


def _group_into_waves(steps: Sequence[Step]) -> list[list[Step]]:
    """Return the steps by dependency depth, so that those of one wave depend only on earlier waves."""
    waves: list[list[Step]] = []
    ready_waves: dict[int, int] = {}  # per buffer, the first wave that may read it
    for step in steps:
        wave_index = max((ready_waves.get(view.buffer, 0) for view in step.reads), default=0)
        if wave_index == len(waves):
            waves.append([])
        waves[wave_index].append(step)
        ready_waves |= {view.buffer: max(ready_waves.get(view.buffer, 0), wave_index + 1) for view in step.writes}
    return waves


def _build_launches(waves: Sequence[Sequence[Step]]) -> list[Launch]:
    launches: list[Launch] = []
    for wave in waves:
        serial_jobs, parallel_jobs = (
            [OPERATORS[type(step)].split(step, is_single_block) for step in wave] for is_single_block in (True, False)
        )
        serial_trips = sum(job.tile_count * _count_trips_per_tile(job) for job in serial_jobs)
        if serial_trips > max(map(_count_trips_per_tile, parallel_jobs)) + TRIPS_PER_LAUNCH:
            *first_blocks, block_count = accumulate((job.tile_count for job in parallel_jobs), initial=0)
            jobs = (replace(job, first_block=block) for job, block in zip(parallel_jobs, first_blocks, strict=True))
            launches.append(Launch(tuple(jobs), block_count))
        elif launches and launches[-1].block_count == 1:
            launches[-1] = Launch((*launches[-1].jobs, replace(serial_jobs[0], has_barrier=True), *serial_jobs[1:]), 1)
        else:
            launches.append(Launch(tuple(serial_jobs), 1))
    return launches


def _count_trips_per_tile(job: Job) -> int:
    return -(-OPERATORS[type(job.step)].get_depth(job.step) // job.tile_depth)
