"""Repairs a graph after an edit that changed its internal shapes, and initializes its weights by least squares."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.graph.ir import Batch, Graph, Node, Ref, Shape
from edgediag.graph.run import SHAPE_BATCH, infer_shapes, make_example_inputs, run, run_node
from edgediag.spec.model import SAMPLES

_CPU = torch.device("cpu")
_RIDGE = 1e-2  # relative to the mean variance of a layer's inputs
_MAX_REGRESSION_ROWS = 8192


@torch.no_grad()
def repair_graph(edited: Graph, original: Graph) -> Graph | None:
    """Return `edited` with corrected reshape sizes, and zero weights where a layer's input width changed.

    Return None if it cannot run, or if its output no longer depends on an input channel that `original` uses.
    """
    original_shapes = infer_shapes(original)
    values: dict[str, Any] = dict(zip(edited.inputs, make_example_inputs(edited), strict=True))
    nodes = []
    try:
        for node in edited.nodes:
            input_shape = getattr(values[node.sources[0]], "shape", ()) if node.sources else ()
            if node.op == "reshape":
                node = _fit_reshape(
                    node,
                    original_shapes[original.by_name[node.name].sources[0]],
                    original_shapes[node.name],
                    input_shape,
                )
            elif node.is_layer and node.args.get("groups", 1) == 1:
                weight, width = node["weight"], input_shape[1 if node.op == "conv" else -1]
                if width != weight.shape[1]:
                    node = node.with_args(weight=torch.zeros(len(weight), width, *weight.shape[2:]))
            values[node.name] = run_node(node, values, SHAPE_BATCH, _CPU)
            nodes.append(node)
    except (RuntimeError, IndexError, ValueError):  # what PyTorch raises for an invalid shape
        return None
    has_empty_value = any(isinstance(value, Tensor) and not value.numel() for value in values.values())
    if has_empty_value or values[edited.output].shape != original_shapes[original.output]:
        return None
    graph = edited.with_nodes(nodes)
    return graph if _find_connected_channels(graph) >= _find_connected_channels(original) else None


def _find_connected_channels(graph: Graph) -> set[int]:
    """Return the input channels with a path to the output, found with NaNs, which propagate for any weights."""
    channel_count, window = graph.inputs[SAMPLES]
    windows = make_example_inputs(graph, channel_count)[0]
    windows[range(channel_count), range(channel_count)] = torch.full((window,), math.nan)
    return set(run(graph, windows).isnan().any(1).nonzero().flatten().tolist())


def _fit_reshape(node: Node, old_input: Shape, old_output: Shape, new_input: Shape) -> Node:
    """Return `node` adapted to `new_input`: a changed input axis scales the output axis that holds its elements."""

    def get_stride_range(shape: Shape, axis: int) -> tuple[int, int]:
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    sizes = list(node["shape"])
    for axis, (old_size, new_size) in enumerate(zip(old_input, new_input, strict=True)):
        if old_size == new_size:
            continue
        low, high = get_stride_range(old_input, axis)
        candidate_axes = [
            candidate_axis
            for candidate_axis, size in enumerate(sizes)
            if get_stride_range(old_output, candidate_axis)[0] < high
            and get_stride_range(old_output, candidate_axis)[1] > low
            if getattr(size, "times", size) * new_size % old_size == 0
        ]
        output_axis = min(candidate_axes, key=lambda candidate_axis: sizes[candidate_axis] != old_size)
        size = sizes[output_axis]
        sizes[output_axis] = (
            Batch(size.times * new_size // old_size) if isinstance(size, Batch) else size * new_size // old_size
        )
    return node.with_args(shape=sizes)


def _resize_tensor(tensor: Tensor, shape: Shape) -> Tensor:
    """Return `tensor` resampled to `shape` by adaptive average pooling."""
    for axis, size in enumerate(shape):
        if tensor.shape[axis] != size:
            transposed = tensor.movedim(axis, -1)
            pooled = functional.adaptive_avg_pool1d(transposed.reshape(1, -1, transposed.shape[-1]), size)
            tensor = pooled.reshape(*transposed.shape[:-1], size).movedim(-1, axis)
    return tensor


@torch.no_grad()
def refit_layers(graph: Graph, windows: Tensor, targets: dict[str, Tensor]) -> Graph:
    """Return `graph` with each layer in `targets` fitted in turn, by least squares, to its target output on `windows`.

    Each convolution also gets a batch norm that is initially the identity. It allows a high learning rate, and the
    export folds it away.
    """
    values: dict[str, Any] = dict.fromkeys(graph.inputs, windows)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.name in targets and node.args.get("groups", 1) == 1:
            output = run_node(node, values, len(windows), _CPU)
            node = _fit_least_squares(node, values[node.sources[0]], _resize_tensor(targets[node.name], output.shape))
        values[node.name] = run_node(node, values, len(windows), _CPU)
        is_trainable_conv = node.is_layer and node.op == "conv" and node.name in graph.varying
        nodes += _with_batch_norm(node, values[node.name]) if is_trainable_conv else [node]
        for source in set(node.sources):
            if graph.users[source][-1].name == node.name:
                del values[source]
    return graph.with_nodes(nodes)


def _fit_least_squares(node: Node, inputs: Tensor, target: Tensor) -> Node:
    """Return `node` fitted to map `inputs` to `target`, by ridge regression towards its current weights."""
    weight = node["weight"]
    if weight.ndim > 4:
        return node
    if node.op == "conv":
        missing_axes = 4 - weight.ndim
        window_count = max(_MAX_REGRESSION_ROWS // target[0, 0].numel(), 16)
        geometry = (
            [1] * missing_axes + node["dilation"],
            [0] * missing_axes + node["padding"],
            [1] * missing_axes + node["stride"],
        )
        images = inputs[:window_count].unsqueeze(2) if missing_axes else inputs[:window_count]
        inputs = functional.unfold(images, (1,) * missing_axes + tuple(weight.shape[2:]), *geometry).transpose(1, 2)
        target = target[:window_count].flatten(2).transpose(1, 2)
    x, y = inputs.reshape(-1, inputs.shape[-1]), target.reshape(-1, len(weight))
    x_mean, y_mean, prior = x.mean(0), y.mean(0), weight.flatten(1).T
    x = x - x_mean
    residual = y - y_mean - x @ prior
    is_underdetermined = x.shape[1] > len(x)  # if so, the dual system is smaller
    gram = (x @ x.T if is_underdetermined else x.T @ x).double()
    gram.diagonal().add_(_RIDGE * gram.trace() / x.shape[1] + 1e-20)
    solution = torch.linalg.solve(gram, (residual if is_underdetermined else x.T @ residual).double()).float()
    fitted_weight = prior + (x.T @ solution if is_underdetermined else solution)
    return node.with_args(
        weight=fitted_weight.T.reshape(weight.shape).contiguous(), bias=y_mean - x_mean @ fitted_weight
    )


def _with_batch_norm(conv: Node, output: Tensor) -> list[Node]:
    """Return `conv` with unit-norm filters, followed by a batch norm that restores its `output`."""
    variance, mean = torch.var_mean(output.transpose(0, 1).flatten(1), 1)
    filter_norms = conv["weight"].flatten(1).norm(dim=1).clamp(min=1e-12)
    weight = conv["weight"] / filter_norms.reshape(-1, *[1] * (conv["weight"].ndim - 1))
    normalized_conv = replace(conv.with_args(weight=weight, bias=conv["bias"] / filter_norms), name=f"{conv.name}.raw")
    eps = 1e-5 * float((variance / filter_norms**2).mean().clamp(min=1e-20))  # relative, since raw samples may be tiny
    statistics = {"mean": mean / filter_norms, "variance": variance / filter_norms**2, "eps": eps}
    affine = {"weight": torch.sqrt(variance + eps * filter_norms**2), "bias": mean}
    return [
        normalized_conv,
        Node(conv.name, "batch_norm", {"input": Ref(normalized_conv.name), **affine, **statistics}, conv.layer),
    ]
