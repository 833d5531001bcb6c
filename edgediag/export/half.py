"""FP16 written into the file's types, which is where a strongly typed TensorRT takes it from."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgediag.spec.model import CAST, FP16_SUFFIX, PREPROCESSING

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These run in FP16 if an input is FP16. All others, such as norms, sums and powers, need FP32's range.
_FOLLOWERS = {
    *("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Clip", "Abs", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("Reshape", "Transpose", "Concat", "Slice", "Pad"),
}


def to_fp16(model: bytes) -> bytes:
    """Return the ONNX file `model` with its layers in FP16. Inputs, outputs and preprocessing stay in FP32."""
    proto = onnx.load_from_string(model)
    graph = proto.graph
    typed = (*onnx.shape_inference.infer_shapes(proto).graph.value_info, *graph.input, *graph.output)
    initializers = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    floats = {*initializers, *(value.name for value in typed if value.type.tensor_type.elem_type == TensorProto.FLOAT)}
    nodes: list[onnx.NodeProto] = []
    fp16_values: set[str] = set()
    converted: set[str] = set()

    def read(name: str, in_fp16: bool) -> str:
        """Return the tensor that holds the float value `name` in FP16 or FP32, converting it at its first use."""
        source, target = (name + FP16_SUFFIX if is_fp16 else name for is_fp16 in (name in fp16_values, in_fp16))
        if source != target and name not in converted:
            converted.add(name)
            if name in initializers:
                weights = numpy_helper.to_array(initializers[name]).clip(-65504, 65504).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(weights, target))
            else:
                dtype = TensorProto.FLOAT16 if in_fp16 else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [source], [target], CAST + name, to=dtype))
        return target

    for node in graph.node:
        supports_fp16 = node.op_type in _LAYERS or (
            node.op_type in _FOLLOWERS and not fp16_values.isdisjoint(node.input)
        )
        is_typed = node.input[:1] and floats.issuperset([node.input[0], *node.output])
        in_fp16 = bool(supports_fp16 and is_typed and not node.name.startswith(PREPROCESSING))
        node.input[:] = [read(name, in_fp16) if name in floats else name for name in node.input]
        if in_fp16:
            fp16_values.update(node.output)
            node.output[:] = [read(name, True) for name in node.output]
        nodes.append(node)
    for output in graph.output:
        read(output.name, False)

    used = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in used]
    proto.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
    data: bytes = proto.SerializeToString()
    return data
