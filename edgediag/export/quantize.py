"""Static INT8, in the form that ONNX Runtime's CPU kernels need or in the one that TensorRT does."""

import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization

from edgediag.importers.capture import suppress_output
from edgediag.spec.model import PREPROCESSING, SAMPLES, Samples

_LAYERS = ["Conv", "Gemm"]
_BACKEND_OPTIONS = {
    "cpu": {
        "op_types_to_quantize": ["Conv", "Relu", "MaxPool"],
        "reduce_range": True,  # 7-bit weights cannot overflow on processors without VNNI, so results are portable
        "activation_type": quantization.QuantType.QUInt8,
    },
    # TensorRT takes no zero point and no integer bias. Layers' outputs are left alone, so that activations can fuse.
    "tensorrt": {
        "op_types_to_quantize": _LAYERS,
        "activation_type": quantization.QuantType.QInt8,
        "extra_options": {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": _LAYERS,
        },
    },
}


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, windows: Samples) -> None:
        self._feeds = ({SAMPLES: window[None]} for window in windows)

    def get_next(self) -> dict[str, Samples] | None:
        return next(self._feeds, None)


def to_int8(model: bytes, windows: Samples, backend: str) -> bytes:
    """Return `model` quantized for `backend`, with ranges from `windows` (n, channels, window).

    Preprocessing stays in FP32.
    """
    proto = onnx.load_from_string(model)
    with tempfile.TemporaryDirectory() as directory, suppress_output():
        source, target = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        source.write_bytes(model)
        quantization.quantize_static(
            source,
            target,
            _CalibrationReader(windows),
            nodes_to_exclude=[node.name for node in proto.graph.node if node.name.startswith(PREPROCESSING)],
            per_channel=True,
            weight_type=quantization.QuantType.QInt8,
            **_BACKEND_OPTIONS[backend],
        )
        return target.read_bytes()
