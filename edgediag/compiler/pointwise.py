"""Lowerings of the pointwise ONNX operators, which only extend an expression."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from edgediag.compiler.operation import Lowering, Operation
from edgediag.compiler.program import LazyTensor, make_pointwise_tensor, to_matrix_shape
from edgediag.compiler.steps import Expression, load, make_constant

_ExpressionBuilder = Callable[[Operation, Expression], Expression]


def _make_operand(operation: Operation, name: str) -> Expression:
    """Return the tensor `name`, broadcast to the operation's output shape, as an expression for any step."""
    program, output_shape = operation.program, operation.output_shape
    if name in program.arrays:
        return program.make_constant_operand(program.arrays[name], output_shape)
    shape = program.shapes[name]
    if shape == output_shape:
        return program.get_standalone_expression(name)
    has_same_rank = len(shape) == len(output_shape) and output_shape[0] == 1
    broadcasts_as_matrix = has_same_rank and (to_matrix_shape(shape)[1] == 1 or shape[2:] == output_shape[2:])
    operation.require(broadcasts_as_matrix or math.prod(shape) == 1, "of these shapes")
    return load(program.materialize(name))


def _lower_variadic(operation: Operation) -> LazyTensor:
    """Fuse an operator on several tensors into the producer of one of them, the anchor, where that is possible."""
    program, names = operation.program, operation.node.inputs
    full_size_names = (
        name for name in names if name not in program.arrays and program.shapes[name] == operation.output_shape
    )
    candidates = {name: tensor for name in full_size_names if (tensor := program.get_fusable_tensor(name)).producer}
    anchor = max(
        reversed(candidates.values()),
        key=lambda tensor: bool(tensor.producer and not tensor.producer.is_scheduled),
        default=None,
    )
    fused_operands = {
        name: tensor.expression
        for name, tensor in candidates.items()
        if anchor and tensor.with_expression(anchor.expression) == anchor  # they differ only in their last expression
    }
    other_operands = {name: _make_operand(operation, name) for name in names if name not in fused_operands}
    if anchor and anchor.producer:
        loads = [view for operand in other_operands.values() for view in operand.loads]
        are_constant = all(program.buffers[view.buffer].values is not None for view in loads)
        if anchor.is_pooled:
            can_fuse = are_constant and all(view.column_count == 1 for view in loads)
        else:
            can_fuse = are_constant or not anchor.producer.is_scheduled
        if not can_fuse:
            anchor, fused_operands = None, {name: _make_operand(operation, name) for name in fused_operands}
    operands = fused_operands | other_operands
    expression = reduce(
        lambda left, right: Expression(operation.node.op, left, right), (operands[name] for name in names)
    )
    if anchor:
        return anchor.with_expression(expression)
    return make_pointwise_tensor(expression, *operation.output_matrix_shape)


def _lower_batch_norm(operation: Operation) -> LazyTensor:
    weight, bias, mean, variance = operation.get_constant_inputs(4)
    scale = weight / np.sqrt(variance + operation.get_attribute("epsilon", 1e-5))
    scaled = operation.apply_per_channel("Mul", operation.program.get_fusable_tensor(operation.input_name), scale)
    return operation.apply_per_channel("Add", scaled, bias - mean * scale)


def _make_unary_lowering(build_expression: _ExpressionBuilder) -> Lowering:
    def lower(operation: Operation) -> LazyTensor:
        tensor = operation.program.get_fusable_tensor(operation.input_name)
        return tensor.with_expression(build_expression(operation, tensor.expression))

    return lower


def _apply_ops(x: Expression, *ops: tuple[str, float | None]) -> Expression:
    """Apply each (op, second operand) pair to `x` in order. A pair whose operand is None is skipped."""
    for op, operand in ops:
        x = x if operand is None else Expression(op, x, make_constant(operand))
    return x


def _build_clip(operation: Operation, x: Expression) -> Expression:
    low, high = (None if bound is None else bound.item() for bound in operation.get_constant_inputs(2))
    return _apply_ops(x, ("Max", low), ("Min", high))


def _build_hard_sigmoid(x: Expression, alpha: float, beta: float) -> Expression:
    return _apply_ops(x, ("Mul", alpha), ("Add", beta), ("Max", 0), ("Min", 1))


def _build_sigmoid(x: Expression) -> Expression:
    return Expression("Div", make_constant(1), _apply_ops(Expression("Exp", _apply_ops(x, ("Mul", -1))), ("Add", 1)))


def _build_power(operation: Operation, x: Expression) -> Expression:
    (exponent,) = operation.get_constant_inputs(1)
    square = Expression("Mul", x, x)
    powers = {
        0.5: Expression("Sqrt", x),
        1: x,
        2: square,
        3: Expression("Mul", square, x),
        4: Expression("Mul", square, square),
    }
    operation.require(exponent.size == 1 and exponent.item() in powers, "with this exponent")
    return powers[exponent.item()]


_UNARY_EXPRESSIONS: dict[str, _ExpressionBuilder] = {
    "Clip": _build_clip,
    "Pow": _build_power,
    "Relu": lambda _, x: _apply_ops(x, ("Max", 0)),
    "Neg": lambda _, x: _apply_ops(x, ("Mul", -1)),
    "Reciprocal": lambda _, x: Expression("Div", make_constant(1), x),
    "LeakyRelu": lambda operation, x: _apply_ops(x, ("PRelu", operation.get_attribute("alpha", 0.01))),
    "Elu": lambda operation, x: _apply_ops(x, ("Elu", operation.get_attribute("alpha", 1.0))),
    "Sigmoid": lambda _, x: _build_sigmoid(x),
    "Tanh": lambda _, x: _apply_ops(_build_sigmoid(_apply_ops(x, ("Mul", 2))), ("Mul", 2), ("Sub", 1)),
    "HardSigmoid": lambda operation, x: _build_hard_sigmoid(
        x, operation.get_attribute("alpha", 0.2), operation.get_attribute("beta", 0.5)
    ),
    "HardSwish": lambda _, x: Expression("Mul", x, _build_hard_sigmoid(x, 1 / 6, 0.5)),
    **dict.fromkeys(
        ("Abs", "Sign", "Erf", "Exp", "Log", "Sqrt"), lambda operation, x: Expression(operation.node.op, x)
    ),
}
POINTWISE_LOWERINGS: dict[str, Lowering] = {
    "BatchNormalization": _lower_batch_norm,
    **{op: _make_unary_lowering(build_expression) for op, build_expression in _UNARY_EXPRESSIONS.items()},
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"), _lower_variadic),
}
