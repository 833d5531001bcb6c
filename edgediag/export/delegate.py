"""Hands the nodes that have no emitter of ours (recurrent layers, attention, FFTs, ...) to `torch.onnx`."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from edgediag.export.builder import GraphExporter
from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.run import run_node
from edgediag.importers.capture import summarize_error, suppress_output
from edgediag.spec.errors import InputError
from edgediag.spec.model import OPSET


def is_real_tensor(value: Any) -> bool:
    """Return whether `value` is a real tensor, the only kind that can enter or leave a delegated subgraph."""
    return isinstance(value, Tensor) and not value.is_complex()


class _Subgraph(nn.Module):
    def __init__(self, nodes: Sequence[Node], inputs: list[str], outputs: list[str], constants: dict[str, Any]) -> None:
        super().__init__()
        self.nodes, self.inputs, self.outputs, self.constants = nodes, inputs, outputs, constants

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = self.constants | dict(zip(self.inputs, tensors, strict=True))
        for node in self.nodes:
            values[node.name] = run_node(node, values, 1, torch.device("cpu"))
        return tuple(values[name] for name in self.outputs)


def export_with_torch(builder: GraphExporter, graph: Graph, nodes: Sequence[Node]) -> None:
    """Export `nodes` with `torch.onnx`, and add the result to `builder`."""
    node_names = {node.name for node in nodes}
    sources = [
        name for name in dict.fromkeys(name for node in nodes for name in node.sources) if name not in node_names
    ]
    inputs = [name for name in sources if name in graph.varying]
    outputs = [
        node.name
        for node in nodes
        if node.name == graph.output or any(user.name not in node_names for user in graph.users[node.name])
    ]
    constants = {name: builder.examples[name] for name in sources if name not in graph.varying}
    examples = tuple(builder.examples[name].clone(memory_format=torch.contiguous_format) for name in inputs)
    try:
        with suppress_output():
            program = torch.onnx.export(
                _Subgraph(nodes, inputs, outputs, constants).eval(), examples, opset_version=OPSET
            )
    except Exception as error:  # the exporter wraps whatever went wrong
        kinds = ", ".join(sorted({f"{node.kind} (in {node.title})" for node in nodes if node.op.startswith("aten.")}))
        raise InputError(
            f"PyTorch cannot export {kinds} to ONNX ({summarize_error(error.__cause__ or error)}). "
            "Write that part of the model with other operators."
        ) from error
    assert program is not None
    _merge_model(builder, program.model_proto, inputs, outputs)


def emit_onnx(builder: GraphExporter, node: Node) -> None:
    """Copy the nodes of the ONNX teacher in `node` into `builder`."""
    _merge_model(builder, onnx.load_from_string(node["model"].numpy().tobytes()), node.sources, [node.name])


def _merge_model(builder: GraphExporter, model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for opset in model.opset_import:
        builder.opsets[opset.domain] = max(builder.opsets.get(opset.domain, 0), opset.version)
    subgraph = onnx.compose.add_prefix_graph(model.graph, f"{builder.scope}/")
    for tensor, name in zip(subgraph.input, inputs, strict=True):
        builder.nodes.append(onnx.helper.make_node("Identity", [builder.read(Ref(name))], [tensor.name], tensor.name))
    for node in subgraph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    for constant in subgraph.initializer:
        del constant.metadata_props[:]
    builder.nodes += subgraph.node
    builder.constants += subgraph.initializer
    for tensor, name in zip(subgraph.output, outputs, strict=True):
        builder.define(name, tensor.name)
