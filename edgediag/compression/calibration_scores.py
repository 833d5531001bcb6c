"""Scores a mode on the whole calibration set and per machine, since the held-out part may be the easiest one."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from edgediag.compression.data import CompressionData
from edgediag.compression.mode_export import ExportedMode
from edgediag.compression.search import Search
from edgediag.datasets.machines import list_machines
from edgediag.evaluation.metrics import Scores, pool_scores
from edgediag.evaluation.modes import score_modes
from edgediag.signals.recording import Dataset
from edgediag.storage.details import ComparedScores

_MAX_WINDOWS = 3000  # bounds the time on a large set, which is then sampled evenly


def add_calibration_scores(exported: ExportedMode, search: Search, data: CompressionData) -> ExportedMode:
    """Return `exported` with the scores of its first file and of the teacher on `data` added to its details."""
    mode, window = search.context.mode, search.evaluator.validation_set.windows.shape[2]
    datasets = [data.calibration]
    if data.has_validation_set and list_machines(data.held_out.recordings):
        datasets.append(data.held_out)
    datasets = [_sample_recordings(dataset) for dataset in datasets]
    total_length = sum(recording.length for dataset in datasets for recording in dataset.recordings)
    hop = max(window // 2, total_length // _MAX_WINDOWS, 1)

    def score_model(model: bytes) -> tuple[Scores, dict[str, Scores]]:
        classifiers = {mode: search.evaluator.open_backend(model).compute_logits}
        scores = [score_modes(classifiers, dataset, window, hop)[mode] for dataset in datasets]
        return scores[0], pool_scores(scores).machines

    student, student_machines = score_model(exported.files[exported.mode.files[0].path])
    teacher, teacher_machines = score_model(search.teacher.model)
    machines = {name: _compare_scores(scores, teacher_machines[name]) for name, scores in student_machines.items()}
    details = structs.replace(exported.details, calibration=_compare_scores(student, teacher), machines=machines)
    return replace(exported, details=details)


def _sample_recordings(dataset: Dataset) -> Dataset:
    """Return about `_MAX_WINDOWS` recordings of `dataset` at most, with at least one per machine and class."""
    step = -(-len(dataset.recordings) // _MAX_WINDOWS)
    strata = defaultdict(list)
    for recording in dataset.recordings:
        strata[recording.machine, recording.label].append(recording)
    return replace(dataset, recordings=tuple(recording for stratum in strata.values() for recording in stratum[::step]))


def _compare_scores(student: Scores, teacher: Scores) -> ComparedScores:
    student_recall, teacher_recall = (
        {name: rate for name, rate in scores.recall.items() if rate is not None} for scores in (student, teacher)
    )
    return ComparedScores(
        student.windows, teacher.accuracy, student.accuracy, student.lowest_recall, student_recall, teacher_recall
    )
