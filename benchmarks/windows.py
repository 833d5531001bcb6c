"""A task's recordings as windows, and a bundle's predictions for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tasks import Task

from edgediag import Diagnoser
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.model import Samples


def load_labelled_windows(task: Task, split: str, snr_db: float | None = None) -> tuple[Samples, np.ndarray]:
    """Return (n, channels, window) samples with 50% overlap, and their labels. `snr_db` adds white noise."""
    dataset = task.load(split)
    windows_per_recording = [
        make_sliding_windows(recording.stacked(list(dataset.channels)), task.window, task.window // 2)
        for recording in dataset.recordings
    ]
    windows = np.concatenate(windows_per_recording)
    if snr_db is not None:
        noise = np.random.default_rng(0).standard_normal(windows.shape, np.float32)
        windows = windows + 10 ** (-snr_db / 20) * windows.std(2, keepdims=True) * noise
    return windows, np.repeat(
        [recording.label for recording in dataset.recordings],
        [len(recording_windows) for recording_windows in windows_per_recording],
    )


@dataclass(frozen=True)
class Predictions:
    guesses: np.ndarray
    has_label: np.ndarray  # per window, whether it was diagnosed
    confidences: np.ndarray  # the softmax of the guess

    @classmethod
    def from_bundle(cls, bundle: Path, windows: Samples, mode: str | None = None) -> "Predictions":
        """Diagnose `windows`, which hold every sensor's channels, with the sensors of `mode` (default: all)."""
        diagnoser = Diagnoser(bundle)
        spans, sensors = (
            diagnoser.manifest.spec.get_channel_slices(),
            diagnoser.manifest.modes[mode or next(iter(diagnoser.manifest.modes))].sensors,
        )
        results = [diagnoser.predict(**{name: window[spans[name]] for name in sensors}) for window in windows]
        return cls(
            np.array([str(result.guess) for result in results]),
            np.array([result.label is not None for result in results]),
            np.array([0 if result.probabilities is None else result.probabilities.max() for result in results]),
        )


def compute_accuracy_and_min_recall(guesses: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the accuracy and the lowest recall of any class, in percent."""
    return 100 * np.mean(guesses == labels), 100 * min(np.mean(guesses[labels == name] == name) for name in set(labels))
