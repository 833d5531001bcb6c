"""The intermediate representation that every renderer takes: fused steps that read and write buffers.

Every tensor is a matrix here, with a row per channel and a column per position. These are frozen dataclasses because
Triton takes them as constants, keys its cache by their `repr`, and would convert named tuples.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from edgediag.spec.model import Samples

Reduction = Literal["sum", "max", "min"]
StepT = TypeVar("StepT", bound="Step")

FLOAT32, INT16 = np.dtype(np.float32), np.dtype(np.int16)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A matrix in memory. Views address it in row-major order; a renderer may choose another layout."""

    row_count: int
    column_count: int
    name: str | None = None  # set for the model's inputs and outputs
    values: Samples | None = None  # set for a constant
    dtype: np.dtype[Any] = FLOAT32


@dataclass(frozen=True)
class View:
    """A strided matrix within a buffer, in elements. An axis of length 1 has a stride of zero, so it broadcasts."""

    buffer: int
    offset: int
    row_count: int
    column_count: int
    row_stride: int
    column_stride: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_stride", self.row_stride * (self.row_count > 1))
        object.__setattr__(self, "column_stride", self.column_stride * (self.column_count > 1))

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, self.column_count

    def slice_rows(self, rows: range) -> "View":
        offset = self.offset + rows.start * self.row_stride
        return replace(self, offset=offset, row_count=len(rows), row_stride=rows.step * self.row_stride)

    def slice_columns(self, columns: range) -> "View":
        offset = self.offset + columns.start * self.column_stride
        return replace(self, offset=offset, column_count=len(columns), column_stride=columns.step * self.column_stride)

    def slice_axis(self, axis: int, indices: range) -> "View":
        """Return the view of the rows at `indices` if `axis` is 0, or of the columns if it is 1."""
        return self.slice_columns(indices) if axis else self.slice_rows(indices)

    def transpose(self) -> "View":
        return View(self.buffer, self.offset, self.column_count, self.row_count, self.column_stride, self.row_stride)


def make_row_major_view(buffer: int, row_count: int, column_count: int, offset: int = 0) -> View:
    return View(buffer, offset, row_count, column_count, column_count, 1)


@dataclass(frozen=True)
class Expression:
    """A pointwise expression tree.

    `op` is "constant", "load" (of `view`), "value" (the one that the step computes), or an operator that is applied to
    `left` and, if it is binary, to `right`.
    """

    op: str
    left: "Expression | None" = None
    right: "Expression | None" = None
    view: View | None = None
    constant: float = 0.0

    def walk(self) -> Iterator["Expression"]:
        yield self
        for operand in (self.left, self.right):
            if operand:
                yield from operand.walk()

    @property
    def loads(self) -> list[View]:
        return [node.view for node in self.walk() if node.view]

    def map_views(self, transform: Callable[[View], View]) -> "Expression":
        left, right = (operand and operand.map_views(transform) for operand in (self.left, self.right))
        return replace(self, left=left, right=right, view=self.view and transform(self.view))


VALUE = Expression("value")


def make_constant(value: float) -> Expression:
    return Expression("constant", constant=float(value))


def load(view: View) -> Expression:
    return Expression("load", view=view)


@dataclass(frozen=True)
class WindowAxis:
    """The geometry of a sliding window along one axis of its input."""

    input_size: int = 1
    output_size: int = 1
    kernel_size: int = 1
    stride: int = 1
    pad_before: int = 0
    dilation: int = 1

    @property
    def pad_after(self) -> int:
        """How far the last window extends past the end of the input."""
        extent = (self.output_size - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1
        return max(0, extent - self.pad_before - self.input_size)

    @property
    def is_padded(self) -> bool:
        return bool(self.pad_before or self.pad_after)


@dataclass(frozen=True)
class Epilogue:
    """The operations that are fused onto a step's values, in the order of the fields."""

    expression: Expression = VALUE
    pool_width: int = 1  # this many adjacent columns are pooled into one; a remainder is dropped
    pool_reduction: Reduction = "max"
    pooled_expression: Expression = VALUE  # it loads at most one value per row
    row_reduction: Reduction | None = None
    factor: float = 1.0  # multiplies a reduced row, to turn a sum into a mean
    target: View | None = None

    @property
    def loads(self) -> list[View]:
        return [*self.expression.loads, *self.pooled_expression.loads]

    def map_views(self, transform: Callable[[View], View]) -> "Epilogue":
        return replace(
            self,
            expression=self.expression.map_views(transform),
            pooled_expression=self.pooled_expression.map_views(transform),
            target=self.target and transform(self.target),
        )


@dataclass(frozen=True)
class Step:
    """The base of the operators. A step computes a matrix of values, and applies each of `epilogues` to it.

    A subclass's fields of type `View` are its inputs, unless `OUTPUT_FIELDS` names them.
    """

    OUTPUT_FIELDS: ClassVar[tuple[str, ...]] = ()

    row_count: int
    column_count: int
    epilogues: tuple[Epilogue, ...] = field(default=(), kw_only=True)

    @property
    def macs(self) -> int:
        """The number of multiply-accumulates, which only convolutions and linear layers count."""
        return 0

    @property
    def has_row_reduction(self) -> bool:
        return any(epilogue.row_reduction for epilogue in self.epilogues)

    @property
    def reads(self) -> list[View]:
        inputs = [view for name, view in self._get_view_fields().items() if name not in self.OUTPUT_FIELDS]
        return inputs + [view for epilogue in self.epilogues for view in epilogue.loads]

    @property
    def writes(self) -> list[View]:
        outputs = [view for name, view in self._get_view_fields().items() if name in self.OUTPUT_FIELDS]
        return outputs + [epilogue.target for epilogue in self.epilogues if epilogue.target]

    def map_views(self: StepT, transform: Callable[[View], View]) -> StepT:
        """Return a copy in which `transform` has been applied to every view."""
        epilogues = tuple(epilogue.map_views(transform) for epilogue in self.epilogues)
        views: dict[str, Any] = {name: transform(view) for name, view in self._get_view_fields().items()}
        return replace(self, **views, epilogues=epilogues)

    def _get_view_fields(self) -> dict[str, View]:
        return {name: value for name, value in vars(self).items() if isinstance(value, View)}


@dataclass(frozen=True)
class Pointwise(Step):
    """Computes no values of its own: the epilogue's expression loads all of its operands."""


@dataclass(frozen=True)
class ZScore(Step):
    """Standardizes each row of `source`."""

    OUTPUT_FIELDS = ("inverse_levels",)

    source: View
    epsilon: float
    inverse_levels: View | None = None  # receives the reciprocal of each row's standard deviation


@dataclass(frozen=True)
class SlidingWindow(Step):
    """The base of the operators that slide a window over `source`, each row of which is a flattened image."""

    source: View
    height_axis: WindowAxis
    width_axis: WindowAxis

    @property
    def depth(self) -> int:
        """The number of inputs that each value is computed from."""
        return self.height_axis.kernel_size * self.width_axis.kernel_size

    @property
    def is_image(self) -> bool:
        return self.height_axis != WindowAxis()


@dataclass(frozen=True)
class Pooling(SlidingWindow):
    """Reduces each window within its row."""

    reduction: Reduction


@dataclass(frozen=True)
class Convolution(SlidingWindow):
    """The base of the operators that take a weighted sum of a window over `input_channels` rows of `source`."""

    weights: View  # (row_count, depth)
    input_channels: int

    @property
    def depth(self) -> int:
        return self.input_channels * super().depth

    @property
    def macs(self) -> int:
        return self.row_count * self.column_count * self.depth


@dataclass(frozen=True)
class MatMul(Convolution):
    """A dense convolution, a linear layer, or the product of two computed matrices."""


@dataclass(frozen=True)
class GroupedConvolution(Convolution):
    """A convolution in which each group of `rows_per_group` rows reads its own `input_channels` channels."""

    rows_per_group: int


@dataclass(frozen=True)
class PowerSpectrum(Step):
    """The power of each row of `source` per frequency. The FFT's length is `first_size` times `second_size`."""

    source: View
    first_size: int
    second_size: int


@dataclass(frozen=True)
class MelSpectrogram(Step):
    """The power of each row of `source` per filter and frame. The frame index varies fastest."""

    source: View
    filters: View  # (filters, frequencies)
    taper: View  # the window function
    frame_axis: WindowAxis
    pads_by_reflection: bool  # otherwise with zeros


@dataclass(frozen=True)
class Recurrence(Step):
    """The base of the recurrent layers in one direction, with a row per time step and a column per hidden unit."""

    source: View  # the input's contribution to the gates
    weights: View  # (units + 1, gates); the last row is the bias
    is_reversed: bool


@dataclass(frozen=True)
class Lstm(Recurrence):
    pass


@dataclass(frozen=True)
class Gru(Recurrence):
    pass


@dataclass(frozen=True)
class Capabilities:
    """The operators that a renderer implements, and how far steps may be fused for it."""

    backend: str  # the name in error messages
    operators: frozenset[type[Step]]
    fused_pool_widths: tuple[int, ...]  # the pooling widths that an epilogue may have
    max_fused_reduction_length: int | None  # the longest row that a layer's epilogue may reduce; None for no limit

    @property
    def supports_spectra(self) -> bool:
        return {PowerSpectrum, MelSpectrogram} <= self.operators
