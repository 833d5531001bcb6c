"""Random augmentations that imitate another speed, load, sensor mounting or background."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgediag.spec.model import Samples

_FILTER_KNOTS = 24


@dataclass(frozen=True)
class Variations:
    """The limit of each augmentation. Amounts are drawn per window; noise and mixing each apply to half the windows."""

    speed: float = 0.0  # the largest relative change
    filter_db: float = 0.0  # the standard deviation of a smooth random filter's gain over frequency
    gain_db: float = 0.0
    snr_db: tuple[float, float] | None = None
    noise_color_db: float = 0.0  # as `filter_db`, for the noise; 0 is white
    mixing: float = 0.0  # the weight of another window that is added, at the same level


NO_VARIATIONS = Variations()
LIGHT_NOISE_VARIATIONS = Variations(snr_db=(10, 30))
# These may change a window's class, so a teacher has to label the result.
WIDE_VARIATIONS = Variations(speed=0.06, filter_db=6, gain_db=3, snr_db=(0, 20), noise_color_db=9, mixing=1.0)


def stretch_samples(samples: Samples, length: int) -> Samples:
    """Return `samples` (..., n) resampled to (..., length) as one period of a periodic signal.

    The result plays faster if n exceeds `length`.
    """
    if samples.shape[-1] == length:
        return samples
    spectrum = np.fft.rfft(samples, norm="forward")
    return np.fft.irfft(spectrum, length, norm="forward").astype(np.float32, copy=False)


def apply_variations(windows: Samples, variations: Variations, rng: np.random.Generator) -> Samples:
    """Return `windows` (n, channels, length) with all `variations` applied except `speed`.

    Each channel keeps its mean, and only `gain_db` changes its level.
    """
    if variations == Variations(speed=variations.speed):
        return windows
    offsets = windows.mean(2, keepdims=True)
    signals = windows - offsets
    levels = signals.std(2, keepdims=True)
    signals = _normalize_rms(signals)

    def draw_half_of_rows() -> NDArray[np.intp]:
        return np.flatnonzero(rng.random(len(windows)) < 0.5)

    def draw_amounts(low: float, high: float, count: int) -> Samples:
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    if variations.mixing:
        rows = draw_half_of_rows()
        signals[rows] += draw_amounts(0, variations.mixing, len(rows)) * signals[rows - 1]
    signals = _normalize_rms(_apply_random_filter(signals, variations.filter_db, rng))
    if variations.snr_db:
        rows = draw_half_of_rows()
        noise = _apply_random_filter(
            rng.standard_normal(signals[rows].shape, np.float32), variations.noise_color_db, rng
        )
        noise -= noise.mean(2, keepdims=True)
        signals[rows] += _convert_db_to_amplitude(-draw_amounts(*variations.snr_db, len(rows))) * _normalize_rms(noise)
    gains = _convert_db_to_amplitude(draw_amounts(-variations.gain_db, variations.gain_db, len(windows)))
    augmented: Samples = offsets + gains * levels * _normalize_rms(signals)
    return augmented


def _apply_random_filter(signals: Samples, max_db: float, rng: np.random.Generator) -> Samples:
    if not max_db:
        return signals
    spectra = np.fft.rfft(signals)
    knots = rng.uniform(0, max_db, (len(signals), 1, 1)) * rng.standard_normal((*signals.shape[:2], _FILTER_KNOTS))
    knot_positions = np.linspace(0, _FILTER_KNOTS - 1, spectra.shape[-1])
    interpolation = np.maximum(1 - np.abs(knot_positions - np.arange(_FILTER_KNOTS)[:, None]), 0)
    spectra *= _convert_db_to_amplitude(knots.astype(np.float32) @ interpolation.astype(np.float32))
    return np.fft.irfft(spectra, signals.shape[-1]).astype(np.float32, copy=False)


def _convert_db_to_amplitude(decibels: Samples) -> Samples:
    amplitude: Samples = np.exp(decibels * np.float32(np.log(10) / 20))
    return amplitude


def _normalize_rms(signals: Samples) -> Samples:
    """Return zero-mean `signals` scaled to an RMS of 1. An all-zero signal is unchanged."""
    power = np.einsum("nct,nct->nc", signals, signals)[..., None] / signals.shape[-1]
    return np.asarray(signals / np.sqrt(np.where(power > 0, power, 1)), np.float32)
