"""A baseline's ONNX file. Per channel, it gives the logarithms of the band energies, the kurtosis and the level."""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from edgediag.onnx_graph.builder import OnnxBuilder
from edgediag.onnx_graph.functions import call_power_spectrum
from edgediag.onnx_graph.preprocessing import emit_standardization
from edgediag.spec.fourier import factorize_length
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, PREPROCESSING, SAMPLES
from edgediag.storage.manifest import Size

OCTAVES = 6  # below half the sample rate; the remaining low frequencies count as one more
_BANDS_PER_OCTAVE = (4, 2, 1)  # the largest within `_MAX_FEATURES` is used, since a score costs the count squared
_MAX_FEATURES = 128
_MIN_BAND_BINS = 4  # the energy of fewer bins is too noisy to use
_ENERGY_FLOOR = 1e-4  # relative to the mean energy of a bin; below it, a band shows the converter's noise
_KURTOSIS_FLOOR = 1e-9  # keeps the logarithm finite for a constant signal


class FeatureModel(NamedTuple):
    onnx: bytes
    size: Size
    feature_names: tuple[str, ...]  # in the order of the `features` output


def build_feature_model(channels: int, window: int) -> FeatureModel:
    """Return the model for samples of shape (1, `channels`, `window`). `window` must be a power of two."""
    builder, input_shape, factors = OnnxBuilder(PREPROCESSING), (1, channels, window), factorize_length(window)
    zscores = emit_standardization(builder, SAMPLES, input_shape, inverse_levels=INVERSE_LEVELS)
    hann = np.hanning(window + 1)[:-1]
    tapered = builder.add("Mul", zscores, builder.add_floats(hann / np.linalg.norm(hann)))
    power = call_power_spectrum(builder, builder.add_reshape(tapered, (1, channels, *factors)), factors)
    power = builder.add_reshape(power, (1, channels, window // 2))
    energy_floor, tensors, names = builder.add_floats(_ENERGY_FLOOR), [], []
    for start, stop, width in compute_octaves(channels, window):
        octave = builder.add_slice(power, 2, start, stop)
        energies = builder.add("AveragePool", octave, kernel_shape=[width], strides=[width])
        tensors.append(builder.add("Log", builder.add("Add", energies, energy_floor)))
        names += [f"log_band_energy_{first_bin}_{first_bin + width}" for first_bin in range(start, stop, width)]
    squares = builder.add("Mul", zscores, zscores)
    kurtosis = builder.add("ReduceMean", builder.add("Mul", squares, squares), builder.add_integers([2]))
    tensors.append(builder.add("Log", builder.add("Add", kurtosis, builder.add_floats(_KURTOSIS_FLOOR))))
    tensors.append(builder.add("Neg", builder.add("Log", INVERSE_LEVELS)))
    names += ["log_kurtosis", "log_level"]
    feature_names = tuple(f"{name}[{channel}]" for channel in range(channels) for name in names)
    count = len(feature_names)
    builder.add("Flatten", builder.add("Concat", *tensors, axis=2), outputs=[FEATURES])
    # A single class has probability 1 for any logit. This logit lets the probes check every feature on a device.
    builder.add("MatMul", FEATURES, builder.add_floats(np.full((count, 1), count**-0.5)), outputs=[LOGITS])

    output_shapes = {LOGITS: (1, 1), INVERSE_LEVELS: (1, channels, 1), FEATURES: (1, count)}
    model = builder.serialize_model({SAMPLES: input_shape}, output_shapes)
    parameters = sum(math.prod(tensor.dims) for tensor in builder.constants if tensor.data_type == TensorProto.FLOAT)
    return FeatureModel(model, Size(parameters, 2 * channels * window * sum(factors) + count), feature_names)


def compute_octaves(channels: int, window: int) -> list[tuple[int, int, int]]:
    """Return each octave's first bin, end bin and band width in bins."""
    band_counts = (count for count in _BANDS_PER_OCTAVE if channels * ((OCTAVES + 1) * count + 2) <= _MAX_FEATURES)
    band_count = next(band_counts, 1)
    stops = [stop for octave in range(OCTAVES, -1, -1) if (stop := window >> (octave + 1)) >= _MIN_BAND_BINS]
    return [
        (start, stop, max((stop - start) // band_count, _MIN_BAND_BINS))
        for start, stop in zip([0, *stops], stops, strict=False)
    ]
