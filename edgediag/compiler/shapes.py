"""Lowerings of the ONNX operators that only move values. Most return another view of a buffer, and need no step."""

import math

import numpy as np

from edgediag.compiler.operation import Lowering, Operation
from edgediag.compiler.program import LazyTensor, Shape, make_pointwise_tensor, to_matrix_shape
from edgediag.compiler.steps import View

_MAX_TRANSPOSE_COPIES = 32  # each is a step


def _lower_reshape(operation: Operation) -> LazyTensor | View:
    program, name, shape = operation.program, operation.input_name, operation.output_matrix_shape
    operation.require(math.prod(operation.input_shape) == math.prod(shape), "to another size")
    if to_matrix_shape(operation.input_shape) == shape:
        return program.stored_views[name] if name in program.stored_views else program.lazy_tensors[name]
    return program.reshape(operation.materialize_input(), *shape)


def _lower_transpose(operation: Operation) -> View:
    program, shape, source = operation.program, operation.input_shape, operation.materialize_input()
    # The length and the input stride of each output axis. Axes that are also adjacent in the input are merged.
    axes: list[tuple[int, int]] = []
    for axis in (axis for axis in operation.get_attribute("perm", range(len(shape))[::-1]) if shape[axis] > 1):
        length, stride = shape[axis], math.prod(shape[axis + 1 :])
        if axes and axes[-1][1] == length * stride:
            length *= axes.pop()[0]
        axes.append((length, stride))
    lengths = [length for length, _ in axes]
    if len(axes) <= 2:
        source = program.reshape(source, *lengths[::-1]).transpose() if len(axes) == 2 else source
        return program.reshape(source, *operation.output_matrix_shape)

    # A matrix of the longest axis and the last axis is copied for each index of the other axes.
    source = program.reshape(source, 1, math.prod(shape))
    output = program.allocate_row_major(*operation.output_matrix_shape)
    row_axis, column_axis = int(np.argmax(lengths[:-1])), len(axes) - 1
    copy_counts = [1 if axis in (row_axis, column_axis) else length for axis, length in enumerate(lengths)]
    operation.require(math.prod(copy_counts) <= _MAX_TRANSPOSE_COPIES, "of these axes")

    def select_matrix(view: View, strides: list[int], index: tuple[int, ...]) -> View:
        offset = view.offset + int(np.dot(index, strides))
        return View(
            view.buffer, offset, lengths[row_axis], lengths[column_axis], strides[row_axis], strides[column_axis]
        )

    source_strides = [stride for _, stride in axes]
    output_strides = [math.prod(lengths[axis + 1 :]) for axis in range(len(axes))]
    for index in np.ndindex(*copy_counts):
        program.copy(select_matrix(source, source_strides, index), select_matrix(output, output_strides, index))
    return output


def _find_matrix_axis(shape: Shape, axis: int) -> int | None:
    """Return 0 if the tensor's `axis` is its matrix's rows, 1 if it is all of the columns, and otherwise None."""
    row_axis = int(shape[0] == 1)
    if axis == row_axis:
        return 0
    return 1 if axis > row_axis and shape[axis] == to_matrix_shape(shape)[1] else None


def _lower_slice(operation: Operation) -> LazyTensor | View:
    """Push the slice down into the input expression's loads, so that a difference of neighbors is never stored."""
    program, shape, output_shape = operation.program, operation.input_shape, operation.output_matrix_shape
    start, stop, axis, step = operation.get_constant_inputs(4)
    parameters = start, stop, axis, np.array(1) if step is None else step
    operation.require(all(parameter is not None and parameter.size == 1 for parameter in parameters), "in this form")
    start, stop, axis, step = (parameter.item() for parameter in parameters)
    operation.require(step > 0, "in reverse")
    axis %= len(shape)
    matrix_axis, indices = _find_matrix_axis(shape, axis), range(shape[axis])[start:stop:step]
    if matrix_axis is None or (shape[0] == 1) != (operation.output_shape[0] == 1):
        outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        operation.require(step == 1 or inner_size == 1, "with a step, along this axis")
        source = program.reshape(operation.materialize_input(), outer_size, shape[axis] * inner_size)
        columns = range(indices.start * inner_size, indices.stop * inner_size, step)
        return program.reshape(source.slice_columns(columns), *output_shape)

    def slice_view(view: View) -> View:
        return view.slice_axis(matrix_axis, indices) if view.shape[matrix_axis] > 1 else view

    expression = program.get_standalone_expression(operation.input_name).map_views(slice_view)
    if expression.view and expression.view.shape == output_shape:
        return expression.view
    return make_pointwise_tensor(expression, *output_shape)


def _lower_concat(operation: Operation) -> View:
    """Store each input directly in its slice of the output, if that slice is a range of rows or of columns."""
    program, shape = operation.program, operation.output_shape
    axis = operation.get_attribute("axis") % len(shape)
    matrix_axis, outer_size = _find_matrix_axis(shape, axis) if axis else None, math.prod(shape[:axis])
    if matrix_axis is None:
        output = program.allocate_row_major(outer_size, math.prod(shape[axis:]))
    else:
        output = program.allocate(*operation.output_matrix_shape)
    start = 0
    for name in operation.node.inputs:
        if matrix_axis is None:
            size = math.prod(program.shapes[name][axis:])
            source = program.reshape(program.materialize(name), outer_size, size)
            program.copy(source, output.slice_columns(range(start, start + size)))
        else:
            size = program.shapes[name][axis]
            program.store_named(name, output.slice_axis(matrix_axis, range(start, start + size)))
        start += size
    return program.reshape(output, *operation.output_matrix_shape)


SHAPE_LOWERINGS: dict[str, Lowering] = {
    "Transpose": _lower_transpose,
    "Slice": _lower_slice,
    "Concat": _lower_concat,
    **dict.fromkeys(("Reshape", "Flatten", "Identity", "Squeeze", "Unsqueeze"), _lower_reshape),
}
