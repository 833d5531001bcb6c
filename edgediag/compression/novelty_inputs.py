"""The data that the novelty models of a `compress` run are fitted on: the recordings without their outliers."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgediag.compression.data import CompressionData
from edgediag.datasets.split import split_dataset
from edgediag.evaluation.exposure import draw_healthy_runs
from edgediag.evaluation.novelty import NoveltyData, select_run_recordings, split_by_class
from edgediag.evaluation.outliers import exclude_outliers
from edgediag.evaluation.validation_set import ValidationSet, build_validation_set
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError
from edgediag.spec.features import LOG_EPSILON, compute_signal_features, list_signal_feature_names
from edgediag.spec.model import Samples
from edgediag.spec.statistics import compute_level
from edgediag.storage.baseline import ExcludedSpan, describe_spans

# Recordings that are outliers throughout are an operating condition if they make up this share of their class, such as
# those of a much quieter machine. From this share on, a condition gets a Gaussian of its own.
_MIN_CONDITION_SHARE = 0.1
# A fault has irregular impacts of its own. Its transient is an outlier only if a feature is this far outside the range
# of the class's other windows.
_MIN_FAULT_LOG_EXCESS = math.log(2)
_MAX_MEASURED_WINDOW_COUNT = 512  # per recording, for that range
_MAX_REPORTED_SPAN_COUNT = 10


@dataclass(frozen=True)
class NoveltyInputs:
    """All modes share these. The students are trained and scored on the untrimmed recordings."""

    data: NoveltyData
    fit: Dataset
    held_out: Dataset
    validation_set: ValidationSet  # the guards' own object, unless a held-out recording has an outlier
    healthy_runs: Samples  # the windows of held-out runs, for a tightened run limit; empty without a healthy class

    @classmethod
    def prepare(cls, data: CompressionData, validation_set: ValidationSet) -> "NoveltyInputs":
        """Remove each class's standstills and transients with a warning, and draw the windows from the rest."""
        window, fit, held_out = validation_set.windows.shape[2], data.fit, data.held_out
        trimmed_fit, trimmed_held_out, excluded = trim_outliers(fit, held_out, window, data.rules.healthy)
        if excluded:
            description = describe_spans(excluded, fit.rate, _MAX_REPORTED_SPAN_COUNT)
            warnings.warn(f"Left out of what counts as familiar: {description}.", stacklevel=2)
            fit = trimmed_fit
        run_dataset = held_out
        if _count_samples(trimmed_held_out.recordings) != _count_samples(held_out.recordings):
            held_out, run_dataset = trimmed_held_out, select_run_recordings(trimmed_held_out, window)
            validation_set = replace(build_validation_set(held_out, window), wider=validation_set.wider)
        fit_datasets, run_datasets = (
            [dataset for dataset in datasets if dataset]
            for datasets in ((fit, data.unlabelled_fit), (run_dataset, data.unlabelled_held_out))
        )
        healthy = data.rules.healthy
        healthy_runs = draw_healthy_runs(run_datasets, healthy, window) if healthy else validation_set.windows[:0]
        novelty_data = NoveltyData.draw(fit_datasets, run_datasets, validation_set)
        return cls(novelty_data, fit, held_out, validation_set, healthy_runs)


def trim_outliers(
    fit: Dataset, held_out: Dataset, window: int, healthy: str | None
) -> tuple[Dataset, Dataset, list[ExcludedSpan]]:
    """Return `fit` and `held_out` without each class's standstills and transients, and the spans that were removed.

    The spans' indices count from the start of the file, also in a held-out part that continues a fitted one.
    """
    fit_recordings: list[Recording] = []
    held_out_recordings: list[Recording] = []
    excluded: list[ExcludedSpan] = []
    for class_fit, class_held_out in zip(split_by_class(fit), split_by_class(held_out), strict=True):
        is_healthy = class_fit.recordings[0].label == healthy
        trimmed_fit, trimmed_held_out, spans = _trim_class(class_fit, class_held_out, window, is_healthy)
        fit_recordings += trimmed_fit
        held_out_recordings += trimmed_held_out
        excluded += spans
    return (
        replace(fit, recordings=tuple(fit_recordings)),
        replace(held_out, recordings=tuple(held_out_recordings)),
        excluded,
    )


def extract_outlier_features(windows: Samples) -> tuple[Samples, Samples]:
    """Return no logits, and the logarithms of each channel's level and signal features. These need no student."""
    is_linear = [not name.startswith("log_") for name in list_signal_feature_names(windows.shape[1])]
    with np.errstate(all="ignore"):
        values = np.hstack([compute_level(windows), np.nan_to_num(compute_signal_features(windows)[:, is_linear])])
    return np.empty((len(windows), 0), np.float32), np.log(values + LOG_EPSILON).astype(np.float32)


def _trim_class(
    fit: Dataset, held_out: Dataset, window: int, is_healthy: bool
) -> tuple[Sequence[Recording], Sequence[Recording], list[ExcludedSpan]]:
    """Return one class's fitted and held-out recordings without their outliers, and the spans that were removed."""
    recordings = fit.recordings + held_out.recordings
    spans = _find_outlier_spans(replace(fit, recordings=recordings), window, is_healthy)
    fragments = [_split_around_spans(*pair, window) for pair in zip(recordings, spans, strict=True)]

    retained_sources = {recording.source for recording, retained in zip(recordings, fragments, strict=True) if retained}
    removed = [index for index, recording in enumerate(recordings) if recording.source not in retained_sources]
    if _count_samples([recordings[index] for index in removed]) >= _MIN_CONDITION_SHARE * _count_samples(recordings):
        for index in removed:
            fragments[index], spans[index] = [recordings[index]], []

    fit_fragments, held_out_fragments = (
        tuple(fragment for retained in subset for fragment in retained)
        for subset in (fragments[: len(fit.recordings)], fragments[len(fit.recordings) :])
    )
    if not (fit_fragments and held_out_fragments):
        try:
            subsets = split_dataset(replace(fit, recordings=fit_fragments + held_out_fragments), window)
        except InputError:  # too little remains for both subsets
            return fit.recordings, held_out.recordings, []
        fit_fragments, held_out_fragments = (subset.recordings for subset in subsets)

    excluded: list[ExcludedSpan] = []
    source_lengths = Counter[str]()
    for recording, recording_spans in zip(recordings, spans, strict=True):
        source, offset = recording.source, source_lengths[recording.source]
        excluded += (
            ExcludedSpan(source, span.start + offset, span.stop + offset, span.kind) for span in recording_spans
        )
        source_lengths[source] += recording.length
    return fit_fragments, held_out_fragments, excluded


def _find_outlier_spans(dataset: Dataset, window: int, is_healthy: bool) -> list[list[ExcludedSpan]]:
    """Return the outliers of each recording in `dataset`, which has one class."""
    # The two parts of a file share a source, so each recording is identified by its index.
    indexed = tuple(replace(recording, source=str(index)) for index, recording in enumerate(dataset.recordings))
    trimmed, spans = exclude_outliers(replace(dataset, recordings=indexed), window, extract_outlier_features)
    if spans and trimmed.recordings and not is_healthy:
        typical = np.concatenate([_measure_recording(recording, window) for recording in trimmed.recordings])
        lower, upper = typical.min(axis=0) - _MIN_FAULT_LOG_EXCESS, typical.max(axis=0) + _MIN_FAULT_LOG_EXCESS

        def is_outside_range(span: ExcludedSpan) -> bool:
            features = _measure_recording(indexed[int(span.recording)].slice_samples(span.start, span.stop), window)
            return bool(((features < lower) | (features > upper)).any())

        spans = [span for span in spans if span.kind == "standstill" or is_outside_range(span)]
    spans_per_recording: list[list[ExcludedSpan]] = [[] for _ in indexed]
    for span in spans:
        spans_per_recording[int(span.recording)].append(span)
    return spans_per_recording


def _measure_recording(recording: Recording, window: int) -> Samples:
    """Return the outlier features of up to `_MAX_MEASURED_WINDOW_COUNT` windows, spread evenly over `recording`."""
    samples, count = recording.stacked(list(recording.signals)), math.ceil(recording.length / window)
    starts = np.linspace(0, recording.length - window, min(count, _MAX_MEASURED_WINDOW_COUNT)).astype(int)
    return extract_outlier_features(np.stack([samples[:, start : start + window] for start in starts]))[1]


def _split_around_spans(recording: Recording, spans: Sequence[ExcludedSpan], window: int) -> list[Recording]:
    """Return the parts of `recording` between `spans`, which are in time order, that are at least one window long."""
    starts, stops = [0, *(span.stop for span in spans)], [*(span.start for span in spans), recording.length]
    return [
        recording.slice_samples(start, stop)
        for start, stop in zip(starts, stops, strict=True)
        if stop - start >= window
    ]


def _count_samples(recordings: Sequence[Recording]) -> int:
    return sum(recording.length for recording in recordings)
