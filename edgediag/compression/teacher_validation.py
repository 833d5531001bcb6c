"""Checks the teacher before any training. A student of a misconfigured teacher would pass the guards and be useless."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.evaluation.metrics import compute_confusion_matrix
from edgediag.importers.adapter import Adapter, adapt_model
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.names import join_names

MIN_TEACHER_ACCURACY = 0.7
MIN_RECALL = 0.5
_MIN_WINDOWS, _MIN_WINDOWS_PER_CLASS = 192, 24
_SUFFICIENT_ACCURACY = 0.97  # above this, no other configuration could be significantly better
_NORMALIZATIONS = (
    "zscore",
    "none",
    "minmax",
    "symmetric",
    "fft",
    "fft:divide=1",
    "fft+zscore",
    "fft+log",
    "zscore+fft",
)


@dataclass(frozen=True)
class _Attempt:
    """One input configuration, with the model's recalls in the given class order and in the best one."""

    changes: tuple[str, ...]
    adapter: Adapter
    recalls: NDArray[np.float64]
    reordered_recalls: NDArray[np.float64]
    class_order: list[int]  # the class index that best matches each output of the model

    @property
    def accuracy(self) -> float:
        return float(self.recalls.mean())

    @property
    def reordered_accuracy(self) -> float:
        return float(self.reordered_recalls.mean())


def validate_teacher(model: nn.Module, preprocessor: Preprocessor, dataset: Dataset) -> Teacher:
    """Return `model` as a `Teacher`, after scoring it on a class-balanced sample of `dataset`.

    Raise InputError if it scores too low, or if another class order, sensor order or normalization scores far higher.
    """
    window_count = max(_MIN_WINDOWS, _MIN_WINDOWS_PER_CLASS * len(dataset.classes))
    windows, labels = map(
        torch.from_numpy,
        sample_balanced_windows(dataset, window_count, preprocessor.spec.window, np.random.default_rng(0)),
    )
    return Teacher(_validate_adapter(model, preprocessor, windows, labels, dataset.classes), preprocessor, windows)


def _validate_adapter(
    model: nn.Module, preprocessor: Preprocessor, windows: Tensor, labels: Tensor, classes: Sequence[str]
) -> Adapter:
    def try_configuration(trial_preprocessor: Preprocessor, sensor_order: Sequence[int], *changes: str) -> _Attempt:
        inputs = trial_preprocessor(windows)
        return _score_attempt(model, [inputs[index] for index in sensor_order], labels, len(classes), changes)

    def iter_alternatives() -> Iterator[_Attempt]:
        sensor_names = list(preprocessor.spec.channels)
        for normalize, sensor_order in itertools.product(
            _list_normalizations(preprocessor, windows), itertools.permutations(original_order)
        ):
            changes = [format_setting("normalize", normalize)] * (normalize != preprocessor.spec.normalize)
            if list(sensor_order) != original_order:
                reordered_names = ", ".join(sensor_names[index] for index in sensor_order)
                changes.append(f"the {format_setting('modality')} options in the order {reordered_names}")
            if changes and (len(changes) == 1 or len(sensor_names) == 2):
                try:
                    yield try_configuration(
                        Preprocessor(
                            structs.replace(preprocessor.spec, normalize=normalize), preprocessor.custom_module
                        ),
                        sensor_order,
                        *changes,
                    )
                except InputError:
                    continue  # the model does not take inputs of that shape

    original_order = list(range(len(preprocessor.sensor_modules)))
    try:
        current = try_configuration(preprocessor, original_order)
    except InputError as error:
        best_attempt = _select_best_attempt(iter_alternatives())
        if best_attempt and best_attempt.reordered_accuracy >= MIN_TEACHER_ACCURACY:
            advice = _format_advice(best_attempt, classes)
            raise InputError(f"The teacher does not run with these settings. {advice}") from error
        raise
    is_usable = _is_usable(current.recalls)
    if is_usable and current.accuracy >= _SUFFICIENT_ACCURACY:
        return current.adapter
    best_attempt = _select_best_attempt(
        attempt
        for attempt in itertools.chain([current], iter_alternatives())
        if attempt.reordered_accuracy >= MIN_TEACHER_ACCURACY
    )
    score_message = f"The teacher scores only {current.accuracy:.0%} on the calibration set (the mean of its recalls)."
    if best_attempt and (
        _is_significantly_better(best_attempt.reordered_accuracy, current.accuracy)
        or current.accuracy < MIN_TEACHER_ACCURACY
        or (not is_usable and _is_usable(best_attempt.reordered_recalls))
    ):
        raise InputError(f"{score_message} {_format_advice(best_attempt, classes)}")
    if current.accuracy < MIN_TEACHER_ACCURACY:
        raise InputError(
            f"{score_message} It needs {MIN_TEACHER_ACCURACY:.0%}, and no other class order, sensor order or common "
            f"normalisation gives that. Its recalls are {_format_recalls(current.recalls, classes)}.\n"
            f"{_format_checklist()}"
        )
    require_min_recall(current.recalls, classes, "calibration set", MIN_RECALL)
    return current.adapter


def require_min_recall(
    recalls: NDArray[np.float64], classes: Sequence[str], dataset_name: str, min_recall: float
) -> None:
    """Raise InputError if one of the teacher's `recalls` on `dataset_name` is below `min_recall`.

    The guards are relative to the teacher, so they would let a student miss every class that the teacher misses.
    """
    if missed_classes := [name for name, recall in zip(classes, recalls, strict=True) if recall < min_recall]:
        raise InputError(
            f"On the {dataset_name}, the teacher finds under {min_recall:.0%} of {', '.join(missed_classes)}, "
            f"so no guard could protect that. Its recalls are {_format_recalls(recalls, classes)}.\n"
            f"Check those recordings' labels. {_format_checklist()} "
            "If these are correct, the teacher needs training on such recordings."
        )


def _is_usable(recalls: NDArray[np.float64]) -> bool:
    return bool(recalls.mean() >= MIN_TEACHER_ACCURACY and recalls.min() >= MIN_RECALL)


def _format_recalls(recalls: NDArray[np.float64], classes: Sequence[str]) -> str:
    return ", ".join(f"{name} {recall:.0%}" for name, recall in zip(classes, recalls, strict=True))


def _format_checklist() -> str:
    return (
        f"Check {format_setting('normalize')}, {format_setting('window')}, "
        f"{format_setting('sample_rate')} and the {format_setting('modality')} "
        "columns against its training, and that these are its trained weights."
    )


def _list_normalizations(preprocessor: Preprocessor, windows: Tensor) -> list[str]:
    std, mean = (
        "/".join(f"{value:.4g}" for value in statistic.tolist()) for statistic in torch.std_mean(windows, (0, 2))
    )
    return list(dict.fromkeys([preprocessor.spec.normalize, *_NORMALIZATIONS, f"global:mean={mean},std={std}"]))


def _score_attempt(
    model: nn.Module, inputs: list[Tensor], labels: Tensor, class_count: int, changes: tuple[str, ...]
) -> _Attempt:
    adapter = adapt_model(model, inputs, labels, class_count)
    confusion = compute_confusion_matrix(labels.numpy(), adapter.compute_logits(inputs).argmax(1).numpy(), class_count)
    recalls = confusion / confusion.sum(axis=1, keepdims=True)
    outputs, class_order = linear_sum_assignment(recalls.T + 1e-6 * np.eye(class_count), maximize=True)
    return _Attempt(changes, adapter, recalls.diagonal(), recalls[class_order, outputs], class_order.tolist())


def _is_significantly_better(accuracy: float, baseline: float) -> bool:
    """Return whether `accuracy` halves the errors of `baseline`, by more than chance on a few hundred windows."""
    return 1 - accuracy <= (1 - baseline) / 2 and accuracy - baseline >= 0.03


def _select_best_attempt(attempts: Iterable[_Attempt]) -> _Attempt | None:
    """Return the attempt with the highest accuracy, or the earliest of those that score about the same.

    Reordering the classes is penalized, because it can compensate for swapped sensors and so hide them.
    """

    def rank_attempt(attempt: _Attempt) -> float:
        return max(attempt.accuracy, attempt.reordered_accuracy - 0.04)

    best = None
    for attempt in attempts:
        if best is None or rank_attempt(attempt) > rank_attempt(best) + 0.02:
            best = attempt
        if best.accuracy >= _SUFFICIENT_ACCURACY:
            break
    return best


def _format_advice(attempt: _Attempt, classes: Sequence[str]) -> str:
    changes = list(attempt.changes)
    if attempt.class_order != sorted(attempt.class_order):
        changes.append(
            f"the class order {format_setting('classes', join_names(classes[index] for index in attempt.class_order))}"
        )
    return f"It scores {attempt.reordered_accuracy:.0%} with {' and '.join(changes)}\nRun again with that."
