"""The guard on detection: a novelty model must reject stated changes to its own healthy windows."""

from collections.abc import Iterator

import numpy as np

from edgediag.augmentation.disturbances import add_knocks
from edgediag.evaluation.novelty import FeatureExtractor
from edgediag.spec.model import Samples
from edgediag.spec.statistics import compute_level
from edgediag.storage.novelty import NoveltyModel

MIN_DETECTION_RATE = 0.5  # of the windows; a recording is no longer called healthy at half of this
_MAX_WINDOW_COUNT = 256
_GAIN = 8
LEVEL_CHANGE = f"{_GAIN} times the level"
_ADDED_LEVEL = 2  # of the added noise or tone, as a multiple of the window's level


def compute_detection_rates(
    model: NoveltyModel, extract_features: FeatureExtractor, windows: Samples, healthy_index: int = 0
) -> dict[str, float]:
    """Return, for each change, the fraction of `windows` that is no longer called healthy after it.

    `windows` (n, channels, window) are held-out windows of the class `healthy_index`.
    """
    rates = {}
    for name, changed in _apply_changes(windows[:: -(-len(windows) // _MAX_WINDOW_COUNT)], np.random.default_rng(0)):
        logits, features = extract_features(changed.astype(np.float32))
        guesses = logits.argmax(axis=1)
        rates[name] = float(np.mean((guesses != healthy_index) | (model.score_windows(features, guesses) > 1)))
    return rates


def _apply_changes(windows: Samples, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each change's name, and `windows` with that change. The frequencies differ from window to window."""
    count, _, length = windows.shape
    levels = compute_level(windows)[..., None]

    def add_signal(signal: np.ndarray) -> np.ndarray:
        return np.asarray(windows + _ADDED_LEVEL * levels * signal / compute_level(signal)[..., None])

    yield LEVEL_CHANGE, _GAIN * windows
    # In cycles per sample, log-uniform over the six octaves below half the sample rate, or those that the window has.
    frequencies = np.exp(rng.uniform(np.log(max(2.0**-7, 4 / length)), np.log(0.25), (count, 1, 1)))
    bins = np.fft.rfftfreq(length)
    spectra = np.fft.rfft(rng.standard_normal((count, 1, length))) * ((bins >= frequencies) & (bins < 2 * frequencies))
    yield "added noise in one octave", add_signal(np.fft.irfft(spectra, length))
    yield "added impacts", add_knocks(windows, rng)
    phases = frequencies * rng.uniform(1, 1.9, frequencies.shape) * np.arange(length) + rng.random(frequencies.shape)
    yield "an added tone", add_signal(np.sin(2 * np.pi * phases))
