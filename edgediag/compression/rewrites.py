"""Structural edits, beyond channel removal, that make a student faster.

None is exact, so training and the guards must follow. Each rewrite takes a runnable graph and returns one, and skips
any edit that the graph's shapes do not allow.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.compression.channels import analyze_channels, is_depthwise
from edgediag.compression.repair import repair_graph
from edgediag.graph.cost import count_node_macs, list_runtime_nodes
from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.run import infer_shapes, is_elementwise
from edgediag.spec.model import SAMPLES

_POOLING_OPS = ("max_pool", "avg_pool")


def _apply_edits(graph: Graph, iter_edits: Callable[[Graph], Iterable[Graph]]) -> Graph:
    """Repeatedly apply the first edit from `iter_edits` that can be repaired, until there is none."""
    while edited := next(filter(None, (repair_graph(edit, graph) for edit in iter_edits(graph))), None):
        graph = edited
    return graph


def _is_trained_conv(node: Node) -> bool:
    return node.is_layer and node.op == "conv"


def _list_convs(graph: Graph) -> list[Node]:
    return list(filter(_is_trained_conv, list_runtime_nodes(graph)))


def _is_pointwise_conv(node: Node) -> bool:
    return node.op == "conv" and math.prod(node["weight"].shape[2:]) == 1


def find_stems(graph: Graph) -> list[Node]:
    """Return the stems of `graph`: the layers with no other layer before them."""
    layer_names = {node.name for node in graph.nodes if node.is_layer}
    return [node for node in list_runtime_nodes(graph) if graph.find_ancestors(node.name) & layer_names == {node.name}]


def _compute_depths(graph: Graph) -> dict[str, int]:
    """Return, for each value, the maximum number of non-pointwise convolutions on a path to it."""
    depths = dict.fromkeys(graph.inputs, 0)
    conv_names = {node.name for node in _list_convs(graph) if not _is_pointwise_conv(node)}
    for node in graph.nodes:
        depths[node.name] = max((depths[source] for source in node.sources), default=0) + (node.name in conv_names)
    return depths


def remove_gates_and_shortcuts(graph: Graph) -> Graph:
    """Remove attention gates such as squeeze-excite, and the residual shortcuts around convolutions."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        value_shapes, depths = infer_shapes(graph), _compute_depths(graph)
        for node in list_runtime_nodes(graph):
            if node.kind not in ("add", "mul") or node.frozen or len(node.sources) != 2:
                continue
            for main_path, side_path in (node.sources, node.sources[::-1]):
                is_gate = (
                    node.kind == "mul"
                    and value_shapes[side_path] != value_shapes[main_path]
                    and main_path in graph.find_ancestors(side_path)
                )
                is_shortcut = node.kind == "add" and depths[side_path] < depths[main_path]
                if (is_gate or is_shortcut) and value_shapes[main_path] == value_shapes[node.name]:
                    yield graph.bypass_node(node.name, main_path)

    return _apply_edits(graph, iter_edits)


def is_sequential(graph: Graph) -> bool:
    """Return whether branches join only by concatenation. Otherwise, removing a layer could leave half a block."""
    value_shapes = infer_shapes(graph)
    return all(
        node.frozen
        or (
            (node.op == "cat" or len(graph.varying.intersection(node.sources)) == 1)
            and (node.is_layer or not count_node_macs(node, value_shapes))
        )
        for node in list_runtime_nodes(graph)
    )


def _find_block(graph: Graph, layer: Node) -> list[Node]:
    """Return `layer` with the norm, activation and pooling that only it feeds.

    The block of a depthwise convolution includes the pointwise one that follows it.
    """
    block = [layer]
    while (user := graph.get_sole_user(block[-1].name)) and len(user.sources) == 1:
        is_pointwise_partner = (
            is_depthwise(layer) and _is_pointwise_conv(user) and not any(map(_is_pointwise_conv, block))
        )
        if not (is_elementwise(user) or user.op in _POOLING_OPS or user.kind.endswith("_norm") or is_pointwise_partner):
            break
        block.append(user)
    return block


def limit_depth(graph: Graph, depth: int) -> Graph:
    """Remove convolutions until no path has more than `depth`: from the end, and those that downsample last."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        depths, stem_layers = _compute_depths(graph), find_stems(graph)
        depths_after = dict.fromkeys(depths, 0)  # the maximum number of convolutions after each value
        for node in reversed(graph.nodes):
            added_depth = depths[node.name] - max((depths[source] for source in node.sources), default=0)
            for source in node.sources:
                depths_after[source] = max(depths_after[source], depths_after[node.name] + added_depth)
        blocks = [
            _find_block(graph, conv)
            for conv in reversed(_list_convs(graph))
            if conv not in stem_layers
            and not _is_pointwise_conv(conv)
            and depths[conv.name] + depths_after[conv.name] > depth
        ]
        for block in sorted(blocks, key=lambda block: any(max(node.args.get("stride", [1])) > 1 for node in block)):
            yield graph.bypass_node(block[-1].name, block[0].sources[0])

    return _apply_edits(graph, iter_edits)


def drop_hidden_linears(graph: Graph) -> Graph:
    """Remove hidden linear layers, which leaves a head of one linear layer."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        value_shapes, stem_layers = infer_shapes(graph), find_stems(graph)
        for node in list_runtime_nodes(graph):
            if node.is_layer and node.op == "linear" and len(value_shapes[node.name]) == 2 and node not in stem_layers:
                block_end = _find_block(graph, node)[-1]
                if (user := graph.get_sole_user(block_end.name)) and user.op == "linear":
                    yield graph.bypass_node(block_end.name, node.sources[0])

    return _apply_edits(graph, iter_edits)


def _has_waveform_input(graph: Graph) -> bool:
    """Return whether the stems convolve along time, and not along a spectrum, where position is significant."""
    value_shapes, window = infer_shapes(graph), graph.inputs[SAMPLES][-1]
    has_spectrum = any(node.kind.startswith(("fft", "stft")) for node in graph.nodes)
    return not has_spectrum and all(
        stem.op == "conv" and max(value_shapes[stem.sources[0]]) >= window for stem in find_stems(graph)
    )


def average_before_flatten(graph: Graph) -> Graph:
    """Average over time where the teacher flattens it. A window's start is arbitrary, so little is lost."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        channels = analyze_channels(graph)
        for index, node in enumerate(graph.nodes):
            if node.op == "reshape" and len(node["shape"]) == 2 and (labels := channels.labels.get(node.sources[0])):
                shape = channels.shapes[node.sources[0]]
                axes = [axis for axis in range(1, len(shape)) if axis != labels.axis]
                if any(shape[axis] > 1 for axis in axes) and len(shape) > 2:
                    mean = Node(f"{node.name}.mean", "reduce", {"input": node["input"], "how": "mean", "axes": axes})
                    nodes = (
                        *graph.nodes[:index],
                        mean,
                        node.with_args(input=Ref(mean.name)),
                        *graph.nodes[index + 1 :],
                    )
                    yield graph.with_nodes(nodes)

    return _apply_edits(graph, iter_edits) if _has_waveform_input(graph) else graph


def _resize_kernel(weight: Tensor, axis: int, length: int) -> Tensor:
    """Return `weight` cropped or padded to `length` along `axis`, about its center.

    New taps get low-amplitude noise, which breaks their symmetry.
    """
    added_taps = length - weight.shape[axis]
    pad = [0, 0] * (weight.ndim - 1 - axis) + [added_taps // 2, added_taps - added_taps // 2]
    resized, is_new_tap = functional.pad(weight, pad), functional.pad(torch.zeros_like(weight), pad, value=1.0)
    noise = torch.randn(is_new_tap.shape, generator=torch.Generator().manual_seed(0))
    return resized + is_new_tap * 0.1 * weight.std() * noise


def crop_kernels(graph: Graph, length: int) -> Graph:
    """Crop the kernels of all convolutions but the stems to about `length`, without changing their output length."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        stem_layers = find_stems(graph)
        for conv in (conv for conv in _list_convs(graph) if conv not in stem_layers):
            for axis, size in enumerate(conv["weight"].shape[2:]):
                taps_per_side = min(
                    (size - max(length, conv["stride"][axis])) // 2, conv["padding"][axis] // conv["dilation"][axis]
                )
                if taps_per_side > 0:
                    padding = list(conv["padding"])
                    padding[axis] -= taps_per_side * conv["dilation"][axis]
                    weight = _resize_kernel(conv["weight"], 2 + axis, size - 2 * taps_per_side)
                    yield graph.replace_nodes([conv.with_args(weight=weight, padding=padding)])

    return _apply_edits(graph, iter_edits)


def lower_resolution(graph: Graph, positions: int, extend_kernels: bool) -> Graph:
    """Increase the stems' stride until they output about `positions` values per channel.

    A stride never exceeds its kernel, so no sample is skipped. With `extend_kernels`, kernels grow to twice the stride.
    """
    stem_layers, value_shapes = find_stems(graph), infer_shapes(graph)
    if any(stem.op != "conv" for stem in stem_layers):
        return graph
    output_sizes = max((value_shapes[stem.name][2:] for stem in stem_layers), key=math.prod, default=(1,))
    long_axis_count = sum(size >= 16 for size in output_sizes)
    doublings = round(math.log2(math.prod(output_sizes) / positions) / long_axis_count) if long_axis_count else 0
    for factor in (2**power for power in range(doublings, 0, -1)):
        strided_stems = [
            _scale_stride(stem, value_shapes[stem.name][2:], factor, extend_kernels) for stem in stem_layers
        ]
        if all(strided_stems) and (edited := repair_graph(graph.replace_nodes(filter(None, strided_stems)), graph)):
            return edited
    return graph


def _scale_stride(conv: Node, output_sizes: tuple[int, ...], factor: int, extend_kernels: bool) -> Node | None:
    """Return `conv` with `factor` times the stride on its long axes, or None if a stride would exceed the kernel."""
    weight, stride, padding = conv["weight"], list(conv["stride"]), list(conv["padding"])
    for axis in (axis for axis, size in enumerate(output_sizes) if size >= 16):
        stride[axis] *= factor
        kernel_size, dilation = weight.shape[2 + axis], conv["dilation"][axis]
        if extend_kernels and dilation == 1:
            kernel_size = max(kernel_size, 2 * stride[axis])
            weight = _resize_kernel(weight, 2 + axis, kernel_size)
        if stride[axis] > kernel_size:
            return None
        # Every stem then outputs input length / stride positions, so parallel branches stay aligned.
        padding[axis] = (dilation * (kernel_size - 1) + 2 - stride[axis]) // 2
    return conv.with_args(weight=weight, stride=stride, padding=padding)


def drop_pools_before_mean(graph: Graph) -> Graph:
    """Remove each pooling layer that is directly followed by a global pool."""

    def iter_edits(graph: Graph) -> Iterator[Graph]:
        for pool in (node for node in list_runtime_nodes(graph) if node.op in _POOLING_OPS and not node.frozen):
            if (user := graph.get_sole_user(pool.name)) and user.op == "reduce":
                yield graph.bypass_node(pool.name, pool.sources[0])

    return _apply_edits(graph, iter_edits)
