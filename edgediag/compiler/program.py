"""A program under construction. A tensor is stored only when one of its readers cannot be fused with its producer."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.compiler.steps import (
    Buffer,
    Capabilities,
    Epilogue,
    Expression,
    Pointwise,
    Step,
    View,
    load,
    make_constant,
    make_row_major_view,
)

Shape = tuple[int, ...]

# An expression of only these operators is cheaper to recompute for each reader than to store.
_CHEAP_OPS = {"value", "load", "constant", "Add", "Sub", "Mul", "Max", "Min", "Abs"}
_MAX_EXPRESSION_NODES = 32  # bounds the code size of a chain that uses each value twice


def to_matrix_shape(shape: Shape) -> tuple[int, int]:
    """Return the row and column counts of a (1, rows, ...) tensor, or of a (rows, ...) tensor with no batch axis."""
    row_count, *other_sizes = shape[1:] if shape[0] == 1 and len(shape) > 1 else shape
    return row_count, math.prod(other_sizes)


@dataclass(eq=False)
class StepBuilder:
    """A step that accumulates epilogues. It is scheduled when the first of them is stored."""

    step: Step
    is_scheduled: bool = False


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that can be stored by adding `epilogue` to `producer`. With no producer, the epilogue loads it."""

    producer: StepBuilder | None
    epilogue: Epilogue
    row_count: int
    column_count: int  # before the epilogue pools or reduces the columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, 1 if self.epilogue.row_reduction else self.column_count // self.epilogue.pool_width

    @property
    def is_pooled(self) -> bool:
        return self.epilogue.pool_width > 1

    @property
    def expression(self) -> Expression:
        """The epilogue's last expression, which further pointwise operators extend."""
        return self.epilogue.pooled_expression if self.is_pooled else self.epilogue.expression

    def with_expression(self, expression: Expression) -> "LazyTensor":
        if self.is_pooled:
            return self.with_epilogue(replace(self.epilogue, pooled_expression=expression))
        return self.with_epilogue(replace(self.epilogue, expression=expression))

    def with_epilogue(self, epilogue: Epilogue) -> "LazyTensor":
        return replace(self, epilogue=epilogue)


def make_step_tensor(step: Step) -> LazyTensor:
    return LazyTensor(StepBuilder(step), Epilogue(), step.row_count, step.column_count)


def make_pointwise_tensor(expression: Expression, row_count: int, column_count: int) -> LazyTensor:
    return LazyTensor(None, Epilogue(expression), row_count, column_count)


class Program:
    def __init__(
        self,
        shapes: Mapping[str, Shape],
        arrays: Mapping[str, NDArray[Any]],
        reader_counts: Counter[str],
        capabilities: Capabilities,
    ) -> None:
        self.shapes, self.arrays, self.capabilities = shapes, arrays, capabilities
        self.buffers: list[Buffer] = []
        self.lazy_tensors: dict[str, LazyTensor] = {}
        self.stored_views: dict[str, View] = {}
        self._reader_counts = reader_counts
        self._scheduled: list[StepBuilder] = []
        self._views_by_tensor: dict[LazyTensor, View] = {}  # a reshaped tensor has several names, and is stored once

    @property
    def steps(self) -> list[Step]:
        """The steps in execution order. A scheduled step gains no epilogue that loads a later step's output."""
        return [builder.step for builder in self._scheduled]

    def is_read(self, name: str) -> bool:
        return self._reader_counts[name] > 0

    def allocate(
        self, row_count: int, column_count: int, name: str | None = None, values: NDArray[Any] | None = None
    ) -> View:
        """Add a buffer and return its view."""
        self.buffers.append(
            Buffer(row_count, column_count, name, None if values is None else values.astype(np.float32))
        )
        return make_row_major_view(len(self.buffers) - 1, row_count, column_count)

    def allocate_row_major(self, row_count: int, column_count: int) -> View:
        """Add a buffer that every renderer keeps in row-major order, and return its view."""
        return self.reshape(self.allocate(1, row_count * column_count), row_count, column_count)

    def allocate_constant(self, array: NDArray[Any]) -> View:
        """Add a constant buffer from the 2-D `array` and return its view."""
        row_count, column_count = array.shape
        return self.allocate(row_count, column_count, values=array)

    def make_constant_operand(self, array: NDArray[Any], shape: Shape) -> Expression:
        """Return an expression for `array` broadcast to `shape`. An axis along which it is constant is stored once."""
        values = np.broadcast_to(array, shape).reshape(to_matrix_shape(shape))
        values = values[:1] if (values == values[:1]).all() else values
        values = values[:, :1] if (values == values[:, :1]).all() else values
        return make_constant(values.item()) if values.size == 1 else load(self.allocate_constant(values))

    def schedule(self, builder: StepBuilder) -> None:
        if not builder.is_scheduled:
            builder.is_scheduled = True
            self._scheduled.append(builder)

    def store(self, tensor: LazyTensor, target: View | None = None) -> View:
        """Store `tensor` in `target`, which defaults to a new buffer, and return that view."""
        target = target or self.allocate(*tensor.shape)
        builder = tensor.producer or StepBuilder(Pointwise(tensor.row_count, tensor.column_count))
        epilogues = *builder.step.epilogues, replace(tensor.epilogue, target=target)
        builder.step = replace(builder.step, epilogues=epilogues)
        self.schedule(builder)
        return target

    def copy(self, source: View, target: View | None = None) -> View:
        return self.store(make_pointwise_tensor(load(source), *source.shape), target)

    def store_named(self, name: str, target: View) -> None:
        """Store the tensor `name` in `target`, which is a model output or a slice of a larger tensor."""
        tensor = self.lazy_tensors.get(name)
        if tensor is None or (tensor.producer is None and name in self.stored_views):
            tensor = self.load_tensor(name)
        self.store(tensor, target)

    def materialize(self, name: str) -> View:
        """Return the view of the tensor `name`, storing the tensor first if it is not in memory yet."""
        if name not in self.stored_views:
            if name in self.arrays:
                view = self.allocate_constant(self.arrays[name].reshape(to_matrix_shape(self.shapes[name])))
            else:
                tensor = self.lazy_tensors[name]
                view = self._views_by_tensor[tensor] = self._views_by_tensor.get(tensor) or self.store(tensor)
            self.stored_views[name] = view
        return self.stored_views[name]

    def reshape(self, view: View, row_count: int, column_count: int) -> View:
        """Return `view` reshaped in row-major order. It is copied only if it is not contiguous."""
        if view.shape == (row_count, column_count):
            return view
        if view != replace(view, row_stride=view.column_count, column_stride=1):
            view = self.copy(view)
        return make_row_major_view(view.buffer, row_count, column_count, view.offset)

    def load_tensor(self, name: str) -> LazyTensor:
        """Return the tensor `name` as a load from memory."""
        return make_pointwise_tensor(load(self.materialize(name)), *to_matrix_shape(self.shapes[name]))

    def get_fusable_tensor(self, name: str) -> LazyTensor:
        """Return the tensor `name` in a form that a pointwise operator, a pooling or a reduction can be fused onto."""
        tensor = self.lazy_tensors.get(name)
        if tensor is None or tensor.epilogue.row_reduction:
            return self.load_tensor(name)
        nodes = list(tensor.expression.walk())
        if len(nodes) > _MAX_EXPRESSION_NODES:
            return self.load_tensor(name)
        is_costly = self._reader_counts[name] > 1 and any(node.op not in _CHEAP_OPS for node in nodes)
        should_load = tensor.producer is None and (is_costly or name in self.stored_views)
        return self.load_tensor(name) if should_load else tensor

    def get_standalone_expression(self, name: str) -> Expression:
        """Return the tensor `name` as an expression that any step can evaluate."""
        tensor = self.get_fusable_tensor(name)
        return (self.load_tensor(name) if tensor.producer else tensor).expression
