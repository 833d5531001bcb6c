"""Scoring a baseline on labelled recordings, in which every class but the healthy one ought to be unfamiliar."""

import warnings
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike

from edgediag.backends.records import GUESS, NOVELTY
from edgediag.baseline.recordings import HEALTHY
from edgediag.evaluation.bundles import StudentScores
from edgediag.evaluation.guards import HEALTHY_NAMES, resolve_rare_and_healthy_classes
from edgediag.evaluation.metrics import score_predictions
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.diagnosis import UNFAMILIAR
from edgediag.runtime.student import Student
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import format_setting


class ClassScores(Struct, frozen=True):
    windows: int
    unfamiliar: float  # the fraction of the windows
    recordings: int
    unfamiliar_recordings: int


class BaselineScores(StudentScores, frozen=True, kw_only=True):
    """The inherited figures are of two classes: "healthy", and "fault" for all others, as predicted by the novelty."""

    auroc: float | None  # ranks windows by novelty; None unless there are both healthy and faulty windows
    by_class: dict[str, ClassScores]


def compute_auroc(healthy: ArrayLike, faulty: ArrayLike) -> float | None:
    """Return the probability that a score of `faulty` exceeds one of `healthy`. A tie counts half."""
    ordered, others = np.sort(healthy), np.asarray(faulty)
    if not (ordered.size and others.size):
        return None
    below = np.searchsorted(ordered, others, "left") + np.searchsorted(ordered, others, "right")
    return float(below.mean() / 2 / ordered.size)


def score_baseline(
    diagnoser: Diagnoser, dataset: Dataset, hop: int | None = None, healthy: str | None = None
) -> dict[str, BaselineScores]:
    """Return the scores of each mode whose sensors `dataset` has. `healthy` names its healthy class."""
    default_names = [name for name in dataset.classes if name.casefold() in HEALTHY_NAMES]
    if not (names := default_names if healthy is None else [resolve_rare_and_healthy_classes(dataset, (), healthy)[1]]):
        warnings.warn(
            f"No class is called {' or '.join(HEALTHY_NAMES)}, so every one counts as a fault. "
            f"If one is healthy, name it with {format_setting('healthy')}.",
            stacklevel=2,
        )
    return {
        mode: _score_mode(diagnoser, student, dataset.recordings, hop or diagnoser.window // 2, names)
        for mode, student in diagnoser.students.items()
        if set(student.sensors) <= set(dataset.channels)
    }


def _score_mode(
    diagnoser: Diagnoser, student: Student, recordings: Sequence[Recording], hop: int, healthy: Sequence[str | None]
) -> BaselineScores:
    novelties_per_recording, verdicts = [], []
    for recording in recordings:
        signals = {name: recording.signals[name] for name in student.sensors}
        records = student.run(signals, hop, (recording.length - diagnoser.window) // hop + 1)
        novelties_per_recording.append(np.where(records[:, GUESS] < 0, np.inf, records[:, NOVELTY]))
        verdicts.append(diagnoser.stream(hop=hop).summarize([signals]).status == UNFAMILIAR)
    labels, novelties = (
        np.array([str(recording.label) for recording in recordings]),
        np.concatenate(novelties_per_recording),
    )
    lengths = [len(values) for values in novelties_per_recording]
    is_faulty = np.repeat([label not in healthy for label in labels], lengths)
    is_unfamiliar, by_class = novelties > diagnoser.modes.novelty_limit, {}
    for name in dict.fromkeys(labels.tolist()):
        class_windows, class_recordings = (
            is_unfamiliar[np.repeat(labels == name, lengths)],
            np.array(verdicts)[labels == name],
        )
        by_class[name] = ClassScores(
            len(class_windows), float(class_windows.mean()), len(class_recordings), int(class_recordings.sum())
        )
    window_recordings = [
        recording for recording, length in zip(recordings, lengths, strict=True) for _ in range(length)
    ]
    conditions = [recording.condition for recording in window_recordings]
    machines = [recording.machine for recording in window_recordings]
    return BaselineScores(
        **structs.asdict(
            score_predictions(is_faulty, is_unfamiliar, (HEALTHY, "fault"), HEALTHY, conditions, machines)
        ),
        unfamiliar=float(is_unfamiliar.mean()),
        wrong_labels=float((is_faulty & ~is_unfamiliar).mean()),
        auroc=compute_auroc(novelties[~is_faulty], novelties[is_faulty]),
        by_class=by_class,
    )
