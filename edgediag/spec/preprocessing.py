"""The preprocessing operators. Each class declares its options and invariances, and is the NumPy reference.

An operator transforms each channel of a (batch, channels, ...) array independently. `importers/preprocessing.py`
renders it in PyTorch and `onnx_graph/preprocessing.py` in ONNX.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from edgediag.spec.errors import format_setting
from edgediag.spec.statistics import Float64Array, compute_zscores

PerChannel = tuple[float, ...]  # an option with one value for all channels, or one value for each
OperatorT = TypeVar("OperatorT", bound="Operator")

RANGE_EPSILON = 1e-30  # keeps the min-max scaling of a constant signal finite
_TAPER_COEFFICIENTS = {"hann": (0.5, 0.5), "hamming": (0.54, 0.46)}  # a - b * cos(phase)


class Distortion(enum.Flag):
    """How a value changes when the raw signal is given another gain or offset."""

    NONE = 0
    GAIN = enum.auto()
    OFFSET = enum.auto()
    NONLINEAR = enum.auto()  # no later operator removes it


class SignalFormat(NamedTuple):
    """The raw windows that the first operator reads."""

    channel_count: int
    window: int
    sample_rate: float | None


class Operator(Struct, frozen=True):
    """A step of the `normalize` setting. Its fields are the step's options, except those in `bound_fields`."""

    name: ClassVar[str]
    bound_fields: ClassVar[tuple[str, ...]] = ()  # set by `bind`, never by the user
    # What a gain and an offset of the input become in the output.
    gain_becomes: ClassVar[Distortion] = Distortion.NONLINEAR
    offset_becomes: ClassVar[Distortion] = Distortion.NONLINEAR

    @classmethod
    def get_option_types(cls) -> dict[str, Any]:
        return {field.name: field.type for field in structs.fields(cls) if field.name not in cls.bound_fields}

    def bind(self: OperatorT, signal: SignalFormat, previous: "Operator | None") -> OperatorT:
        """Return this operator with `bound_fields` set for `signal` and the `previous` operator.

        Raise ValueError if an option is invalid.
        """
        return self

    def select_channels(self: OperatorT, channel_indices: Sequence[int]) -> OperatorT:
        """Return this operator for an input that holds only the channels at `channel_indices`."""
        options = {key: getattr(self, key) for key, type_ in self.get_option_types().items() if type_ == PerChannel}
        return structs.replace(
            self,
            **{key: tuple(values[i] for i in channel_indices) for key, values in options.items() if len(values) > 1},
        )

    def propagate_distortion(self, distortion: Distortion) -> Distortion:
        """Return the distortion of the output for this `distortion` of the input."""
        from_gain = self.gain_becomes if distortion & Distortion.GAIN else Distortion.NONE
        from_offset = self.offset_becomes if distortion & Distortion.OFFSET else Distortion.NONE
        return from_gain | from_offset | (distortion & Distortion.NONLINEAR)

    def compute_reference(self, values: Float64Array) -> Float64Array:
        """Return the output for `values` (batch, channels, ...), against which every renderer is tested."""
        raise NotImplementedError


class ZScore(Operator, frozen=True):
    """Scales each channel to a mean of 0 and a standard deviation of 1."""

    name = "zscore"
    gain_becomes = offset_becomes = Distortion.NONE

    def compute_reference(self, values: Float64Array) -> Float64Array:
        return compute_zscores(values.reshape(*values.shape[:2], -1)).reshape(values.shape)


class MinMax(Operator, frozen=True):
    """Maps each channel's minimum to `low` and its maximum to `high`."""

    name = "minmax"
    gain_becomes = offset_becomes = Distortion.NONE

    low: float = 0.0
    high: float = 1.0

    def compute_reference(self, values: Float64Array) -> Float64Array:
        axes = tuple(range(2, values.ndim))
        shifted = values - values.min(axes, keepdims=True)
        return np.asarray(
            shifted / (shifted.max(axes, keepdims=True) + RANGE_EPSILON) * (self.high - self.low) + self.low
        )


class GlobalScale(Operator, frozen=True):
    """Computes (x − `mean`) / `std` with fixed statistics."""

    name = "global"
    gain_becomes = Distortion.GAIN | Distortion.OFFSET
    offset_becomes = Distortion.OFFSET

    mean: PerChannel
    std: PerChannel

    def bind(self, signal: SignalFormat, previous: Operator | None) -> "GlobalScale":
        if not {len(self.mean), len(self.std)} <= {1, signal.channel_count}:
            raise ValueError(
                f"mean and std each need one value, or one for each of the {signal.channel_count} channels"
            )
        if min(self.std) <= 0:
            raise ValueError(f"std must be above zero, got {min(self.std):g}")
        return self

    def compute_reference(self, values: Float64Array) -> Float64Array:
        shape = (-1, *[1] * (values.ndim - 2))
        return np.asarray((values - np.reshape(self.mean, shape)) / np.reshape(self.std, shape))


class Fft(Operator, frozen=True):
    """Computes the magnitudes of the first half of the spectrum, divided by `length` if `divide` is set."""

    name = "fft"
    bound_fields = ("length", "zeroes_dc")
    gain_becomes = Distortion.GAIN

    divide: bool = False
    length: int = 0
    # Z-scores have no mean, so their DC bin is only rounding error, whose logarithm differs from engine to engine.
    zeroes_dc: bool = False

    @property
    def divisor(self) -> int:
        return self.length if self.divide else 1

    def bind(self, signal: SignalFormat, previous: Operator | None) -> "Fft":
        return structs.replace(self, length=signal.window, zeroes_dc=isinstance(previous, ZScore))

    def compute_reference(self, values: Float64Array) -> Float64Array:
        magnitudes = np.abs(np.fft.rfft(values))[..., : self.length // 2] / self.divisor
        if self.zeroes_dc:
            magnitudes[..., 0] = 0
        return np.asarray(magnitudes)


class Mel(Operator, frozen=True):
    """Computes the mel power (batch, channels, mels, frames). The framing options are those of `torch.stft`."""

    name = "mel"
    bound_fields = ("sample_rate",)
    gain_becomes = Distortion.GAIN

    n_fft: int = 256
    hop: int = 0  # 0 stands for n_fft // 2
    mels: int = 32
    fmin: float = 0.0
    fmax: float = 0.0  # 0 stands for half the sample rate
    slaney: bool = False
    pad: str = "reflect"
    center: bool = True
    window: str = "hann"
    periodic: bool = True
    sample_rate: float = 0.0

    @property
    def padding(self) -> int:
        """The number of samples added at each end of the signal."""
        return self.n_fft // 2 if self.center else 0

    def bind(self, signal: SignalFormat, previous: Operator | None) -> "Mel":
        if signal.sample_rate is None:
            raise ValueError(f"it needs {format_setting('sample_rate')}")
        if not 2 <= self.n_fft <= signal.window:
            raise ValueError(f"n_fft must be between 2 and the window of {signal.window}, got {self.n_fft}")
        if self.hop < 0 or self.mels < 1:
            raise ValueError(f"hop and mels must be positive, got hop={self.hop} and mels={self.mels}")
        if self.pad not in ("reflect", "constant"):
            raise ValueError(f"pad must be reflect or constant, got {self.pad!r}")
        if self.window not in _TAPER_COEFFICIENTS:
            raise ValueError(f"window must be {' or '.join(_TAPER_COEFFICIENTS)}, got {self.window!r}")
        hop, fmax = self.hop or self.n_fft // 2, self.fmax or signal.sample_rate / 2
        return structs.replace(self, hop=hop, fmax=fmax, sample_rate=signal.sample_rate)

    def compute_taper(self) -> NDArray[np.float32]:
        """Return the window function (n_fft,), in the float32 arithmetic of `torch.hann_window`."""
        constant, amplitude = map(np.float32, _TAPER_COEFFICIENTS[self.window])
        period = self.n_fft if self.periodic else self.n_fft - 1
        phases = np.arange(self.n_fft, dtype=np.float32) * np.float32(2 * math.pi / period)
        return np.asarray(constant - amplitude * np.cos(phases, dtype=np.float64).astype(np.float32))

    def compute_filters(self) -> NDArray[np.float32]:
        """Return triangular filters (mels, n_fft // 2 + 1): on the HTK scale, or on Slaney's and of equal area."""
        log_step = math.log(6.4) / 27

        def to_mel(hertz: float) -> float:
            if not self.slaney:
                return 2595 * math.log10(1 + hertz / 700)
            return hertz * 0.015 if hertz < 1000 else 15 + math.log(hertz / 1000) / log_step

        points = np.linspace(to_mel(self.fmin), to_mel(self.fmax), self.mels + 2)[:, None]
        frequencies = np.arange(self.n_fft // 2 + 1, dtype=np.float32) * np.float32(self.sample_rate) / self.n_fft
        with np.errstate(all="ignore"):  # if fmin equals fmax, the NaN is reported where the output is checked
            if self.slaney:
                edges = np.where(points < 15, points / 0.015, 1000 * np.exp((points - 15) * log_step))
            else:
                edges = 700 * (10 ** (points / 2595) - 1)
            low, peak, high = edges[:-2], edges[1:-1], edges[2:]
            filters = np.minimum((frequencies - low) / (peak - low), (high - frequencies) / (high - peak)).clip(min=0)
            return np.asarray(filters * 2 / (high - low) if self.slaney else filters, np.float32)

    def compute_reference(self, values: Float64Array) -> Float64Array:
        pad_mode: Any = self.pad
        padded = np.pad(values, [(0, 0), (0, 0), (self.padding, self.padding)], pad_mode)
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft, axis=-1)[:, :, :: self.hop]
        power = np.abs(np.fft.rfft(frames * self.compute_taper())) ** 2
        return np.asarray(self.compute_filters() @ power.swapaxes(-1, -2))


class Log(Operator, frozen=True):
    """Computes log(x + `eps`)."""

    name = "log"
    gain_becomes = Distortion.OFFSET

    eps: float = 1e-6

    def compute_reference(self, values: Float64Array) -> Float64Array:
        return np.asarray(np.log(values + self.eps))


class Decibels(Operator, frozen=True):
    """Computes 10 log₁₀ max(x, `floor`)."""

    name = "db"
    gain_becomes = Distortion.OFFSET

    floor: float = 1e-10

    def compute_reference(self, values: Float64Array) -> Float64Array:
        return np.asarray(10 * np.log10(values.clip(min=self.floor)))


OPERATORS: dict[str, type[Operator]] = {operator.name: operator for operator in Operator.__subclasses__()}
