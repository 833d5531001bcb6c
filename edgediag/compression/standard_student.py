"""Standard students: small, randomly initialized networks for a teacher that pruning cannot make fast."""

import math
from typing import Any

import torch
from torch import Tensor

from edgediag.graph.cost import list_runtime_nodes
from edgediag.graph.ir import Batch, Graph, Node, Ref
from edgediag.graph.run import infer_shapes, trace
from edgediag.spec.model import SAMPLES

_HEAD_NAME = "standard.head"
_MIN_KERNEL_SIZE = 7


def is_standard_student(graph: Graph) -> bool:
    return graph.output == _HEAD_NAME


class _NetworkBuilder:
    """Builds a graph node by node. `windows` give its input shape, and the data for initializing statistics."""

    def __init__(self, windows: Tensor, nodes: list[Node]) -> None:
        self.windows, self.nodes, self._generator = windows, nodes, torch.Generator().manual_seed(0)

    def add_node(self, op: str, source: Any, /, frozen: bool = False, **args: Any) -> Ref:
        self.nodes.append(Node(f"standard.{len(self.nodes)}", op, {"input": source, **args}, frozen=frozen))
        return Ref(self.nodes[-1].name)

    def make_weights(self, *shape: int) -> dict[str, Any]:
        weight = torch.randn(shape, generator=self._generator) / math.sqrt(math.prod(shape[1:]))
        return {"weight": weight, "bias": torch.zeros(shape[0])}

    def build_graph(self, output: str) -> Graph:
        return Graph({SAMPLES: tuple(self.windows.shape[1:])}, (), output).with_nodes(self.nodes)

    def compute_activations(self, value: Ref) -> Tensor:
        values: Tensor = trace(self.build_graph(value.name), [self.windows], [value.name])[value.name]
        return values

    def build_graph_with_head(self, features: Ref, width: int, class_count: int) -> Graph:
        self.nodes.append(Node(_HEAD_NAME, "linear", {"input": features, **self.make_weights(class_count, width)}))
        return self.build_graph(_HEAD_NAME)


def build_standard_cnn(
    windows: Tensor, class_count: int, width: int, positions: int, depth: int, uses_level: bool
) -> Graph:
    """Return a network on raw samples: a z-score, `depth` convolutions, a mean over time and a linear layer.

    `width` is each convolution's channel count, and `positions` is the first convolution's target output length.
    With `uses_level`, the linear layer also gets each channel's level, which the z-score removes. That level is
    normalized by its median over `windows`.
    """
    (_, channels, length), builder = windows.shape, _NetworkBuilder(windows, [])
    stride = max(length // positions, 1)
    x = builder.add_node("zscore", Ref(SAMPLES), frozen=True)
    input_channels, kernel_size = channels, max(2 * stride, _MIN_KERNEL_SIZE)
    for layer in range(depth):
        geometry: dict[str, Any] = {
            "stride": [stride],
            "padding": [(kernel_size - stride + 1) // 2],
            "dilation": [1],
            "groups": 1,
        }
        x = builder.add_node("conv", x, **builder.make_weights(width, input_channels, kernel_size) | geometry)
        x = builder.add_node("aten.relu.default", x)
        if layer < depth - 1 and min(positions, length) >> layer >= 8:
            x = builder.add_node("max_pool", x, kernel=[2], stride=[2], padding=[0], ceil_mode=False)
        input_channels, kernel_size, stride = width, 3, 1
    x = builder.add_node("reshape", builder.add_node("reduce", x, how="mean", axes=[2]), shape=[Batch(), width])
    if uses_level:
        x = builder.add_node("cat", [x, _add_log_levels(builder)], axis=1)
    return builder.build_graph_with_head(x, width + channels * uses_level, class_count)


def _add_log_levels(builder: _NetworkBuilder) -> Ref:
    """Add each channel's log power relative to its median, of shape (batch, channels), and return that value.

    The power is that of the first differences of the samples, so a DC offset does not change it.
    """
    _, channels, length = builder.windows.shape
    later, earlier = (
        builder.add_node("slice", Ref(SAMPLES), frozen=True, axis=2, start=start, stop=length - 1 + start, step=1)
        for start in (1, 0)
    )
    differences = builder.add_node("aten.sub.Tensor", later, frozen=True, other=earlier, alpha=1)
    squares = builder.add_node("aten.mul.Tensor", differences, frozen=True, other=differences)
    power = builder.add_node("reduce", squares, frozen=True, how="mean", axes=[2])
    median_power = builder.compute_activations(power).median(0, keepdim=True).values.clamp(min=1e-30)
    relative_power = builder.add_node("aten.mul.Tensor", power, frozen=True, other=1 / median_power)
    floored_power = builder.add_node("aten.add.Tensor", relative_power, frozen=True, other=1e-6, alpha=1)
    log_level = builder.add_node("aten.log.default", floored_power, frozen=True)
    return builder.add_node("reshape", log_level, frozen=True, shape=[Batch(), channels])


def find_spectrum_node_names(teacher: Graph) -> list[str]:
    """Return the names of the outputs of the teacher's preprocessing, or [] if any of them is still a waveform."""
    value_shapes, window = infer_shapes(teacher), teacher.inputs[SAMPLES][-1]
    preprocessing_names = (node.name for node in list_runtime_nodes(teacher) if node.frozen)
    output_names = [name for name in preprocessing_names if not all(user.frozen for user in teacher.users[name])]
    return output_names if all(value_shapes[name][-1] != window for name in output_names) else []


def build_standard_mlp(teacher: Graph, windows: Tensor, class_count: int, width: int) -> Graph:
    """Return a network with one hidden layer on the teacher's spectra.

    It resolves narrow spectral lines, which a short kernel cannot.
    """
    builder, value_shapes = (
        _NetworkBuilder(windows, [node for node in teacher.nodes if node.frozen]),
        infer_shapes(teacher),
    )
    flat_spectra = [
        builder.add_node("reshape", Ref(name), frozen=True, shape=[Batch(), math.prod(value_shapes[name][1:])])
        for name in find_spectrum_node_names(teacher)
    ]
    x = builder.add_node("cat", flat_spectra, frozen=True, axis=1) if len(flat_spectra) > 1 else flat_spectra[0]
    x = builder.add_node("linear", x, **builder.make_weights(width, builder.compute_activations(x).shape[1]))
    variance, mean = torch.var_mean(builder.compute_activations(x), 0)
    statistics: dict[str, Any] = {"mean": mean, "variance": variance, "eps": 1e-5 * float(variance.mean()) + 1e-30}
    x = builder.add_node("batch_norm", x, weight=torch.ones(width), bias=torch.zeros(width), **statistics)
    return builder.build_graph_with_head(builder.add_node("aten.relu.default", x), width, class_count)
