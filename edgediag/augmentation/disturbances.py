"""Applies typical field disturbances to valid windows, to test a bundle's response. No model is fitted to them."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgediag.spec.model import Samples

_MAINS_HZ, _DEFAULT_RATE = 50, 20_000
_KNOCK_COUNT, _KNOCK_PEAK = 3, 20  # per window; in standard deviations of the signal


def generate_disturbances(
    windows: Samples, sensor_slices: Sequence[slice], rate: float | None, rng: np.random.Generator
) -> Iterator[tuple[str, Samples]]:
    """Yield the name of each disturbance, and `windows` (n, channels, length) with it applied.

    `sensor_slices` gives each sensor's channels, and `rate` is the sample rate, if known.
    """
    offsets, levels = windows.mean(2, keepdims=True), windows.std(2, keepdims=True)
    length = windows.shape[2]
    time = np.arange(length)

    def match_window_levels(signals: np.ndarray) -> Samples:
        return np.asarray(offsets + levels * signals / (signals.std(2, keepdims=True) + 1e-30), np.float32)

    yield "white noise", match_window_levels(rng.standard_normal(windows.shape, np.float32))
    phases = _MAINS_HZ / (rate or _DEFAULT_RATE) * time + rng.random(levels.shape)
    yield "mains hum", match_window_levels(np.sin(2 * np.pi * phases) + 0.02 * rng.standard_normal(windows.shape))

    yield "knocking", add_knocks(windows, rng)

    spectra = np.fft.rfft(windows - offsets)
    spectra[..., spectra.shape[2] // 10 + 1 :] = 0
    yield "a low-pass at a tenth of the band", match_window_levels(np.fft.irfft(spectra, length))

    if len(sensor_slices) > 1 and len({span.stop - span.start for span in sensor_slices}) == 1:
        yield (
            "swapped sensors",
            np.concatenate([windows[:, span] for span in (*sensor_slices[1:], sensor_slices[0])], 1),
        )


def add_knocks(windows: Samples, rng: np.random.Generator) -> Samples:
    """Return `windows` (n, channels, length) with a few decaying impacts at random positions in each."""
    count, _, length = windows.shape
    since_knock = np.arange(length) - rng.integers(length, size=(_KNOCK_COUNT, count, 1, 1))
    ringing = np.cos(rng.uniform(0.3, 1.5, (_KNOCK_COUNT, count, 1, 1)) * since_knock) * np.exp(
        -np.abs(since_knock) / (length / 200)
    )
    knocks = _KNOCK_PEAK * windows.std(2, keepdims=True) * (ringing * (since_knock >= 0)).sum(0)
    return np.asarray(windows + knocks, np.float32)
