"""An ONNX file as a list of nodes whose shapes are all known."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray

from edgediag.compiler.program import Shape
from edgediag.onnx_graph.functions import inline_functions
from edgediag.spec.errors import InputError


@dataclass(frozen=True)
class OnnxNode:
    op: str
    inputs: list[str]  # an omitted input is ""
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass
class OnnxGraph:
    nodes: list[OnnxNode]
    outputs: list[str]
    shapes: dict[str, Shape]  # an unknown length is 0
    arrays: dict[str, NDArray[Any]]

    def list_required_nodes(self) -> list[OnnxNode]:
        """Return the nodes that the outputs depend on, in execution order."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.outputs)):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]


def read_graph(model: bytes, named_operators: Collection[str] = ()) -> OnnxGraph:
    """Return the graph of the ONNX file `model`, with every function but `named_operators` inlined.

    Generated code trusts every shape, so all are inferred again, and InputError is raised if they disagree.
    """
    try:
        proto = onnx.load_from_string(model)
        if any(onnx.external_data_helper.uses_external_data(tensor) for tensor in proto.graph.initializer):
            raise ValueError("its weights are in another file")
        onnx.checker.check_model(proto)
        proto = inline_functions(proto, named_operators)
        del proto.graph.value_info[:]
        graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True).graph
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            attributes = {attribute.name: _decode_attribute(attribute) for attribute in node.attribute}
            if node.op_type == "Constant" and "value" in attributes:
                arrays[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
            else:
                op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                nodes.append(OnnxNode(op, [*node.input], [*node.output], attributes))
    except Exception as error:  # protobuf's and ONNX's errors share no narrower base
        raise InputError(f"The model is no valid ONNX file: {error}\nCompress again, or upgrade onnx.") from error
    shapes = {
        value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    shapes = {name: () for node in nodes for name in (*node.inputs, *node.outputs)} | shapes
    shapes |= {name: array.shape for name, array in arrays.items()}
    return OnnxGraph(nodes, [value.name for value in graph.output], shapes, arrays)


def _decode_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
