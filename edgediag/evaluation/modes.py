"""Scoring any model on labelled recordings, mode by mode."""

from collections.abc import Callable, Mapping

import numpy as np

from edgediag.evaluation.metrics import Scores, score_predictions
from edgediag.signals.recording import Dataset
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import Samples

# Raw windows of a mode's sensors, stacked: (n, channels, window) -> logits (n, classes).
Classifier = Callable[[Samples], Samples]
_BATCH_SIZE = 256


def score_modes(
    models: Mapping[str, Classifier], dataset: Dataset, window: int, hop: int | None = None, healthy: str | None = None
) -> dict[str, Scores]:
    """Score each mode's model on the sensors that the mode's name lists. The hop is half a window unless given."""
    scores = {}
    for mode, model in models.items():
        truth, predicted, conditions, machines = [], [], [], []
        for recording in dataset.recordings:
            windows = make_sliding_windows(recording.stacked(mode.split("+")), window, hop or max(1, window // 2))
            truth.append(np.full(len(windows), dataset.classes.index(str(recording.label))))
            conditions += [recording.condition] * len(windows)
            machines += [recording.machine] * len(windows)
            for start in range(0, len(windows), _BATCH_SIZE):
                logits = model(np.array(windows[start : start + _BATCH_SIZE]))
                if logits.shape[1] != len(dataset.classes):
                    raise InputError(
                        f"The model has {logits.shape[1]} outputs, but there are {len(dataset.classes)} classes. "
                        f"List all the model's classes, in its order, with {format_setting('classes')}."
                    )
                predicted.append(logits.argmax(axis=1))
        scores[mode] = score_predictions(
            np.concatenate(truth), np.concatenate(predicted), dataset.classes, healthy, conditions, machines
        )
    return scores
