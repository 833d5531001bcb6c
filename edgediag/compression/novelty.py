"""Fits the novelty model of a mode's selected student, and checks what it detects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgediag.compression.candidate import Evaluator
from edgediag.compression.novelty_inputs import NoveltyInputs, extract_outlier_features
from edgediag.evaluation.detection import LEVEL_CHANGE, MIN_DETECTION_RATE, compute_detection_rates
from edgediag.evaluation.exposure import (
    find_filtered_runs,
    score_filtered_runs,
    score_healthy_runs,
    tighten_run_limit,
)
from edgediag.evaluation.novelty import (
    FeatureExtractor,
    compute_false_rejection_rates,
    describe_novelty,
    fit_novelty,
    get_max_false_rejection_rates,
    make_feature_extractor,
)
from edgediag.evaluation.outliers import find_atypical_recordings
from edgediag.spec.features import list_signal_feature_names, prepend_layer_feature_names
from edgediag.spec.model import FEATURES, ModelSpec, Samples
from edgediag.storage.details import NoveltyDetails
from edgediag.storage.novelty import NoveltyModel

_MAX_EMPHASIZED_NOVELTY = 0.7  # filtered runs up to this novelty are too near for the run limit alone to reject
_MAX_RUN_REJECTION_RATE = 0.2  # of the healthy runs; a recording is unfamiliar if more than half of its runs are


@dataclass(frozen=True)
class ModeNovelty:
    model: NoveltyModel
    details: NoveltyDetails
    evaluator: Evaluator  # of the held-out windows without outliers
    inputs: NoveltyInputs
    missed_changes: dict[str, float]  # per change that fails the guard on detection, the share that stays healthy

    @classmethod
    def fit(
        cls, student: bytes, inputs: NoveltyInputs, evaluator: Evaluator, spec: ModelSpec, sensors: Sequence[str]
    ) -> "ModeNovelty":
        """Fit the model to the features that `student`, an FP32 ONNX file for `sensors`, gives for `inputs`."""
        evaluator = replace(evaluator, validation_set=inputs.validation_set)
        backend, rules, rows = evaluator.open_backend(student), evaluator.rules, evaluator.rows
        extract_features, signal_names = make_feature_extractor(backend), list_signal_feature_names(len(rows))
        names = prepend_layer_feature_names(signal_names, backend.shapes[FEATURES][1])

        def extract_mode_features(windows: Samples) -> tuple[Samples, Samples]:
            return extract_features(windows[:, rows])

        fitted = fit_novelty(inputs.data, extract_mode_features, rules, names, len(signal_names))
        held_out_windows, missed_changes = inputs.validation_set.windows[:, rows], {}
        if rules.healthy:
            healthy_index, sensor_slices = rules.classes.index(rules.healthy), spec.get_channel_slices(sensors)
            runs = find_filtered_runs(inputs.fit, rules.healthy, spec.window, sensor_slices, extract_features)
            if ((scores := score_filtered_runs(fitted.model, runs, healthy_index)) <= 1).any():
                if len(negatives := runs.features[scores <= _MAX_EMPHASIZED_NOVELTY]):
                    fitted = fit_novelty(inputs.data, extract_mode_features, rules, names, len(signal_names), negatives)
                model = tighten_run_limit(fitted.model, runs, extract_mode_features, inputs.healthy_runs, healthy_index)
                fitted = replace(fitted, model=model)
            healthy_windows = held_out_windows[inputs.validation_set.labels == healthy_index]
            missed_changes = _find_missed_changes(fitted.model, extract_features, healthy_windows, healthy_index)
        details = describe_novelty(fitted, extract_features, rules, held_out_windows, spec, sensors)
        return cls(fitted.model, details, evaluator, inputs, missed_changes)

    def describe_detection_failure(self) -> str | None:
        """Return a clause that says why the mode fails the guard on detection, or None if it passes."""
        if not self.missed_changes:
            return None
        inputs, rows, healthy = self.inputs, self.evaluator.rows, self.evaluator.rules.healthy
        recordings = inputs.fit.recordings + inputs.held_out.recordings
        suspects = find_atypical_recordings(
            replace(inputs.fit, recordings=tuple(recording for recording in recordings if recording.label == healthy)),
            inputs.validation_set.windows.shape[2],
            lambda windows: extract_outlier_features(windows[:, rows]),
        )
        misses = ", ".join(f"{share:.0%} with {name}" for name, share in self.missed_changes.items())
        return (
            f"it would call changed windows healthy: {misses}. "
            f"The least typical recordings of {healthy} are {', '.join(suspects)}"
        )

    def passes_guard(self, student: bytes) -> bool:
        """Return whether `student`, a file in another precision, has false rejection rates within the limits."""
        evaluator, held_out, rules = self.evaluator, self.evaluator.validation_set, self.evaluator.rules
        extract_features, windows = (
            make_feature_extractor(evaluator.open_backend(student)),
            held_out.windows[:, evaluator.rows],
        )
        if rules.healthy and self.model.filter_names:  # a tightened run limit leaves little room for rounding errors
            healthy_index = rules.classes.index(rules.healthy)
            run_windows = self.inputs.healthy_runs[:, evaluator.rows]
            scores = score_healthy_runs(self.model, extract_features, run_windows, healthy_index)
            if np.count_nonzero(scores > 1) > _MAX_RUN_REJECTION_RATE * len(scores):
                return False
        rates = compute_false_rejection_rates(self.model, extract_features, windows, held_out.labels)
        return bool((rates <= get_max_false_rejection_rates(rules)).all())


def _find_missed_changes(
    model: NoveltyModel, extract_features: FeatureExtractor, windows: Samples, healthy_index: int
) -> dict[str, float]:
    """Return, for each change that `model` detects too rarely, the share of `windows` that stays healthy.

    A student may normalize its input, so `LEVEL_CHANGE` is left to the runtime's limits on the healthy level.
    """
    rates = compute_detection_rates(model, extract_features, windows, healthy_index)
    return {name: 1 - rate for name, rate in rates.items() if rate < MIN_DETECTION_RATE and name != LEVEL_CHANGE}
