"""The ONNX form of the operators that students are mostly made of, written for speed in ONNX Runtime.

An emitter adds nodes and defines the node's value. A node without an emitter goes to `torch.onnx`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgediag.export.builder import GraphExporter
from edgediag.graph.ir import Node, Ref, Shape, iter_leaves

Emitter = Callable[[GraphExporter, Node], None]
_REDUCTIONS = {"mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin", "sum": "ReduceSum"}


def _to_image_shape(shape: Shape) -> Shape:
    return (*shape[:2], 1, *shape[2:])


def _get_layout(builder: GraphExporter, value: Ref) -> Callable[[Shape], Shape]:
    """Return the function that maps a shape into the current layout of `value`: an image of height 1, or unchanged."""
    shape = builder.get_shape(value)
    return (
        _to_image_shape
        if len(shape) == 3 and builder.get_tensor_shape(value) == _to_image_shape(shape)
        else lambda shape: shape
    )


def _emit_spatial(builder: GraphExporter, node: Node, op: str, *weights: Tensor, **attributes: Any) -> None:
    """Emit a convolution or pooling. In the image layout, each per-axis attribute gains a leading axis."""
    as_image = builder.as_images and len(builder.get_shape(node["input"])) == 3
    layout = _to_image_shape if as_image else tuple
    attributes = {
        key: [1] * as_image + value if isinstance(value, list) else value for key, value in attributes.items()
    }
    inputs = [
        builder.read(operand, layout(builder.get_shape(operand)) if len(builder.get_shape(operand)) > 1 else None)
        for operand in (node["input"], *weights)
    ]
    tensor = builder.add(
        op, *inputs, strides=[1] * as_image + node["stride"], pads=([0] * as_image + node["padding"]) * 2, **attributes
    )
    builder.define(node.name, tensor, layout(builder.get_shape(Ref(node.name))))


def _emit_conv(builder: GraphExporter, node: Node) -> None:
    kernel = list(node["weight"].shape[2:])
    _emit_spatial(
        builder,
        node,
        "Conv",
        node["weight"],
        node["bias"],
        kernel_shape=kernel,
        dilations=node["dilation"],
        group=node["groups"],
    )


def _emit_pool(builder: GraphExporter, node: Node) -> None:
    sizes = zip(builder.get_shape(node["input"])[2:], node["padding"], node["kernel"], node["stride"], strict=True)
    floored = tuple((length + 2 * padding - kernel) // stride + 1 for length, padding, kernel, stride in sizes)
    attributes = {"kernel_shape": node["kernel"], "ceil_mode": int(floored != builder.get_shape(Ref(node.name))[2:])}
    if node.op == "max_pool":
        _emit_spatial(builder, node, "MaxPool", **attributes)
    else:
        _emit_spatial(builder, node, "AveragePool", **attributes, count_include_pad=int(node["count_padding"]))


def _add_reduction(builder: GraphExporter, reduction: str, tensor: str, axes: list[int]) -> str:
    return builder.add(_REDUCTIONS[reduction], tensor, builder.add_integers(axes))


def _emit_adaptive_pool(builder: GraphExporter, node: Node) -> None:
    """Emit one slice per bin. That is exact even where the bins overlap, which PyTorch's exporters reject."""
    shape, tensor = builder.get_shape(node["input"]), builder.read(node["input"])
    for axis, bins in enumerate(node["size"], len(shape) - len(node["size"])):
        length = shape[axis]
        if length % bins == 0 and axis > 1:
            kernel = [length // bins if other == axis else 1 for other in range(2, len(shape))]
            op = "AveragePool" if node["how"] == "mean" else "MaxPool"
            tensor = builder.add(op, tensor, kernel_shape=kernel, strides=kernel)
        else:
            pieces = [
                builder.add_slice(tensor, axis, i * length // bins, -(-(i + 1) * length // bins)) for i in range(bins)
            ]
            tensor = builder.add(
                "Concat", *(_add_reduction(builder, node["how"], piece, [axis]) for piece in pieces), axis=axis
            )
    builder.define(node.name, tensor)


def _emit_reduce(builder: GraphExporter, node: Node) -> None:
    shape, layout = builder.get_shape(node["input"]), _get_layout(builder, node["input"])
    if node["how"] in ("mean", "amax") and node["axes"] == list(range(2, len(shape))):
        op = "GlobalAveragePool" if node["how"] == "mean" else "GlobalMaxPool"
        tensor = builder.add(op, builder.read(node["input"], layout(shape)))
        builder.define(node.name, tensor, layout(builder.get_shape(Ref(node.name))))
    else:
        builder.define(node.name, _add_reduction(builder, node["how"], builder.read(node["input"]), node["axes"]))


def _emit_linear(builder: GraphExporter, node: Node) -> None:
    outputs, inputs = node["weight"].shape
    rows = math.prod(builder.get_shape(node["input"])) // inputs
    operands = builder.read(node["input"], (rows, inputs)), builder.read(node["weight"]), builder.read(node["bias"])
    builder.define(node.name, builder.add("Gemm", *operands, transB=1), (rows, outputs))


def _emit_batch_norm(builder: GraphExporter, node: Node) -> None:
    shape = _get_layout(builder, node["input"])(builder.get_shape(node["input"]))
    weights = [builder.read(node[key]) for key in ("weight", "bias", "mean", "variance")]
    tensor = builder.add("BatchNormalization", builder.read(node["input"], shape), *weights, epsilon=node["eps"])
    builder.define(node.name, tensor, shape)


def _emit_layer_norm(builder: GraphExporter, node: Node) -> None:
    scale = torch.ones(node["normalized_shape"]) if node["weight"] is None else node["weight"]
    inputs = [builder.read(operand) for operand in (node["input"], scale, node["bias"]) if operand is not None]
    builder.define(
        node.name, builder.add("LayerNormalization", *inputs, axis=-len(node["normalized_shape"]), epsilon=node["eps"])
    )


def _emit_slice(builder: GraphExporter, node: Node) -> None:
    shape, axis = builder.get_shape(node["input"]), node["axis"]
    layout = _get_layout(builder, node["input"]) if axis < 2 else tuple
    span = range(shape[axis])[node["start"] : node["stop"] : node["step"]]
    tensor = builder.add_slice(builder.read(node["input"], layout(shape)), axis, span.start, span.stop, span.step)
    builder.define(node.name, tensor, layout(builder.get_shape(Ref(node.name))))


def _emit_cat(builder: GraphExporter, node: Node) -> None:
    first = next(operand for operand in node["input"] if builder.is_computed(operand))
    layout = _get_layout(builder, first) if node["axis"] < 2 else tuple
    parts = [builder.read(operand, layout(builder.get_shape(operand))) for operand in node["input"]]
    builder.define(
        node.name, builder.add("Concat", *parts, axis=node["axis"]), layout(builder.get_shape(Ref(node.name)))
    )


def _emit_pad(builder: GraphExporter, node: Node) -> None:
    rank = len(builder.get_shape(node["input"]))
    pads = node["pad"] + [0] * (2 * rank - len(node["pad"]))  # PyTorch lists the last axis first
    mode = {"replicate": "edge"}.get(node.args.get("mode", ""), node.args.get("mode", "constant"))
    inputs = (
        builder.read(node["input"]),
        builder.add_integers(pads[-2::-2] + pads[::-2]),
        builder.read(node["value"] or 0.0),
    )
    builder.define(node.name, builder.add("Pad", *inputs, mode=mode))


def _make_direct_emitter(op: str, **attributes: str) -> Emitter:
    """Return an emitter of `op` on the node's tensors. Each attribute names the argument that holds its value."""

    def emit(builder: GraphExporter, node: Node) -> None:
        inputs = [builder.read(leaf) for leaf in node.args.values() if isinstance(leaf, (Ref, Tensor))]
        builder.define(node.name, builder.add(op, *inputs, **{key: node[name] for key, name in attributes.items()}))

    return emit


def _make_unary_emitter(add_nodes: Callable[[GraphExporter, Node, str], str]) -> Emitter:
    def emit(builder: GraphExporter, node: Node) -> None:
        shape = builder.get_tensor_shape(node["input"])
        builder.define(node.name, add_nodes(builder, node, builder.read(node["input"], shape)), shape)

    return emit


def _make_unary_op_emitter(op: str) -> Emitter:
    return _make_unary_emitter(lambda builder, _, x: builder.add(op, x))


def _make_clip_emitter(low: str | float, high: str | float) -> Emitter:
    def add_nodes(builder: GraphExporter, node: Node, x: str) -> str:
        bounds = [node[bound] if isinstance(bound, str) else bound for bound in (low, high)]
        return builder.add("Clip", x, *("" if bound is None else builder.read(bound) for bound in bounds))

    return _make_unary_emitter(add_nodes)


def _add_gelu(builder: GraphExporter, _: Node, x: str) -> str:
    erf = builder.add("Erf", builder.add("Div", x, builder.read(math.sqrt(2))))
    return builder.add("Mul", builder.add("Mul", x, builder.add("Add", erf, builder.read(1.0))), builder.read(0.5))


def _make_binary_emitter(op: str) -> Emitter:
    def emit(builder: GraphExporter, node: Node) -> None:
        operands, shape = list(node.args.values())[:2], builder.get_shape(Ref(node.name))
        full_size_operands = [
            operand for operand in operands if builder.is_computed(operand) and builder.get_shape(operand) == shape
        ]
        layout = _get_layout(builder, full_size_operands[0]) if full_size_operands else tuple
        aligned = [
            layout(((1,) * len(shape) + operand_shape)[len(operand_shape) :]) if operand_shape else ()
            for operand_shape in map(builder.get_shape, operands)
        ]
        builder.define(node.name, builder.add(op, *map(builder.read, operands, aligned)), layout(shape))

    return emit


_UNARY = "Relu Sigmoid Tanh Abs Neg Sign Sqrt Exp Log Reciprocal HardSwish Mish Selu"
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_EMITTERS: dict[str, Emitter] = {
    "conv": _emit_conv,
    "linear": _emit_linear,
    "batch_norm": _emit_batch_norm,
    "max_pool": _emit_pool,
    "avg_pool": _emit_pool,
    "adaptive_pool": _emit_adaptive_pool,
    "reduce": _emit_reduce,
    "reshape": lambda builder, node: builder.define_alias(node.name, node["input"]),
    "permute": _make_direct_emitter("Transpose", perm="axes"),
    "slice": _emit_slice,
    "cat": _emit_cat,
    "aten.layer_norm.default": _emit_layer_norm,
    "aten.softmax.int": _make_direct_emitter("Softmax", axis="dim"),
    "aten.matmul.default": _make_direct_emitter("MatMul"),
    "aten.bmm.default": _make_direct_emitter("MatMul"),
    "aten.pad.default": _emit_pad,
    "aten.constant_pad_nd.default": _emit_pad,
    "aten.clamp.default": _make_clip_emitter("min", "max"),
    "aten.hardtanh.default": _make_clip_emitter("min_val", "max_val"),
    "aten.relu6.default": _make_clip_emitter(0.0, 6.0),
    "aten.gelu.default": _make_unary_emitter(_add_gelu),
    "aten.silu.default": _make_unary_emitter(lambda builder, _, x: builder.add("Mul", x, builder.add("Sigmoid", x))),
    "aten.hardsigmoid.default": _make_unary_emitter(
        lambda builder, _, x: builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    ),
    "aten.elu.default": _make_unary_emitter(lambda builder, node, x: builder.add("Elu", x, alpha=float(node["alpha"]))),
    "aten.leaky_relu.default": _make_unary_emitter(
        lambda b, node, x: b.add("LeakyRelu", x, alpha=float(node["negative_slope"]))
    ),
    "aten.maximum.default": _make_binary_emitter("Max"),
    "aten.max.other": _make_binary_emitter("Max"),
    "aten.minimum.default": _make_binary_emitter("Min"),
    "aten.pow.Tensor_Scalar": _make_binary_emitter("Pow"),
    **{f"aten.{op.lower()}.default": _make_unary_op_emitter(op) for op in _UNARY.split()},
    **{f"aten.{kind}.Tensor": _make_binary_emitter(op) for kind, op in _BINARY.items()},
}
# The emitters above hold only for these values of these arguments.
_SUPPORTED_ARGUMENTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "add": {"alpha": (1,)},
    "sub": {"alpha": (1,)},
    "elu": {"scale": (1,), "input_scale": (1,)},
    "gelu": {"approximate": ("none",)},
    "pad": {"mode": ("constant", "reflect", "replicate")},
}


def has_emitter(node: Node) -> bool:
    return node.op == "zscore" or node.origin is not None or node.op in _EMITTERS


def find_emitter(builder: GraphExporter, node: Node) -> Emitter | None:
    """Return the emitter for `node`, or None if `torch.onnx` must export it."""
    values = [builder.examples[name] for name in (node.name, *node.sources)] + list(iter_leaves(node.args))
    tensors = [value for value in values if isinstance(value, Tensor)]
    is_supported = all(node[key] in allowed for key, allowed in _SUPPORTED_ARGUMENTS.get(node.kind, {}).items())
    return _EMITTERS.get(node.op) if is_supported and all(tensor.dtype == torch.float32 for tensor in tensors) else None
