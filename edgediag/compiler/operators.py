"""The table of supported ONNX operators. Each is lowered to steps, or fused into the step that produces its input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgediag.compiler.operation import Lowering, Operation
from edgediag.compiler.pointwise import POINTWISE_LOWERINGS
from edgediag.compiler.program import (
    LazyTensor,
    Program,
    StepBuilder,
    make_pointwise_tensor,
    make_step_tensor,
    to_matrix_shape,
)
from edgediag.compiler.sequences import SEQUENCE_LOWERINGS
from edgediag.compiler.shapes import SHAPE_LOWERINGS
from edgediag.compiler.steps import (
    VALUE,
    Epilogue,
    Expression,
    GroupedConvolution,
    MatMul,
    MelSpectrogram,
    Pooling,
    PowerSpectrum,
    Reduction,
    View,
    WindowAxis,
    ZScore,
    load,
    make_constant,
)
from edgediag.spec.model import INVERSE_LEVELS, SAMPLES

_MAX_COPIED_PADDING = 32  # columns of reflect, edge or wrap padding; each is a step
# An average pooling with wide windows and few rows is lowered to one reduction per row.
_MIN_BLOCK_MEAN_WIDTH, _MAX_BLOCK_MEAN_ROWS = 16, 8


def _lower_layer_norm(operation: Operation) -> None:
    """Schedule a z-score even if only its inverse levels are read. Its values are stored once, with nothing fused."""
    program, outputs, shape = operation.program, operation.node.outputs, operation.output_shape
    row_count, column_count = operation.output_matrix_shape
    axis, (scale, bias) = operation.get_attribute("axis", -1) % len(shape), operation.get_constant_inputs(2)
    operation.require(axis >= 2 and to_matrix_shape(shape[axis - 2 :])[1] == column_count, "over these axes")
    operation.require(outputs[1:] in ([], ["", INVERSE_LEVELS]), "with these outputs")
    reads_samples = operation.input_name == SAMPLES
    source = program.lazy_tensors[SAMPLES].expression.view if reads_samples else operation.materialize_input()
    assert source
    inverse_levels = program.allocate(row_count, 1, INVERSE_LEVELS) if outputs[1:] else None
    epsilon = operation.get_attribute("epsilon", 1e-5)
    builder = StepBuilder(ZScore(row_count, column_count, source, epsilon, inverse_levels))
    expression = Expression("Mul", VALUE, program.make_constant_operand(scale, shape))
    if bias is not None:
        expression = Expression("Add", expression, program.make_constant_operand(bias, shape))
    program.schedule(builder)
    if program.is_read(outputs[0]):
        zscores = LazyTensor(builder, Epilogue(expression), row_count, column_count)
        program.stored_views[outputs[0]] = program.store(zscores)
    if inverse_levels:
        program.stored_views[INVERSE_LEVELS] = inverse_levels


def _lower_power_spectrum(operation: Operation) -> View:
    first_size, second_size = operation.input_shape[2:]
    step = PowerSpectrum(*operation.output_matrix_shape, operation.materialize_input(), first_size, second_size)
    scaled = Expression("Mul", VALUE, make_constant(operation.get_attribute("gain")))
    return operation.program.store(make_step_tensor(step).with_expression(scaled))


def _lower_mel_spectrogram(operation: Operation) -> View:
    program, taper, filters = operation.program, operation.get_attribute("taper"), operation.get_attribute("filters")
    (channel_count, length), frame_count = to_matrix_shape(operation.input_shape), operation.output_shape[-1]
    hop, padding = operation.get_attribute("hop"), operation.get_attribute("pad")
    step = MelSpectrogram(
        channel_count,
        len(filters) * frame_count,
        operation.materialize_input(),
        filters=program.allocate_constant(filters),
        taper=program.allocate_constant(taper[None]),
        frame_axis=WindowAxis(length, frame_count, len(taper), hop, padding),
        pads_by_reflection=operation.get_attribute("reflects"),
    )
    return program.reshape(program.store(make_step_tensor(step)), *operation.output_matrix_shape)


def _lower_instance_norm(operation: Operation) -> View:
    (scale, bias), source = operation.get_constant_inputs(2), operation.materialize_input()
    zscores = make_step_tensor(ZScore(*source.shape, source, operation.get_attribute("epsilon", 1e-5)))
    scaled = operation.apply_per_channel("Mul", zscores, scale)
    return operation.program.store(operation.apply_per_channel("Add", scaled, bias))


def _get_window_axes(
    operation: Operation, kernel_shape: Sequence[int], pads: Sequence[int] | None = None
) -> tuple[WindowAxis, WindowAxis]:
    """Return the height and width axes of a sliding window. `pads` defaults to the node's attribute."""
    input_sizes, rank = operation.input_shape[2:], len(kernel_shape)
    has_explicit_pads = operation.get_attribute("auto_pad", "NOTSET") == "NOTSET"
    operation.require(len(input_sizes) == rank <= 2 and has_explicit_pads, "in this form")
    strides, dilations = (operation.get_attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = pads or operation.get_attribute("pads", [0] * rank)
    operation.require(min(pads) >= 0, "with negative padding")
    axes = map(WindowAxis, input_sizes, operation.output_shape[2:], kernel_shape, strides, pads, dilations)
    *_, height_axis, width_axis = WindowAxis(), *axes
    return height_axis, width_axis


def _lower_conv(operation: Operation) -> LazyTensor:
    (kernel, bias), group_count = operation.get_constant_inputs(2), operation.get_attribute("group", 1)
    output_channels, input_channels, *kernel_shape = kernel.shape
    fits_input = input_channels * group_count == operation.input_shape[1] and output_channels % group_count == 0
    operation.require(fits_input, "whose weights do not fit its input")
    source = operation.materialize_input()
    weights = operation.program.allocate_constant(kernel.reshape(output_channels, -1))
    fields = *operation.output_matrix_shape, source, *_get_window_axes(operation, kernel_shape), weights, input_channels
    step = MatMul(*fields) if group_count == 1 else GroupedConvolution(*fields, output_channels // group_count)
    return operation.apply_per_channel("Add", make_step_tensor(step), bias)


def _lower_pool(operation: Operation) -> LazyTensor | View:
    program, (row_count, column_count) = operation.program, operation.output_matrix_shape
    height_axis, width_axis = axes = _get_window_axes(operation, operation.get_attribute("kernel_shape"))
    reduction: Reduction = "max" if operation.node.op == "MaxPool" else "sum"
    operation.require(len(operation.node.outputs) == 1, "with indices")
    length, width = width_axis.input_size, width_axis.kernel_size
    has_adjacent_windows = axes == (WindowAxis(), WindowAxis(length, length // width, width, width))
    if has_adjacent_windows and width in program.capabilities.fused_pool_widths:
        tensor = program.get_fusable_tensor(operation.input_name)
        if tensor.producer and not tensor.is_pooled:
            pooled = Expression("Mul", VALUE, make_constant(1 / width)) if reduction == "sum" else VALUE
            epilogue = replace(tensor.epilogue, pool_width=width, pool_reduction=reduction, pooled_expression=pooled)
            return tensor.with_epilogue(epilogue)
    source = operation.materialize_input()
    has_few_wide_blocks = width >= _MIN_BLOCK_MEAN_WIDTH and row_count <= _MAX_BLOCK_MEAN_ROWS
    if has_adjacent_windows and reduction == "sum" and has_few_wide_blocks:
        return _store_block_means(program, source, width)
    tensor = make_step_tensor(Pooling(row_count, column_count, source, height_axis, width_axis, reduction))
    if reduction == "max":
        return tensor
    includes_padding = operation.get_attribute("count_include_pad", 0)
    counts = np.outer(*(_count_window_values(axis, includes_padding) for axis in axes))
    factors = program.make_constant_operand(1 / counts.reshape(operation.output_shape[2:]), operation.output_shape)
    return tensor.with_expression(Expression("Mul", VALUE, factors))


def _store_block_means(program: Program, source: View, width: int) -> View:
    """Average blocks of `width` columns. A row's blocks form a matrix, so even a few rows fill a vector's lanes."""
    means = program.allocate(source.row_count, source.column_count // width)
    for row in range(source.row_count):
        offset, stride = source.offset + row * source.row_stride, source.column_stride
        blocks = View(source.buffer, offset, means.column_count, width, width * stride, stride)
        block_means = _make_row_reduction(load(blocks), blocks.shape, "sum", 1 / width)
        program.store(block_means, means.slice_rows(range(row, row + 1)).transpose())
    return means


def _count_window_values(axis: WindowAxis, includes_padding: bool) -> Any:
    """Return the number of values in each window along `axis`. The exporter pads both ends equally."""
    starts, margin = np.arange(axis.output_size) * axis.stride - axis.pad_before, axis.pad_before * includes_padding
    return np.minimum(starts + axis.kernel_size, axis.input_size + margin) - np.maximum(starts, -margin)


def _move_axes_to_columns(operation: Operation, view: View, axes: Sequence[int]) -> View:
    """Return `view`, which has the input's shape, as a matrix whose columns span `axes`, the first or the last axes."""
    shape = operation.input_shape
    positive_axes = {axis % len(shape) for axis in axes}
    is_selected = [axis in positive_axes for axis, size in enumerate(shape) if size > 1]
    operation.require(is_selected in (sorted(is_selected), sorted(is_selected, reverse=True)), "over these axes")
    column_count = math.prod(shape[axis] for axis in axes)
    row_count = math.prod(shape) // column_count
    if is_selected == sorted(is_selected):
        return operation.program.reshape(view, row_count, column_count)
    return operation.program.reshape(view, column_count, row_count).transpose()


def _make_row_reduction(
    expression: Expression, shape: tuple[int, int], reduction: Reduction, factor: float = 1.0
) -> LazyTensor:
    return LazyTensor(None, Epilogue(expression, row_reduction=reduction, factor=factor), *shape)


def _make_reduction_lowering(reduction: Reduction, is_mean: bool = False) -> Lowering:
    def lower(operation: Operation) -> LazyTensor | View:
        program, shape = operation.program, operation.input_shape
        row_count, column_count = to_matrix_shape(shape)
        (axes_input,) = operation.get_constant_inputs(1)
        default_axes = range(2 if operation.node.op.startswith("Global") else 0, len(shape))
        axes = operation.get_attribute("axes", default_axes) if axes_input is None else axes_input.tolist()
        keeps_channels = row_count == 1 or all(axis % len(shape) != 1 for axis in axes)
        if keeps_channels and operation.output_matrix_shape == (row_count, 1):
            tensor = program.get_fusable_tensor(operation.input_name)
            max_length = program.capabilities.max_fused_reduction_length
            if tensor.producer and max_length and tensor.column_count > max_length:
                tensor = program.load_tensor(operation.input_name)
            factor = 1 / column_count if is_mean else 1.0
            return tensor.with_epilogue(replace(tensor.epilogue, row_reduction=reduction, factor=factor))
        source = _move_axes_to_columns(operation, operation.materialize_input(), axes)
        factor = 1 / source.column_count if is_mean else 1.0
        reduced = program.store(_make_row_reduction(load(source), source.shape, reduction, factor))
        return program.reshape(reduced, *operation.output_matrix_shape)

    return lower


def _lower_softmax(operation: Operation) -> View:
    program, axes = operation.program, [operation.get_attribute("axis", -1)]
    source = _move_axes_to_columns(operation, operation.materialize_input(), axes)
    output = program.allocate_row_major(*operation.output_matrix_shape)
    maxima = program.store(_make_row_reduction(load(source), source.shape, "max"))
    exponentials = Expression("Exp", Expression("Sub", load(source), load(maxima)))
    sums = program.store(_make_row_reduction(exponentials, source.shape, "sum"))
    probabilities = make_pointwise_tensor(Expression("Div", exponentials, load(sums)), *source.shape)
    program.store(probabilities, _move_axes_to_columns(operation, output, axes))
    return output


def _pad_with_constant(operation: Operation, pads_before: Sequence[int], fill_value: Expression) -> View:
    """Pad the input's channels and positions with `fill_value`. `pads_before` has one count per axis."""
    program, source = operation.program, operation.materialize_input()
    is_sequence = source.column_count == operation.input_shape[-1] and len(pads_before) > 2
    operation.require(is_sequence, "of an image, in this form")
    output = program.allocate(*operation.output_matrix_shape)
    operation.require(output.column_count == operation.output_shape[-1], "of an image, in this form")
    rows = range(int(pads_before[1]), pads_before[1] + source.row_count)
    columns = range(int(pads_before[-1]), pads_before[-1] + source.column_count)
    inner_rows = output.slice_rows(rows)
    program.copy(source, inner_rows.slice_columns(columns))
    for axis, (view, interior) in enumerate([(output, rows), (inner_rows, columns)]):
        for margin in filter(None, (range(interior.start), range(interior.stop, output.shape[axis]))):
            target = view.slice_axis(axis, margin)
            program.store(make_pointwise_tensor(fill_value, *target.shape), target)
    return output


def _lower_pad(operation: Operation) -> LazyTensor | View:
    program, mode = operation.program, operation.get_attribute("mode", "constant")
    pads, fill_value, axes = operation.get_constant_inputs(3)
    pads_by_side = pads.reshape(2, -1)
    operation.require(axes is None and pads.min() >= 0 and not pads_by_side[:, 0].any(), "in this form")
    pads_channels = pads_by_side[:, 1].any()
    if mode == "constant" and (fill_value or pads_channels):
        return _pad_with_constant(operation, pads_by_side[0], make_constant(fill_value.item() if fill_value else 0))
    operation.require(not pads_channels, "of channels, other than by a constant")
    height_axis, width_axis = _get_window_axes(operation, [1] * (len(operation.output_shape) - 2), pads[2:].tolist())
    source = operation.materialize_input()
    if mode == "constant":
        return make_step_tensor(Pooling(*operation.output_matrix_shape, source, height_axis, width_axis, "sum"))
    output, length = program.allocate(*operation.output_matrix_shape), width_axis.input_size
    is_short = height_axis == WindowAxis() and 0 <= width_axis.output_size - length <= _MAX_COPIED_PADDING
    operation.require(mode in ("reflect", "edge", "wrap") and is_short, "in this form")
    interior = range(width_axis.pad_before, width_axis.pad_before + length)
    program.copy(source, output.slice_columns(interior))
    source_columns = np.pad(np.arange(length), (interior.start, width_axis.output_size - interior.stop), mode)
    for column, source_column in enumerate(source_columns):
        if column not in interior:
            target = output.slice_columns(range(column, column + 1))
            program.copy(source.slice_columns(range(source_column, source_column + 1)), target)
    return output


LOWERINGS: dict[str, Lowering] = {
    **POINTWISE_LOWERINGS,
    **SHAPE_LOWERINGS,
    **SEQUENCE_LOWERINGS,
    "LayerNormalization": _lower_layer_norm,
    "PowerSpectrum": _lower_power_spectrum,
    "MelSpectrogram": _lower_mel_spectrogram,
    "InstanceNormalization": _lower_instance_norm,
    "Softmax": _lower_softmax,
    "Conv": _lower_conv,
    "Pad": _lower_pad,
    "ReduceSum": _make_reduction_lowering("sum"),
    "ReduceMin": _make_reduction_lowering("min"),
    **dict.fromkeys(("MaxPool", "AveragePool"), _lower_pool),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _make_reduction_lowering("sum", is_mean=True)),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), _make_reduction_lowering("max")),
}
# The other operators need a batch axis of length 1, followed by the channel axis.
ANY_SHAPE_OPS = {*POINTWISE_LOWERINGS, *SHAPE_LOWERINGS, *SEQUENCE_LOWERINGS, "Softmax", "MelSpectrogram"}
ANY_SHAPE_OPS.remove("BatchNormalization")
