"""The ONNX renderer of the preprocessing operators, at batch size 1."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from edgediag.onnx_graph.builder import OnnxBuilder
from edgediag.onnx_graph.functions import call_mel_spectrogram, call_power_spectrum
from edgediag.spec.fourier import compute_stft_kernels, factorize_length
from edgediag.spec.macs import Shape
from edgediag.spec.preprocessing import RANGE_EPSILON, Decibels, Fft, GlobalScale, Log, Mel, MinMax, Operator, ZScore
from edgediag.spec.statistics import VARIANCE_EPSILON


class Value(NamedTuple):
    """An operator's input or output. Its tensor is reshaped only once a reader needs that."""

    tensor: str
    shape: Shape  # (1, channels, ...)
    tensor_shape: Shape | None = None  # if it differs from `shape`

    def read(self, builder: OnnxBuilder) -> str:
        """Return a tensor that holds the value in `shape`."""
        return self.tensor if self.tensor_shape in (None, self.shape) else builder.add_reshape(self.tensor, self.shape)


def emit_operator(builder: OnnxBuilder, operator: Operator, value: Value) -> Value:
    """Add the nodes that apply the bound `operator` to `value`, and return their result."""
    return _RENDERERS[type(operator)](builder, operator, value)


def emit_standardization(
    builder: OnnxBuilder, tensor: str, shape: Shape, scale: float = 1.0, inverse_levels: str | None = None
) -> str:
    """Add one node that gives each channel of `tensor` a mean of 0 and a root mean square of `scale`.

    `inverse_levels` names a further output, which holds one over each channel's standard deviation.
    """
    axis: dict[str, Any] = {"axis": 2 - len(shape)} if len(shape) > 3 else {}
    scales = builder.add_floats(np.full(shape[2:], scale))
    output = builder.add("LayerNormalization", tensor, scales, epsilon=VARIANCE_EPSILON, **axis)
    if inverse_levels:
        builder.nodes[-1].output.extend(["", inverse_levels])
    return output


def compute_zscore_scale(shape: Shape) -> float:
    """Return the root mean square of z-scores of this `shape`, whose variance has n − 1 as its divisor."""
    count = math.prod(shape[2:])
    return math.sqrt((count - 1) / count)


def _render_zscore(builder: OnnxBuilder, operator: ZScore, value: Value) -> Value:
    standardized = emit_standardization(builder, value.read(builder), value.shape)
    return Value(builder.add("Mul", standardized, builder.add_floats(compute_zscore_scale(value.shape))), value.shape)


def _render_minmax(builder: OnnxBuilder, operator: MinMax, value: Value) -> Value:
    tensor = value.read(builder)
    minimum = builder.add("ReduceMin", tensor, builder.add_integers(range(2, len(value.shape))))
    shifted = builder.add("Sub", tensor, minimum)
    input_range = builder.add("Sub", builder.add("GlobalMaxPool", tensor), minimum)
    inverse_range = builder.add("Reciprocal", builder.add("Add", input_range, builder.add_floats(RANGE_EPSILON)))
    scale = builder.add("Mul", inverse_range, builder.add_floats(operator.high - operator.low))
    return Value(builder.add("Add", builder.add("Mul", shifted, scale), builder.add_floats(operator.low)), value.shape)


def _render_global_scale(builder: OnnxBuilder, operator: GlobalScale, value: Value) -> Value:
    shape = (1, -1, *[1] * (len(value.shape) - 2))
    centered = builder.add("Sub", value.read(builder), builder.add_floats(np.reshape(operator.mean, shape)))
    return Value(builder.add("Div", centered, builder.add_floats(np.reshape(operator.std, shape))), value.shape)


def _render_fft(builder: OnnxBuilder, operator: Fft, value: Value) -> Value:
    row_count, column_count = factors = factorize_length(operator.length)
    leading_shape, bin_count = value.shape[:-1], operator.length // 2
    signal = builder.add_reshape(value.tensor, (1, math.prod(leading_shape), *factors))
    tensor = builder.add("Sqrt", call_power_spectrum(builder, signal, factors, operator.divisor))
    tensor_shape = (1, math.prod(leading_shape), (column_count + 1) // 2, row_count)
    magnitudes = Value(tensor, (*leading_shape, math.prod(tensor_shape[2:])), tensor_shape)
    shape = (*leading_shape, bin_count)
    if magnitudes.shape != shape:
        magnitudes = Value(builder.add_slice(magnitudes.read(builder), len(leading_shape), 0, bin_count), shape)
    if operator.zeroes_dc:
        dc_mask = (np.arange(bin_count) > 0).reshape(*[1] * len(leading_shape), -1)
        magnitudes = Value(builder.add("Mul", magnitudes.read(builder), builder.add_floats(dc_mask)), shape)
    return magnitudes


def _render_mel(builder: OnnxBuilder, operator: Mel, value: Value) -> Value:
    _, channel_count, length = value.shape
    tensor = call_mel_spectrogram(
        builder,
        value.read(builder),
        channel_count,
        compute_stft_kernels(operator.compute_taper()),
        operator.compute_filters(),
        hop=operator.hop,
        pad=operator.padding,
        mode=operator.pad if operator.center else "constant",
    )
    tensor_shape = (channel_count, operator.mels, (length + 2 * operator.padding - operator.n_fft) // operator.hop + 1)
    return Value(tensor, (1, *tensor_shape), tensor_shape)


def _render_log(builder: OnnxBuilder, operator: Log, value: Value) -> Value:
    positive = builder.add("Add", value.read(builder), builder.add_floats(operator.eps))
    return Value(builder.add("Log", positive), value.shape)


def _render_decibels(builder: OnnxBuilder, operator: Decibels, value: Value) -> Value:
    clipped = builder.add("Clip", value.tensor, builder.add_floats(operator.floor), "")
    logarithms = value._replace(tensor=builder.add("Log", clipped))
    return Value(builder.add("Mul", logarithms.read(builder), builder.add_floats(10 / math.log(10))), value.shape)


_RENDERERS: dict[type[Operator], Callable[[OnnxBuilder, Any, Value], Value]] = {
    ZScore: _render_zscore,
    MinMax: _render_minmax,
    GlobalScale: _render_global_scale,
    Fft: _render_fft,
    Mel: _render_mel,
    Log: _render_log,
    Decibels: _render_decibels,
}
