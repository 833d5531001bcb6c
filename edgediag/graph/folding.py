"""Exact simplifications of a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.run import SHAPE_BATCH, infer_shapes, is_elementwise, make_example_inputs, run, trace

_OUTPUT_ACTIVATIONS = ("softmax", "_softmax", "log_softmax", "_log_softmax", "sigmoid")


def fold_batch_norms(graph: Graph) -> Graph:
    """Return `graph` with each batch norm that directly follows a layer folded into that layer's weights."""
    ranks = {name: len(shape) for name, shape in infer_shapes(graph).items()}
    for name in [node.name for node in graph.nodes if node.op == "batch_norm"]:
        norm = graph.by_name[name]
        layer = graph.by_name.get(norm.sources[0])
        if layer and graph.get_sole_user(layer.name) and layer.is_layer and (layer.op == "conv" or ranks[name] == 2):
            scale = norm["weight"] / torch.sqrt(norm["variance"] + norm["eps"])
            folded = layer.with_args(
                weight=layer["weight"] * scale.reshape(-1, *[1] * (layer["weight"].ndim - 1)),
                bias=(layer["bias"] - norm["mean"]) * scale + norm["bias"],
            )
            graph = graph.replace_nodes([folded]).bypass_node(name, layer.name)
    return graph


def bypass_concatenations(graph: Graph) -> Graph:
    """Return `graph` with each slice of a concatenation reading the concatenated operand directly.

    A model that stacks its sensors and splits them again then has independent branches.
    """
    shapes_by_name = infer_shapes(graph)
    for name in [node.name for node in graph.nodes if node.op == "slice" and node["axis"] > 0]:
        slice_node = graph.by_name.get(name)
        concat = slice_node and graph.by_name.get(slice_node.sources[0])
        if (
            not slice_node
            or not concat
            or concat.op != "cat"
            or concat["axis"] != slice_node["axis"]
            or len(concat.sources) < len(concat["input"])
        ):
            continue
        start, stop, _ = slice(slice_node["start"], slice_node["stop"]).indices(
            shapes_by_name[concat.name][slice_node["axis"]]
        )
        for operand in concat.sources:
            length = shapes_by_name[operand][slice_node["axis"]]
            if (start, stop, slice_node["step"]) == (0, length, 1):
                graph = graph.bypass_node(name, operand)
            elif 0 <= start < stop <= length:
                graph = graph.replace_nodes([slice_node.with_args(input=Ref(operand), start=start, stop=stop)])
            start, stop = start - length, stop - length
    return graph.with_nodes(graph.nodes)


@torch.no_grad()
def simplify_operands(graph: Graph) -> Graph:
    """Return `graph` with broadcasting left to the pointwise operators, so that their channels can be tracked.

    An operand loses its `expand`. One that no input affects, such as an absent sensor's branch, becomes a constant.
    """
    unbatched_values, batched_values = (trace(graph, make_example_inputs(graph, batch)) for batch in (1, SHAPE_BATCH))
    simplified = []
    for node in graph.nodes:
        if node.name not in graph.varying or not is_elementwise(node):
            continue
        operands = {key: value.name for key, value in node.args.items() if isinstance(value, Ref)}
        for key, name in operands.items():
            other_shapes = [
                batched_values[other].shape
                for other_key, other in operands.items()
                if other_key != key and node[other_key] == Ref(other)
            ]
            source = graph.by_name.get(name)
            if source is None or batched_values[node.name].shape not in other_shapes:
                continue
            if name not in graph.varying:
                sizes = zip(unbatched_values[name].shape, batched_values[name].shape, strict=False)
                if all(unbatched_size in (1, batched_size) for unbatched_size, batched_size in sizes) and bool(
                    (unbatched_values[name] == batched_values[name]).all()
                ):
                    node = node.with_args(**{key: unbatched_values[name]})
            elif source.kind == "expand":
                node = node.with_args(**{key: source["input"]})
        simplified.append(node)
    return graph.with_nodes(graph.replace_nodes(simplified).nodes)


@torch.no_grad()
def convert_output_to_logits(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    """Return `graph` without a final softmax, log-softmax or sigmoid, judged on the example `inputs`.

    Probabilities that are computed otherwise, as by voting, get a logarithm.
    """
    values, tail = trace(graph, inputs), []
    node: Node | None = graph.by_name[graph.output]
    while (
        node
        and len(node.sources) == 1
        and node.kind in (*_OUTPUT_ACTIVATIONS, "reshape", "log", "add", "clamp", "clamp_min")
    ):
        tail.append(node)
        node = graph.by_name.get(node.sources[0])
    output = values[graph.output]
    while tail and tail[-1].kind not in _OUTPUT_ACTIVATIONS:
        tail.pop()
    stripped = graph
    for node in (node for node in tail if node.op != "reshape"):
        stripped = stripped.bypass_node(node.name, node.sources[0])
    if tail and torch.equal(run(stripped, *inputs).argmax(1), output.argmax(1)):
        return stripped
    if (output >= 0).all() and torch.allclose(output.sum(1), torch.ones(()), atol=1e-4):
        floor = Node("floor", "aten.clamp.default", {"input": Ref(graph.output), "min": 1e-12, "max": None})
        return graph.with_nodes([*graph.nodes, floor, Node("log", "aten.log.default", {"input": Ref("floor")})], "log")
    return graph
