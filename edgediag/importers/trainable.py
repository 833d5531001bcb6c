"""Converts between the training form and the inference form of a graph.

In the training form, dropout is a node. So is a tensor that several layers share, and each step that computes a weight
from parameters, as `weight_norm` does. The layers then read those nodes in place of a tensor.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgediag.graph.ir import Batch, Graph, Node, Ref, iter_leaves, map_leaves
from edgediag.graph.run import DROPOUTS, RECURRENT, run_node

_SHARED_TENSOR_OP = "aten.alias.default"


def mark_parameters(graph: Graph, parameters: Collection[int]) -> Graph:
    """Return `graph` with the tensors whose ids are in `parameters` marked as learned, and shared ones as nodes."""

    def find_mutable_tensors(node: Node) -> dict[int, str]:
        statistics = ("mean", "variance") * (node.op == "batch_norm")
        pairs = (
            (key, leaf) for key, value in node.args.items() for leaf in iter_leaves(value) if isinstance(leaf, Tensor)
        )
        return {id(leaf): key for key, leaf in pairs if id(leaf) in parameters or key in statistics}

    def append_node(node: Node) -> None:
        learned = tuple(
            key for key, value in node.args.items() if any(id(leaf) in parameters for leaf in iter_leaves(value))
        )
        nodes.append(replace(node, learned=learned))

    use_counts = Counter(tensor for node in graph.nodes for tensor in find_mutable_tensors(node))
    nodes: list[Node] = []
    shared: dict[int, Ref] = {}
    for node in graph.nodes:
        keys = find_mutable_tensors(node)
        for leaf in iter_leaves(node.args):
            if use_counts[id(leaf)] > 1 and id(leaf) in keys and id(leaf) not in shared:
                shared[id(leaf)] = Ref(name := f"shared_{len(shared)}")
                append_node(Node(name, _SHARED_TENSOR_OP, {keys[id(leaf)]: leaf}, node.layer))
        append_node(replace(node, args=map_leaves(node.args, lambda leaf: shared.get(id(leaf), leaf))))
    return replace(graph, nodes=tuple(nodes))


@torch.no_grad()
def convert_for_inference(graph: Graph) -> Graph:
    """Return `graph` without dropout and with each weight folded to a plain tensor, so that it can be pruned."""
    values: dict[str, Any] = {}
    nodes = []
    for node in graph.nodes:
        args = map_leaves(node.args, lambda leaf: values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)
        args |= {key: 0.0 for key in ("dropout_p", *["dropout"] * (node.op in RECURRENT)) if key in args}
        node = Node(node.name, node.op, args, node.layer)
        if node.op in DROPOUTS:
            values[node.name] = node["input"]
        elif any(isinstance(leaf, (Ref, Batch)) for leaf in iter_leaves(args)):
            nodes.append(node)
        else:
            values[node.name] = run_node(node, {}, 1, torch.device("cpu"))
    return graph.with_nodes(nodes, values.get(graph.output, Ref(graph.output)).name)
