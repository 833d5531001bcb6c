"""Rules that propagate channel ids through each operator.

A rule takes the tracker and a node, and returns the labels of the node's output, or None if it has no removable
channels. An operator without a rule locks the channels of all its inputs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from edgediag.graph.ir import Batch, Graph, Node, Ref, Shape, iter_leaves
from edgediag.graph.run import RECURRENT, is_elementwise

ChannelIds = NDArray[np.intp]
LOCKED = 0


@dataclass(frozen=True)
class ChannelLabels:
    """The axis of a tensor along which channels could be removed, and the channel id at each index of that axis."""

    axis: int
    ids: ChannelIds


class InexactRemovalError(Exception):
    """Removing a channel of a node's input would change its other outputs. The message is the reason."""


class ChannelTracker:
    """Allocates channel ids, and records which are tied together and which are locked."""

    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        self.labels: dict[str, ChannelLabels] = {}
        self.lock_reasons = {LOCKED: "joined with channels that are fixed, such as the input's"}
        self._id_count = 1
        self._ties = [np.zeros((2, 1), dtype=np.intp)]

    def allocate_ids(self, count: int) -> ChannelIds:
        self._id_count += count
        return np.arange(self._id_count - count, self._id_count)

    def tie_ids(self, rows: Iterable[ChannelIds]) -> None:
        """Tie the ids in each column of `rows`, so that they are kept or removed together."""
        first, *others = rows
        self._ties += [np.stack([first, other]) for other in others]

    def lock_channels(self, labels: ChannelLabels | None, reason: str) -> None:
        """Mark the ids of `labels` as not removable. An id that is already locked keeps its first reason."""
        for channel_id in labels.ids.tolist() if labels else ():
            self.lock_reasons.setdefault(channel_id, reason)

    def find_components(self) -> ChannelIds:
        """Return, for each id, the index of its connected component in the graph of ties."""
        # Imported here because `train` never analyzes channels, and SciPy would count against its memory budget.
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ties = np.concatenate(self._ties, axis=1)
        adjacency = coo_array((np.ones(ties.shape[1]), tuple(ties)), (self._id_count,) * 2)
        components: ChannelIds = connected_components(adjacency)[1]
        return components

    def get_labels(self, value: Any) -> ChannelLabels | None:
        """Return the labels of the node argument `value`, or None if it has none."""
        return self.labels.get(value.name) if isinstance(value, Ref) else None

    def get_shape(self, value: Any) -> Shape:
        """Return the shape of the node argument `value`, which is a `Ref` or a stored tensor."""
        return self.shapes[value.name] if isinstance(value, Ref) else tuple(value.shape)


def _consume_input(tracker: ChannelTracker, node: Node, axis: int) -> ChannelLabels | None:
    """Return the labels of the node's input if they lie on `axis`, which the node mixes. Otherwise lock them."""
    labels = tracker.get_labels(node["input"])
    if labels and labels.axis != axis:
        tracker.lock_channels(labels, f"{node.title} reads them along another axis")
        return None
    return labels


def _propagate_conv(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    input_labels, groups = _consume_input(tracker, node, 1), node["groups"]
    output_channels, inputs_per_group = node["weight"].shape[:2]
    if groups > 1 and inputs_per_group == 1:  # depthwise: each output channel has its input channel's id
        return ChannelLabels(1, np.repeat(input_labels.ids, output_channels // groups)) if input_labels else None
    if input_labels:
        tracker.tie_ids(input_labels.ids.reshape(groups, -1))  # the groups must keep equal sizes
    if output_channels <= groups:
        return None
    return ChannelLabels(1, np.tile(tracker.allocate_ids(output_channels // groups), groups))


def _propagate_linear(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    axis = len(tracker.shapes[node.name]) - 1
    _consume_input(tracker, node, axis)
    return ChannelLabels(axis, tracker.allocate_ids(len(node["weight"]))) if len(node["weight"]) > 1 else None


def _propagate_recurrent(tracker: ChannelTracker, node: Node) -> None:
    if any(isinstance(weight, Ref) for weight in node["params"]):
        raise InexactRemovalError("has weights that depend on the data")
    _consume_input(tracker, node, 2)
    for state in iter_leaves(node["hx"]):
        tracker.lock_channels(tracker.get_labels(state), f"{node.title} takes them as its state")


def _propagate_elementwise(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    """Tie the operands' channels, aligned from the last axis as in broadcasting.

    Stored tensors lock nothing, because they are sliced along with the channels.
    """
    rank = len(tracker.shapes[node.name])
    operands = [leaf for leaf in iter_leaves(node.args) if isinstance(leaf, (Ref, Tensor))]
    labels_with_offsets = [
        (labels, rank - len(tracker.get_shape(operand)))
        for operand in operands
        if (labels := tracker.get_labels(operand))
    ]
    axes = {labels.axis + offset for labels, offset in labels_with_offsets}
    if not axes:
        return None
    axis = axes.pop()
    size = tracker.shapes[node.name][axis]
    if axes or any(len(labels.ids) != size for labels, _ in labels_with_offsets):
        raise InexactRemovalError("pairs them with another axis")
    for operand in operands:
        shape = tracker.get_shape(operand)
        if isinstance(operand, Ref) and not tracker.get_labels(operand) and ((1,) * rank + shape)[axis - rank] > 1:
            raise InexactRemovalError("joins them with channels that are fixed")
    tracker.tie_ids(labels.ids for labels, _ in labels_with_offsets)
    return ChannelLabels(axis, labels_with_offsets[0][0].ids)


def _make_axis_rule(
    get_axes: Callable[[Node, int], Iterable[int]],
) -> Callable[[ChannelTracker, Node], ChannelLabels | None]:
    """Return the rule for an operator that mixes values along `get_axes(node, rank)` and no other axis."""

    def propagate(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
        if len(node.sources) > 1:
            raise InexactRemovalError("has parameters that depend on the data")
        labels, rank = tracker.get_labels(node["input"]), len(tracker.get_shape(node["input"]))
        if labels and (
            len(tracker.shapes[node.name]) != rank or labels.axis in [axis % rank for axis in get_axes(node, rank)]
        ):
            raise InexactRemovalError("works across channels")
        return labels

    return propagate


def _propagate_group_norm(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    labels = _make_axis_rule(lambda _, rank: range(2, rank))(tracker, node)
    if labels:
        tracker.tie_ids(labels.ids.reshape(node["num_groups"], -1).T)  # a group's channels share statistics
    return labels


def _propagate_statistic(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    if not node.args.get("keepdim") and (labels := tracker.get_labels(node["input"])):
        axes = [axis % len(tracker.get_shape(node["input"])) for axis in node.args.get("dim") or [labels.axis]]
        if labels.axis in axes:
            raise InexactRemovalError("works across channels")
        return ChannelLabels(labels.axis - sum(axis < labels.axis for axis in axes), labels.ids)
    return _make_axis_rule(lambda node, rank: node.args.get("dim") or range(rank))(tracker, node)


def _propagate_reshape(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    labels = tracker.get_labels(node["input"])
    if labels is None:
        return None
    input_shape, output_shape = tracker.get_shape(node["input"]), tracker.shapes[node.name]
    aligned_ids = labels.ids.reshape(-1, *[1] * (len(input_shape) - labels.axis - 1))
    element_ids = np.broadcast_to(aligned_ids, input_shape).reshape(output_shape)
    varying_axes = [axis for axis in range(len(output_shape)) if (element_ids != element_ids.take([0], axis)).any()]
    if len(varying_axes) != 1 or isinstance(node["shape"][varying_axes[0]], Batch):
        raise InexactRemovalError("spreads them over several axes")
    (channel_axis,) = varying_axes
    ids_by_channel = np.moveaxis(element_ids, channel_axis, 0).reshape(output_shape[channel_axis], -1)
    return ChannelLabels(channel_axis, ids_by_channel[:, 0].copy())


def _propagate_permute(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    labels = tracker.get_labels(node["input"])
    return labels and ChannelLabels(node["axes"].index(labels.axis), labels.ids)


def _propagate_slice(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    labels = tracker.get_labels(node["input"])
    if labels is None or labels.axis != node["axis"]:
        return labels
    if node["step"] != 1 or node["axis"] == 0:
        raise InexactRemovalError("picks channels by position")
    return ChannelLabels(labels.axis, labels.ids[node["start"] : node["stop"]])


def _propagate_cat(tracker: ChannelTracker, node: Node) -> ChannelLabels | None:
    operands, axis = node["input"], node["axis"]
    input_labels = [labels for operand in operands if (labels := tracker.get_labels(operand))]
    axes = {labels.axis for labels in input_labels}
    if axes - {axis}:
        if len(axes) > 1 or len(input_labels) < len(operands):
            raise InexactRemovalError("joins them with channels that are fixed")
        tracker.tie_ids(labels.ids for labels in input_labels)
        return input_labels[0]

    def get_ids(operand: Any) -> ChannelIds:
        if labels := tracker.get_labels(operand):
            return labels.ids
        is_constant = isinstance(operand, Ref) and operand.name not in tracker.graph.varying
        return np.full(tracker.get_shape(operand)[axis], tracker.allocate_ids(1)[0] if is_constant else LOCKED)

    return ChannelLabels(axis, np.concatenate([get_ids(operand) for operand in operands]))


_RULES: dict[str, Callable[[ChannelTracker, Node], ChannelLabels | None]] = {
    "conv": _propagate_conv,
    "linear": _propagate_linear,
    "reshape": _propagate_reshape,
    "permute": _propagate_permute,
    "slice": _propagate_slice,
    "cat": _propagate_cat,
    "group_norm": _propagate_group_norm,
    "batch_norm": _make_axis_rule(lambda node, rank: ()),
    "reduce": _make_axis_rule(lambda node, rank: node["axes"]),
    "adaptive_pool": _make_axis_rule(lambda node, rank: range(-len(node["size"]), 0)),
    "layer_norm": _make_axis_rule(lambda node, rank: range(-len(node["normalized_shape"]), 0)),
    **dict.fromkeys(("std", "var", "linalg_vector_norm"), _propagate_statistic),
    **dict.fromkeys(("pad", "constant_pad_nd"), _make_axis_rule(lambda node, rank: range(-(len(node["pad"]) // 2), 0))),
    **dict.fromkeys(
        ("softmax", "_softmax", "log_softmax", "_log_softmax"), _make_axis_rule(lambda node, rank: [node["dim"]])
    ),
    **dict.fromkeys(
        ("max_pool", "avg_pool", "instance_norm", "upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d"),
        _make_axis_rule(lambda node, rank: range(2, rank)),
    ),
}


def _find_rule(node: Node) -> Callable[[ChannelTracker, Node], ChannelLabels | None] | None:
    if node.op in RECURRENT:
        return _propagate_recurrent
    if node.op in ("conv", "linear") and node.frozen:
        return None
    if node.op.startswith("aten.") and node.kind in ("linear", "batch_norm", "slice", "cat", "permute", "reshape"):
        return None  # an ATen call that was not lowered, such as a layer whose weights depend on the data
    return _propagate_elementwise if is_elementwise(node) else _RULES.get(node.kind)


def propagate_labels(tracker: ChannelTracker, node: Node) -> None:
    """Record the labels of the output of `node`, or lock its inputs if their channels cannot be removed exactly."""
    try:
        rule = _find_rule(node)
        if rule is None:
            raise InexactRemovalError("has no channel rule")
        if (labels := rule(tracker, node)) and labels.ids.any():
            tracker.labels[node.name] = labels
    except InexactRemovalError as reason:
        for source in node.sources:
            tracker.lock_channels(tracker.labels.get(source), f"{node.title} ({node.kind}) {reason}")
