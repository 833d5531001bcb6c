"""Builds C source text. It contains only numbers and generated identifiers, and never text from a model file."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from textwrap import wrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.compiler.c.layout import IN_INT16_SCRATCH, IN_SAMPLES, IN_WEIGHTS
from edgediag.compiler.c.machine import VectorUnit
from edgediag.compiler.steps import Expression, Reduction, View

Index = int | str  # a constant, or a C expression
# A compiler may remove "+ -0", but not "+ 0".
REDUCTION_IDENTITIES = {"sum": "-0.0f", "max": "-INFINITY", "min": "INFINITY"}
_INFIX_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}


def format_float(value: float) -> str:
    """Return the C literal of `value` as a float32."""
    if math.isnan(value):
        return "NAN"
    return f"{'-' * (value < 0)}INFINITY" if math.isinf(value) else f"{np.float32(value):.9e}f"


def format_short_float(value: float) -> str:
    """Return the shortest C literal that parses to `value` as a float32."""
    return f"{np.float32(value)!s}f" if math.isfinite(value) else format_float(value)


def format_initializer(items: Iterable[str]) -> str:
    """Return an array initializer of `items`. With no items it holds a zero, since C forbids an empty one."""
    lines = wrap(", ".join(items) or "0", 116, break_long_words=False, break_on_hyphens=False)
    return f"{{{lines[0]}}}" if len(lines) == 1 else "{\n    " + "\n    ".join(lines) + "\n}"


def format_table(name: str, values: NDArray[Any]) -> str:
    """Return the definition of the constant array `name` of the flattened `values`, which are float32 or integers."""
    if values.dtype == np.float32:
        c_type, items = "float", map(format_short_float, values.ravel().tolist())
    else:
        c_type, items = f"{values.dtype}_t", map(str, values.ravel().tolist())
    return f"static const {c_type} {name}[] ALIGNED = {format_initializer(items)};"


def add_name_suffix(code: str, suffix: str) -> str:
    """Append `suffix` to the static names in `code`, and undefine its macros, so that a file can hold several."""
    names = re.findall(r"^(?:static|NOINLINE|INLINE) [^=(\[]*?(\w+)[(\[]", code, re.MULTILINE)
    macros = re.findall(r"^#define (\w+)", code, re.MULTILINE)
    renamed = re.sub(rf"\b({'|'.join(names)})\b(?! \w)", rf"\1{suffix}", code)
    return renamed + "".join(f"#undef {name}\n" for name in macros)


def format_offset(*terms: tuple[Index, int]) -> str:
    """Return the C expression for the sum of index times stride over `terms`, with the constants folded."""
    constant = sum(index * stride for index, stride in terms if isinstance(index, int))
    products = [
        index if stride == 1 else f"{index if index.isidentifier() else f'({index})'} * {stride}"
        for index, stride in terms
        if isinstance(index, str) and stride
    ]
    return " + ".join([*products, str(constant)] if constant or not products else products)


def shift_index(index: Index, amount: int) -> Index:
    return index + amount if isinstance(index, int) else format_offset((index, 1), (amount, 1))


def format_address(view: View, row: Index, column: Index) -> str:
    """Return the address of an element of the resolved `view`. Each channel of the samples has a separate pointer."""
    if view.buffer == IN_SAMPLES:
        return f"samples[{row}] + ({column})"
    base = {IN_WEIGHTS: "weights", IN_INT16_SCRATCH: "(aliased_int16 *)scratch"}.get(view.buffer, "scratch")
    return f"{base} + ({format_offset((row, view.row_stride), (column, view.column_stride), (view.offset, 1))})"


def format_reduction(reduction: Reduction, first: str, second: str) -> str:
    return f"{first} + {second}" if reduction == "sum" else f"v{reduction}({first}, {second})"


def format_reduction_tree(reduction: Reduction, values: list[str]) -> str:
    """Reduce `values` as a balanced tree, whose branches the processor can compute in parallel."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    left, right = (format_reduction_tree(reduction, branch) for branch in (values[:middle], values[middle:]))
    return f"({format_reduction(reduction, left, right)})"


class CodeWriter:
    """The body of one C function. With `int16_samples`, it reads int16 samples, times each channel's `scales`."""

    def __init__(self, unit: VectorUnit, int16_samples: bool = False) -> None:
        self.unit, self.lanes, self.int16_samples = unit, unit.lanes, int16_samples
        self.table_bytes = 0
        self._variables_by_line: dict[int, str] = {}
        self._lines: list[str] = []
        self._indent_level, self._name_count = 1, 0

    def __str__(self) -> str:
        """Return the text without its unused variables, which compilers warn about."""
        use_counts, live_lines = Counter(re.findall(r"\w+", "\n".join(self._lines))), []
        for index, line in reversed(list(enumerate(self._lines))):
            if index in self._variables_by_line and use_counts[self._variables_by_line[index]] == 1:
                use_counts.subtract(re.findall(r"\w+", line))
            else:
                live_lines.append(line)
        return "\n".join(reversed(live_lines))

    def emit(self, line: str) -> None:
        self._lines.append("    " * self._indent_level + line)

    def declare(self, initial_value: str, c_type: str = "vec", prefix: str = "v") -> str:
        """Declare a variable and return its name, which is `prefix` and a unique number."""
        self._variables_by_line[len(self._lines)] = name = self._make_name(prefix)
        self.emit(f"{c_type} {name} = {initial_value};")
        return name

    def declare_table(self, prefix: str, values: NDArray[Any]) -> str:
        """Declare a static constant array of `values` and return its name."""
        self.table_bytes += values.nbytes
        name = self._make_name(prefix)
        for line in format_table(name, values).splitlines():
            self.emit(line)
        return name

    def load_scalar(self, view: View, row: Index, column: Index) -> str:
        """Return the C expression for an element of `view`, as a float."""
        value = f"*({format_address(view, row, column)})"
        if view.buffer == IN_SAMPLES and self.int16_samples:
            return f"((float){value} * scales[{row}])"
        return f"(float){value}" if view.buffer == IN_INT16_SCRATCH else value

    def store_scalar(self, view: View, row: Index, column: Index, value: str) -> None:
        self.emit(f"*({format_address(view, row, column)}) = {value};")

    @contextmanager
    def open_block(self, header: str = "") -> Iterator[None]:
        self.emit(f"{header} {{".lstrip())
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.emit("}")

    @contextmanager
    def open_loop(self, prefix: str, start: int, stop: int, step: int = 1, unroll: int = 1) -> Iterator[Index]:
        """Emit a loop and yield its variable. For a single iteration, emit a plain block and yield `start`."""
        if 0 < stop - start <= step:
            with self.open_block():
                yield start
            return
        name = self._make_name(prefix)
        self.emit(f"UNROLL({unroll})")
        with self.open_block(f"for (ptrdiff_t {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def iter_tiles(self, prefix: str, length: int, tile_size: int) -> Iterator[tuple[Index, int]]:
        """Yield a tile's start and size: once inside a loop over the full tiles, and once for the remainder."""
        full_length = length - length % tile_size
        for start, stop, step in ((0, full_length, tile_size), (full_length, length, length - full_length)):
            if stop > start:
                with self.open_loop(prefix, start, stop, step) as index:
                    yield index, step

    def _make_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"


class VectorSlice:
    """The elements of a step's matrix that one vector holds: `lane_count` rows or columns from (`row`, `column`)."""

    def __init__(self, code: CodeWriter, lanes_are_rows: bool, row: Index, column: Index, lane_count: int) -> None:
        self.lane_count = lane_count
        self._code, self._lanes_are_rows, self._row, self._column = code, lanes_are_rows, row, column
        self._variables: dict[tuple[Expression, str], str] = {}

    def load(self, view: View) -> str:
        """Return the C expression that loads from `view`. It may overread scratch and weights, which are padded."""
        stride, address = self._get_stride(view), format_address(view, self._row, self._column)
        if stride == 0 or self._code.lanes == 1:
            return f"splat({self._code.load_scalar(view, self._row, self._column)})"
        if stride == 1 and (self.lane_count == self._code.lanes or view.buffer != IN_SAMPLES):
            return f"load({address})"
        return f"gather({address}, {stride}, {self.lane_count})"

    def store(self, view: View, value: str, is_padded: bool = False) -> None:
        """Emit a store of `value` to `view`. With `is_padded`, the lanes past the view's last row may be written."""
        code, stride, address = self._code, self._get_stride(view), format_address(view, self._row, self._column)
        if view.buffer == IN_INT16_SCRATCH:
            code.emit(f"*({address}) = to_int16({value});")
        elif code.lanes == 1:
            code.emit(f"*({address}) = {value};")
        elif (stride == 1 and self.lane_count == code.lanes) or (self._lanes_are_rows and is_padded):
            code.emit(f"store({address}, {value});")
        else:
            code.emit(f"scatter({address}, {stride}, {self.lane_count}, {value});")

    def evaluate(self, expression: Expression, value: str = "") -> str:
        """Return a variable that holds `expression` for the step's `value`. Common subexpressions are computed once."""
        if expression.op == "value":
            return value
        if (expression, value) not in self._variables:
            self._variables[expression, value] = self._code.declare(self._format_expression(expression, value))
        return self._variables[expression, value]

    def _format_expression(self, expression: Expression, value: str) -> str:
        if expression.view:
            return self.load(expression.view)
        if expression.op == "constant":
            return f"splat({format_float(expression.constant)})"
        operands = [self.evaluate(operand, value) for operand in (expression.left, expression.right) if operand]
        if expression.op in _INFIX_OPERATORS:
            return f" {_INFIX_OPERATORS[expression.op]} ".join(operands)
        if expression.op in ("Max", "Min") and expression.left and expression.left.op == "constant":
            operands.reverse()  # vmax and vmin propagate a NaN in their first operand
        return f"v{expression.op.lower()}({', '.join(operands)})"

    def _get_stride(self, view: View) -> int:
        return view.row_stride if self._lanes_are_rows else view.column_stride


def slice_row(code: CodeWriter, row: Index, first_column: Index, lane_count: int) -> VectorSlice:
    """Return the vector of `lane_count` adjacent columns of `row`."""
    return VectorSlice(code, False, row, first_column, lane_count)


def slice_column(code: CodeWriter, first_row: Index, column: Index, lane_count: int) -> VectorSlice:
    """Return the vector of `lane_count` adjacent rows of `column`."""
    return VectorSlice(code, True, first_row, column, lane_count)
