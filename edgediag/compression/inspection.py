"""The result of `edgediag inspect` for a model: each layer's width and cost, the channel groups and the locks."""

import torch
from msgspec import Struct
from torch import nn

from edgediag.compression.channels import ChannelAnalysis, analyze_channels
from edgediag.graph import cost
from edgediag.graph.ir import Graph
from edgediag.importers.adapter import adapt_model
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.spec.errors import InputError
from edgediag.spec.model import ModelSpec, Sensor

_MAX_GUESSED_CHANNELS = 16


class Layer(Struct):
    name: str
    kind: str
    width: int | None
    parameters: int
    macs: int
    groups: list[int]  # indices into `Inspection.groups`
    locked: str | None  # the reason why some or all of its outputs cannot be removed


class Group(Struct):
    channels: int
    layers: list[str]


class Inspection(Struct):
    parameters: int
    macs: int
    prunable_fraction: float
    layers: list[Layer]
    groups: list[Group]


def capture_without_data(
    model: nn.Module,
    channels: dict[str, int],
    window: int,
    sample_rate: float | None,
    normalize: str,
    preprocess: nn.Module | None,
) -> Teacher:
    """Capture `model` on random windows, and return it as a `Teacher`.

    `channels` is each sensor's channel count. A count of 0 is replaced by the smallest that the model accepts.
    `preprocess` is the user's module, which runs after `normalize`.
    """
    errors = []
    for guessed_count in range(1, 2 if all(channels.values()) else _MAX_GUESSED_CHANNELS + 1):
        sensors = tuple(Sensor(name, (), count or guessed_count) for name, count in channels.items())
        spec = ModelSpec(classes=(), sensors=sensors, window=window, sample_rate=sample_rate, normalize=normalize)
        preprocessor = Preprocessor(spec, preprocess)
        windows = torch.randn(8, preprocessor.spec.total_channels, window, generator=torch.Generator().manual_seed(0))
        try:
            adapter = adapt_model(model, preprocessor(windows))
        except InputError as error:
            errors.append(error)
        else:
            return Teacher(adapter, preprocessor, windows)
    raise errors[0]


def inspect_graph(graph: Graph) -> Inspection:
    """Return the size of `graph`, its channel groups, and the cost and prunability of each layer."""
    channels, layers = analyze_channels(graph), []
    for node in cost.list_runtime_nodes(graph):
        if (macs := cost.count_node_macs(node, channels.shapes)) and not node.frozen:
            group_indices = [index for index, group in enumerate(channels.groups) if node in group.layers]
            default_reason = (
                "its width cannot change" if node.is_layer else f"the outputs of {node.kind} are not pruned"
            )
            lock_reason = channels.locks.get(node.name, None if group_indices else default_reason)
            width = len(node["weight"]) if node.is_layer else None
            name = graph.titles.get(node.name, node.title)
            layers.append(
                Layer(name, node.kind, width, cost.count_node_parameters(node), macs, group_indices, lock_reason)
            )
    group_summaries = [
        Group(len(group.units) * group.channels_per_unit, [graph.titles[layer.name] for layer in group.layers])
        for group in channels.groups
    ]
    size = cost.compute_size(graph)
    return Inspection(size.parameters, size.macs, _compute_prunable_fraction(graph, channels), layers, group_summaries)


def _compute_prunable_fraction(graph: Graph, channels: ChannelAnalysis) -> float:
    """Return the fraction of MACs in layers with removable input or output channels."""
    macs_by_node = {
        node: cost.count_node_macs(node, channels.shapes) for node in cost.list_runtime_nodes(graph) if not node.frozen
    }
    prunable_nodes = [
        node
        for node in macs_by_node
        if node.is_layer and (node.name in channels.labels or channels.get_input_units(node) is not None)
    ]
    return sum(macs_by_node[node] for node in prunable_nodes) / max(sum(macs_by_node.values()), 1)
