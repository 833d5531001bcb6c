"""Gates and removes channels. With gates of 0 and 1, both give the same outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgediag.compression.channels import ChannelAnalysis, KeepMask, is_depthwise
from edgediag.graph.ir import Graph, Node, map_leaves
from edgediag.graph.run import RECURRENT, is_elementwise

_NORM_KINDS = ("batch_norm", "group_norm", "instance_norm")


def get_input_weights(node: Node) -> list[Tensor]:
    """Return the weights of `node` whose axis 1 indexes its input channels."""
    if node.op not in RECURRENT:
        return [node["weight"]]
    directions = 1 + node["bidirectional"]
    per_direction = len(node["params"]) // (node["num_layers"] * directions)
    return [node["params"][direction * per_direction] for direction in range(directions)]


def with_input_weights(node: Node, weights: list[Tensor]) -> Node:
    """Return `node` with `weights` in place of those that `get_input_weights` returns."""
    if node.op not in RECURRENT:
        return node.with_args(weight=weights[0])
    replacements = {id(old_weight): weight for old_weight, weight in zip(get_input_weights(node), weights, strict=True)}
    return node.with_args(params=[replacements.get(id(weight), weight) for weight in node["params"]])


def find_gate_indices(graph: Graph, channels: ChannelAnalysis, device: torch.device) -> dict[str, Tensor]:
    """Return, for each node that reads removable channels, the unit of each input column of its weights."""
    input_units = {node.name: channels.get_input_units(node) for node in graph.nodes}
    return {name: torch.from_numpy(units).to(device) for name, units in input_units.items() if units is not None}


def apply_gates(
    graph: Graph, channels: ChannelAnalysis, gates: Tensor, indices: Mapping[str, Tensor] | None = None
) -> Graph:
    """Return `graph` with each unit multiplied by its gate where a layer reads it (eq. 13).

    `gates[0]`, for the locked channels, is 1. Gating at the producer would differ from removal across a sigmoid or a
    batch norm's shift. A training loop passes `indices` from `find_gate_indices`, so that they are copied to the device
    only once.
    """
    if indices is None:
        indices = find_gate_indices(graph, channels, gates.device)
    gated_nodes = []
    for node in graph.nodes:
        if node.name in indices:
            column_gates = gates[indices[node.name]]
            weights = [
                weight * column_gates.reshape(-1, *[1] * (weight.ndim - 2)) for weight in get_input_weights(node)
            ]
            gated_nodes.append(with_input_weights(node, weights))
    return graph.replace_nodes(gated_nodes)


def remove_channels(graph: Graph, channels: ChannelAnalysis, keep: KeepMask) -> Graph:
    """Return `graph` without the units that are False in `keep`. Each group that a layer produces must keep a unit."""
    nodes = []
    for node in graph.nodes:
        pruned = _prune_outputs(node, channels, keep)
        if (units := channels.get_input_units(node)) is not None:
            pruned = with_input_weights(
                pruned, [_select_by_mask(weight, 1, keep[units]) for weight in get_input_weights(pruned)]
            )
        nodes.append(pruned)
    return graph.with_nodes(nodes)


def _select_by_mask(tensor: Tensor, axis: int, mask: KeepMask) -> Tensor:
    return tensor.index_select(axis, torch.from_numpy(np.flatnonzero(mask)).to(tensor.device))


def _prune_outputs(node: Node, channels: ChannelAnalysis, keep: KeepMask) -> Node:
    """Return `node` with its stored tensors and literal sizes reduced to the output channels that `keep` retains."""
    input_labels = channels.labels.get(node.sources[0]) if node.sources else None
    if node.op == "slice" and input_labels and input_labels.axis == node["axis"]:
        start, stop, _ = slice(node["start"], node["stop"]).indices(len(input_labels.ids))
        return node.with_args(
            start=int(keep[input_labels.ids[:start]].sum()), stop=int(keep[input_labels.ids[:stop]].sum())
        )
    labels = channels.labels.get(node.name)
    if labels is None:
        return node
    output_mask = keep[labels.ids]

    def slice_stored_tensors(axis: int) -> Node:
        def slice_leaf(leaf: Any) -> Any:
            is_per_channel = isinstance(leaf, Tensor) and leaf.ndim >= -axis and leaf.shape[axis] == len(output_mask)
            return _select_by_mask(leaf, axis, output_mask) if is_per_channel else leaf

        return replace(node, args=map_leaves(node.args, slice_leaf))

    if node.is_layer:
        pruned = node.with_args(
            weight=_select_by_mask(node["weight"], 0, output_mask), bias=_select_by_mask(node["bias"], 0, output_mask)
        )
        return (
            pruned.with_args(groups=node["groups"] * int(output_mask.sum()) // len(output_mask))
            if is_depthwise(node)
            else pruned
        )
    if node.kind == "group_norm":
        return slice_stored_tensors(-1).with_args(
            num_groups=node["num_groups"] * int(output_mask.sum()) // len(output_mask)
        )
    if node.kind in _NORM_KINDS and labels.axis == 1:
        return slice_stored_tensors(-1)
    if is_elementwise(node):
        return slice_stored_tensors(labels.axis - len(channels.shapes[node.name]))
    if node.op == "reshape":
        shape = [int(output_mask.sum()) if axis == labels.axis else size for axis, size in enumerate(node["shape"])]
        return node.with_args(shape=shape)
    if node.op == "cat" and labels.axis == node["axis"]:
        shapes = [
            operand.shape if isinstance(operand, Tensor) else channels.shapes[operand.name] for operand in node["input"]
        ]
        operand_masks = np.split(output_mask, np.cumsum([shape[labels.axis] for shape in shapes[:-1]], dtype=int))
        return node.with_args(
            input=[operand for operand, mask in zip(node["input"], operand_masks, strict=True) if mask.any()]
        )
    return node


def remove_constant_channels(graph: Graph, channels: ChannelAnalysis) -> Graph:
    """Return `graph` without the constant channels that an absent sensor feeds into a concatenation.

    This is exact if they are zero. Otherwise, the next layer's bias must be refitted.
    """
    keep = channels.make_keep_mask()
    for group in channels.groups:
        keep[group.units] = bool(group.layers)
    for labels in channels.labels.values():  # keep them in a value that has no other channels
        if not keep[labels.ids].any():
            keep[labels.ids] = True
    graph = remove_channels(graph, channels, keep)
    for name in [node.name for node in graph.nodes if node.op == "cat" and len(node["input"]) == 1]:
        graph = graph.bypass_node(name, graph.by_name[name].sources[0])
    return graph
