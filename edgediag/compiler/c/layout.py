"""The memory layout of each buffer in the generated C.

A layer computes several channels at once, in the lanes of a vector, so its output is channels-last. Long rows of few
channels, such as the samples, stay row-major. A buffer that a convolution reads has margins of zeros, so that the
kernel needs no bounds checks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Generic, Literal

import numpy as np
from numpy.typing import ArrayLike

from edgediag.compiler.memory import assign_offsets, compute_lifetimes, round_up
from edgediag.compiler.plan import Plan
from edgediag.compiler.steps import (
    INT16,
    Buffer,
    Epilogue,
    MatMul,
    Pointwise,
    Pooling,
    Step,
    StepT,
    View,
    WindowAxis,
    make_row_major_view,
)
from edgediag.spec.model import SAMPLES, Samples

# The `buffer` of a resolved view is one of these memories. Offsets in the last one count int16 elements.
IN_SAMPLES, IN_WEIGHTS, IN_SCRATCH, IN_INT16_SCRATCH = range(4)
INT16_LOAD_WIDTH = 8  # int16 values are loaded this many at a time, even past the end of their buffer

# The axis of a step's matrix that the lanes of a vector span. "inputs" follows the layout of the step's inputs.
LaneAxis = Literal["rows", "columns", "inputs"]
_Coordinates = tuple[int, int]  # a row and a column of a buffer


@dataclass(frozen=True)
class _ViewCoordinates:
    """A view's offset and strides, in rows and columns of its buffer."""

    origin: _Coordinates
    row_step: _Coordinates
    column_step: _Coordinates


def _to_coordinates(view: View, buffer: Buffer) -> _ViewCoordinates | None:
    """Return None if `view` crosses the end of a row of `buffer`, as a flattened view does."""
    origin, row_step, column_step = (
        divmod(distance, buffer.column_count) for distance in (view.offset, view.row_stride, view.column_stride)
    )
    last_column = origin[1] + (view.row_count - 1) * row_step[1] + (view.column_count - 1) * column_step[1]
    return _ViewCoordinates(origin, row_step, column_step) if last_column < buffer.column_count else None


@dataclass
class _Allocation:
    buffer: Buffer
    must_be_contiguous: bool = False  # row-major and without padding
    is_channels_last: bool = False
    left_margin: int = 0  # columns of zeros
    right_margin: int = 0
    pitch: int = 0  # the stride between columns if channels-last, and else between rows; 0 until it is chosen
    offset: int = 0  # in elements

    @property
    def float_count(self) -> int:
        """The size in scratch memory."""
        padded_column_count = self.left_margin + self.buffer.column_count + self.right_margin
        element_count = self.pitch * (padded_column_count if self.is_channels_last else self.buffer.row_count)
        return (element_count + INT16_LOAD_WIDTH + 1) // 2 if self.buffer.dtype == INT16 else element_count

    @property
    def memory(self) -> int:
        if self.buffer.name == SAMPLES:
            return IN_SAMPLES
        if self.buffer.values is not None:
            return IN_WEIGHTS
        return IN_INT16_SCRATCH if self.buffer.dtype == INT16 else IN_SCRATCH

    def to_offset(self, row: int, column: int) -> int:
        return row + column * self.pitch if self.is_channels_last else row * self.pitch + column

    def choose_layout(self, lanes_are_rows: bool, lanes: int) -> None:
        """Set the orientation and the pitch to suit the kernel that first writes the buffer."""
        row_count, column_count = self.buffer.row_count, self.buffer.column_count
        self.is_channels_last = not self.must_be_contiguous and (
            column_count == 1 or (lanes_are_rows and row_count > 1)
        )
        if self.is_channels_last:
            self.pitch = round_up(row_count, lanes)
        elif self.must_be_contiguous:
            self.pitch = column_count
        else:
            self.left_margin = round_up(self.left_margin, lanes)
            if self.right_margin:
                self.right_margin = round_up(column_count + self.right_margin, lanes) - column_count
            alignment = 2 if self.buffer.dtype == INT16 else lanes
            self.pitch = round_up(self.left_margin + column_count + self.right_margin, alignment)

    def list_margins(self) -> list[View]:
        """Return the resolved views of the margins that are not empty."""
        views = []
        for start, width in ((0, self.left_margin), (self.left_margin + self.buffer.column_count, self.right_margin)):
            if width:
                shape = (1, width * self.pitch) if self.is_channels_last else (self.buffer.row_count, width)
                views.append(View(self.memory, self.offset + self.to_offset(0, start), *shape, self.pitch, 1))
        return views


@dataclass(frozen=True)
class Kernel(Generic[StepT]):
    """The steps of one C function. There are several only if they reduce the same rows, in one pass."""

    steps: list[StepT]
    lanes_are_rows: bool
    margins: list[View]  # resolved views to fill with zeros afterwards
    padded_targets: set[View]  # resolved views whose last, partial vector of rows may be stored in full

    @property
    def step(self) -> StepT:
        return self.steps[0]


class ConstantPool:
    """All float32 constants in one array, without duplicates."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._arrays, self._size = lanes, list[Samples](), 0
        self._offsets: dict[bytes, int] = {}

    def add(self, values: ArrayLike) -> int:
        """Add `values`, padded with zeros to a multiple of the vector size, and return their offset."""
        flat = np.asarray(values, np.float32).ravel()
        if (key := flat.tobytes()) not in self._offsets:
            self._offsets[key] = self._size
            self._arrays.append(np.pad(flat, (0, -flat.size % self._lanes)))
            self._size += self._arrays[-1].size
        return self._offsets[key]

    def to_array(self) -> Samples:
        return np.concatenate([*self._arrays, np.zeros(self._lanes, np.float32)])


class Layout:
    """Groups a plan's steps into kernels, and resolves each view to a memory, an offset and strides."""

    def __init__(self, plan: Plan, lanes: int, get_lane_axis: Callable[[Step], LaneAxis]) -> None:
        self._lanes, self._allocations = lanes, [_Allocation(buffer) for buffer in plan.buffers]
        self.constants = ConstantPool(lanes)
        for view in (view for step in plan.steps for view in (*step.reads, *step.writes)):
            self._allocations[view.buffer].must_be_contiguous |= (
                _to_coordinates(view, plan.buffers[view.buffer]) is None
            )
        for allocation, buffer in zip(self._allocations, plan.buffers, strict=True):
            allocation.must_be_contiguous |= buffer.values is not None or (
                bool(buffer.name) and buffer.column_count > 1
            )
        named_buffers = {buffer.name: index for index, buffer in enumerate(plan.buffers) if buffer.name}
        del named_buffers[SAMPLES]
        for name in plan.auxiliary_inputs:
            self._allocations[named_buffers[name]].choose_layout(lanes_are_rows=True, lanes=lanes)
        stages = _group_reductions([padded_step for step in plan.steps for padded_step in self._pad_source(step)])
        orientations = [self._choose_orientation(stage, get_lane_axis(stage[0])) for stage in stages]

        lifetimes = compute_lifetimes(stages)
        for name, index in named_buffers.items():
            lifetimes[index] = range(0 if name in plan.auxiliary_inputs else lifetimes[index].start, len(stages))
        sizes = {
            index: allocation.float_count for index, allocation in enumerate(self._allocations) if allocation.pitch
        }
        offsets, total_size = assign_offsets(sizes, lifetimes, lanes)
        for index, offset in offsets.items():
            self._allocations[index].offset = 4 * offset // self._allocations[index].buffer.dtype.itemsize
        self.auxiliary_input_offsets = {name: offsets[named_buffers[name]] for name in plan.auxiliary_inputs}
        self.output_offsets = {
            name: offsets[index] for name, index in named_buffers.items() if name not in plan.auxiliary_inputs
        }
        self.workspace_offset = total_size + lanes  # a vector load may start at the last float of the last buffer
        self.kernels = [
            self._make_kernel(
                stage, lanes_are_rows, [index for index in sizes if lifetimes[index].start == stage_index]
            )
            for stage_index, (stage, lanes_are_rows) in enumerate(zip(stages, orientations, strict=True))
        ]

    def get_constant_values(self, view: View) -> Samples | None:
        """Return the matrix of the unresolved `view`, or None if it is not constant."""
        if (values := self._allocations[view.buffer].buffer.values) is None:
            return None
        rows, columns = np.ogrid[: view.row_count, : view.column_count]
        return np.asarray(values.ravel()[view.offset + rows * view.row_stride + columns * view.column_stride])

    def reads_samples(self, step: Step) -> bool:
        return any(self._allocations[view.buffer].memory == IN_SAMPLES for view in step.reads)

    def resolve_view(self, view: View) -> View:
        """Return `view` in terms of its memory. Resolving a constant adds it to `constants`."""
        allocation = self._allocations[view.buffer]
        if allocation.memory == IN_SAMPLES:
            return replace(view, buffer=IN_SAMPLES)
        if allocation.buffer.values is not None:
            return replace(view, buffer=IN_WEIGHTS, offset=view.offset + self.constants.add(allocation.buffer.values))
        if allocation.must_be_contiguous or (coordinates := _to_coordinates(view, allocation.buffer)) is None:
            return replace(view, buffer=allocation.memory, offset=view.offset + allocation.offset)
        row, column = coordinates.origin
        offset = allocation.offset + allocation.to_offset(row, column + allocation.left_margin)
        strides = allocation.to_offset(*coordinates.row_step), allocation.to_offset(*coordinates.column_step)
        return View(allocation.memory, offset, *view.shape, *strides)

    def resolve_step(self, step: StepT, skip: View | None = None) -> StepT:
        """Return `step` with each view resolved except `skip`, a constant that the kernel packs itself."""
        return step.map_views(lambda view: view if view is skip else self.resolve_view(view))

    def _pad_source(self, step: Step) -> list[Step]:
        """Give a matmul's source margins of zeros. If its buffer cannot have them, insert a padded copy."""
        if not isinstance(step, MatMul) or not (step.height_axis.is_padded or step.width_axis.is_padded):
            return [step]
        source, height_axis, width_axis = step.source, step.height_axis, step.width_axis
        allocation = self._allocations[source.buffer]
        buffer = allocation.buffer
        coordinates = None if allocation.must_be_contiguous or step.is_image else _to_coordinates(source, buffer)
        if coordinates and coordinates.column_step == (0, 1) and source.column_count == buffer.column_count:
            allocation.left_margin = max(allocation.left_margin, width_axis.pad_before)
            allocation.right_margin = max(allocation.right_margin, width_axis.pad_after)
            return [step]
        height, width = (axis.pad_before + axis.input_size + axis.pad_after for axis in (height_axis, width_axis))
        self._allocations.append(_Allocation(Buffer(source.row_count, height * width, dtype=buffer.dtype)))
        padded = make_row_major_view(len(self._allocations) - 1, source.row_count, height * width)
        copy_step = Pooling(
            *padded.shape,
            source,
            WindowAxis(height_axis.input_size, height, pad_before=height_axis.pad_before),
            WindowAxis(width_axis.input_size, width, pad_before=width_axis.pad_before),
            "sum",
            epilogues=(Epilogue(target=padded),),
        )
        height_axis = replace(height_axis, input_size=height, pad_before=0)
        width_axis = replace(width_axis, input_size=width, pad_before=0)
        return [copy_step, replace(step, source=padded, height_axis=height_axis, width_axis=width_axis)]

    def _choose_orientation(self, stage: list[Step], lane_axis: LaneAxis) -> bool:
        """Return whether the stage's lanes are rows, and lay out the buffers that it writes first accordingly."""
        lanes_are_rows, first_step = lane_axis == "rows", stage[0]
        if lane_axis == "inputs" and not self.reads_samples(first_step):
            matrices = (view for view in first_step.reads if min(view.shape) > 1)
            lanes_are_rows = first_step.column_count == 1 or any(map(self._has_adjacent_rows, matrices))
        for allocation in (self._allocations[view.buffer] for step in stage for view in step.writes):
            if not allocation.pitch:
                allocation.choose_layout(lanes_are_rows, self._lanes)
        return lanes_are_rows

    def _has_adjacent_rows(self, view: View) -> bool:
        return self._allocations[view.buffer].pitch > 0 and self.resolve_view(view).row_stride == 1

    def _make_kernel(self, stage: list[Step], lanes_are_rows: bool, new_buffers: list[int]) -> Kernel[Step]:
        margins = [margin for index in new_buffers for margin in self._allocations[index].list_margins()]
        padded_targets = {self.resolve_view(view) for step in stage for view in step.writes if self._has_padding(view)}
        return Kernel(stage, lanes_are_rows, margins, padded_targets)

    def _has_padding(self, view: View) -> bool:
        """Return whether the lanes past the last row of `view` are padding of a channels-last buffer."""
        allocation = self._allocations[view.buffer]
        first_row = view.offset // allocation.buffer.column_count
        has_consecutive_rows = view.row_count == 1 or view.row_stride == allocation.buffer.column_count
        ends_at_last_row = has_consecutive_rows and first_row + view.row_count == allocation.buffer.row_count
        fits_pitch = first_row + round_up(view.row_count, self._lanes) <= allocation.pitch
        return allocation.is_channels_last and ends_at_last_row and fits_pitch


def _group_reductions(steps: list[Step]) -> list[list[Step]]:
    """Hoist each pointwise reduction to where its inputs are ready, and group those that read the same buffers.

    Their input is then read once, while it is in the cache, and its memory is freed sooner.
    """
    last_writers: dict[int, int] = {}  # per buffer, the index of the last step that writes it
    sort_keys = []
    for index, step in enumerate(steps):
        key: tuple[int, tuple[int, ...]] = index, ()
        if isinstance(step, Pointwise) and step.has_row_reduction:
            inputs = sorted({view.buffer for view in step.reads if view.buffer in last_writers})
            first_row = min((view.offset // max(view.row_stride, view.column_count) for view in step.reads), default=0)
            key = max((last_writers[buffer] for buffer in inputs), default=index), (step.row_count, first_row, *inputs)
        sort_keys.append(key)
        last_writers |= {view.buffer: index for view in step.writes}
    sorted_indices = sorted(range(len(steps)), key=sort_keys.__getitem__)
    return [[steps[index] for index in group] for _, group in groupby(sorted_indices, key=sort_keys.__getitem__)]
