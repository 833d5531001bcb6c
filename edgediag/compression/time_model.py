"""Estimates the latency of a graph on a target, without timing it."""

import contextlib
import math

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.registry import get_backend_for_target
from edgediag.compiler.c.cost import estimate_microseconds
from edgediag.compression.channels import ChannelAnalysis, analyze_channels, is_depthwise
from edgediag.export.onnx_model import to_onnx
from edgediag.export.operators import has_emitter
from edgediag.graph.cost import count_node_macs, list_runtime_nodes
from edgediag.graph.folding import fold_batch_norms
from edgediag.graph.ir import Graph, Node
from edgediag.graph.run import SHAPE_BATCH
from edgediag.spec.errors import UnsupportedError
from edgediag.spec.target import Target


class TimeModel:
    """Estimates microseconds from the target's constants, as a function of the width of each channel group."""

    def __init__(self, graph: Graph, channels: ChannelAnalysis, target: Target) -> None:
        nodes = [node for node in list_runtime_nodes(graph) if not _is_fused(graph, node)]
        self.full_widths = np.array([len(group.units) for group in channels.groups])
        self._overhead_us = len(nodes) * target.node_us
        self._arithmetic_us = np.array([count_node_macs(node, channels.shapes) for node in nodes]) / target.macs_per_us
        element_counts = [
            0 if node.op == "reshape" else math.prod(channels.shapes.get(node.name, ())) for node in nodes
        ]
        self._memory_traffic_us = np.array(element_counts) / SHAPE_BATCH / target.elements_per_us

        def compute_unit_fractions(name: str | None) -> list[float]:
            """Return, for each group, the fraction of the value `name` that one of its units accounts for."""
            labels = channels.labels.get(name or "")
            return [float(np.mean(labels.ids == group.units[0])) if labels else 0.0 for group in channels.groups]

        self._output_fractions = np.array([compute_unit_fractions(node.name) for node in nodes])
        self._input_fractions = np.array(
            [
                compute_unit_fractions(node.sources[0] if node.is_layer and not is_depthwise(node) else None)
                for node in nodes
            ]
        )

    def __call__(self, widths: NDArray[np.intp] | None = None) -> float:
        """Return the estimated microseconds with `widths` units per group. The default is the full widths."""
        removed_units = self.full_widths - (self.full_widths if widths is None else widths)
        output_fractions = 1 - self._output_fractions @ removed_units
        input_fractions = 1 - self._input_fractions @ removed_units
        node_times = output_fractions * (self._arithmetic_us * input_fractions + self._memory_traffic_us)
        return float(self._overhead_us + node_times.sum())


def estimate_latency_us(graph: Graph, target: Target) -> float:
    """Return the estimated microseconds of `graph` on `target`: on a CPU, in the native backend if that supports it."""
    # The native estimate needs the ONNX file, and `torch.onnx` takes seconds on an operator without an emitter.
    if not get_backend_for_target(target.backend).on_gpu and all(map(has_emitter, list_runtime_nodes(graph))):
        with contextlib.suppress(UnsupportedError):
            return estimate_microseconds(to_onnx(fold_batch_norms(graph), features=True))
    return TimeModel(graph, analyze_channels(graph), target)()


def _is_fused(graph: Graph, node: Node) -> bool:
    source = graph.by_name.get(node.sources[0])
    return node.kind in ("relu", "batch_norm") and source is not None and source.op in ("conv", "linear", "batch_norm")
