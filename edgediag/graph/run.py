"""Runs a graph in PyTorch, for training and for finding shapes."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.graph.ir import Batch, Graph, InputDevice, Node, Ref, Shape, map_leaves
from edgediag.spec.statistics import VARIANCE_EPSILON

SHAPE_BATCH = 2  # shapes are taken at this batch size: at 1, the batch axis could not be told from a broadcast one
# Pointwise, though not every PyTorch release tags them so.
_UNTAGGED_POINTWISE = frozenset(
    {"hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "selu", "mish", "softplus", "softshrink", "relu6"}
)
RECURRENT = ("aten.lstm.input", "aten.gru.input", "aten.rnn_tanh.input", "aten.rnn_relu.input")
DROPOUTS = tuple(f"aten.{feature}{alpha}dropout.default" for feature in ("", "feature_") for alpha in ("", "alpha_"))


def _run_as_image(operator: Callable[..., Tensor], input: Tensor, *args: Any) -> Tensor:
    """Run a 2-D operator on (batch, channels, time): PyTorch's fast channels-last kernels are 2-D only."""
    return operator(input.unsqueeze(2), *args).squeeze(2)


def _run_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    lean: bool = False,
) -> Tensor:
    if weight.ndim != 3 or torch.compiler.is_exporting():  # a capture should see the layer, not the faster forms below
        return torch.convolution(input, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    if weight.shape[1] <= 4 and groups == 1 and dilation == [1] and not lean:
        # With so few input channels a matrix product over frames is faster, though the frames take memory.
        frames = functional.pad(input, padding * 2).unfold(2, weight.shape[2], stride[0])
        return functional.linear(frames.transpose(1, 2).flatten(2), weight.flatten(1), bias).transpose(1, 2)
    weight = weight.unsqueeze(2).to(memory_format=torch.channels_last)
    return _run_as_image(functional.conv2d, input, weight, bias, [1, *stride], [0, *padding], [1, *dilation], groups)


def _run_max_pool(input: Tensor, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool) -> Tensor:
    if len(kernel) == 1 and torch.compiler.is_exporting():
        return functional.max_pool1d(input, kernel, stride, padding, 1, ceil_mode)
    if len(kernel) == 1:
        return _run_as_image(functional.max_pool2d, input, [1, *kernel], [1, *stride], [0, *padding], 1, ceil_mode)
    return functional.max_pool2d(input, kernel, stride, padding, 1, ceil_mode)


def _run_avg_pool(
    input: Tensor, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool, count_padding: bool
) -> Tensor:
    pool = functional.avg_pool1d if len(kernel) == 1 else functional.avg_pool2d
    return pool(input, kernel, stride, padding, ceil_mode, count_padding)


def _run_adaptive_pool(input: Tensor, size: list[int], how: str) -> Tensor:
    pooled: Tensor = getattr(functional, f"adaptive_{'avg' if how == 'mean' else 'max'}_pool{len(size)}d")(input, size)
    return pooled


def _run_batch_norm(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    train: bool,
    momentum: float = 0.1,
) -> Tensor:
    args = (mean, variance, weight, bias, train, momentum, eps)
    if input.ndim == 3 and not torch.compiler.is_exporting():
        return _run_as_image(functional.batch_norm, input, *args)
    return functional.batch_norm(input, *args)


def zscore(input: Tensor) -> Tensor:
    """Return the z-scores of each channel of (batch, channels, ...), with n − 1 as the divisor; 0 if it is constant."""
    count = math.prod(input.shape[2:])
    return functional.layer_norm(input, input.shape[2:], eps=VARIANCE_EPSILON) * math.sqrt((count - 1) / count)


def _run_onnx(**args: Any) -> Any:
    from edgediag.graph.onnx_node import run_onnx  # late, since `train` has no use for ONNX Runtime

    return run_onnx(**args)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "conv": _run_conv,
    "linear": functional.linear,
    "batch_norm": _run_batch_norm,
    "max_pool": _run_max_pool,
    "avg_pool": _run_avg_pool,
    "adaptive_pool": _run_adaptive_pool,
    "zscore": zscore,
    "reduce": lambda input, how, axes: getattr(input, how)(axes, keepdim=True),
    "reshape": lambda input, shape: input.reshape(shape),
    "permute": lambda input, axes: input.permute(axes),
    "slice": lambda input, axis, start, stop, step: input[(slice(None),) * axis + (slice(start, stop, step),)],
    "cat": lambda input, axis: torch.cat(input, axis),
    "onnx": _run_onnx,
    "getitem": lambda input, index: input[index],
}


@cache
def get_aten_overload(op: str) -> Any:
    return reduce(getattr, op.removeprefix("aten.").split("."), torch.ops.aten)


@cache
def _get_operator(op: str) -> Callable[..., Any]:
    if op in _OPERATORS:
        return _OPERATORS[op]
    overload = get_aten_overload(op)
    positional = sum(not argument.kwarg_only for argument in overload._schema.arguments)
    return lambda **args: overload(*list(args.values())[:positional], **dict(list(args.items())[positional:]))


def is_computation(node: Node) -> bool:
    """Return whether `node` only computes on tensors.

    A stored graph is untrusted: `reduce` calls a method by name, and a few ATen operators access files.
    """
    if node.op == "reduce":
        return node["how"] in ("mean", "sum", "amax", "amin")
    return node.op in _OPERATORS or all(
        argument.name != "filename" for argument in get_aten_overload(node.op)._schema.arguments
    )


def is_elementwise(node: Node) -> bool:
    return node.op.startswith("aten.") and (
        node.kind in _UNTAGGED_POINTWISE or torch.Tag.pointwise in get_aten_overload(node.op).tags
    )


def run_node(node: Node, values: dict[str, Any], batch: int, device: torch.device, training: bool = False) -> Any:
    """Return the value of `node`, given the `values` of its sources by name."""

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf.name]
        if isinstance(leaf, Batch):
            return leaf.times * batch
        return device if isinstance(leaf, InputDevice) else leaf

    args = map_leaves(node.args, resolve)
    training = training and not node.frozen
    if node.op == "batch_norm" or node.op in RECURRENT or node.op in DROPOUTS:
        args["train"] = training
    elif "dropout_p" in args and not training:  # attention's dropout probability
        args["dropout_p"] = 0.0
    return _get_operator(node.op)(**args)


@contextlib.contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore the caller's random state on exit."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        state = torch.default_generator.manual_seed(seed % 2**63)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(state.initial_seed()).get_state(), gpu)
        yield


def trace(
    graph: Graph, inputs: Sequence[Tensor], names: Iterable[str] | None = None, training: bool = False
) -> dict[str, Any]:
    """Run `graph` and return the values called `names`, by default all. Others are freed after their last use."""
    values: dict[str, Any] = dict(zip(graph.inputs, inputs, strict=True))
    requested_names = None if names is None else set(names)
    for node in graph.nodes:
        values[node.name] = run_node(node, values, len(inputs[0]), inputs[0].device, training)
        for source in set(node.sources) - requested_names if requested_names is not None else ():
            if graph.users[source][-1] is node:
                del values[source]
    return values


def run(graph: Graph, *inputs: Tensor) -> Tensor:
    """Return the output of `graph` for `inputs`."""
    output: Tensor = trace(graph, inputs, [graph.output])[graph.output]
    return output


@torch.no_grad()
def predict(graph: Graph, windows: Tensor) -> Tensor:
    """Return logits (n, classes) for `windows` (n, channels, window), in batches that fit the cache."""
    return torch.cat([run(graph, batch) for batch in windows.split(32)])


def make_example_inputs(graph: Graph, batch: int = SHAPE_BATCH) -> list[Tensor]:
    """Return seeded Gaussian noise for each input of `graph`."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, *shape, generator=generator) for shape in graph.inputs.values()]


@torch.no_grad()
def infer_shapes(graph: Graph, batch: int = SHAPE_BATCH) -> dict[str, Shape]:
    """Return the shape of each tensor value by name, at the batch size `batch`."""
    values = trace(graph, make_example_inputs(graph, batch))
    return {name: tuple(value.shape) for name, value in values.items() if isinstance(value, Tensor)}
