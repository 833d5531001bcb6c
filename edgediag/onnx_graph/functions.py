"""The named operators: model-local ONNX functions, which the compiler reads by name and other engines inline.

Their bodies use only elementary operators, which every engine runs. Bundles store their names, inputs and attributes.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from edgediag.onnx_graph.builder import DOMAIN, OnnxBuilder
from edgediag.spec.fourier import Float32Array, compute_fft_tables

ZSCORE, POWER_SPECTRUM, MEL_SPECTROGRAM = "ZScore", "PowerSpectrum", "MelSpectrogram"

_Complex = Sequence[str]  # the tensors of the real and the imaginary part


def call_zscore(builder: OnnxBuilder, samples: str, scale: str, epsilon: float, outputs: Sequence[str]) -> None:
    """Add a LayerNormalization of `samples` (1, channels, window) in a form that TensorRT accepts.

    `outputs` names the z-scores, which are multiplied by `scale`, and the inverse standard deviations.
    """

    def emit_body(body: OnnxBuilder, samples: str, scale: str) -> list[str]:
        time_axis = body.add_integers([2])
        centered = body.add("Sub", samples, body.add("ReduceMean", samples, time_axis))
        variance = body.add("ReduceMean", body.add("Mul", centered, centered), time_axis)
        levels = body.add("Sqrt", body.add("Add", variance, body.add_floats([[[epsilon]]])))
        inverse_levels = body.add("Reciprocal", levels)
        return [body.add("Mul", body.add("Mul", centered, inverse_levels), scale), inverse_levels]

    builder.call_function(ZSCORE, emit_body, [samples, scale], outputs, epsilon=epsilon)


def call_power_spectrum(
    builder: OnnxBuilder, signal: str, factors: tuple[int, int], divisor: int = 1, outputs: Sequence[str] = ()
) -> str:
    """Add |FFT / `divisor`|² of `signal`, which is reshaped to (1, channels, *factors).

    The result has the shape (1, channels, ceil(factors[1] / 2), factors[0]), with the frequencies in ascending order.
    """

    def emit_body(body: OnnxBuilder, signal: str) -> list[str]:
        def multiply_complex(op: str, left: _Complex, right: _Complex) -> _Complex:
            real = body.add("Sub", body.add(op, left[0], right[0]), body.add(op, left[1], right[1]))
            return real, body.add("Add", body.add(op, left[0], right[1]), body.add(op, left[1], right[0]))

        first_stage, twiddles, second_stage = (
            list(map(body.add_constant, phasors)) for phasors in compute_fft_tables(*factors, divisor)
        )
        columns = body.add("Transpose", signal, perm=[0, 1, 3, 2])
        column_spectra = [body.add("MatMul", columns, table) for table in first_stage]
        real, imag = multiply_complex("MatMul", second_stage, multiply_complex("Mul", column_spectra, twiddles))
        return [body.add("Add", body.add("Mul", real, real), body.add("Mul", imag, imag))]

    return builder.call_function(POWER_SPECTRUM, emit_body, [signal], outputs, divisor=divisor)


def call_mel_spectrogram(
    builder: OnnxBuilder,
    signal: str,
    channel_count: int,
    kernels: Float32Array,
    filters: Float32Array,
    *,
    hop: int,
    pad: int,
    mode: str,
    outputs: Sequence[str] = (),
) -> str:
    """Add the mel power (channels, mels, frames) of `signal` (1, channels, length).

    `kernels` come from `compute_stft_kernels`, and `filters` is (mels, bins). The signal is extended by `pad` samples
    at each end, in the Pad operator's `mode`.
    """
    height = [1] * builder.as_images

    def emit_body(body: OnnxBuilder, signal: str, kernel_tensor: str, filter_tensor: str) -> list[str]:
        if pad:
            rows = body.add_reshape(signal, [channel_count, 1, -1])
            signal = body.add("Pad", rows, body.add_integers([0, 0, pad] * 2), body.add_floats(0), mode=mode)
        rows = body.add_reshape(signal, [channel_count, 1, *height, -1])
        geometry: dict[str, Any] = {"kernel_shape": [*height, kernels.shape[1]], "strides": [*height, hop]}
        spectra = body.add("Conv", rows, kernel_tensor, body.add_floats(np.zeros(len(kernels))), **geometry)
        squares = body.add_reshape(body.add("Mul", spectra, spectra), [channel_count, len(kernels), -1])
        return [body.add("MatMul", filter_tensor, squares)]

    kernel_tensor = builder.add_floats(kernels.reshape(len(kernels), 1, *height, -1))
    filter_tensor = builder.add_floats(np.hstack([filters, filters]))  # for the real and the imaginary parts
    inputs = [signal, kernel_tensor, filter_tensor]
    return builder.call_function(MEL_SPECTROGRAM, emit_body, inputs, outputs, hop=hop, pad=pad, mode=mode)


def inline_functions(model: onnx.ModelProto, keep: Collection[str] = ()) -> onnx.ModelProto:
    """Return `model` with the body in the place of each call, except for the named operators in `keep`."""
    if all(function.domain == DOMAIN and function.name in keep for function in model.functions):
        return model
    inlined = onnx.inliner.inline_selected_functions(model, [(DOMAIN, name) for name in keep], exclude=True)
    if not inlined.functions:
        opsets = [opset for opset in inlined.opset_import if opset.domain != DOMAIN]
        del inlined.opset_import[:]
        inlined.opset_import.extend(opsets)
    return inlined
