"""Recognizes the z-score, the FFT and the mel spectrogram in the elementary operators of bundle formats 1 and 2.

A match needs the right constants too, so replacing it with a named operator never changes a result.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from edgediag.onnx_graph.builder import OnnxBuilder
from edgediag.onnx_graph.functions import call_mel_spectrogram, call_power_spectrum, call_zscore
from edgediag.spec.fourier import compute_fft_tables, compute_stft_kernels
from edgediag.spec.model import INVERSE_LEVELS, PREPROCESSING

# A variable, which matches any one tensor, or (operator, *inputs). "Conv:spectra" also binds the operator's output.
Pattern = str | tuple[Any, ...]
Bindings = dict[str, str]  # tensor names by variable

_CENTERED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_VARIANCE = ("ReduceMean", ("Mul", _CENTERED, _CENTERED), "axes")
_ZSCORE = ("Mul", ("Mul", _CENTERED, ("Reciprocal:levels", ("Sqrt", ("Add", _VARIANCE, "epsilon")))), "scale")

_REAL1, _IMAG1 = (("MatMul", ("Transpose:columns", "x"), name) for name in ("cos1", "sin1"))
_REAL2 = ("Sub", ("Mul", _REAL1, "cos_twiddle"), ("Mul", _IMAG1, "sin_twiddle"))
_IMAG2 = ("Add", ("Mul", _REAL1, "sin_twiddle"), ("Mul", _IMAG1, "cos_twiddle"))
_REAL3 = ("Sub", ("MatMul", "cos2", _REAL2), ("MatMul", "sin2", _IMAG2))
_IMAG3 = ("Add", ("MatMul", "sin2", _REAL2), ("MatMul", "cos2", _IMAG2))
_FFT = ("Add", ("Mul", _REAL3, _REAL3), ("Mul", _IMAG3, _IMAG3))

_PADDED_MEL, _UNPADDED_MEL = (
    ("MatMul", "filters", ("Mul", *[("Conv:spectra", signal, "kernels", "bias")] * 2))
    for signal in (("Pad:padded", "x", "pads", "fill"), "x")
)


def _get_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


class _Matcher:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        self.shapes = {
            value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self.arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output if name}

    def match(self, pattern: Pattern, tensor: str, bindings: Bindings) -> bool:
        """Match `tensor` and extend `bindings`. Reshapes are skipped, so the caller must check the shapes."""
        while (node := self.producers.get(tensor)) and node.op_type in ("Reshape", "Identity"):
            tensor = node.input[0]
        if isinstance(pattern, str):
            bound = bindings.setdefault(pattern, tensor)
            are_constant = bound in self.arrays and tensor in self.arrays
            return bound == tensor or (are_constant and np.array_equal(self.arrays[bound], self.arrays[tensor]))
        if node is None:
            return False
        op, _, variable = pattern[0].partition(":")
        node_op, inputs = ("MatMul", node.input[:2]) if self._is_matmul_gemm(node) else (node.op_type, node.input)
        if node_op != op or len(inputs) != len(pattern) - 1:
            return False
        if variable and bindings.setdefault(variable, tensor) != tensor:
            return False
        return all(self.match(operand, name, bindings) for operand, name in zip(pattern[1:], inputs, strict=True))

    def _is_matmul_gemm(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Gemm" or (weights := self.arrays.get(node.input[1])) is None:
            return False
        allowed = {"transB"} if np.array_equal(weights, weights.T) else set()
        return {attribute.name for attribute in node.attribute} <= allowed and all(map(self.is_zero, node.input[2:]))

    def is_zero(self, tensor: str) -> bool:
        return tensor in self.arrays and not self.arrays[tensor].any()

    def matches_constant(self, tensor: str, expected: ArrayLike) -> bool:
        """Return whether `tensor` equals `expected`, ignoring rounding and axes of length 1."""
        if tensor not in self.arrays or self.arrays[tensor].squeeze().shape != np.squeeze(expected).shape:
            return False
        return bool(np.allclose(self.arrays[tensor].squeeze(), np.squeeze(expected), rtol=0, atol=1e-6))


def _replace_zscore(builder: OnnxBuilder, matcher: _Matcher, bindings: Bindings, output: str) -> bool:
    epsilon, shape = matcher.arrays.get(bindings["epsilon"]), matcher.shapes[bindings["x"]]
    if bindings["levels"] != INVERSE_LEVELS or epsilon is None or epsilon.size != 1:
        return False
    if len(shape) != 3 or shape != matcher.shapes[output] or not matcher.matches_constant(bindings["axes"], 2):
        return False
    call_zscore(builder, bindings["x"], bindings["scale"], epsilon.item(), [output, INVERSE_LEVELS])
    return True


def _replace_fft(builder: OnnxBuilder, matcher: _Matcher, bindings: Bindings, output: str) -> bool:
    transpose, shape = matcher.producers[bindings["columns"]], matcher.shapes[bindings["columns"]]
    if len(shape) != 4 or _get_attribute(transpose, "perm") != [0, 1, 3, 2]:
        return False
    column_count, row_count = shape[2:]
    if matcher.shapes[output] != (*shape[:2], (column_count + 1) // 2, row_count):
        return False
    for divisor in (1, row_count * column_count):
        tables = zip(("1", "_twiddle", "2"), compute_fft_tables(row_count, column_count, divisor), strict=True)
        if all(
            matcher.matches_constant(bindings[component + suffix], table)
            for suffix, phasors in tables
            for component, table in phasors._asdict().items()
        ):
            call_power_spectrum(builder, transpose.input[0], (row_count, column_count), divisor, [output])
            return True
    return False


def _replace_mel(builder: OnnxBuilder, matcher: _Matcher, bindings: Bindings, output: str) -> bool:
    shape = matcher.shapes[bindings["x"]]
    if not {bindings["kernels"], bindings["filters"]} <= matcher.arrays.keys() or len(shape) != 3 or shape[0] != 1:
        return False
    kernels, filters = matcher.arrays[bindings["kernels"]], matcher.arrays[bindings["filters"]]
    conv, pad_node = matcher.producers[bindings["spectra"]], matcher.producers.get(bindings.get("padded", ""))
    (_, channel_count, length), taper = shape, kernels[0].ravel()
    bin_count, pad = len(taper) // 2 + 1, len(taper) // 2 if pad_node else 0
    mode = _get_attribute(pad_node, "mode", b"constant").decode() if pad_node else "constant"
    is_spectrogram = (
        len(taper) == kernels.shape[-1] <= length
        and matcher.matches_constant(bindings["kernels"], compute_stft_kernels(taper))
        and matcher.is_zero(bindings["bias"])
        and not any(_get_attribute(conv, "pads", ()))
        and set(_get_attribute(conv, "dilations", [1])) == {1}
        and matcher.shapes[conv.input[0]][:: kernels.ndim - 1] == (channel_count, length + 2 * pad)
        and (not pad_node or matcher.is_zero(bindings["fill"]))
        and (not pad_node or matcher.matches_constant(bindings["pads"], [0, 0, pad] * 2))
        and mode in ("constant", "reflect")
        and filters.ndim == 2
        and np.array_equal(filters[:, :bin_count], filters[:, bin_count:])
        and matcher.shapes[output] == (channel_count, len(filters), matcher.shapes[bindings["spectra"]][-1])
    )
    if is_spectrogram:
        builder.as_images, hop = kernels.ndim == 4, _get_attribute(conv, "strides", [1])[-1]
        tables = kernels.reshape(len(kernels), -1), filters[:, :bin_count]
        call_mel_spectrogram(
            builder, bindings["x"], channel_count, *tables, hop=hop, pad=pad, mode=mode, outputs=[output]
        )
    return is_spectrogram


_REPLACEMENTS = (
    (_ZSCORE, _replace_zscore),
    (_FFT, _replace_fft),
    (_PADDED_MEL, _replace_mel),  # first, since the next pattern also matches it, without the Pad
    (_UNPADDED_MEL, _replace_mel),
)


def replace_patterns(model: bytes) -> bytes:
    """Return the ONNX file `model` with a named operator in the place of each match.

    A file that cannot be parsed is returned as it is, for the backend to report.
    """
    try:
        proto = onnx.load_from_string(model)
        matcher = _Matcher(proto)
    except Exception:  # protobuf's and ONNX's errors share no narrower base
        return model
    builder = OnnxBuilder(f"{PREPROCESSING}/upgraded", constant_prefix="upgraded")
    nodes: list[onnx.NodeProto] = []
    for node in proto.graph.node:
        nodes.append(node)
        for pattern, replace_match in _REPLACEMENTS:
            bindings: Bindings = {}
            is_match = node.op_type == pattern[0] and matcher.match(pattern, node.output[0], bindings)
            if is_match and replace_match(builder, matcher, bindings, node.output[0]):
                nodes[-1] = builder.nodes[-1]
                break
    if not builder.nodes:
        return model
    required, live_nodes = {output.name for output in proto.graph.output}, []
    for node in reversed(nodes):
        if not required.isdisjoint(node.output):
            # Its outputs leave the set, which drops the old producer of the inverse levels.
            required = required.difference(node.output).union(filter(None, node.input))
            live_nodes.append(node)
    builder.replace_nodes(proto, live_nodes[::-1])
    constants = [tensor for tensor in proto.graph.initializer if tensor.name in required]
    del proto.graph.initializer[:], proto.graph.value_info[:]
    proto.graph.initializer.extend(constants)
    data: bytes = proto.SerializeToString()
    return data
