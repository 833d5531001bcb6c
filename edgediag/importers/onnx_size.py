"""Counts the parameters and multiply-accumulates of any ONNX model, quantized or not."""

import math
from collections.abc import Mapping
from typing import Any

import onnx
import onnx.inliner
from numpy.typing import NDArray

from edgediag.backends.onnxruntime import open_session
from edgediag.spec.macs import LayerKind, Shape, count_macs
from edgediag.storage.manifest import Size

# The operators that cost MACs, each with the input indices of its weights.
_LAYERS: dict[str, tuple[LayerKind, tuple[int, ...]]] = {
    **dict.fromkeys(("Conv", "FusedConv", "ConvInteger"), ("conv", (1,))),
    **dict.fromkeys(("Gemm", "FusedGemm"), ("linear", (1,))),
    **dict.fromkeys(("MatMul", "MatMulInteger", "DynamicQuantizeMatMul"), ("matmul", (1,))),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), ("recurrent", (1, 2))),
    "ConvTranspose": ("conv_transpose", (1,)),
    "QLinearConv": ("conv", (3,)),
    "QGemm": ("linear", (3,)),
    "QLinearMatMul": ("matmul", (3,)),
}
_UNCOUNTABLE_OPS = {"Einsum", "If", "Loop", "Scan", "Attention", "MultiHeadAttention", "DynamicQuantizeLSTM"}
# The input indices of quantized operators' scales and zero points, which do not count as parameters.
_QUANTIZATION_INPUT_INDICES = {
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "QLinearConv": (1, 2, 4, 5, 6, 7),
    "QLinearMatMul": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "ConvInteger": (2, 3),
    "MatMulInteger": (2, 3),
    "DynamicQuantizeMatMul": (2, 3),
}


def measure_onnx_size(model: onnx.ModelProto, inputs: Mapping[str, NDArray[Any]]) -> Size | None:
    """Return the size of `model` per window when run on `inputs`, or None if an operator cannot be counted."""
    model = onnx.inliner.inline_local_functions(model)
    if any(node.op_type in _UNCOUNTABLE_OPS for node in model.graph.node):
        return None
    nodes = [node for node in model.graph.node if node.op_type in _LAYERS]
    shapes = _measure_shapes(model, {name for node in nodes for name in (*node.input, *node.output) if name}, inputs)
    batch_size = max((len(array) for array in inputs.values() if array.ndim > 1), default=1)
    return Size(_count_parameters(model.graph), sum(_count_node_macs(node, shapes) for node in nodes) // batch_size)


def _count_parameters(graph: onnx.GraphProto) -> int:
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    tensors = constants | {tensor.name: tensor for tensor in graph.initializer}
    used = {
        name
        for node in graph.node
        for input_index, name in enumerate(node.input)
        if input_index not in _QUANTIZATION_INPUT_INDICES.get(node.op_type, ())
    }
    # Scalars and 64-bit integers are settings, such as an epsilon or a shape.
    parameters = (
        tensor
        for name, tensor in tensors.items()
        if name in used and tensor.dims and tensor.data_type != onnx.TensorProto.INT64
    )
    return sum(math.prod(tensor.dims) for tensor in parameters)


def _measure_shapes(model: onnx.ModelProto, names: set[str], inputs: Mapping[str, NDArray[Any]]) -> dict[str, Shape]:
    """Return the shapes of the tensors `names` from a run. Static inference fails on computed shapes and custom ops."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    shapes |= {name: array.shape for name, array in inputs.items()}
    unknown_names = sorted(names - set(shapes))
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in unknown_names if name not in declared)
    values = open_session(model.SerializeToString(), 1).run(unknown_names, dict(inputs)) if unknown_names else []
    return shapes | {name: value.shape for name, value in zip(unknown_names, values, strict=True)}


def _count_node_macs(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> int:
    kind, weight_indices = _LAYERS[node.op_type]
    weights = [shapes[node.input[input_index]] for input_index in weight_indices]
    return count_macs(kind, shapes[node.input[0]], weights, shapes.get(node.output[0], ()))
