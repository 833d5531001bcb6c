"""The Triton kernel. It is compiled once per launch, with every shape and offset as a constant; see `schedule.py`.

A tile is a few rows and columns of a step's matrix. `rows` and `columns` are its indices, which may be out of bounds.
"""

import triton
import triton.language as tl

from edgediag.compiler.steps import GroupedConvolution, MatMul, Pointwise, Pooling, Step, ZScore


@triton.constexpr_function
def get_tile_function(step: Step) -> object:
    """Return the function of (memories, rows, columns, mask, JOB, STEP) that computes a tile of the step's values.

    The table is inside this function because Triton's cache key covers only the functions that a kernel's source names.
    """
    tile_functions = {
        Pointwise: _compute_zeros,
        ZScore: _compute_zscores,
        MatMul: _compute_matmul,
        GroupedConvolution: _compute_grouped_convolution,
        Pooling: _compute_pooling,
    }
    return tile_functions[step.__class__]


@triton.constexpr_function
def _as_constexpr(value: object) -> object:
    """Triton 3.6 passes a constant's attribute on to a function only if it is marked as a constant again."""
    return value


@triton.jit
def run_launch(tensors: tl.tensor, constants: tl.tensor, scratch: tl.tensor, LAUNCH: tl.constexpr) -> None:
    memories = (tensors, constants, scratch)
    for index in tl.static_range(len(LAUNCH.jobs)):
        _run_job(memories, _as_constexpr(LAUNCH.jobs[index]), LAUNCH.block_count)


@triton.jit
def _run_job(memories: tl.tuple, JOB: tl.constexpr, BLOCK_COUNT: tl.constexpr) -> None:
    if BLOCK_COUNT == 1:
        if JOB.has_barrier:
            tl.debug_barrier()  # despite its name a plain barrier, after which a block sees its own stores
        for tile in range(JOB.tile_count):
            _run_tile(memories, tile, JOB, _as_constexpr(JOB.step))
    else:
        block_tile = tl.program_id(0) - JOB.first_block
        if (block_tile >= 0) & (block_tile < JOB.tile_count):
            _run_tile(memories, block_tile, JOB, _as_constexpr(JOB.step))


@triton.jit
def _run_tile(memories: tl.tuple, tile: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr) -> None:
    rows = (tile // JOB.tiles_per_row * JOB.tile_rows + tl.arange(0, JOB.tile_rows))[:, None]
    first_column = tile % JOB.tiles_per_row * JOB.tile_columns
    columns = (first_column + tl.arange(0, JOB.tile_columns))[None, :]
    mask = (rows < STEP.row_count) & (columns < STEP.column_count)
    values = get_tile_function(STEP)(memories, rows, columns, mask, JOB, STEP)
    for index in tl.static_range(len(STEP.epilogues)):
        _run_epilogue(memories, values, rows, first_column, JOB, STEP, _as_constexpr(STEP.epilogues[index]))


@triton.jit
def _run_epilogue(
    memories: tl.tuple,
    x: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    JOB: tl.constexpr,
    STEP: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    columns = (first_column + tl.arange(0, JOB.tile_columns))[None, :]
    x = _evaluate(memories, x, rows, columns, STEP, _as_constexpr(EPILOGUE.expression))
    if EPILOGUE.pool_width > 1:
        x = tl.reshape(x, (JOB.tile_rows, JOB.tile_columns // EPILOGUE.pool_width, EPILOGUE.pool_width))
        columns = (first_column // EPILOGUE.pool_width + tl.arange(0, JOB.tile_columns // EPILOGUE.pool_width))[None, :]
        x = _reduce(x, 2, _as_constexpr(EPILOGUE.pool_reduction))
        x = _evaluate(memories, x, rows, columns, STEP, _as_constexpr(EPILOGUE.pooled_expression))
    column_mask = columns < STEP.column_count // EPILOGUE.pool_width
    if EPILOGUE.row_reduction is not None:
        x = tl.where(column_mask, x, _get_identity(EPILOGUE.row_reduction))
        x = _reduce(x, 1, _as_constexpr(EPILOGUE.row_reduction))[:, None]
        pointers = _get_pointers(memories, _as_constexpr(EPILOGUE.target), rows, 0)
        tl.store(pointers, x * EPILOGUE.factor, rows < STEP.row_count)
    else:
        pointers = _get_pointers(memories, _as_constexpr(EPILOGUE.target), rows, columns)
        tl.store(pointers, x, (rows < STEP.row_count) & column_mask)


@triton.jit
def _get_pointers(memories: tl.tuple, VIEW: tl.constexpr, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return memories[VIEW.buffer] + (VIEW.offset + rows * VIEW.row_stride + columns * VIEW.column_stride)


@triton.jit
def _compute_zeros(
    memories: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    return tl.full(mask.shape, 0.0, tl.float32)


@triton.jit
def _compute_zscores(
    memories: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The tile holds full rows. Subtracting the first sample makes the variance of a constant signal exactly zero."""
    x = tl.load(_get_pointers(memories, _as_constexpr(STEP.source), rows, columns), mask, 0.0)
    first_samples = tl.load(_get_pointers(memories, _as_constexpr(STEP.source), rows, 0), rows < STEP.row_count, 0.0)
    x = tl.where(mask, x - first_samples, 0.0)
    x = tl.where(mask, x - tl.sum(x, 1)[:, None] / STEP.column_count, 0.0)
    inverse_levels = tl.rsqrt(tl.sum(x * x, 1)[:, None] / STEP.column_count + STEP.epsilon)
    if STEP.inverse_levels is not None:
        pointers = _get_pointers(memories, _as_constexpr(STEP.inverse_levels), rows, 0)
        tl.store(pointers, inverse_levels, rows < STEP.row_count)
    return x * inverse_levels


@triton.jit
def _get_window_pointers(
    memories: tl.tuple, channels: tl.tensor, terms: tl.tensor, columns: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """Return the pointers to `terms` of the windows at `columns`, and a mask of those that are not padding."""
    taps = terms % (STEP.height_axis.kernel_size * STEP.width_axis.kernel_size)
    channels += terms // (STEP.height_axis.kernel_size * STEP.width_axis.kernel_size)
    if STEP.is_image:
        y = _to_input_position(
            columns // STEP.width_axis.output_size, taps // STEP.width_axis.kernel_size, _as_constexpr(STEP.height_axis)
        )
        x = _to_input_position(
            columns % STEP.width_axis.output_size, taps % STEP.width_axis.kernel_size, _as_constexpr(STEP.width_axis)
        )
        in_bounds = (y >= 0) & (y < STEP.height_axis.input_size) & (x >= 0) & (x < STEP.width_axis.input_size)
        x += y * STEP.width_axis.input_size
    else:
        x = _to_input_position(columns, taps, _as_constexpr(STEP.width_axis))
        in_bounds = (x >= 0) & (x < STEP.width_axis.input_size)
    return _get_pointers(memories, _as_constexpr(STEP.source), channels, x), in_bounds


@triton.jit
def _to_input_position(output_positions: tl.tensor, taps: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return output_positions * AXIS.stride + taps * AXIS.dilation - AXIS.pad_before


@triton.jit
def _compute_matmul(
    memories: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    total = tl.full((JOB.tile_rows, JOB.tile_columns), 0.0, tl.float32)
    for start in range(0, STEP.depth, JOB.tile_depth):
        terms = start + tl.arange(0, JOB.tile_depth)
        weight_mask = (rows < STEP.row_count) & (terms[None, :] < STEP.depth)
        weights = tl.load(_get_pointers(memories, _as_constexpr(STEP.weights), rows, terms[None, :]), weight_mask, 0.0)
        if JOB.tile_columns == 1:
            pointers, in_bounds = _get_window_pointers(memories, 0, terms[None, :], columns, STEP)
            total += tl.sum(weights * tl.load(pointers, in_bounds & (terms[None, :] < STEP.depth), 0.0), 1)[:, None]
        else:
            pointers, in_bounds = _get_window_pointers(memories, 0, terms[:, None], columns, STEP)
            inputs = tl.load(pointers, in_bounds & (terms[:, None] < STEP.depth), 0.0)
            # Three TF32 products keep about 21 bits, where one keeps 10. With "ieee" the kernel spills registers.
            total = tl.dot(weights, inputs, total, input_precision="tf32x3")
    return total


@triton.jit
def _compute_grouped_convolution(
    memories: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    total = tl.full(mask.shape, 0.0, tl.float32)
    for term in range(STEP.depth):
        first_channels = rows // STEP.rows_per_group * STEP.input_channels
        pointers, in_bounds = _get_window_pointers(memories, first_channels, term, columns, STEP)
        x = tl.load(pointers, mask & in_bounds, 0.0)
        total += x * tl.load(
            _get_pointers(memories, _as_constexpr(STEP.weights), rows, term), rows < STEP.row_count, 0.0
        )
    return total


@triton.jit
def _compute_pooling(
    memories: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, JOB: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    total = tl.full(mask.shape, _get_identity(STEP.reduction), tl.float32)
    for term in range(STEP.depth):
        pointers, in_bounds = _get_window_pointers(memories, rows, term, columns, STEP)
        x = tl.load(pointers, mask & in_bounds, _get_identity(STEP.reduction))
        if STEP.reduction == "max":
            total = tl.maximum(total, x)
        else:
            total += x
    return total


@triton.constexpr_function
def _get_identity(reduction: str) -> float:
    return {"max": float("-inf"), "min": float("inf")}.get(reduction, 0.0)


@triton.jit
def _reduce(x: tl.tensor, AXIS: tl.constexpr, REDUCTION: tl.constexpr) -> tl.tensor:
    if REDUCTION == "max":
        x = tl.max(x, AXIS)
    elif REDUCTION == "min":
        x = tl.min(x, AXIS)
    else:
        x = tl.sum(x, AXIS)
    return x


@triton.jit
def _evaluate(
    memories: tl.tuple, x: tl.tensor, rows: tl.tensor, columns: tl.tensor, STEP: tl.constexpr, EXPRESSION: tl.constexpr
) -> tl.tensor:
    """Return `EXPRESSION` for a tile whose step computed the values `x`. The recursion is unrolled at compile time."""
    if EXPRESSION.op == "value":
        y = x
    elif EXPRESSION.op == "constant":
        y = tl.full(x.shape, EXPRESSION.constant, tl.float32)
    elif EXPRESSION.op == "load":
        if EXPRESSION.view.column_stride == 0:  # a load of one column needs no exchange between threads
            pointers = _get_pointers(memories, _as_constexpr(EXPRESSION.view), rows, 0)
            y = tl.broadcast_to(tl.load(pointers, rows < STEP.row_count, 1.0), x.shape)
        else:
            mask = (rows < STEP.row_count) & (columns < STEP.column_count)
            y = tl.load(_get_pointers(memories, _as_constexpr(EXPRESSION.view), rows, columns), mask, 1.0)
    elif EXPRESSION.right is None:
        operand = _evaluate(memories, x, rows, columns, STEP, _as_constexpr(EXPRESSION.left))
        y = _apply_unary(operand, _as_constexpr(EXPRESSION.op))
    else:
        left = _evaluate(memories, x, rows, columns, STEP, _as_constexpr(EXPRESSION.left))
        right = _evaluate(memories, x, rows, columns, STEP, _as_constexpr(EXPRESSION.right))
        y = _apply_binary(left, right, _as_constexpr(EXPRESSION.op))
    return y


@triton.jit
def _apply_binary(x: tl.tensor, y: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "Add":
        x += y
    elif OP == "Sub":
        x -= y
    elif OP == "Mul":
        x *= y
    elif OP == "Div":
        x /= y
    elif OP == "Max":
        x = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif OP == "Min":
        x = tl.minimum(x, y, tl.PropagateNan.ALL)
    elif OP == "PRelu":
        x = tl.where(x < 0, x * y, x)
    else:
        tl.static_assert(OP == "Elu")
        x = tl.where(x < 0, (tl.exp(x) - 1) * y, x)
    return x


@triton.jit
def _apply_unary(x: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "Abs":
        x = tl.abs(x)
    elif OP == "Sign":
        x = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))
    elif OP == "Exp":
        x = tl.exp(x)
    elif OP == "Erf":
        x = tl.erf(x)
    elif OP == "Log":
        x = tl.log(x)
    else:
        tl.static_assert(OP == "Sqrt")
        x = tl.sqrt(x)
    return x
