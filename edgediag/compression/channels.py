"""Finds which channels can be removed, and which must be removed together.

Every output channel of a layer gets an id. The rules in `channel_rules.py` propagate the ids through the graph, tie
those that meet in a sum or product, and lock those that cannot be removed exactly. A set of tied ids is a *unit*, which
one gate controls. Units that appear in the same tensors are interchangeable, and form a *group*.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgediag.compression.channel_rules import LOCKED, ChannelIds, ChannelLabels, ChannelTracker, propagate_labels
from edgediag.graph.ir import Graph, Node, Shape
from edgediag.graph.run import RECURRENT, infer_shapes

KeepMask = NDArray[np.bool_]  # whether each unit is kept; unit LOCKED represents all locked channels


@dataclass(frozen=True)
class ChannelGroup:
    units: ChannelIds
    layers: tuple[Node, ...]  # the layers that produce them; empty for the constant channels of an absent sensor
    channels_per_unit: int


@dataclass(frozen=True)
class ChannelAnalysis:
    labels: dict[str, ChannelLabels]  # per value with removable channels: their axis, and the unit of each
    groups: tuple[ChannelGroup, ...]
    locks: dict[str, str]  # per layer with locked outputs: the reason
    shapes: dict[str, Shape]

    def make_keep_mask(self) -> KeepMask:
        """Return a mask that keeps every unit."""
        return np.ones(1 + sum(len(group.units) for group in self.groups), dtype=bool)

    def get_input_units(self, node: Node) -> ChannelIds | None:
        """Return the unit of each input column of the weights of `node`.

        Return None unless the node mixes removable channels into new ones.
        """
        labels = self.labels.get(node.sources[0]) if node.is_layer or node.op in RECURRENT else None
        if labels is None or is_depthwise(node):
            return None
        return labels.ids[: len(labels.ids) // node.args.get("groups", 1)]


def is_depthwise(node: Node) -> bool:
    return node.op == "conv" and node["groups"] > 1 and node["weight"].shape[1] == 1


def analyze_channels(graph: Graph) -> ChannelAnalysis:
    """Return the removable channels of `graph` as units and groups, and the reason for each locked layer."""
    tracker = ChannelTracker(graph, infer_shapes(graph))
    for node in graph.nodes:
        if node.name in graph.varying:
            propagate_labels(tracker, node)
    tracker.lock_channels(tracker.labels.get(graph.output), "the class outputs")

    components = tracker.find_components()
    lock_reasons = {
        int(components[channel_id]): reason for channel_id, reason in reversed(tracker.lock_reasons.items())
    }
    free_components = np.setdiff1d(components, list(lock_reasons))
    unit_by_id = np.where(
        np.isin(components, free_components), np.searchsorted(free_components, components) + 1, LOCKED
    )
    labels = {
        name: ChannelLabels(id_labels.axis, unit_by_id[id_labels.ids]) for name, id_labels in tracker.labels.items()
    }
    labels = {name: unit_labels for name, unit_labels in labels.items() if unit_labels.ids.any()}

    layers = [node for node in graph.nodes if node.is_layer and node.name in tracker.labels]
    locks = {
        layer.name: lock_reasons[int(component)]
        for layer in layers
        for component in components[tracker.labels[layer.name].ids]
        if component in lock_reasons
    }
    return ChannelAnalysis(labels, _group_units(labels, layers), locks, tracker.shapes)


def _group_units(labels: dict[str, ChannelLabels], layers: list[Node]) -> tuple[ChannelGroup, ...]:
    """Group the units that occur equally often in the same values."""
    occurrences_by_unit: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for name, value_labels in labels.items():
        for unit, count in zip(
            *np.unique(value_labels.ids[value_labels.ids != LOCKED], return_counts=True), strict=True
        ):
            occurrences_by_unit[int(unit)].append((name, int(count)))
    units_by_signature: dict[tuple[tuple[str, int], ...], list[int]] = defaultdict(list)
    for unit_id, occurrences in occurrences_by_unit.items():
        units_by_signature[tuple(occurrences)].append(unit_id)
    groups = []
    for signature, units in units_by_signature.items():
        counts = dict(signature)
        producers = tuple(layer for layer in layers if layer.name in counts)
        groups.append(ChannelGroup(np.array(units), producers, counts[producers[0].name] if producers else 1))
    return tuple(groups)
