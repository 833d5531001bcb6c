"""Kernels whose lanes are channels: convolutions, linear layers, poolings, and the pointwise steps between them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from edgediag.compiler.c.code import (
    REDUCTION_IDENTITIES,
    CodeWriter,
    Index,
    format_address,
    format_float,
    format_offset,
    format_reduction,
    format_reduction_tree,
    shift_index,
    slice_column,
)
from edgediag.compiler.c.layout import IN_WEIGHTS, Kernel, Layout
from edgediag.compiler.c.machine import VectorUnit
from edgediag.compiler.steps import GroupedConvolution, MatMul, Pointwise, Pooling, SlidingWindow, Step, View
from edgediag.spec.model import Samples

_MAX_TILE_WIDTH = 12  # columns; wider tiles are no faster, and lengthen the code
_MAX_TILE_HEIGHT = 4  # vectors
_MAX_UNROLLED_PRODUCTS = 48  # per iteration of the innermost loop


class ReductionAxis(NamedTuple):
    """One of the axes that a matmul sums over."""

    length: int
    input_stride: int
    weight_stride: int  # within a row of the weights


class ColumnTile(NamedTuple):
    """Adjacent columns of a step's matrix, starting at (`y`, `x`) in the output image."""

    y: Index
    x: Index
    first_column: Index
    width: int


def _estimate_tile_time(unit: VectorUnit, height: int, width: int) -> float:
    """Return the time for one term of a tile's sums, in multiply-adds. On a scalar unit, loads do not overlap them."""
    product_count, load_time = height * width, (height + width) * unit.load_cost
    return max(product_count + load_time * (1 if unit.lanes == 1 else 0.1), load_time, unit.latency + 0.5)


def _choose_tile_width(unit: VectorUnit, height: int, step: MatMul) -> tuple[float, int]:
    """Return the minimum time for a row of tiles of `height` vectors, and the tile width that achieves it."""
    max_width = min((unit.register_count - height - 1) // height, _MAX_TILE_WIDTH)
    multiple = get_pool_multiple(step)

    def estimate_time(width: int) -> float:
        full_tiles, remainder = divmod(step.width_axis.output_size, width)
        spill_penalty = 3 if width > max_width else 1
        remainder_time = _estimate_tile_time(unit, height, remainder) + 1 if remainder else 0
        return spill_penalty * full_tiles * _estimate_tile_time(unit, height, width) + remainder_time

    return min((estimate_time(width), width) for width in range(multiple, max(max_width, multiple) + 1, multiple))


def _choose_tile_height(unit: VectorUnit, step: MatMul) -> tuple[float, int]:
    """Return the minimum time for one term of an image row's sums, and the tile height in vectors that achieves it."""
    vector_count = -(-step.row_count // unit.lanes)

    def estimate_time(height: int) -> float:
        full_tiles, remainder = divmod(vector_count, height)
        remainder_time = _choose_tile_width(unit, remainder, step)[0] if remainder else 0
        return full_tiles * _choose_tile_width(unit, height, step)[0] + remainder_time

    best_height = min(range(min(vector_count, _MAX_TILE_HEIGHT), 0, -1), key=estimate_time)
    return estimate_time(best_height), best_height


def estimate_matmul_time(step: MatMul, unit: VectorUnit) -> float:
    """Return the time of `step` in vector multiply-adds."""
    return step.depth * step.height_axis.output_size * _choose_tile_height(unit, step)[0]


class EpilogueEmitter:
    """Emits the resolved step's epilogues for a band of `row_count` rows from `first_row`, one tile at a time."""

    def __init__(
        self, code: CodeWriter, step: Step, padded_targets: set[View], first_row: Index, row_count: int
    ) -> None:
        self._code, self._epilogues, self._padded_targets = code, step.epilogues, padded_targets
        self.vectors = [  # the first row and the lane count of each
            (shift_index(first_row, start), min(code.lanes, row_count - start))
            for start in range(0, row_count, code.lanes)
        ]
        self._accumulators = {
            (index, vector): code.declare(f"splat({REDUCTION_IDENTITIES[epilogue.row_reduction]})", prefix="total")
            for index, epilogue in enumerate(step.epilogues)
            for vector in range(len(self.vectors))
            if epilogue.row_reduction
        }

    def emit_tile(self, vector: int, first_column: Index, values: list[str]) -> None:
        """Apply the epilogues to `values`, of adjacent columns. `first_column` is a multiple of every pool width."""
        code, (row, lane_count), width = self._code, self.vectors[vector], len(values)
        slices = [slice_column(code, row, shift_index(first_column, index), lane_count) for index in range(width)]
        used_count = max(width - width % epilogue.pool_width for epilogue in self._epilogues)
        for value in filter(None, values[used_count:]):
            code.emit(f"(void){value};  /* the remainder of a pooling is unused */")
        for epilogue_index, epilogue in enumerate(self._epilogues):
            pool_width, outputs = epilogue.pool_width, []
            for start in range(0, width - pool_width + 1, pool_width):
                window = [
                    slices[index].evaluate(epilogue.expression, values[index])
                    for index in range(start, start + pool_width)
                ]
                output_slice, output = slices[start], window[0]
                if pool_width > 1:
                    is_constant = isinstance(first_column, int)
                    column = int(first_column) // pool_width if is_constant else f"{first_column} / {pool_width}"
                    output_slice = slice_column(code, row, shift_index(column, start // pool_width), lane_count)
                    pooled = code.declare(format_reduction_tree(epilogue.pool_reduction, window))
                    output = output_slice.evaluate(epilogue.pooled_expression, pooled)
                outputs.append(output)
                if epilogue.target and not epilogue.row_reduction:
                    output_slice.store(epilogue.target, output, epilogue.target in self._padded_targets)
            if (reduction := epilogue.row_reduction) and outputs:
                total = self._accumulators[epilogue_index, vector]
                code.emit(f"{total} = {format_reduction(reduction, format_reduction_tree(reduction, outputs), total)};")

    def store_row_reductions(self) -> None:
        for (epilogue_index, vector), total in self._accumulators.items():
            epilogue, (row, lane_count) = self._epilogues[epilogue_index], self.vectors[vector]
            assert epilogue.target
            value = total if epilogue.factor == 1 else f"{total} * {format_float(epilogue.factor)}"
            is_padded = epilogue.target in self._padded_targets
            slice_column(self._code, row, 0, lane_count).store(epilogue.target, value, is_padded)


def iter_column_tiles(code: CodeWriter, column_count: int, image_width: int, tile_width: int) -> Iterator[ColumnTile]:
    """Emit loops over `column_count` columns that form an image, and yield each tile. None spans two image rows."""
    with code.open_loop("y", 0, column_count // image_width) as y:
        for x, width in code.iter_tiles("x", image_width, tile_width):
            column = x if y == 0 else code.declare(format_offset((y, image_width), (x, 1)), "ptrdiff_t", "column")
            yield ColumnTile(y, x, column, width)


def get_pool_multiple(step: Step) -> int:
    """Return the least common multiple of the step's pool widths, of which a tile's width must be a multiple."""
    return math.lcm(*(epilogue.pool_width for epilogue in step.epilogues))


def list_reduction_axes(step: MatMul) -> list[ReductionAxis]:
    """Return the axes that the resolved `step` sums over, in order of decreasing input stride."""
    source, height_axis, width_axis = step.source, step.height_axis, step.width_axis
    image_row_stride = width_axis.input_size * source.column_stride
    axes = [
        ReductionAxis(step.input_channels, source.row_stride, height_axis.kernel_size * width_axis.kernel_size),
        ReductionAxis(height_axis.kernel_size, height_axis.dilation * image_row_stride, width_axis.kernel_size),
        ReductionAxis(width_axis.kernel_size, width_axis.dilation * source.column_stride, 1),
    ]
    axes = sorted((axis for axis in axes if axis.length > 1), key=lambda axis: -axis.input_stride)
    return axes or [ReductionAxis(1, 0, 1)]


def reorder_weights(weights: Samples, axes: list[ReductionAxis]) -> tuple[Samples, list[ReductionAxis]]:
    """Return `weights` with each row in the order of `axes`, and the axes of a sum over such a row."""
    grids = np.indices([axis.length for axis in axes])
    order = sum(grid * axis.weight_stride for grid, axis in zip(grids, axes, strict=True))
    return weights[:, np.ravel(order)], _merge_axes(axes)


def _merge_axes(axes: list[ReductionAxis]) -> list[ReductionAxis]:
    """Merge the axes that are contiguous in the input, for weights that are packed in the order of `axes`."""
    merged, term_count = [axes[-1]._replace(weight_stride=1)], axes[-1].length
    for axis in reversed(axes[:-1]):
        inner = merged[0]
        if axis.input_stride == inner.length * inner.input_stride:
            merged[0] = inner._replace(length=axis.length * inner.length)
        else:
            merged.insert(0, axis._replace(weight_stride=term_count))
        term_count *= axis.length
    return merged


def format_window_origin(step: MatMul, tile: ColumnTile) -> str:
    """Return the address of the first input of the tile's first window."""
    width_axis = step.width_axis
    image_row = tile.y, step.height_axis.stride * width_axis.input_size
    return format_address(
        step.source, 0, format_offset(image_row, (tile.x, width_axis.stride), (-width_axis.pad_before, 1))
    )


def emit_matmul_kernel(code: CodeWriter, kernel: Kernel[MatMul], layout: Layout) -> None:
    """Emit a matmul in tiles of a few vectors of output channels by a few positions, whose sums stay in registers."""
    weights = layout.get_constant_values(kernel.step.weights)
    step = layout.resolve_step(kernel.step, skip=None if weights is None else kernel.step.weights)
    axes, band_height, packed_offset = (
        list_reduction_axes(step),
        code.lanes * _choose_tile_height(code.unit, step)[1],
        0,
    )
    if weights is not None:
        weights, axes = reorder_weights(weights, axes)
        weights = np.pad(weights, ((0, -step.row_count % code.lanes), (0, 0)))
        bands = [weights[start : start + band_height].T.ravel() for start in range(0, step.row_count, band_height)]
        packed_offset = layout.constants.add(np.concatenate(bands))

    def load_weights(first_row: Index, vectors: list[tuple[Index, int]], vector: int, term: Index) -> str:
        if weights is None:
            row, lane_count = vectors[vector]
            return slice_column(code, row, term, lane_count).load(step.weights)
        band = View(IN_WEIGHTS, packed_offset + vector * code.lanes, 2, 2, step.depth, len(vectors) * code.lanes)
        return f"load({format_address(band, first_row, term)})"

    position_stride = step.width_axis.stride * step.source.column_stride
    for first_row, row_count in code.iter_tiles("row", step.row_count, band_height):
        emitter = EpilogueEmitter(code, step, kernel.padded_targets, first_row, row_count)
        height, load_band = len(emitter.vectors), partial(load_weights, first_row, emitter.vectors)
        tile_width = _choose_tile_width(code.unit, height, step)[1]
        for tile in iter_column_tiles(code, step.column_count, step.width_axis.output_size, tile_width):
            inputs = code.declare(format_window_origin(step, tile), "const float *", "input")
            sums = _emit_tile_sums(code, axes, load_band, height, inputs, tile.width, position_stride)
            for vector in range(height):
                emitter.emit_tile(vector, tile.first_column, sums[vector])
        emitter.store_row_reductions()


def _emit_tile_sums(
    code: CodeWriter,
    axes: list[ReductionAxis],
    load_weights: Callable[[int, Index], str],
    height: int,
    inputs: str,
    width: int,
    position_stride: int,
) -> list[list[str]]:
    """Return the variables that hold a tile's sums, by vector and position.

    A small tile splits each sum among several accumulators, to hide the latency of a multiply-add.
    """
    inner_length = axes[-1].length
    split_count = max(1, min(code.unit.latency // (height * width), inner_length))
    accumulators = [
        [[code.declare("splat(0.0f)", prefix="sum") for _ in range(split_count)] for _ in range(width)]
        for _ in range(height)
    ]

    def emit_term(split: int, indices: list[Index]) -> None:
        term = format_offset(*((index, axis.weight_stride) for index, axis in zip(indices, axes, strict=True)))
        input_terms = [(index, axis.input_stride) for index, axis in zip(indices, axes, strict=True)]
        weights = [code.declare(load_weights(vector, term), prefix="w") for vector in range(height)]
        for position in range(width):
            value = code.declare(f"splat({inputs}[{format_offset(*input_terms, (position, position_stride))}])")
            for vector in range(height):
                code.emit(f"{accumulators[vector][position][split]} += {weights[vector]} * {value};")

    def emit_loops(outer_indices: list[Index]) -> None:
        if len(outer_indices) < len(axes) - 1:
            with code.open_loop("k", 0, axes[len(outer_indices)].length) as index:
                emit_loops([*outer_indices, index])
            return
        iteration_count, remainder = divmod(inner_length, split_count)
        max_unroll = max(1, _MAX_UNROLLED_PRODUCTS // (height * width * split_count))
        unroll = max(factor for factor in range(1, max_unroll + 1) if iteration_count % factor == 0)
        with code.open_loop("k", 0, inner_length - remainder, split_count, unroll) as index:
            for split in range(split_count):
                emit_term(split, [*outer_indices, shift_index(index, split)])
        for split in range(remainder):
            emit_term(split, [*outer_indices, inner_length - remainder + split])

    emit_loops([])
    return [
        [splits[0] if split_count == 1 else code.declare(format_reduction_tree("sum", splits)) for splits in row]
        for row in accumulators
    ]


def emit_pointwise_kernel(code: CodeWriter, kernel: Kernel[Pointwise], layout: Layout) -> None:
    for step in map(layout.resolve_step, kernel.steps):
        _emit_channel_loops(code, step, kernel.padded_targets, step.column_count, lambda *_: "")


def emit_pooling_kernel(code: CodeWriter, kernel: Kernel[Pooling], layout: Layout) -> None:
    step = layout.resolve_step(kernel.step)

    def emit_value(row: Index, lane_count: int, y: Index, x: Index) -> str:
        total = code.declare(f"splat({REDUCTION_IDENTITIES[step.reduction]})", prefix="sum")
        with _open_window_loops(code, step, 1, y, x) as (_, column, _):
            value = code.declare(slice_column(code, row, column, lane_count).load(step.source))
            code.emit(f"{total} = {format_reduction(step.reduction, value, total)};")
        return total

    _emit_channel_loops(code, step, kernel.padded_targets, step.width_axis.output_size, emit_value)


def emit_grouped_convolution_kernel(code: CodeWriter, kernel: Kernel[GroupedConvolution], layout: Layout) -> None:
    step, weights = layout.resolve_step(kernel.step), layout.get_constant_values(kernel.step.weights)
    assert weights is not None
    packed_weights = View(IN_WEIGHTS, layout.constants.add(weights.T), step.row_count, step.depth, 1, step.row_count)

    def emit_value(row: Index, lane_count: int, y: Index, x: Index) -> str:
        total = code.declare("splat(0.0f)", prefix="sum")
        with _open_window_loops(code, step, step.input_channels, y, x) as (channel, column, term):
            if step.input_channels == step.rows_per_group == 1:
                value = code.declare(slice_column(code, row, column, lane_count).load(step.source))
            else:
                value = code.declare("splat(0.0f)")
                with code.open_loop("lane", 0, lane_count, unroll=lane_count) as lane:
                    source_row = f"({row} + {lane}) / {step.rows_per_group} * {step.input_channels} + {channel}"
                    code.emit(f"lane({value}, {lane}) = *({format_address(step.source, source_row, column)});")
            code.emit(f"{total} += {value} * {slice_column(code, row, term, lane_count).load(packed_weights)};")
        return total

    _emit_channel_loops(code, step, kernel.padded_targets, step.width_axis.output_size, emit_value)


def _emit_channel_loops(
    code: CodeWriter,
    step: Step,
    padded_targets: set[View],
    image_width: int,
    emit_value: Callable[[Index, int, Index, Index], str],
) -> None:
    """Emit `step` one vector of rows at a time. `emit_value(row, lane_count, y, x)` returns a position's variable."""
    for row, lane_count in code.iter_tiles("row", step.row_count, code.lanes):
        emitter = EpilogueEmitter(code, step, padded_targets, row, lane_count)
        for tile in iter_column_tiles(code, step.column_count, image_width, get_pool_multiple(step)):
            values = [emit_value(row, lane_count, tile.y, shift_index(tile.x, index)) for index in range(tile.width)]
            emitter.emit_tile(0, tile.first_column, values)
        emitter.store_row_reductions()


@contextmanager
def _open_window_loops(
    code: CodeWriter, step: SlidingWindow, channel_count: int, y: Index, x: Index
) -> Iterator[tuple[Index, str, str]]:
    """Loop over the window at (`y`, `x`), skipping padding. Yield (channel, input column, weight index)."""
    height_axis, width_axis = step.height_axis, step.width_axis
    with (
        code.open_loop("channel", 0, channel_count) as channel,
        code.open_loop("tap_y", 0, height_axis.kernel_size) as tap_y,
        code.open_loop("tap_x", 0, width_axis.kernel_size, unroll=4) as tap_x,
    ):
        positions, bounds_checks = [], []
        for axis, output, tap in ((height_axis, y, tap_y), (width_axis, x, tap_x)):
            offset = format_offset((output, axis.stride), (tap, axis.dilation), (-axis.pad_before, 1))
            positions.append(position := code.declare(offset, "ptrdiff_t", "position"))
            if axis.is_padded:
                bounds_checks.append(f"{position} >= 0 && {position} < {axis.input_size}")
        column = format_offset((positions[0], width_axis.input_size), (positions[1], 1))
        tap_count = height_axis.kernel_size * width_axis.kernel_size
        with code.open_block(f"if ({' && '.join(bounds_checks) or 1})"):
            yield channel, column, format_offset((channel, tap_count), (tap_y, width_axis.kernel_size), (tap_x, 1))
