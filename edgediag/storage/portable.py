"""A bundle's ONNX file in a form that other engines take. Import this late: a board may lack `onnx`.

The z-score is one LayerNormalization that also gives the inverse levels. That is fastest in ONNX Runtime, but TensorRT
refuses the second output.
"""

from collections.abc import Mapping

from edgediag.spec.errors import InputError
from edgediag.spec.model import INVERSE_LEVELS, PREPROCESSING
from edgediag.spec.target import Precision

try:
    import onnx
except ImportError as error:
    raise InputError("This needs the onnx package. Run: pip install onnx") from error

from edgediag.onnx_graph.builder import OnnxBuilder
from edgediag.onnx_graph.functions import call_zscore, inline_functions


def to_portable(model: bytes) -> bytes:
    """Return `model` with its z-score as a named operator, whose body TensorRT accepts."""
    data: bytes = _load_portable(model).SerializeToString()
    return data


def to_standalone(model: bytes, metadata: Mapping[str, str] | None = None) -> bytes:
    """Return `model` in elementary operators alone, for another program, with `metadata` as its properties."""
    proto = inline_functions(_load_portable(model))
    if metadata:
        onnx.helper.set_model_props(proto, dict(metadata))
    data: bytes = proto.SerializeToString()
    return data


def detect_precision(model: bytes) -> Precision:
    """Return the precision that the ONNX file `model` is written in."""
    graph = onnx.load_from_string(model).graph
    if any(node.op_type == "QuantizeLinear" for node in graph.node):
        return "int8"
    return "fp16" if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer) else "fp32"


def _load_portable(model: bytes) -> onnx.ModelProto:
    proto = onnx.load_from_string(model)
    builder = OnnxBuilder(f"{PREPROCESSING}/portable", constant_prefix="portable")
    nodes = list(proto.graph.node)
    for index, node in enumerate(nodes):
        if node.op_type == "LayerNormalization" and INVERSE_LEVELS in node.output:
            epsilon = next(attribute.f for attribute in node.attribute if attribute.name == "epsilon")
            call_zscore(builder, node.input[0], node.input[1], epsilon, [node.output[0], INVERSE_LEVELS])
            nodes[index] = builder.nodes[-1]
    builder.replace_nodes(proto, nodes)
    return proto
