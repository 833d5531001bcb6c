"""The int16 form of a plan. Its convolutions and linear layers multiply integers, and it needs no calibration data.

An int16 buffer has one scale, which is computed for each window. Z-scores have a known norm. A layer bounds its outputs
from its weights and from the peak of its input, and records its own peak for the next layer. So nothing overflows or
saturates, whatever the signal. Every other step stays in float32.

A scale is a (2, 1) buffer: the real value of the integer 1, and a bound on the magnitude of the integers.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from edgediag.compiler.plan import Plan
from edgediag.compiler.steps import (
    INT16,
    VALUE,
    Buffer,
    Epilogue,
    Expression,
    MatMul,
    Pointwise,
    Step,
    View,
    ZScore,
    load,
    make_constant,
    make_row_major_view,
)

# The norm of a row of int16 z-scores. Up to 23,170, a difference of two fits 16 bits and a row of their squares 31.
ZSCORE_NORM = 22_900
_MAX_DEPTH = 2048  # a longer sum would leave its weights under 5 bits, so it stays in float32
_RELU = Expression("Max", VALUE, make_constant(0))


@dataclass(frozen=True)
class Quantize(Step):
    """Converts `source` to int16, with the finest scale that its largest magnitude allows."""

    OUTPUT_FIELDS = ("target_scale",)

    source: View
    target_scale: View


@dataclass(frozen=True)
class Int16MatMul(MatMul):
    """A matmul of an int16 `source` and constant weights, with int32 accumulators."""

    OUTPUT_FIELDS = ("target_scale",)

    source_scale: View
    # If not 0, `source` lies in this many rows of z-scores, and the bound in `source_scale` is on the norm of a row.
    zscore_row_count: int
    target_scale: View | None = None  # set if another step reads an int16 output


@dataclass(frozen=True)
class Int16ZScore(ZScore):
    """A z-score all of whose outputs are int16."""


@dataclass(frozen=True)
class Int16Sum(Pointwise):
    """A row sum over int16 z-scores, of an expression that `match_integer_sum_degree` accepts."""


class BiasRelu(NamedTuple):
    bias: View | None
    has_relu: bool


def match_bias_relu_epilogue(epilogue: Epilogue) -> BiasRelu | None:
    """Return the bias and the ReLU of `epilogue`, or None if it does more than those, max pooling and a row sum."""
    expression, has_relu = epilogue.expression, epilogue.pooled_expression == _RELU
    if expression.left and replace(expression, left=VALUE) == _RELU:
        expression, has_relu = expression.left, True
    bias = expression.right.view if expression.op == "Add" and expression.left == VALUE and expression.right else None
    is_match = (
        (expression == VALUE or (bias is not None and bias.column_count == 1))
        and (epilogue.pool_width == 1 or epilogue.pool_reduction == "max")
        and epilogue.pooled_expression in (VALUE, _RELU)
        and epilogue.row_reduction in (None, "sum")
    )
    return BiasRelu(bias, has_relu) if is_match else None


def match_integer_sum_degree(expression: Expression) -> int | None:
    """Return the polynomial degree of `expression`, or None if its sum has no integer kernel.

    There are kernels for z-scores, for their fourth powers, and for the squares of their first or second differences.
    """
    views = sorted(set(expression.loads), key=lambda view: view.offset)
    if not views or any(view.column_stride != 1 for view in views):
        return None

    def build_square(term: Expression) -> Expression:
        return Expression("Mul", term, term)

    zscores = load(views[0])
    differences = [Expression("Sub", load(later), load(earlier)) for earlier, later in pairwise(views)]
    degrees = {zscores: 1, build_square(build_square(zscores)): 4} | dict.fromkeys(map(build_square, differences), 2)
    if [view.offset - views[0].offset for view in views] == [0, 1, 2]:
        degrees[build_square(Expression("Sub", differences[1], differences[0]))] = 2
    return degrees.get(expression)


def to_int16(plan: Plan) -> Plan:
    """Return `plan` with each step that has an int16 operator replaced by it."""
    return _Rewriter(plan).rewrite()


@dataclass(frozen=True)
class _Int16Tensor:
    view: View
    scale: View
    zscore_row_count: int = 0


class _Rewriter:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._buffers, self._steps = plan, list(plan.buffers), list[Step]()
        self._write_counts = Counter(view.buffer for step in plan.steps for view in step.writes)
        self._int16_outputs: dict[int, _Int16Tensor] = {}  # by the float32 buffer that each can replace
        self._quantized_inputs: dict[View, _Int16Tensor] = {}

    def rewrite(self) -> Plan:
        """Let each step that can write int16 write both dtypes, and then remove the outputs that no step reads."""
        rules: dict[type[Step], Callable[[Any], Step]] = {
            MatMul: self._rewrite_matmul,
            ZScore: self._rewrite_zscore,
            Pointwise: self._rewrite_sum,
        }
        for step in self._plan.steps:
            self._steps.append(rules[type(step)](step) if type(step) in rules else step)
        read_buffers = {view.buffer for step in self._steps for view in step.reads}
        duplicated_buffers = {*self._int16_outputs, *(tensor.view.buffer for tensor in self._int16_outputs.values())}
        dead_buffers = duplicated_buffers - read_buffers

        def remove_dead_outputs(step: Step) -> Step:
            epilogues = tuple(
                epilogue
                for epilogue in step.epilogues
                if not (epilogue.target and epilogue.target.buffer in dead_buffers)
            )
            step = replace(step, epilogues=epilogues)
            if isinstance(step, Int16MatMul) and step.target_scale and step.target_scale.buffer not in read_buffers:
                return replace(step, target_scale=None)
            dtypes = {self._buffers[epilogue.target.buffer].dtype for epilogue in epilogues if epilogue.target}
            return Int16ZScore(**vars(step)) if isinstance(step, ZScore) and dtypes == {INT16} else step

        return replace(self._plan, steps=[remove_dead_outputs(step) for step in self._steps], buffers=self._buffers)

    def _rewrite_zscore(self, step: ZScore) -> ZScore:
        gain, int16_epilogues = ZSCORE_NORM / math.sqrt(step.column_count), []
        for epilogue in step.epilogues:
            factor = epilogue.expression.right.constant if epilogue.expression.right else 1.0
            if factor > 0 and epilogue.expression in (VALUE, Expression("Mul", VALUE, make_constant(factor))):
                scale = self._add_buffer(Buffer(2, 1, values=np.array([factor / gain, ZSCORE_NORM], np.float32)))
                rescaled = replace(epilogue, expression=Expression("Mul", VALUE, make_constant(gain)))
                int16_epilogues += self._add_int16_output(rescaled, scale, step.row_count)
        return replace(step, epilogues=(*step.epilogues, *int16_epilogues))

    def _rewrite_matmul(self, step: MatMul) -> MatMul:
        if step.depth > _MAX_DEPTH or not self._is_constant(step.weights):
            return step
        source = self._quantize_input(step.source)
        int16_step = Int16MatMul(
            **vars(replace(step, source=source.view)),
            source_scale=source.scale,
            zscore_row_count=source.zscore_row_count,
        )
        matches = [match_bias_relu_epilogue(epilogue) for epilogue in step.epilogues]
        biases = {match.bias for match in matches if match}
        if not all(matches) or len(biases) > 1 or not all(bias is None or self._is_constant(bias) for bias in biases):
            return int16_step
        scale, epilogues = self._add_buffer(Buffer(2, 1)), list(step.epilogues)
        for epilogue in step.epilogues:
            epilogues += self._add_int16_output(epilogue, scale)
        return replace(int16_step, epilogues=tuple(epilogues), target_scale=scale)

    def _rewrite_sum(self, step: Pointwise) -> Pointwise:
        """Compute the sums for the signal's statistics, such as its kurtosis, from the int16 z-scores."""
        epilogue, buffers = step.epilogues[0], {view.buffer for view in step.reads}
        degree = match_integer_sum_degree(epilogue.expression)
        source = self._int16_outputs.get(min(buffers, default=-1))
        if not (degree and source and source.zscore_row_count) or len(buffers) > 1 or epilogue.row_reduction != "sum":
            return step
        expression = epilogue.expression.map_views(lambda view: replace(view, buffer=source.view.buffer))
        scale = self._buffers[source.scale.buffer].values
        assert scale is not None
        epilogue = replace(epilogue, expression=expression, factor=epilogue.factor * float(scale[0]) ** degree)
        return Int16Sum(step.row_count, step.column_count, epilogues=(epilogue,))

    def _is_constant(self, view: View) -> bool:
        return self._buffers[view.buffer].values is not None

    def _add_buffer(self, buffer: Buffer) -> View:
        self._buffers.append(buffer)
        return make_row_major_view(len(self._buffers) - 1, buffer.row_count, buffer.column_count)

    def _add_int16_output(self, epilogue: Epilogue, scale: View, zscore_row_count: int = 0) -> list[Epilogue]:
        """Return a copy of `epilogue` that writes a new int16 buffer, if it alone writes an internal buffer."""
        target = epilogue.target
        if not target or epilogue.row_reduction:
            return []
        if self._write_counts[target.buffer] > 1 or self._buffers[target.buffer].name:
            return []
        view = self._add_buffer(replace(self._buffers[target.buffer], dtype=INT16))
        self._int16_outputs[target.buffer] = _Int16Tensor(view, scale, zscore_row_count)
        return [replace(epilogue, target=replace(target, buffer=view.buffer))]

    def _quantize_input(self, view: View) -> _Int16Tensor:
        """Return `view` in int16: its producer's int16 output if there is one, or else that of a `Quantize` step."""
        if tensor := self._int16_outputs.get(view.buffer):
            return replace(tensor, view=replace(view, buffer=tensor.view.buffer))
        if view not in self._quantized_inputs:
            target, scale = self._add_buffer(Buffer(*view.shape, dtype=INT16)), self._add_buffer(Buffer(2, 1))
            self._steps.append(Quantize(*view.shape, view, scale, epilogues=(Epilogue(target=target),)))
            self._quantized_inputs[view] = _Int16Tensor(target, scale)
        return self._quantized_inputs[view]
