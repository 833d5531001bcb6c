"""Renders a student's `features` output in ONNX: the means of its layers' channels, and the signal features."""

import math
from collections.abc import Callable
from functools import cached_property

from edgediag.export.builder import GraphExporter
from edgediag.graph.cost import list_runtime_nodes
from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.run import is_elementwise
from edgediag.spec import features
from edgediag.spec.model import PREPROCESSING, SAMPLES

MAX_LAYER_FEATURES = 40  # more do not improve detection, and scoring D features takes D² / 2 MACs


def emit_features(builder: GraphExporter, graph: Graph, zscores: str) -> tuple[str, int]:
    """Add the features of `graph`, whose z-scored input is the tensor `zscores`, to `builder`.

    Returns the name of the (1, feature count) tensor, and the feature count.
    """
    builder.scope = f"{PREPROCESSING}/features"
    taps = _find_taps(graph, builder)
    widths = [_count_channels(builder, tap) for tap in taps]
    max_width = max(widths, default=0)
    while sum(min(width, max_width) for width in widths) > MAX_LAYER_FEATURES and max_width > 1:
        max_width -= 1
    tensors = [_emit_channel_means(builder, graph, tap, max_width) for tap in taps]
    emitter = _SignalEmitter(builder, zscores)
    tensors += [_SIGNAL_RENDERERS[feature](emitter) for feature in features.SIGNAL_FEATURES]
    signal_feature_count = len(features.list_signal_feature_names(builder.get_shape(Ref(SAMPLES))[1]))
    feature_count = sum(min(width, max_width) for width in widths) + signal_feature_count
    return builder.add("Concat", *tensors, axis=1), feature_count


def _find_taps(graph: Graph, builder: GraphExporter) -> list[str]:
    """Return the values to average: each convolution's after activation and pooling, and the classifier's inputs."""

    def is_channel_preserving(node: Node) -> bool:
        is_pointwise = is_elementwise(node) and len(graph.varying.intersection(node.sources)) == 1
        return is_pointwise or node.op in ("batch_norm", "max_pool", "avg_pool")

    taps = []
    for layer in (node for node in list_runtime_nodes(graph) if node.is_layer and node.op == "conv"):
        name = layer.name
        while (user := graph.get_sole_user(name)) and is_channel_preserving(user):
            name = user.name
        taps.append(name)
    head = next((node for node in reversed(list_runtime_nodes(graph)) if node.is_layer), graph.by_name[graph.output])
    pending = [name for name in head.sources if name in graph.varying] if head.op == "linear" else []
    while pending:
        node = graph.by_name.get(pending.pop(0))
        if node and node.op in ("reshape", "cat") and not node.frozen:
            pending += [name for name in node.sources if name in graph.varying]
        elif node and not (_is_time_mean(builder, node) and node.sources[0] in taps):
            taps.append(node.name)
    return [name for name in dict.fromkeys(taps) if builder.has_tensor(name) and len(builder.get_shape(Ref(name))) > 1]


def _is_time_mean(builder: GraphExporter, node: Node) -> bool:
    if node.op != "reduce" or node["how"] != "mean":
        return False
    return bool(node["axes"] == list(range(2, len(builder.get_shape(node["input"])))))


def _count_channels(builder: GraphExporter, tap: str) -> int:
    return math.prod(builder.get_shape(Ref(tap))[:2])


def _emit_channel_means(builder: GraphExporter, graph: Graph, tap: str, max_width: int) -> str:
    """Return a (1, channels) tensor with the means over time of the first `max_width` channels of `tap`."""
    shape, width = builder.get_shape(Ref(tap)), _count_channels(builder, tap)
    existing_mean = next((user.name for user in graph.users[tap] if _is_time_mean(builder, user)), None)
    if math.prod(shape[2:]) == 1 or (existing_mean and builder.has_tensor(existing_mean)):
        means = builder.read(Ref(existing_mean or tap), (1, width))
    else:
        emitted_shape = builder.get_tensor_shape(Ref(tap))
        source = builder.read(Ref(tap), emitted_shape if emitted_shape[:2] == shape[:2] else shape)
        means = builder.add("Reshape", builder.add("GlobalAveragePool", source), builder.add_integers([1, width]))
    return means if width <= max_width else builder.add_slice(means, 1, 0, max_width)


class _SignalEmitter:
    """Emits the nodes that several signal features use, each once."""

    def __init__(self, builder: GraphExporter, zscores: str) -> None:
        self.builder, self.zscores, self.window = builder, zscores, builder.get_shape(Ref(SAMPLES))[2]

    @cached_property
    def slopes(self) -> str:
        return self.emit_difference(self.zscores, self.window)

    @cached_property
    def slope_power(self) -> str:
        return self.emit_mean_square(self.slopes)

    def emit_difference(self, values: str, length: int) -> str:
        builder = self.builder
        return builder.add("Sub", builder.add_slice(values, 2, 1, length), builder.add_slice(values, 2, 0, length - 1))

    def emit_mean_square(self, values: str) -> str:
        builder = self.builder
        return builder.add("ReduceMean", builder.add("Mul", values, values), builder.add_integers([2]), keepdims=0)


def _emit_kurtosis(emitter: _SignalEmitter) -> str:
    return emitter.emit_mean_square(emitter.builder.add("Mul", emitter.zscores, emitter.zscores))


def _emit_log_slope_power(emitter: _SignalEmitter) -> str:
    builder = emitter.builder
    return builder.add("Log", builder.add("Add", emitter.slope_power, builder.read(features.LOG_EPSILON)))


def _emit_smoothness(emitter: _SignalEmitter) -> str:
    builder, block_size = emitter.builder, features.get_block_size(emitter.window)
    block_count = emitter.window // block_size
    block_means = builder.add("AveragePool", emitter.zscores, kernel_shape=[block_size], strides=[block_size])
    curvatures = (
        emitter.emit_difference(emitter.slopes, emitter.window - 1),
        emitter.emit_difference(emitter.emit_difference(block_means, block_count), block_count - 1),
    )
    roughness = builder.add("Concat", *map(emitter.emit_mean_square, curvatures), axis=1)
    return builder.add(
        "Reciprocal", builder.add("Sqrt", builder.add("Add", roughness, builder.read(features.MIN_ROUGHNESS)))
    )


# Each returns a (1, components × channels) tensor. The C and Triton renderers compile these nodes like any others.
_SIGNAL_RENDERERS: dict[features.SignalFeature, Callable[[_SignalEmitter], str]] = {
    features.KURTOSIS: _emit_kurtosis,
    features.SLOPE_POWER: lambda emitter: emitter.slope_power,
    features.LOG_SLOPE_POWER: _emit_log_slope_power,
    features.SMOOTHNESS: _emit_smoothness,
}
