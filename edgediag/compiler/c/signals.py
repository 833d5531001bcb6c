"""Kernels whose lanes are adjacent samples: the z-score, and pointwise steps and reductions along long rows."""

from collections.abc import Iterator

from edgediag.compiler.c.code import (
    REDUCTION_IDENTITIES,
    CodeWriter,
    Index,
    VectorSlice,
    format_float,
    format_reduction,
    format_reduction_tree,
    shift_index,
    slice_column,
    slice_row,
)
from edgediag.compiler.c.layout import IN_INT16_SCRATCH, Kernel, Layout
from edgediag.compiler.steps import VALUE, Pointwise, Reduction, ZScore

_UNROLL = 4
_SHORT_ROW_LENGTH = 16


def _iter_row_vectors(
    code: CodeWriter, row: Index, lengths: list[int], accumulator_count: int
) -> Iterator[tuple[int, int, VectorSlice]]:
    """Emit one pass over `row` for steps of `lengths` columns. Yield (step index, accumulator index, vector).

    Successive vectors use the accumulators in rotation, so that an addition need not wait for the previous one.
    """
    lanes = code.lanes
    unroll = accumulator_count if lanes > 1 else _UNROLL  # on a scalar unit, the loop overhead is significant
    shared_length = min(lengths) - min(lengths) % (unroll * lanes)
    if shared_length:
        with code.open_loop("x", 0, shared_length, unroll * lanes) as column:
            for vector_index in range(unroll):
                vector = slice_row(code, row, shift_index(column, vector_index * lanes), lanes)
                for step_index in range(len(lengths)):
                    yield step_index, vector_index % accumulator_count, vector
    for step_index, length in enumerate(lengths):
        full_length = length - length % lanes
        if full_length > shared_length:
            with code.open_loop("x", shared_length, full_length, lanes) as column:
                yield step_index, 0, slice_row(code, row, column, lanes)
        if length > full_length:
            yield step_index, accumulator_count - 1, slice_row(code, row, full_length, length - full_length)


def _mask_unused_lanes(code: CodeWriter, vector: VectorSlice, value: str, reduction: Reduction) -> str:
    """Return `value` with the identity of `reduction` in the lanes that a partial `vector` does not use."""
    if vector.lane_count == code.lanes:
        return value
    return code.declare(f"mask_lanes({vector.lane_count}, {value}, {REDUCTION_IDENTITIES[reduction]})")


def emit_pointwise_kernel(code: CodeWriter, kernel: Kernel[Pointwise], layout: Layout) -> None:
    """Emit the kernel's steps in one pass over each row. A reduction stores no intermediate values."""
    steps = [layout.resolve_step(step) for step in kernel.steps]
    epilogues, row_count = [step.epilogues[0] for step in steps], steps[0].row_count
    is_short = steps[0].column_count <= max(_UNROLL * code.lanes, _SHORT_ROW_LENGTH) and row_count >= max(code.lanes, 2)
    if is_short and len(steps) == 1 and epilogues[0].row_reduction == "sum":
        _emit_short_row_sums(code, steps[0])
        return
    accumulator_count = max(1, min(_UNROLL, code.unit.latency // len(steps)))
    with code.open_loop("row", 0, row_count) as row:
        accumulators = {
            index: [
                code.declare(f"splat({REDUCTION_IDENTITIES[epilogue.row_reduction]})", prefix="total")
                for _ in range(accumulator_count)
            ]
            for index, epilogue in enumerate(epilogues)
            if epilogue.row_reduction
        }
        lengths = [step.column_count for step in steps]
        for index, accumulator_index, vector in _iter_row_vectors(code, row, lengths, accumulator_count):
            epilogue = epilogues[index]
            value = vector.evaluate(epilogue.expression)
            if reduction := epilogue.row_reduction:
                value, total = (
                    _mask_unused_lanes(code, vector, value, reduction),
                    accumulators[index][accumulator_index],
                )
                code.emit(f"{total} = {format_reduction(reduction, value, total)};")
            elif epilogue.target:
                vector.store(epilogue.target, value)
        for index, epilogue in enumerate(epilogues):
            if (reduction := epilogue.row_reduction) and epilogue.target:
                total = f"reduce_{reduction}({format_reduction_tree(reduction, accumulators[index])})"
                code.store_scalar(epilogue.target, row, 0, f"{total} * {format_float(epilogue.factor)}")


def _emit_short_row_sums(code: CodeWriter, step: Pointwise) -> None:
    """Sum as many rows at once as there are lanes, since a horizontal sum per row costs more than a short row."""
    (epilogue,) = step.epilogues
    assert epilogue.target

    def emit_partial_sums(row: Index) -> str:
        starts = range(0, step.column_count, code.lanes)
        vectors = (slice_row(code, row, start, min(code.lanes, step.column_count - start)) for start in starts)
        values = [_mask_unused_lanes(code, vector, vector.evaluate(epilogue.expression), "sum") for vector in vectors]
        return code.declare(format_reduction_tree("sum", values))

    for first_row, row_count in code.iter_tiles("row", step.row_count, code.lanes):
        sums = [emit_partial_sums(shift_index(first_row, index)) for index in range(row_count)]
        sums += ["splat(0.0f)"] * (code.lanes - row_count)
        distance = 1
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [
                code.declare(f"interleave_even{distance}({x}, {y}) + interleave_odd{distance}({x}, {y})")
                for x, y in pairs
            ]
            distance *= 2
        value = f"{sums[0]} * {format_float(epilogue.factor)}"
        slice_column(code, first_row, 0, row_count).store(epilogue.target, value)


def emit_zscore_kernel(code: CodeWriter, kernel: Kernel[ZScore], layout: Layout) -> None:
    """Emit one pass for the mean and the variance, and one per output.

    A pivot near the mean is subtracted first. So a large offset causes no cancellation in the variance, and the
    variance of a constant signal is exactly zero.
    """
    step = layout.resolve_step(kernel.step)
    source, length, accumulator_count = step.source, step.column_count, min(_UNROLL, code.unit.latency // 2)
    with code.open_loop("row", 0, step.row_count) as row:
        pivot_terms = [f"{code.load_scalar(source, row, length * eighths // 8)} * 0.25f" for eighths in (0, 2, 5, 7)]
        pivot = code.declare(f"splat({format_reduction_tree('sum', pivot_terms)})", prefix="pivot")
        sums = [code.declare("splat(0.0f)", prefix="sum") for _ in range(accumulator_count)]
        squares = [code.declare("splat(0.0f)", prefix="squares") for _ in range(accumulator_count)]
        for _, index, vector in _iter_row_vectors(code, row, [length], accumulator_count):
            value = _mask_unused_lanes(code, vector, code.declare(f"{vector.load(source)} - {pivot}"), "sum")
            code.emit(f"{sums[index]} += {value};")
            code.emit(f"{squares[index]} += {value} * {value};")
        mean, mean_square = (
            code.declare(
                f"reduce_sum({format_reduction_tree('sum', totals)}) * {format_float(1 / length)}", "float", "mean"
            )
            for totals in (sums, squares)
        )
        variance = f"vmax(splat({mean_square} - {mean} * {mean}), splat(0.0f)) + {format_float(step.epsilon)}"
        inverse_level = code.declare(f"1.0f / vsqrt({variance})", prefix="inverse_level")
        if step.inverse_levels:
            code.store_scalar(step.inverse_levels, row, 0, f"lane({inverse_level}, 0)")
        for epilogue in step.epilogues:
            assert epilogue.target
            expression = epilogue.expression
            if epilogue.target.buffer == IN_INT16_SCRATCH:  # the expression is a gain, and the rounding is coarse
                gain = slice_row(code, row, 0, 1).evaluate(expression, inverse_level)
                template, expression = f"(%s - {code.declare(f'{pivot} + {mean}')}) * {gain}", VALUE
            else:
                shift = code.declare(f"{inverse_level} * {mean}", prefix="shift")
                template = f"(%s - {pivot}) * {inverse_level} - {shift}"
            for _, _, vector in _iter_row_vectors(code, row, [length], _UNROLL):
                vector.store(epilogue.target, vector.evaluate(expression, code.declare(template % vector.load(source))))
