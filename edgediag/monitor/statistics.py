"""Streaming statistics for trending: RMS, peak, kurtosis, and the velocity RMS of ISO 20816."""

import math
import re
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgediag.monitor.events import ChannelStatistics
from edgediag.spec.errors import InputError
from edgediag.spec.model import Samples
from edgediag.spec.statistics import compute_kurtosis_from_moments

VELOCITY_BAND = 10.0, 1000.0  # Hz
_MIN_FRAME_SECONDS = 0.5  # gives frequency bins of at most 2 Hz
_ACCELERATION_UNITS = {"m/s2": 1000.0, "mm/s2": 1.0, "in/s2": 25.4, "g": 9806.65, "mg": 9.80665}  # in mm/s²
_VELOCITY_UNITS = {"m/s": 1000.0, "mm/s": 1.0, "in/s": 25.4}  # in mm/s
_OTHER_UNITS = ("Pa", "V", "A")
_UNIT_NAMES = {name.lower(): name for name in (*_ACCELERATION_UNITS, *_VELOCITY_UNITS, *_OTHER_UNITS)}


class Unit(NamedTuple):
    """The physical value of a sample of 1: `factor` times the unit `name`."""

    factor: float
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Unit":
        """Return the unit that `text` describes, such as "g" or "0.5 g", or raise InputError."""
        match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)?\s*(\S+)\s*", text.lower().replace("²", "2"))
        name = match and _UNIT_NAMES.get(match[2].replace("^", ""))
        if not (match and name and 1e-20 < (factor := float(match[1] or 1)) < 1e20):
            raise InputError(
                f'{text!r} is not a unit. Write it as in "g" or "0.5 g", with {", ".join(_UNIT_NAMES.values())}.'
            )
        return cls(factor, name)


class SensorStatistics:
    """Accumulates one sensor's per-channel statistics between calls of `flush`."""

    def __init__(self, sensor: str, channel_count: int, unit: Unit) -> None:
        self._sensor, self._channel_count, self._unit = sensor, channel_count, unit
        self._has_velocity = unit.name in _ACCELERATION_UNITS or unit.name in _VELOCITY_UNITS
        self._velocity_buffer: list[Samples] = []
        self._reset()

    def add(self, samples: Samples, rate: float) -> None:
        """Accumulate `samples`, of shape (channels, length), which are sampled at `rate` Hz."""
        with np.errstate(all="ignore"):
            # Power sums about zero would lose the precision of a small signal on a large offset, such as gravity.
            if not self._sample_count:
                self._offsets = samples.mean(1, keepdims=True)
            centered = samples - self._offsets
            for sums, row, square in zip(self._power_sums, centered, centered * centered, strict=True):
                sums += (
                    row.dot(_get_ones(1 << len(row).bit_length())[: len(row)]),
                    row.dot(row),
                    square.dot(row),
                    square.dot(square),
                )
            np.maximum(self._maxima, centered.max(1), out=self._maxima)
            np.minimum(self._minima, centered.min(1), out=self._minima)
            self._sample_count += samples.shape[1]
            if self._has_velocity and rate >= 2 * VELOCITY_BAND[1]:
                self._add_velocity(samples, rate)

    def mark_gap(self) -> None:
        """Discard the incomplete velocity frame, so that no frame spans a gap in the signal."""
        self._velocity_buffer = []

    def flush(self) -> list[ChannelStatistics]:
        """Return each channel's statistics and reset the sums. RMS, peak and kurtosis are about the mean."""
        with np.errstate(all="ignore"):
            mean, second, third, fourth = self._power_sums.T / self._sample_count
            variance = np.maximum(second - mean**2, 0)
            peak = np.maximum(self._maxima - mean, mean - self._minima)
            fourth_central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
            kurtosis = compute_kurtosis_from_moments(variance, fourth_central)
            kurtosis[self._maxima == self._minima] = np.nan
            velocity, factor = np.sqrt(self._squared_velocities / self._frame_count), self._unit.factor
            rows = np.stack([factor * np.sqrt(variance), factor * peak, kurtosis, factor * velocity], axis=1)
        self._reset()
        return [
            ChannelStatistics(self._sensor, channel, self._unit.name, *map(round_significant, row))
            for channel, row in enumerate(rows.tolist())
        ]

    def _reset(self) -> None:
        self._sample_count = self._frame_count = 0
        self._power_sums, self._squared_velocities = np.zeros((self._channel_count, 4)), np.zeros(self._channel_count)
        self._maxima, self._minima = np.full(self._channel_count, -np.inf), np.full(self._channel_count, np.inf)

    def _add_velocity(self, samples: Samples, rate: float) -> None:
        from scipy.fft import rfft  # slow to import, but it caches FFT plans, unlike NumPy's

        taper, band, weights = _build_velocity_filter(rate, str(self._unit.name))
        self._velocity_buffer.append(samples)
        if frame_count := sum(chunk.shape[1] for chunk in self._velocity_buffer) // len(taper):
            buffered, end = np.concatenate(self._velocity_buffer, axis=1), frame_count * len(taper)
            frames = buffered[:, :end].reshape(len(buffered), frame_count, -1)
            self._velocity_buffer = [buffered[:, end:]]
            spectra = rfft((frames - frames[..., :1]) * taper)[..., band]
            self._squared_velocities += (np.abs(spectra) ** 2 @ weights).sum(1)
            self._frame_count += frame_count


def round_significant(value: float) -> float | None:
    """Return `value` rounded to 5 significant digits, or None if it is not finite, since JSON has no NaN."""
    return float(f"{value:.5g}") if math.isfinite(value) else None


@cache
def _get_ones(length: int) -> Samples:
    """Return a cached vector of ones. A dot product with it is several times faster than `sum`."""
    return np.ones(length, np.float32)


@lru_cache(maxsize=32)
def _build_velocity_filter(rate: float, unit: str) -> tuple[Samples, slice, NDArray[np.float64]]:
    """Return the Hann taper of a frame, the slice of its bins in `VELOCITY_BAND`, and their weights.

    A weight converts the power in a bin to its contribution to the mean square velocity, in (mm/s)².
    """
    length = 1 << math.ceil(math.log2(rate * _MIN_FRAME_SECONDS))
    taper, frequencies = np.hanning(length + 1)[:-1], np.fft.rfftfreq(length, 1 / rate)
    band = slice(*np.searchsorted(frequencies, VELOCITY_BAND).tolist())
    angular_frequencies = 2 * np.pi * frequencies[band]
    gains = (
        _ACCELERATION_UNITS[unit] / angular_frequencies
        if unit in _ACCELERATION_UNITS
        else np.full(len(angular_frequencies), _VELOCITY_UNITS[unit])
    )
    return taper.astype(np.float32), band, 2 * gains**2 / (length * taper.dot(taper))
