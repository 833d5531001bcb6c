"""Simulates other speeds and loads of the same machine. Unlike the wide variations, these preserve the label."""

from collections.abc import Sequence

import numpy as np
from numpy import fft
from numpy.typing import ArrayLike

from edgediag.augmentation.sampler import Indices, WindowSampler
from edgediag.augmentation.variations import LIGHT_NOISE_VARIATIONS, apply_variations
from edgediag.signals.recording import Recording
from edgediag.spec.model import Samples
from edgediag.spec.statistics import compute_kurtosis

_IMPACT_KURTOSIS = 5  # Gaussian noise has 3, and tones have less
_PROBE_WINDOW_COUNT = 128
_UNCHANGED_FRACTION = 0.3
_SPEED_RANGE, _SPEEDS_PER_DRAW = (0.5, 1.8), 4  # the range is relative to the recorded speed
_SPAN_STEPS = 32  # per window: lengths with small factors have a fast FFT
_ENVELOPE_TERMS = 32  # cepstral coefficients: enough for the resonances, too few for the spectral lines
_TILT_TERMS, _TILT_DB = 3, 1.5
_BACKGROUND_PROBABILITY, _BACKGROUND_DB_RANGE = 0.8, (-12, 8)  # the range is relative to the window's level


class ConditionSampler:
    """Draws windows of `length` samples with light noise, and changes the speed in the sensors that record impacts.

    The other sensors distinguish classes by weak spectral lines, which a speed change destroys. Recordings of the class
    `healthy_label` are added as background, since a slower machine's impacts are weaker relative to it.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        sampling_weights: ArrayLike,
        sensors: Sequence[str],
        length: int,
        healthy_label: str | None,
    ) -> None:
        self._all_sensor_sampler, self._length = WindowSampler(recordings, sampling_weights, sensors), length
        impulsive_sensors = [name for name in sensors if has_impacts(recordings, sampling_weights, name, length)]
        self._impulsive_channels = np.flatnonzero(
            [name in impulsive_sensors for name in sensors for _ in recordings[0].signals[name]]
        )
        self._impulsive_sampler = (
            WindowSampler(recordings, sampling_weights, impulsive_sensors) if impulsive_sensors else None
        )
        healthy_recordings = [
            recording
            for recording in recordings
            if impulsive_sensors and healthy_label and recording.label == healthy_label
        ]
        self._background_sampler = (
            WindowSampler(healthy_recordings, [recording.length for recording in healthy_recordings], impulsive_sensors)
            if healthy_recordings
            else None
        )

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Samples, Indices]:
        """Return windows of shape (count, channels, length), and the index of each window's recording."""
        if self._impulsive_sampler is None:
            return self._all_sensor_sampler.draw(count, self._length, rng, LIGHT_NOISE_VARIATIONS)
        windows, recording_indices = self._all_sensor_sampler.draw(count, self._length, rng)
        changed_indices = np.arange(round(_UNCHANGED_FRACTION * count), count)
        for window_indices in np.array_split(changed_indices, min(_SPEEDS_PER_DRAW, len(changed_indices))):
            speed = np.exp(rng.uniform(*np.log(_SPEED_RANGE)))
            span = max(round(speed * _SPAN_STEPS) * self._length // _SPAN_STEPS, 2)
            tilts = rng.normal(0, _TILT_DB, (len(window_indices), 1, _TILT_TERMS))
            speed_changed = change_speed(
                self._impulsive_sampler.draw_crops(recording_indices[window_indices], span, rng), self._length, tilts
            )
            windows[np.ix_(window_indices, self._impulsive_channels)] = self._add_background(speed_changed, rng)
        return apply_variations(windows, LIGHT_NOISE_VARIATIONS, rng), recording_indices

    def _add_background(self, windows: Samples, rng: np.random.Generator) -> Samples:
        if self._background_sampler is None:
            return windows
        shape = len(windows), 1, 1
        gains = 10 ** (rng.uniform(*_BACKGROUND_DB_RANGE, shape) / 20) * (rng.random(shape) < _BACKGROUND_PROBABILITY)
        background = _match_level(windows, self._background_sampler.draw(len(windows), self._length, rng)[0])
        return _match_level(windows, windows + gains.astype(np.float32) * background)


def has_impacts(recordings: Sequence[Recording], sampling_weights: ArrayLike, sensor: str, length: int) -> bool:
    """Return whether at least a quarter of `sensor`'s windows of `length` samples are impulsive in any channel."""
    windows = WindowSampler(recordings, sampling_weights, [sensor]).draw(
        _PROBE_WINDOW_COUNT, length, np.random.default_rng(0)
    )[0]
    is_impulsive = compute_kurtosis(windows) > _IMPACT_KURTOSIS
    return bool(is_impulsive.any(1).mean() >= 0.25)


def change_speed(samples: Samples, length: int, tilts_db: ArrayLike = (0.0,)) -> Samples:
    """Return `samples` (..., span) as (..., length), at `span / length` times the machine speed.

    Impacts and spectral lines scale with the speed, and resonances keep their frequencies: the spectrum is divided by
    its minimum-phase envelope, resampled, and multiplied by the envelope again. `tilts_db` (..., terms) are the
    amplitudes of cosines over frequency that are added to that envelope.
    """
    span, tilts = samples.shape[-1], np.asarray(tilts_db, np.float32) * np.float32(np.log(10) / 20)
    spectrum = fft.rfft(samples - samples.mean(-1, keepdims=True))
    magnitudes = np.abs(spectrum)
    cepstrum = fft.irfft(np.log(magnitudes + 1e-4 * magnitudes.mean(-1, keepdims=True) + 1e-30), span)
    taper = 2 * np.sqrt(np.cos(np.linspace(0, np.pi / 2, _ENVELOPE_TERMS, endpoint=False, dtype=np.float32)))
    envelope = np.zeros((*samples.shape[:-1], _ENVELOPE_TERMS), np.float32)
    term_count = min(_ENVELOPE_TERMS, span // 2)
    envelope[..., 1:term_count] = (cepstrum[..., :term_count] * taper[:term_count])[..., 1:]
    excitation = spectrum * _compute_frequency_response(-envelope, span)
    # At a lower speed, the excitation ends below the Nyquist frequency. Mirroring keeps it broadband, like an impact.
    mirrored = np.concatenate([excitation, excitation[..., (span - 1) // 2 : 0 : -1].conj()], -1)
    envelope[..., 1 : 1 + tilts.shape[-1]] += tilts
    scaled_spectrum = mirrored.take(np.arange(length // 2 + 1), -1, mode="wrap") * _compute_frequency_response(
        envelope, length
    )
    return _match_level(samples, fft.irfft(scaled_spectrum, length).astype(np.float32, copy=False))


def _compute_frequency_response(cepstrum: Samples, length: int) -> np.ndarray:
    logarithm = fft.rfft(cepstrum, length)
    response: np.ndarray = np.exp(logarithm.real) * (np.cos(logarithm.imag) + 1j * np.sin(logarithm.imag))
    return response


def _match_level(references: Samples, windows: Samples) -> Samples:
    """Return `windows` with the mean and standard deviation of `references`, which a model without a z-score uses."""
    centered = windows - windows.mean(-1, keepdims=True)
    factors = references.std(-1, keepdims=True) / np.maximum(centered.std(-1, keepdims=True), 1e-30)
    matched: Samples = references.mean(-1, keepdims=True) + factors * centered
    return matched
