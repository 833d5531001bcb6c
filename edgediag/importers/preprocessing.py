"""The PyTorch renderer of the preprocessing operators, which turn raw samples into a teacher's input.

Spectra are real matrix products, so that a captured graph needs no complex tensors and its MACs can be counted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgediag.graph.run import zscore
from edgediag.spec.fourier import compute_fft_tables, compute_stft_kernels, factorize_length
from edgediag.spec.preprocessing import RANGE_EPSILON, Decibels, Fft, GlobalScale, Log, Mel, MinMax, Operator, ZScore

Transform = Callable[[Tensor], Tensor]
# The tapers that a teacher was trained with. `Mel.compute_taper` may differ from them in the last bit.
_TAPERS: dict[str, Callable[[int, bool], Tensor]] = {"hann": torch.hann_window, "hamming": torch.hamming_window}


def _render_minmax(operator: MinMax) -> Transform:
    def transform(x: Tensor) -> Tensor:
        axes = list(range(2, x.ndim))
        minimum, output_range = x.amin(axes, keepdim=True), operator.high - operator.low
        return (x - minimum) * (output_range / (x.amax(axes, keepdim=True) - minimum + RANGE_EPSILON)) + operator.low

    return transform


def _render_global_scale(operator: GlobalScale) -> Transform:
    mean, std = torch.tensor(operator.mean), torch.tensor(operator.std)
    return lambda x: (x - mean.reshape(-1, *[1] * (x.ndim - 2))) / std.reshape(-1, *[1] * (x.ndim - 2))


def _render_fft(operator: Fft) -> Transform:
    factors, bin_count = factorize_length(operator.length), operator.length // 2
    (cos1, sin1), (cos_twiddle, sin_twiddle), (cos2, sin2) = (
        map(torch.from_numpy, phasors) for phasors in compute_fft_tables(*factors, operator.divisor)
    )
    dc_mask = (torch.arange(bin_count) > 0).float()

    def transform(x: Tensor) -> Tensor:
        columns = x.unflatten(-1, factors).transpose(-1, -2)
        real, imag = columns @ cos1, columns @ sin1
        real, imag = real * cos_twiddle - imag * sin_twiddle, real * sin_twiddle + imag * cos_twiddle
        real, imag = cos2 @ real - sin2 @ imag, sin2 @ real + cos2 @ imag
        magnitudes = torch.sqrt(real * real + imag * imag).flatten(-2)[..., :bin_count]
        return magnitudes * dc_mask if operator.zeroes_dc else magnitudes

    return transform


def _render_mel(operator: Mel) -> Transform:
    filters = torch.from_numpy(operator.compute_filters()).repeat(1, 2)  # for the real and the imaginary parts
    taper = _TAPERS[operator.window](operator.n_fft, operator.periodic)
    kernels = torch.from_numpy(compute_stft_kernels(taper.numpy()))[:, None]

    def transform(x: Tensor) -> Tensor:
        signals = x.flatten(0, 1)[:, None]
        padded = functional.pad(signals, [operator.padding] * 2, operator.pad) if operator.center else signals
        spectra = functional.conv1d(padded, kernels, stride=operator.hop)
        return (filters @ (spectra * spectra)).reshape(*x.shape[:2], operator.mels, -1)

    return transform


def _render_log(operator: Log) -> Transform:
    return lambda x: torch.log(x + operator.eps)


def _render_decibels(operator: Decibels) -> Transform:
    return lambda x: torch.log(x.clamp(min=operator.floor)) * (10 / math.log(10))


_RENDERERS: dict[type[Operator], Callable[[Any], Transform]] = {
    ZScore: lambda _: zscore,
    MinMax: _render_minmax,
    GlobalScale: _render_global_scale,
    Fft: _render_fft,
    Mel: _render_mel,
    Log: _render_log,
    Decibels: _render_decibels,
}


class OperatorModule(nn.Module):
    """One bound operator in PyTorch."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self._transform = _RENDERERS[type(operator)](operator)

    def forward(self, x: Tensor) -> Tensor:
        return self._transform(x)


class SensorPreprocessing(nn.Module):
    """One sensor's `operators`, followed by the user's `custom_module` if there is one."""

    def __init__(self, operators: Sequence[Operator], custom_module: nn.Module | None = None) -> None:
        super().__init__()
        # A leading z-score is not in `layers`: the export runs it as one node for all sensors.
        self.starts_with_zscore = bool(operators) and isinstance(operators[0], ZScore)
        operators = operators[self.starts_with_zscore :]
        self.layers = nn.Sequential(*map(OperatorModule, operators))
        self.operators_by_layer = {str(index): operator for index, operator in enumerate(operators)}
        if custom_module is not None:
            self.layers.add_module("custom", custom_module)

    def forward(self, samples: Tensor) -> Tensor:
        output: Tensor = self.layers(zscore(samples) if self.starts_with_zscore else samples)
        return output
