"""Row sums over int16 z-scores, from which the signal statistics are computed. See `int16.match_integer_sum_degree`."""

from itertools import pairwise

from edgediag.compiler.c.code import CodeWriter, Index, format_address, format_float
from edgediag.compiler.c.layout import INT16_LOAD_WIDTH, Kernel, Layout
from edgediag.compiler.int16 import Int16Sum
from edgediag.compiler.steps import View

_UNROLL = 16


def emit_sum_kernel(code: CodeWriter, kernel: Kernel[Int16Sum], layout: Layout) -> None:
    for step in map(layout.resolve_step, kernel.steps):
        (epilogue,) = step.epilogues
        views = sorted(set(epilogue.expression.loads), key=lambda view: view.offset)
        assert epilogue.target
        with code.open_loop("row", 0, step.row_count) as row:
            if len(views) > 1:
                total = _emit_squared_difference_sum(code, views, row, step.column_count)
            else:
                is_fourth_power = epilogue.expression.view is None
                total = _emit_power_sum(code, views[0], row, step.column_count, is_fourth_power)
            code.store_scalar(epilogue.target, row, 0, f"{total} * {format_float(epilogue.factor)}")


def _emit_power_sum(code: CodeWriter, view: View, row: Index, length: int, is_fourth_power: bool) -> str:
    """Sum the values in `row`, or their fourth powers, and return the sum as a float expression."""
    values = code.declare(format_address(view, row, 0), "const aliased_int16 *", "input")
    total = code.declare("0", "uint64_t" if is_fourth_power else "int32_t", "total")
    with code.open_loop("x", 0, length, unroll=_UNROLL // 2 if is_fourth_power else _UNROLL) as column:
        value = f"{values}[{column}]"
        square = code.declare(f"(uint32_t)({value} * {value})", "uint32_t")
        code.emit(f"{total} += (uint64_t){square} * {square};" if is_fourth_power else f"{total} += {value};")
    return f"uint64_to_float({total})" if is_fourth_power else f"(float){total}"


def _emit_squared_difference_sum(code: CodeWriter, views: list[View], row: Index, length: int) -> str:
    """Sum the squared first differences of two `views`, or the squared second differences of three adjacent ones.

    The norm of the z-scores keeps a first difference within 16 bits, and a sum of products of two within 32. A second
    difference may not fit, so its square is expanded into products of first differences.
    """
    pointers = [code.declare(format_address(view, row, 0), "const aliased_int16 *", "input") for view in views]
    totals = [code.declare("0", "int32_t", "total") for _ in views[1:]]  # products with the earliest difference
    vectorized_length = length - length % (4 * INT16_LOAD_WIDTH)

    def format_difference(view_index: int, column: Index) -> str:
        return f"({pointers[view_index + 1]}[{column}] - {pointers[view_index]}[{column}])"

    code.emit("UNROLL(4)")
    with code.open_block(f"for (ptrdiff_t k = 0; k < {vectorized_length}; k += PACK_SIZE)"):
        packs = []
        for pointer, view in zip(pointers, views, strict=True):
            load = "load_pack" if view.offset % 2 or view.row_stride % 2 else "load_aligned_pack"
            packs.append(code.declare(f"{load}({pointer} + k)", "int16_pack"))
        differences = [
            code.declare(f"subtract_packs({later}, {earlier})", "int16_pack") for earlier, later in pairwise(packs)
        ]
        for total, difference in zip(totals, differences, strict=True):
            code.emit(f"{total} = accumulate_dot({total}, {difference}, {differences[0]});")
    with code.open_block(f"for (ptrdiff_t k = {vectorized_length}; k < {length}; k++)"):
        for index, total in enumerate(totals):
            product = f"(uint32_t){format_difference(index, 'k')} * (uint32_t){format_difference(0, 'k')}"
            code.emit(f"{total} = (int32_t)((uint32_t){total} + {product});")
    if len(totals) == 1:
        return f"(float)(uint32_t){totals[0]}"
    first = code.declare(format_difference(0, 0), "int64_t")
    last = code.declare(format_difference(1, length - 1), "int64_t")
    doubled_sum = f"2 * ((int64_t){totals[0]} - {totals[1]})"
    return f"uint64_to_float((uint64_t)({doubled_sum} - {first} * {first} + {last} * {last}))"
