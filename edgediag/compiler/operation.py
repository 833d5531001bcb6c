"""The context in which one ONNX node is lowered into a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edgediag.compiler.program import LazyTensor, Program, Shape, to_matrix_shape
from edgediag.compiler.reading import OnnxNode
from edgediag.compiler.steps import Capabilities, Expression, View, load
from edgediag.spec.errors import UnsupportedError, format_setting


def make_unsupported_operator_error(capabilities: Capabilities, description: str) -> UnsupportedError:
    return UnsupportedError(
        f"The {capabilities.backend} backend has no kernel for {description}. "
        f"Use {format_setting('backend', 'onnxruntime')}."
    )


@dataclass(frozen=True)
class Operation:
    program: Program
    node: OnnxNode

    @property
    def input_name(self) -> str:
        return self.node.inputs[0]

    @property
    def input_shape(self) -> Shape:
        return self.program.shapes[self.input_name]

    @property
    def output_shape(self) -> Shape:
        return self.program.shapes[next(filter(None, self.node.outputs))]

    @property
    def output_matrix_shape(self) -> tuple[int, int]:
        return to_matrix_shape(self.output_shape)

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def get_constant_inputs(self, count: int) -> list[Any]:
        """Return the arrays of the `count` inputs after the first, which must be constant. An omitted one is None."""
        names = (self.node.inputs[1:] + [""] * count)[:count]
        self.require(all(name in self.program.arrays for name in names if name), "with computed parameters")
        return [self.program.arrays.get(name) for name in names]

    def materialize_input(self) -> View:
        return self.program.materialize(self.input_name)

    def require(self, condition: object, unsupported_form: str) -> None:
        """Raise UnsupportedError unless `condition`. In its message, `unsupported_form` follows the operator's name."""
        if not condition:
            raise make_unsupported_operator_error(self.program.capabilities, f"{self.node.op} {unsupported_form}")

    def apply_per_channel(self, op: str, tensor: LazyTensor, values: Any) -> LazyTensor:
        """Return `op` of `tensor` and the constant `values`, one per row. If `values` is None, return `tensor`."""
        if values is None:
            return tensor
        self.require(values.size in (1, tensor.row_count), "with parameters of this shape")
        operand = load(self.program.allocate_constant(values.reshape(-1, 1)))
        return tensor.with_expression(Expression(op, tensor.expression, operand))


# Returns the node's first output, or None if it has registered the outputs with the program itself.
Lowering = Callable[[Operation], LazyTensor | View | None]
