"""Records a finished search for the report. It changes no state, so it cannot affect which student a seed gives."""

import numpy as np
import torch

from edgediag.compression.candidate import Candidate
from edgediag.compression.search import Search
from edgediag.compression.standard_student import is_standard_student
from edgediag.compression.time_model import estimate_latency_us
from edgediag.evaluation.guards import Answers
from edgediag.evaluation.metrics import Scores, score_predictions
from edgediag.evaluation.validation_set import ValidationSet
from edgediag.graph.ir import Graph
from edgediag.storage.details import ConditionDetails, ModeDetails, NoveltyDetails, RelationMatrices, Trial
from edgediag.training import relations

_RELATION_WINDOWS = 256
_MIN_WINDOWS_PER_CLASS = 16


def describe_search(
    search: Search, student: Candidate, preferred_model: bytes, preferred_answers: Answers, novelty: NoveltyDetails
) -> ModeDetails:
    """Return the report's details of `search`, which selected `student`.

    `preferred_model` is the student's ONNX file in its preferred precision, and `preferred_answers` are its answers.
    """
    evaluator, target, reference = search.evaluator, search.context.target, search.reference
    latencies: dict[Candidate, float] = {}
    student_latency = None
    if target.this_machine:
        latencies = {candidate: evaluator.measure_latency(candidate.graph) for candidate in search.candidates}
        latencies[search.teacher], onnxruntime_latency = evaluator.measure_onnxruntime_latencies(
            [search.teacher.model, preferred_model]
        )
        student_latency = min(latencies[student], onnxruntime_latency)  # INT8 can make ONNX Runtime faster

    def describe_trial(candidate: Candidate) -> Trial:
        evidence = reference.evaluate_guards(candidate.answers)
        return Trial(
            size=candidate.size,
            estimated_cost=estimate_latency_us(candidate.graph, target),
            latency_ms=latencies.get(candidate),
            accuracy=candidate.accuracy,
            recall={guard.label: guard.student for guard in evidence.guards if guard.label is not None},
            tightest_guard=evidence.tightest,
            has_room=reference.has_margin(candidate.answers),
            standard=is_standard_student(candidate.graph),
        )

    def score_answers(answers: Answers) -> Scores:
        held_out = evaluator.validation_set
        return score_predictions(
            held_out.labels, answers.predicted, evaluator.rules.classes, conditions=held_out.conditions
        )

    student_scores, teacher_scores = score_answers(preferred_answers), score_answers(search.teacher.answers)
    return ModeDetails(
        teacher=describe_trial(search.teacher),
        candidates=[describe_trial(candidate) for candidate in search.candidates],
        chosen=None if student is search.teacher else search.candidates.index(student),
        latency_ms=student_latency,
        confusion=student_scores.confusion,
        teacher_confusion=teacher_scores.confusion,
        relations=compute_held_out_relations(student.graph, evaluator.validation_set, evaluator.rows),
        novelty=novelty,
        conditions={
            name: ConditionDetails(
                condition.windows, teacher_scores.conditions[name].accuracy, condition.accuracy, condition.lowest_recall
            )
            for name, condition in student_scores.conditions.items()
        },
    )


def compute_held_out_relations(graph: Graph, validation_set: ValidationSet, rows: list[int]) -> RelationMatrices:
    """Return the relation matrices of `graph`, which takes the channels `rows`, on a sample of `validation_set`.

    The sample is evenly spaced within each class, so it is the same for every model.
    """
    class_count = len(validation_set.shares)
    windows_per_class = max(_RELATION_WINDOWS // class_count, _MIN_WINDOWS_PER_CLASS)
    indices_by_class = (np.flatnonzero(validation_set.labels == label) for label in range(class_count))
    sample_indices = np.concatenate([indices[:: -(-len(indices) // windows_per_class)] for indices in indices_by_class])
    windows, labels = (
        torch.from_numpy(validation_set.windows[sample_indices][:, rows]),
        torch.from_numpy(validation_set.labels[sample_indices]),
    )
    batches = zip(windows.split(32), labels.split(32), strict=True)
    _, features, gradients = relations.compute_outputs_and_sensitivities(
        graph, (([batch_windows], batch_labels) for batch_windows, batch_labels in batches)
    )
    class_relations = relations.compute_relations(features, gradients, labels, class_count)
    matrices = (class_relations.prototype, class_relations.sensitivity)
    return RelationMatrices(*(matrix.double().nan_to_num().round(decimals=3).tolist() for matrix in matrices))
