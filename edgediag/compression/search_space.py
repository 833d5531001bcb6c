"""The student shapes that the search tries, cheapest first, and how each is built from the teacher."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgediag.compression import rewrites
from edgediag.compression.channels import ChannelAnalysis, KeepMask, analyze_channels
from edgediag.compression.repair import refit_layers
from edgediag.compression.standard_student import build_standard_cnn, build_standard_mlp
from edgediag.compression.surgery import get_input_weights, remove_channels, remove_constant_channels
from edgediag.graph.cost import list_runtime_nodes
from edgediag.graph.ir import Graph
from edgediag.graph.run import SHAPE_BATCH, predict, trace

_MIN_POSITIONS = 32

Widths = NDArray[np.intp]  # units per group


@dataclass(frozen=True)
class CandidateShape:
    width: int  # channels per layer; the gates may rebalance them at the same latency
    positions: int | None  # the first layer's output length for a window of 2,048; None keeps the teacher's
    depth: int | None  # maximum convolutions on a path; None keeps every layer, shortcut and kernel
    seconds: float  # nominal training time, from which the number of steps follows
    learning_rate: float = 3e-2  # lower for large shapes, which get few steps and retain more of the teacher
    standard: Literal["cnn", "mlp"] | None = None  # the kind of standard student; None prunes the teacher


SEARCH_SPACE = (
    CandidateShape(16, 64, 3, 12),
    CandidateShape(24, 64, 4, 16),
    CandidateShape(32, 128, 4, 22, 2e-2),
    CandidateShape(48, 256, 5, 32, 1e-2),
    CandidateShape(64, 256, None, 40, 5e-3),
    CandidateShape(128, None, None, 40, 2e-3),
)


def compute_uniform_widths(channels: ChannelAnalysis, width: int) -> Widths:
    """Return the units per group that give each group `width` channels, or all of its channels if it has fewer."""
    return np.array(
        [min(len(group.units), max(width // group.channels_per_unit, 1)) for group in channels.groups], dtype=np.intp
    )


def select_top_units(channels: ChannelAnalysis, scores: NDArray[np.floating], widths: Widths) -> KeepMask:
    """Return the mask that keeps, in each group, the `widths[group]` units with the highest `scores`."""
    keep = channels.make_keep_mask()
    for group, width in zip(channels.groups, widths, strict=True):
        keep[group.units[np.argsort(-scores[group.units], kind="stable")[width:]]] = False
    return keep


class StudentBuilder:
    """Builds untrained students from `teacher`, the graph of one mode. `windows` are some training windows."""

    def __init__(self, teacher: Graph, windows: Tensor) -> None:
        self.teacher, self.windows = teacher, windows
        self._graph = remove_constant_channels(teacher, analyze_channels(teacher))
        self._channels = analyze_channels(self._graph)
        self._importance = self._measure_importance()
        logits, amplified_logits = (predict(teacher, gain * windows[:8]) for gain in (1, 4))
        self._class_count = logits.shape[1]
        self._uses_level = not torch.allclose(logits.softmax(1), amplified_logits.softmax(1), rtol=0.02, atol=1e-12)

    @torch.no_grad()
    def _measure_importance(self) -> NDArray[np.float64]:
        """Return each unit's share of the output variance of the layers that read it, summed over those layers."""
        units_by_consumer = {
            node: units for node in self._graph.nodes if (units := self._channels.get_input_units(node)) is not None
        }
        importance = np.zeros(len(self._channels.make_keep_mask()))
        for windows in self.windows[:64].split(16):
            values = trace(self._graph, [windows], [node.sources[0] for node in units_by_consumer])
            for node, units in units_by_consumer.items():
                axis = self._channels.labels[node.sources[0]].axis
                variance = values[node.sources[0]].transpose(0, axis).flatten(1).var(1).reshape(-1, len(units)).sum(0)
                contribution = variance * get_input_weights(node)[0].transpose(0, 1).flatten(1).square().sum(1)
                np.add.at(importance, units, (contribution / contribution.sum()).nan_to_num().numpy())
        return importance

    def _select_units(self, width: int) -> KeepMask:
        return select_top_units(self._channels, self._importance, compute_uniform_widths(self._channels, width))

    def to_supported_shape(self, shape: CandidateShape) -> CandidateShape:
        """Return `shape` as a pruned student, or as a standard student if the teacher cannot be pruned."""
        return replace(shape, standard="cnn" if self.teacher.is_opaque else None)

    def build_unpruned(self) -> Graph:
        """Return the unpruned teacher, ready to train."""
        return self.build_student(CandidateShape(sys.maxsize, None, None, 0), sys.maxsize)

    def build_unfitted(self, shape: CandidateShape, width: int) -> Graph:
        """Return a student of `shape` with `width` channels per layer, whose weights are not yet fitted."""
        # A longer window gets both more positions and a longer stride.
        positions = max(round((shape.positions or 0) * math.sqrt(self.windows.shape[2] / 2048)), _MIN_POSITIONS)
        if shape.standard == "mlp":
            return build_standard_mlp(self.teacher, self.windows, self._class_count, width)
        if shape.standard and shape.depth:
            return build_standard_cnn(self.windows, self._class_count, width, positions, shape.depth, self._uses_level)
        graph = remove_channels(self._graph, self._channels, self._select_units(width))
        if shape.depth is not None and rewrites.is_sequential(sequential := rewrites.remove_gates_and_shortcuts(graph)):
            graph = rewrites.average_before_flatten(sequential)
            graph = rewrites.crop_kernels(rewrites.limit_depth(graph, shape.depth), 3)
            if shape.depth <= 3:
                graph = rewrites.drop_pools_before_mean(rewrites.drop_hidden_linears(graph))
        if shape.positions is not None:
            graph = rewrites.lower_resolution(graph, positions, extend_kernels=shape.depth is not None)
        return graph

    @torch.no_grad()
    def build_student(self, shape: CandidateShape, width: int) -> Graph:
        """Return a student of `shape` and `width`, with each layer fitted to the outputs of the teacher's layer."""
        graph, keep, labels = self.build_unfitted(shape, width), self._select_units(width), self._channels.labels
        if shape.standard:
            return refit_layers(graph, self.windows, {})
        stem_layers = rewrites.find_stems(graph)
        layer_names = [node.name for node in list_runtime_nodes(graph) if node.is_layer and node not in stem_layers]

        def select_kept_channels(name: str, value: Tensor) -> Tensor:
            if name in labels:
                value = value.index_select(labels[name].axis, torch.from_numpy(np.flatnonzero(keep[labels[name].ids])))
            return value.nan_to_num(0, 0, 0)

        traces = (trace(self.teacher, [windows], layer_names) for windows in self.windows.split(32))
        batch_outputs = [[select_kept_channels(name, values[name]) for name in layer_names] for values in traces]
        batched_names = {name for name in layer_names if self._channels.shapes[name][0] == SHAPE_BATCH}
        targets = {
            name: torch.cat(outputs)
            for name, *outputs in zip(layer_names, *batch_outputs, strict=True)
            if name in batched_names
        }
        return refit_layers(graph, self.windows, targets)
