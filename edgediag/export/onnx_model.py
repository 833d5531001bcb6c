"""A mode's graph as an ONNX file that keeps the bundle's contract (see `storage/manifest.py`)."""

from itertools import groupby

import onnx
import torch
from onnx import helper

from edgediag.export.builder import GraphExporter
from edgediag.export.delegate import emit_onnx, export_with_torch, is_real_tensor
from edgediag.export.features import emit_features
from edgediag.export.operators import find_emitter
from edgediag.graph.cost import list_runtime_nodes
from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.run import make_example_inputs, trace
from edgediag.onnx_graph.preprocessing import Value, compute_zscore_scale, emit_operator, emit_standardization
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, PREPROCESSING, SAMPLES
from edgediag.spec.preprocessing import Operator


@torch.no_grad()
def to_onnx(graph: Graph, as_images: bool = True, features: bool = False) -> bytes:
    """Return `graph` as an ONNX file. An absent sensor's branch is folded into constants.

    `as_images` writes 1-D convolutions as 2-D ones of height 1, and `features` adds the output of that name.
    """
    builder = GraphExporter(trace(graph, make_example_inputs(graph, 1)), graph.varying, as_images)
    builder.define(SAMPLES, SAMPLES)
    builder.scope = PREPROCESSING
    input_shape = builder.get_shape(Ref(SAMPLES))
    zscores = emit_standardization(builder, SAMPLES, input_shape, compute_zscore_scale(input_shape), INVERSE_LEVELS)

    delegated_nodes: list[Node] = []
    for origin, nodes in groupby(list_runtime_nodes(graph), lambda node: node.origin):
        if origin:
            _flush_delegated_nodes(builder, graph, delegated_nodes)
            _emit_preprocessing(builder, origin.operator, list(nodes))
            continue
        for node in nodes:
            emitter = emit_onnx if node.op == "onnx" else find_emitter(builder, node)
            if node.op == "zscore":
                builder.define(node.name, zscores)
            elif emitter is None or not _can_end_subgraph(graph, builder, delegated_nodes):
                delegated_nodes.append(node)
            else:
                _flush_delegated_nodes(builder, graph, delegated_nodes)
                builder.scope = _get_scope(node)
                emitter(builder, node.with_batch_size(1))
    _flush_delegated_nodes(builder, graph, delegated_nodes)

    logits = builder.read(Ref(graph.output))
    builder.nodes.append(helper.make_node("Identity", [logits], [LOGITS], LOGITS))
    shapes = {LOGITS: builder.get_shape(Ref(graph.output)), INVERSE_LEVELS: (*input_shape[:2], 1)}
    if features:
        tensor, width = emit_features(builder, graph, zscores)
        builder.nodes.append(helper.make_node("Identity", [tensor], [FEATURES], FEATURES))
        shapes[FEATURES] = (1, width)
    data = builder.serialize_model({SAMPLES: input_shape}, shapes)
    onnx.checker.check_model(data)
    return data


def _emit_preprocessing(builder: GraphExporter, operator: Operator, nodes: list[Node]) -> None:
    """Emit `operator` in the place of the `nodes` that compute it in PyTorch."""
    builder.scope, source = _get_scope(nodes[0]), Ref(nodes[0].sources[0])
    tensor_shape = builder.get_tensor_shape(source)
    result = emit_operator(
        builder, operator, Value(builder.read(source, tensor_shape), builder.get_shape(source), tensor_shape)
    )
    builder.define(nodes[-1].name, result.tensor, result.tensor_shape)


def _get_scope(node: Node) -> str:
    return f"{PREPROCESSING}/{node.name}" if node.frozen else node.name


def _can_end_subgraph(graph: Graph, builder: GraphExporter, delegated_nodes: list[Node]) -> bool:
    """Return whether no later node reads a tuple or a complex tensor from the `delegated_nodes`."""
    non_tensor_nodes = [node for node in delegated_nodes if not is_real_tensor(builder.examples[node.name])]
    return all(user in delegated_nodes for node in non_tensor_nodes for user in graph.users[node.name])


def _flush_delegated_nodes(builder: GraphExporter, graph: Graph, delegated_nodes: list[Node]) -> None:
    if delegated_nodes:
        builder.scope = _get_scope(delegated_nodes[0])
        export_with_torch(builder, graph, delegated_nodes)
        delegated_nodes.clear()
