"""Scoring a bundle on labelled recordings, and checking its guards again on this device."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct, structs

from edgediag.backends.base import Backend
from edgediag.backends.records import GUESS, NOVELTY
from edgediag.backends.registry import BACKENDS, ONNXRUNTIME, BackendSpec
from edgediag.datasets.dataset import load_dataset
from edgediag.evaluation.guards import resolve_rare_and_healthy_classes
from edgediag.evaluation.metrics import Scores, score_predictions
from edgediag.evaluation.modes import Classifier, score_modes
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.sources import choose_modalities
from edgediag.runtime.student import Student
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, UnsupportedError, format_setting
from edgediag.storage.evidence import Evidence


class StudentScores(Scores, frozen=True, kw_only=True):
    """The inherited figures are those of the guesses. The two below are fractions of the windows."""

    unfamiliar: float
    wrong_labels: float  # diagnosed, and as another class


class Recheck(Struct, frozen=True):
    """One stored guard on new data. Rates are fractions."""

    label: str | None  # the class whose recall is guarded; None for accuracy
    reference: float | None  # None if the data has no window of the class
    student: float | None
    allowed_drop: float
    passed: bool | None


@dataclass(frozen=True)
class Teacher:
    backend: Backend
    unsupported_reason: str | None = None  # why the GPU cannot run it. It is then scored on the CPU, and not timed.


def load_for_bundle(diagnoser: Diagnoser, source: Path, specs: Sequence[str], sample_rate: float | None) -> Dataset:
    """Load the labelled recordings of `source` at the bundle's rate. Warn if a sensor seems dead or in other units."""
    modalities = choose_modalities(diagnoser.manifest, specs)
    diagnoser.require_mode([modality.name for modality in modalities])
    dataset = load_dataset(
        source,
        modalities,
        window=diagnoser.window,
        classes=None if diagnoser.manifest.is_baseline else diagnoser.classes,
        sample_rate=sample_rate,
        model_rate=diagnoser.sample_rate,
    )
    if mismatches := {name: count for name, count in dataset.channels.items() if count != diagnoser.channels[name]}:
        raise InputError(
            f"{source} has the channels {mismatches}, but the bundle takes {diagnoser.channels}. "
            f"Choose the columns with {format_setting('modality', 'NAME=COLUMNS')}."
        )
    notes: dict[tuple[str, str], str] = {}
    for recording in dataset.recordings:
        for finding in diagnoser.modes.check_sensors(recording.signals):
            notes.setdefault((finding.sensor, finding.state), f"{recording.source}: {finding.message}")
    for note in notes.values():
        warnings.warn(note, stacklevel=2)
    return dataset


def get_teacher_backend(student_backend: str) -> BackendSpec:
    """Return the backend for the teacher. On the CPU that is ONNX Runtime, as it would be without edgediag."""
    return BACKENDS[student_backend] if BACKENDS[student_backend].on_gpu else ONNXRUNTIME


def open_teachers(diagnoser: Diagnoser, threads: int = 1) -> dict[str, Teacher]:
    """Open the teacher of each mode whose teacher file is present."""
    bundle, kind = diagnoser.bundle, get_teacher_backend(diagnoser.backend)

    def open_teacher(model: bytes) -> Teacher:
        try:
            return Teacher(kind.create_loader(threads)(model))
        except UnsupportedError as error:
            cpu_backend = ONNXRUNTIME.create_loader(threads)(model)
            warnings.warn(f"The teacher is not timed, and any score of it is the CPU's. {error}", stacklevel=1)
            return Teacher(cpu_backend, str(error))

    paths = {name: mode.teacher_path for name, mode in bundle.manifest.modes.items()}
    try:
        return {name: open_teacher(bundle.read(path)) for name, path in paths.items() if path and bundle.has_file(path)}
    except UnsupportedError as error:
        warnings.warn(f"The teacher is left out. {error}", stacklevel=2)
        return {}


def score_bundle(
    diagnoser: Diagnoser,
    teachers: Mapping[str, Teacher],
    dataset: Dataset,
    hop: int | None = None,
    healthy: str | None = None,
) -> tuple[dict[str, StudentScores], dict[str, Scores]]:
    """Return (student scores, teacher scores) for each mode whose sensors `dataset` has."""
    students = {
        mode: student for mode, student in diagnoser.students.items() if set(student.sensors) <= set(dataset.channels)
    }
    hop = hop or max(1, diagnoser.window // 2)
    healthy = (
        diagnoser.manifest.healthy if healthy is None else resolve_rare_and_healthy_classes(dataset, (), healthy)[1]
    )

    def make_teacher_classifier(mode: str) -> Classifier:
        return lambda windows: teachers[mode].backend.compute_logits(windows * students[mode].scale_factors[:, None])

    models = {mode: make_teacher_classifier(mode) for mode in students if mode in teachers}
    student_scores = {
        mode: _score_student(diagnoser, student, dataset, hop, healthy) for mode, student in students.items()
    }
    return student_scores, score_modes(models, dataset, diagnoser.window, hop, healthy)


def _score_student(
    diagnoser: Diagnoser, student: Student, dataset: Dataset, hop: int, healthy: str | None
) -> StudentScores:
    record_blocks, labels, conditions, machines = [], [], [], []
    for recording in dataset.recordings:
        count = max(0, (recording.length - diagnoser.window) // hop + 1)
        record_blocks.append(student.run(recording.signals, hop, count, recording.auxiliary)[:, [GUESS, NOVELTY]])
        labels.append(np.full(count, dataset.classes.index(str(recording.label))))
        conditions += [recording.condition] * count
        machines += [recording.machine] * count
    (guesses, novelties), truth = np.concatenate(record_blocks).T, np.concatenate(labels)
    is_unfamiliar = novelties > diagnoser.modes.novelty_limit
    # A window without a guess has no label, and counts as a miss.
    predicted = np.where(guesses < 0, (truth + 1) % len(dataset.classes), guesses)
    return StudentScores(
        **structs.asdict(score_predictions(truth, predicted, dataset.classes, healthy, conditions, machines)),
        unfamiliar=float(is_unfamiliar.mean()),
        wrong_labels=float(((guesses >= 0) & (guesses != truth) & ~is_unfamiliar).mean()),
    )


def evaluate_stored_guards(evidence: Evidence, student: Scores, teacher: Scores) -> list[Recheck]:
    """Evaluate the guards of `evidence` on new scores.

    Where the reference was the best candidate, which the bundle does not contain, its stored rates are used.
    """
    rechecks = []
    for guard in evidence.guards:
        rate, teacher_rate = (
            scores.accuracy if guard.label is None else scores.recall[guard.label] for scores in (student, teacher)
        )
        if rate is None or teacher_rate is None:
            rechecks.append(Recheck(guard.label, None, None, guard.allowed_drop, None))
            continue
        updated = structs.replace(
            guard, student=rate, reference=teacher_rate if evidence.reference == "teacher" else guard.reference
        )
        rechecks.append(Recheck(guard.label, updated.reference, rate, guard.allowed_drop, updated.passed))
    return rechecks
