"""Lowerings of linear layers, of products of two computed tensors, and of recurrent layers."""

import math
from functools import partial
from typing import Any

import numpy as np

from edgediag.compiler.memory import round_up
from edgediag.compiler.operation import Lowering, Operation
from edgediag.compiler.program import LazyTensor, Program, make_step_tensor, to_matrix_shape
from edgediag.compiler.steps import Expression, Gru, Lstm, MatMul, Recurrence, View, WindowAxis, load

_MAX_BATCH_MATRICES = 16  # such as the heads of an attention layer; each is a step
_GATE_ALIGNMENT = 16  # floats in the widest vector


def _make_matmul(weights: View, source: View) -> LazyTensor:
    """Return the product of `weights` (rows, depth) and `source` (depth, columns)."""
    depth, column_count = source.shape
    width_axis = WindowAxis(column_count, column_count)
    return make_step_tensor(MatMul(weights.row_count, column_count, source, WindowAxis(), width_axis, weights, depth))


def _add_bias(program: Program, tensor: LazyTensor, bias: Any) -> LazyTensor:
    if bias is None:
        return tensor
    operand = load(program.allocate_constant(bias.reshape(-1, 1)))
    return tensor.with_expression(Expression("Add", tensor.expression, operand))


def _lower_linear(operation: Operation) -> LazyTensor | View:
    program, depth = operation.program, operation.input_shape[-1]
    if operation.node.op == "MatMul" and operation.node.inputs[1] not in program.arrays:
        return _lower_batched_matmul(operation)
    weight, bias = operation.get_constant_inputs(2)
    defaults = {"alpha": 1, "beta": 1, "transA": 0}
    has_defaults = all(operation.get_attribute(name, default) == default for name, default in defaults.items())
    has_vector_bias = bias is None or bias.size in (1, bias.shape[-1])
    operation.require(has_defaults and weight.ndim == 2 and has_vector_bias, "in this form")
    weight = weight if operation.get_attribute("transB") else weight.T
    position_count = math.prod(operation.output_shape[:-1])
    source = program.reshape(operation.materialize_input(), position_count, depth)
    tensor = _add_bias(program, _make_matmul(program.allocate_constant(weight), source.transpose()), bias)
    if operation.output_matrix_shape == tensor.shape and position_count == 1:
        return tensor
    output = program.allocate_row_major(position_count, len(weight))
    program.store(tensor, output.transpose())
    return program.reshape(output, *operation.output_matrix_shape)


def _lower_batched_matmul(operation: Operation) -> View:
    program, (left_name, right_name) = operation.program, operation.node.inputs
    (*batch_shape, row_count, column_count), depth = operation.output_shape, operation.input_shape[-1]
    batch_size, shapes = math.prod(batch_shape), (program.shapes[left_name], program.shapes[right_name])
    have_same_batch = all(len(shape) > 1 and math.prod(shape[:-2]) == batch_size for shape in shapes)
    operation.require(have_same_batch and batch_size <= _MAX_BATCH_MATRICES, "of these shapes")
    left = program.reshape(program.materialize(left_name), batch_size * row_count, depth)
    right = program.reshape(program.materialize(right_name), batch_size * depth, column_count)
    output = program.allocate_row_major(batch_size * row_count, column_count)
    for index in range(batch_size):
        left_transposed, right_transposed, target = (
            view.slice_rows(range(index * height, (index + 1) * height)).transpose()
            for view, height in ((left, row_count), (right, depth), (output, row_count))
        )
        program.store(_make_matmul(right_transposed, left_transposed), target)
    return program.reshape(output, *operation.output_matrix_shape)


def _lower_recurrence(operator: type[Recurrence], operation: Operation) -> None:
    """Compute the input's contribution to the gates in one matmul, which leaves only the state's to each time step."""
    program, (length, batch_size, depth) = operation.program, operation.input_shape
    input_weights, state_weights, bias, lengths, *initial_states, peepholes = operation.get_constant_inputs(7)
    supported = {"layout": 0, "input_forget": 0, "linear_before_reset": 1, "activations": None, "clip": None}
    defaults = {"layout": 0, "input_forget": 0, "linear_before_reset": int(operator is Lstm)}
    operation.require(operator in program.capabilities.operators, "on this device")
    operation.require(
        all(operation.get_attribute(name, defaults.get(name)) == value for name, value in supported.items()),
        "in this form",
    )
    starts_at_zero = not any(state is not None and state.any() for state in initial_states)
    operation.require(batch_size == 1 and lengths is None and peepholes is None and starts_at_zero, "with these inputs")
    states_name, final_state_name, cell_name = (operation.node.outputs + [""] * 2)[:3]
    operation.require(not (cell_name and program.is_read(cell_name)), "whose cell state is read")

    direction_count, gate_rows, unit_count = state_weights.shape
    bias = np.zeros((direction_count, 2, gate_rows)) if bias is None else bias.reshape(direction_count, 2, gate_rows)

    def pad_gates(rows: Any) -> Any:
        """Pad each gate's rows so that the next gate starts on a vector boundary."""
        padding = (0, 0), (0, round_up(unit_count, _GATE_ALIGNMENT) - unit_count), (0, 0)
        return np.pad(rows.reshape(gate_rows // unit_count, unit_count, -1), padding).reshape(
            -1, rows.size // gate_rows
        )

    source = program.reshape(operation.materialize_input(), length, depth).transpose()
    states, final_states = program.allocate_row_major(length, direction_count * unit_count), []
    for direction in range(direction_count):
        weights = program.allocate_constant(pad_gates(input_weights[direction]))
        gate_inputs = program.allocate_row_major(length, weights.row_count)
        projection = _add_bias(program, _make_matmul(weights, source), pad_gates(bias[direction, 0]))
        program.store(projection, gate_inputs.transpose())
        weights = program.allocate_constant(pad_gates(np.c_[state_weights[direction], bias[direction, 1]]).T)
        is_reversed = direction == 1 or operation.get_attribute("direction") == "reverse"
        target = states.slice_columns(range(direction * unit_count, (direction + 1) * unit_count))
        program.store(make_step_tensor(operator(length, unit_count, gate_inputs, weights, is_reversed)), target)
        final_states.append(target.slice_rows(range(1) if is_reversed else range(length - 1, length)))
    if states_name:
        program.stored_views[states_name] = program.reshape(states, *to_matrix_shape(program.shapes[states_name]))
    if final_state_name and program.is_read(final_state_name):
        stacked = program.allocate_row_major(direction_count, unit_count)
        for direction, final_state in enumerate(final_states):
            program.copy(final_state, stacked.slice_rows(range(direction, direction + 1)))
        shape = to_matrix_shape(program.shapes[final_state_name])
        program.stored_views[final_state_name] = program.reshape(stacked, *shape)


SEQUENCE_LOWERINGS: dict[str, Lowering] = {
    "Gemm": _lower_linear,
    "MatMul": _lower_linear,
    "LSTM": partial(_lower_recurrence, Lstm),
    "GRU": partial(_lower_recurrence, Gru),
}
