"""Bundles with any number of classes and sensors, synthetic scores and no real models, for rendering reports."""

from itertools import combinations

import msgspec
import numpy as np
from msgspec.structs import replace

from edgediag.evaluation.guards import Answers, GuardRules, compute_accuracy, evaluate_guards
from edgediag.evaluation.metrics import compute_confusion_matrix
from edgediag.evaluation.validation_set import ValidationSet
from edgediag.spec.sensors import CalibratedSensor
from edgediag.spec.target import TargetDevice
from edgediag.storage.bundle import write_bundle
from edgediag.storage.details import DETAILS, Details, ModeDetails, RelationMatrices, Trial
from edgediag.storage.manifest import Mode, Size, StudentFile
from tests.tiny_bundle import make_tiny_bundle_parts


def write_synthetic_bundle(
    path,
    classes,
    sensors=("vibration",),
    layers=("conv",),
    timed=True,
    left_out=(),
    sample_rate=None,
    machine_split=None,
    **mode_details,
):
    """Write a bundle to `path` and return it. The last of `classes` is rare.

    In each mode, candidate 1 misses half of the rare windows, and the selected candidate 2 misses none. The teacher and
    the two candidates have latencies of 8, 0.5 and 2 ms, and estimated costs of 300, 10 and 100. `mode_details` are
    further fields of every mode's `ModeDetails`.
    """
    rng, class_count = np.random.default_rng(0), len(classes)
    labels = np.repeat(np.arange(class_count), 100)
    validation_set = ValidationSet(None, labels, np.full(class_count, 60), np.full(class_count, 1 / class_count), None)
    rules = GuardRules(tuple(classes), (classes[-1],), classes[0])

    def make_answers(missed_rare_count):
        logits = np.eye(class_count)[labels]
        logits[len(labels) - missed_rare_count :, 0] = 2
        logits[:3, 1] = 2
        return Answers.from_classifier(validation_set, lambda _: logits)

    def make_relations():
        vectors = rng.standard_normal((2, class_count, 6))
        vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
        return RelationMatrices(*(vectors @ vectors.transpose(0, 2, 1)).round(3).tolist())

    def make_trial(trial_answers, cost, latency):
        evidence, size = (
            evaluate_guards(validation_set, rules, trial_answers, good_answers),
            Size(40 * cost, 9000 * cost),
        )
        recall = {guard.label: guard.student for guard in evidence.guards[1:]}
        return Trial(
            size,
            cost,
            latency if timed else None,
            compute_accuracy(validation_set, trial_answers),
            recall,
            evidence.tightest,
            True,
        )

    good_answers, poor_answers = make_answers(0), make_answers(50)
    teacher = make_trial(good_answers, 300, 8.0)
    candidates = [make_trial(poor_answers, 10, 0.5), make_trial(good_answers, 100, 2.0)]
    evidence = evaluate_guards(validation_set, rules, good_answers, good_answers)
    confusion = compute_confusion_matrix(labels, good_answers.predicted, class_count).tolist()
    channels = {layer: (index % 4 * 16, 64 * (1 + index % 3)) for index, layer in enumerate(layers, 1)}
    modes, details, files = {}, {}, {}
    for present in (subset for size in range(len(sensors), 0, -1) for subset in combinations(sensors, size)):
        if (name := "+".join(present)) not in left_out:
            file = StudentFile(f"{len(modes)}.onnx", "fp32", (), evidence)
            sizes = candidates[1].size, file.path, "teacher.onnx", teacher.size, teacher.accuracy
            modes[name], files[file.path] = Mode(present, (file,), *sizes, channels), b"model"
            details[name] = ModeDetails(
                teacher, candidates, 1, candidates[1].latency_ms, confusion, confusion, make_relations(), **mode_details
            )
    manifest = replace(
        make_tiny_bundle_parts()[0],
        classes=rules.classes,
        rare=rules.rare,
        healthy=rules.healthy,
        sensors=tuple(CalibratedSensor(name, (), ((0.1, 0.2),)) for name in sensors),
        modes=modes,
        sample_rate=sample_rate,
        window=2048,
        left_out=dict.fromkeys(left_out, "its best student scored 41%"),
        verdict=evidence.verdict,
        target=TargetDevice() if timed else TargetDevice(name="some-board", this_machine=False),
    )
    files[DETAILS] = msgspec.json.encode(
        Details("Some CPU" if timed else None, make_relations(), details, machine_split=machine_split)
    )
    return write_bundle(path, manifest, files, force=True)
