"""Fits a mode's novelty model, and sets its limits on held-out windows. docs/unfamiliar.md explains each step."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgediag.augmentation.disturbances import generate_disturbances
from edgediag.augmentation.sampler import Indices, sample_balanced_windows
from edgediag.augmentation.variations import Variations, apply_variations
from edgediag.backends.base import Backend
from edgediag.evaluation.gaussians import MIN_CLUSTER_SIZE, emphasize_directions, fit_gaussians
from edgediag.evaluation.guards import GuardRules
from edgediag.evaluation.validation_set import ValidationSet, get_max_windows_per_class
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES, ModelSpec, Samples
from edgediag.spec.statistics import Float64Array
from edgediag.storage.details import NoveltyDetails
from edgediag.storage.novelty import RUN_SPAN, RUN_WINDOWS, NoveltyModel

FeatureExtractor = Callable[[Samples], tuple[Samples, Samples]]  # from windows to their logits and features

TOLERATED_VARIATIONS = Variations(speed=0.01, snr_db=(15, 30))  # these must not make a window unfamiliar
MAX_FALSE_REJECTION_RATES = {"rare": 0.02, "healthy": 0.02, "other": 0.05}  # by the kind of class
_FIT_WINDOW_COUNT, _MAX_RUN_COUNT = 500, 24  # per class
_DISTURBED_WINDOW_COUNT = 256
# A class's limit is this quantile of its held-out distances, times a margin.
_BASE_QUANTILE = 0.99
_MIN_MARGIN, _MAX_MARGIN, _MAX_HEALTHY_MARGIN = 1.3, 2.0, 1.5
_MAX_WIDENED_MARGIN = 3.0  # bounds the margin where `MAX_FALSE_REJECTION_RATES` would need a larger one
_NEAREST_CLASS_FRACTION = 0.5  # within those margins, the limit is this fraction of the distance to the nearest class
_MIN_RUN_LIMIT = 0.65  # as a fraction of the limit for one window


@dataclass(frozen=True)
class NoveltyData:
    """Pairs of (windows, labels), with every sensor's channels. All modes share them."""

    fit: tuple[Samples, Indices]
    held_out: Sequence[tuple[Samples, Indices]]  # each in time order, where that is known
    runs: tuple[Samples, Indices]  # held out: `RUN_WINDOWS` windows for each label
    min_cluster_size: int = MIN_CLUSTER_SIZE  # the fewest windows of `fit` that get a Gaussian of their own

    @classmethod
    def draw(
        cls,
        fit: Sequence[Dataset],
        held_out: Sequence[Dataset],
        validation_set: ValidationSet,
        variations: Variations = TOLERATED_VARIATIONS,
        max_window_count: int = _FIT_WINDOW_COUNT,
    ) -> "NoveltyData":
        """Draw up to `max_window_count` varied windows per class from `fit`, and runs of windows from `held_out`."""
        rng, window = np.random.default_rng(2), validation_set.windows.shape[2]
        per_class = min(max_window_count, get_max_windows_per_class(fit[0], window))
        fit_sets = [
            sample_balanced_windows(dataset, per_class * len(split_by_class(dataset)), window, rng, variations)
            for dataset in fit
        ]
        subsets = [validation_set, *(subset for name, subset in validation_set.wider.items() if name == "unlabelled")]
        unchanged_sets = [(subset.windows, subset.labels) for subset in subsets]
        varied_sets = [(apply_variations(windows, variations, rng), labels) for windows, labels in unchanged_sets]
        run_count = max(per_class // 20, 1)
        runs = [run for dataset in held_out for run in draw_runs(dataset, window, run_count, rng, variations)]
        return cls(_concatenate_sets(fit_sets), unchanged_sets + varied_sets, _concatenate_sets(runs))


@dataclass(frozen=True)
class FittedNovelty:
    model: NoveltyModel
    false_rejection_rates: Float64Array  # per class, of held-out windows under limits that were set without them


def fit_novelty(
    data: NoveltyData,
    extract_features: FeatureExtractor,
    rules: GuardRules,
    feature_names: Sequence[str],
    emphasized_count: int = 0,
    healthy_negatives: Samples | None = None,
) -> FittedNovelty:
    """Fit the Gaussians to `data.fit`, and set each class's limits on the held-out windows and runs.

    Windows whose features are not finite are left out. The last `emphasized_count` features count twice.
    `healthy_negatives` (rows, features) are not healthy, and the healthy class's distance grows faster toward them.
    """
    features, labels = _select_finite(extract_features(data.fit[0])[1], data.fit[1])
    model = fit_gaussians(features, labels, feature_names, emphasized_count, data.min_cluster_size)
    if healthy_negatives is not None and rules.healthy:
        model = emphasize_directions(model, rules.classes.index(rules.healthy), healthy_negatives)
    held_out = [
        (model.compute_distances(extract_features(windows)[1], set_labels), set_labels)
        for windows, set_labels in data.held_out
    ]
    run_windows, run_labels = data.runs
    run_features = extract_features(run_windows)[1].reshape(len(run_labels), RUN_WINDOWS, -1).mean(1)
    run_distances = model.compute_distances(run_features, run_labels)

    limits, run_limits, rejection_rates = np.zeros((3, len(rules.classes)))
    for label, (name, max_rate) in enumerate(zip(rules.classes, get_max_false_rejection_rates(rules), strict=True)):
        folds = _split_two_folds(
            [distances[(set_labels == label) & np.isfinite(distances)] for distances, set_labels in held_out]
        )
        base_distance = float(np.quantile(np.concatenate(folds), _BASE_QUANTILE))
        nearest_distance = _compute_nearest_class_distance(model, label, features, labels)
        max_margin = _MAX_HEALTHY_MARGIN if name == rules.healthy else _MAX_MARGIN
        margin = np.clip(_NEAREST_CLASS_FRACTION * nearest_distance / base_distance, _MIN_MARGIN, max_margin)
        # Each fold is scored with the other's limit, and the margin increases until at most `max_rate` is rejected.
        ratios = np.concatenate(
            [fold / np.quantile(other, _BASE_QUANTILE) for fold, other in zip(folds, folds[::-1], strict=True)]
        )
        margin = np.clip(np.quantile(ratios, 1 - max_rate, method="higher"), margin, _MAX_WIDENED_MARGIN)
        limits[label], rejection_rates[label] = margin * base_distance, np.mean(ratios > margin)
        max_run_distance = run_distances[(run_labels == label) & np.isfinite(run_distances)].max(initial=0)
        run_limits[label] = np.clip(max_run_distance / base_distance, _MIN_RUN_LIMIT, 1)
    return FittedNovelty(replace(model, limits=limits, run_limits=run_limits.astype(np.float32)), rejection_rates)


def make_feature_extractor(student: Backend) -> FeatureExtractor:
    """Return a function that runs `student` on windows (n, channels, window), and returns (logits, features)."""
    tensors = student.allocate_tensors()
    run = student.bind(tensors)

    def extract_features(windows: Samples) -> tuple[Samples, Samples]:
        logits, features = (np.empty((len(windows), tensors[name].size), np.float32) for name in (LOGITS, FEATURES))
        for index, window in enumerate(windows):
            tensors[SAMPLES][0] = window
            run()
            logits[index], features[index] = tensors[LOGITS][0], tensors[FEATURES][0]
        return logits, features

    return extract_features


def describe_novelty(
    fitted: FittedNovelty,
    extract_features: FeatureExtractor,
    rules: GuardRules,
    windows: Samples,
    spec: ModelSpec,
    sensors: Sequence[str],
) -> NoveltyDetails:
    """Return the rejection rates for the report. `windows` are held out, and have the channels of `sensors`."""
    sample, spans = (
        windows[:: -(-len(windows) // _DISTURBED_WINDOW_COUNT)],
        list(spec.get_channel_slices(sensors).values()),
    )
    detection_rates = {}
    for name, disturbed_windows in generate_disturbances(sample, spans, spec.sample_rate, np.random.default_rng(0)):
        logits, features = extract_features(disturbed_windows)
        detection_rates[name] = float(np.mean(fitted.model.score_windows(features, logits.argmax(1)) > 1))
    rejection_rates, max_rates = (
        dict(zip(rules.classes, rates.tolist(), strict=True))
        for rates in (fitted.false_rejection_rates, get_max_false_rejection_rates(rules))
    )
    return NoveltyDetails(rejection_rates, max_rates, detection_rates)


def compute_false_rejection_rates(
    model: NoveltyModel, extract_features: FeatureExtractor, windows: Samples, labels: Indices
) -> Float64Array:
    """Return, per class, the fraction of `windows` that are guessed correctly and are unfamiliar."""
    logits, features = extract_features(windows)
    guesses = logits.argmax(1)
    return np.bincount(labels, (guesses == labels) & (model.score_windows(features, guesses) > 1)) / np.bincount(labels)


def get_max_false_rejection_rates(rules: GuardRules) -> Float64Array:
    """Return the highest false rejection rate that the guard allows for each class of `rules`."""
    return np.array([MAX_FALSE_REJECTION_RATES[rules.get_class_guard(name)[0]] for name in rules.classes])


def split_by_class(dataset: Dataset) -> list[Dataset]:
    """Return a data set for each class of `dataset` that has recordings, in the order of the classes."""
    groups = ([recording for recording in dataset.recordings if recording.label == name] for name in dataset.classes)
    return [replace(dataset, recordings=tuple(recordings)) for recordings in groups if recordings]


def select_run_recordings(dataset: Dataset, window: int) -> Dataset:
    """Return `dataset` without the recordings that are shorter than both a run and their class's median.

    A class's shortest recording sets the length of all its runs, so a fragment between two outliers must not count.
    """
    recordings: list[Recording] = []
    for subset in split_by_class(dataset):
        median_length = statistics.median_low(recording.length for recording in subset.recordings)
        min_length = min(RUN_SPAN * window, median_length)
        recordings += (recording for recording in subset.recordings if recording.length >= min_length)
    return replace(dataset, recordings=tuple(recordings))


def _compute_nearest_class_distance(model: NoveltyModel, label: int, features: Samples, labels: Indices) -> float:
    """Return the median distance from class `label` to the nearest other class, a proxy for an unknown fault."""
    distances = model.compute_distances(features, np.full(len(features), label))
    medians = (np.median(distances[labels == other]) for other in np.unique(labels) if other != label)
    return float(min(medians, default=np.inf))


def _split_two_folds(sets: Sequence[Samples]) -> tuple[Samples, Samples]:
    """Return alternate quarters of each set: long enough to show drift, and short enough to cover every condition."""
    quarters_per_set = [np.array_split(distances, 4) for distances in sets]
    first, second = (
        np.concatenate([quarter for quarters in quarters_per_set for quarter in quarters[start::2]]) for start in (0, 1)
    )
    return first, second if len(second) else first


def draw_runs(
    dataset: Dataset, window: int, count: int, rng: np.random.Generator, variations: Variations
) -> Iterator[tuple[Samples, Indices]]:
    """Yield `count` runs per class. Short recordings give short runs, whose means scatter more and widen the limit."""
    for class_dataset in split_by_class(dataset):
        length = min(round(RUN_SPAN * window), *(recording.length for recording in class_dataset.recordings))
        spans, labels = sample_balanced_windows(class_dataset, min(count, _MAX_RUN_COUNT), length, rng, variations)
        starts = np.linspace(0, length - window, RUN_WINDOWS).astype(int)
        yield np.stack([span[:, start : start + window] for span in spans for start in starts]), labels


def _concatenate_sets(sets: Sequence[tuple[Samples, Indices]]) -> tuple[Samples, Indices]:
    return np.concatenate([windows for windows, _ in sets]), np.concatenate([labels for _, labels in sets])


def _select_finite(features: Samples, labels: Indices) -> tuple[Samples, Indices]:
    is_finite = np.isfinite(features).all(1)
    return features[is_finite], labels[is_finite]
