"""Outlier exposure: tightens the healthy class where a filter makes faulty recordings resemble it.

A high-pass filter, for example, removes the low tone by which a microphone tells a fault from a healthy motor.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.augmentation.variations import Variations
from edgediag.evaluation.novelty import FeatureExtractor, draw_runs, select_run_recordings, split_by_class
from edgediag.runtime.novelty import compute_softmax
from edgediag.signals.recording import Dataset
from edgediag.spec.model import Samples
from edgediag.storage.novelty import RUN_SPAN, RUN_WINDOWS, NoveltyModel

_MIN_SPAN_COUNT, _MAX_SPAN_COUNT, _MAX_SAMPLE_COUNT = 256, 1024, 30_000_000  # over all classes
_SPANS_PER_WINDOW = 2  # per non-overlapping window of the faulty recordings, within those limits
_SPAN_LENGTH = 6  # in window lengths: a run, and padding for the filter's edge effects
_BATCH_SIZE = 64  # spans
_FILTER_KINDS = ("high-pass", "high-pass", "low-pass", "band-stop")  # high-pass filters are the most common
_FILTER_ORDERS = (1, 2, 3, 6)
_STOP_BAND_RATIOS = 1.3, 2.5  # the range of the ratio between a stop band's upper edge and its center
# A tightened run limit accepts the held-out healthy runs with these variations, at each of these gains.
_TOLERATED_VARIATIONS = Variations(speed=0.01, snr_db=(20, 30))
_HEALTHY_RUN_COUNT = 24  # per data set
_TOLERATED_GAINS = (0.75, 1, 1.3)
_MIN_LIMIT_TO_MEDIAN = 1.25  # of the healthy runs' distances, whose maximum is too low if the runs overlap heavily
_LIMIT_FRACTION = 0.8  # of the nearest filtered run's distance
_MAX_STORED_RUN_COUNT = 64


@dataclass(frozen=True)
class FilteredRuns:
    """Runs of faulty windows that a student guesses healthy behind a filter, and not without it."""

    features: Samples  # (runs, features), the mean of each run
    filter_names: tuple[str, ...]  # per run


@dataclass(frozen=True)
class _Filter:
    """The magnitude response of a Butterworth filter."""

    kind: str
    frequency: float  # the cutoff, or the center of the stop band, in cycles per sample
    order: int
    edge_ratio: float  # of the stop band's upper edge to `frequency`

    @classmethod
    def draw(cls, window: int, rng: np.random.Generator) -> "_Filter":
        """Return a random filter whose frequency is log-uniform from one cycle per `window` to a quarter cycle."""
        return cls(
            _FILTER_KINDS[rng.integers(len(_FILTER_KINDS))],
            float(np.exp(rng.uniform(np.log(min(1 / window, 0.25)), np.log(0.25)))),
            _FILTER_ORDERS[rng.integers(len(_FILTER_ORDERS))],
            rng.uniform(*_STOP_BAND_RATIOS),
        )

    def apply(self, samples: Samples) -> Samples:
        """Return `samples` (channels, length) filtered with zero phase. Each channel keeps its mean."""
        ratios = np.fft.rfftfreq(samples.shape[1])[1:] / self.frequency
        if self.kind == "band-stop":
            ratios = (self.edge_ratio - 1 / self.edge_ratio) / (np.abs(ratios - 1 / ratios) + 1e-9)
        elif self.kind == "high-pass":
            ratios = 1 / ratios
        spectra = np.fft.rfft(samples)
        spectra[:, 1:] /= np.sqrt(1 + ratios ** (2 * self.order))
        return np.fft.irfft(spectra, samples.shape[1]).astype(np.float32)


def find_filtered_runs(
    dataset: Dataset, healthy: str, window: int, sensor_slices: Mapping[str, slice], extract_features: FeatureExtractor
) -> FilteredRuns:
    """Apply random filters to the faulty recordings of `dataset`, and return the runs that become `healthy`.

    `sensor_slices` gives the channels of the mode's sensors in the input of `extract_features`. Each filter is applied
    to one sensor.
    """
    rng, healthy_index, sensors = np.random.default_rng(3), dataset.classes.index(healthy), list(sensor_slices)
    recordings = tuple(
        replace(recording, signals={name: recording.signals[name] for name in sensors})
        for recording in dataset.recordings
        if recording.label != healthy
    )
    means, filter_names = [], []
    for span in _draw_spans(replace(dataset, recordings=recordings), window, rng) if recordings else ():
        sensor, random_filter, filtered = sensors[rng.integers(len(sensors))], _Filter.draw(window, rng), span.copy()
        filtered[sensor_slices[sensor]] = random_filter.apply(span[sensor_slices[sensor]])
        padding = max(span.shape[1] - round(RUN_SPAN * window), 0) // 2
        starts = np.linspace(padding, span.shape[1] - padding - window, RUN_WINDOWS).astype(int)
        # One window rules out most spans, at a fraction of the cost of a run.
        center = np.s_[None, :, starts[RUN_WINDOWS // 2] : starts[RUN_WINDOWS // 2] + window]
        if (
            extract_features(filtered[center])[0].argmax() != healthy_index
            or extract_features(span[center])[0].argmax() == healthy_index
        ):
            continue
        logits, features = extract_features(np.stack([filtered[:, start : start + window] for start in starts]))
        if np.isfinite(np.hstack([logits, features])).all() and (
            compute_softmax(logits).mean(axis=0).argmax() == healthy_index
        ):
            means.append(features.mean(axis=0))
            filter_names.append(f"a {random_filter.kind} filter on {sensor}")
    return FilteredRuns(np.array(means, np.float32), tuple(filter_names))


def draw_healthy_runs(datasets: Sequence[Dataset], healthy: str, window: int) -> Samples:
    """Return the windows of varied runs of the class `healthy` in `datasets`, `RUN_WINDOWS` windows per run."""
    rng, runs = np.random.default_rng(4), list[Samples]()
    for dataset in datasets:
        recordings = tuple(recording for recording in dataset.recordings if recording.label == healthy)
        subset = select_run_recordings(replace(dataset, recordings=recordings), window)
        runs += (windows for windows, _ in draw_runs(subset, window, _HEALTHY_RUN_COUNT, rng, _TOLERATED_VARIATIONS))
    return np.concatenate(runs)


def score_filtered_runs(model: NoveltyModel, runs: FilteredRuns, healthy_index: int) -> Samples:
    """Return the novelty of each of `runs`. A run with a novelty of at most 1 would be called healthy."""
    return model.score_runs(runs.features, np.full(len(runs.features), healthy_index))


def score_healthy_runs(
    model: NoveltyModel,
    extract_features: FeatureExtractor,
    windows: Samples,
    healthy_index: int,
    gains: Sequence[float] = (1,),
) -> Samples:
    """Return the finite novelties of the runs in `windows`, `RUN_WINDOWS` windows each, at each of `gains`."""
    features = np.concatenate([extract_features(np.float32(gain) * windows)[1] for gain in gains])
    means = features.reshape(-1, RUN_WINDOWS, features.shape[1]).mean(axis=1)
    scores = model.score_runs(means, np.full(len(means), healthy_index))
    return scores[np.isfinite(scores)]


def tighten_run_limit(
    model: NoveltyModel,
    runs: FilteredRuns,
    extract_features: FeatureExtractor,
    healthy_windows: Samples,
    healthy_index: int,
) -> NoveltyModel:
    """Return `model` with a healthy run limit that rejects `runs`, as far as it still accepts every healthy run.

    `healthy_windows` holds the held-out healthy runs. The result stores the nearest of `runs`, for explanations.
    """
    scores = score_filtered_runs(model, runs, healthy_index)
    healthy_scores = score_healthy_runs(model, extract_features, healthy_windows, healthy_index, _TOLERATED_GAINS)
    if not len(healthy_scores):
        return model
    min_factor = max(healthy_scores.max(), _MIN_LIMIT_TO_MEDIAN * np.median(healthy_scores))
    run_limits, nearest = model.run_limits.copy(), np.argsort(scores)[:_MAX_STORED_RUN_COUNT]
    run_limits[healthy_index] *= min(max(_LIMIT_FRACTION * scores.min(), min_factor), 1)
    return replace(
        model,
        run_limits=run_limits,
        filtered_means=runs.features[nearest],
        filter_names=tuple(runs.filter_names[index] for index in nearest),
    )


def _draw_spans(dataset: Dataset, window: int, rng: np.random.Generator) -> Iterator[Samples]:
    """Yield random spans (channels, length), equally many per class. Short recordings give short spans."""
    class_datasets = split_by_class(select_run_recordings(dataset, window))
    window_count = sum(recording.length // window for recording in dataset.recordings)
    total_count = min(max(_SPANS_PER_WINDOW * window_count, _MIN_SPAN_COUNT), _MAX_SPAN_COUNT)
    total_count = min(total_count, _MAX_SAMPLE_COUNT // (sum(dataset.channels.values()) * _SPAN_LENGTH * window))
    class_count = max(total_count // len(class_datasets), 1)
    for class_dataset in class_datasets:
        length = min(_SPAN_LENGTH * window, *(recording.length for recording in class_dataset.recordings))
        for first in range(0, class_count, _BATCH_SIZE):
            yield from sample_balanced_windows(class_dataset, min(_BATCH_SIZE, class_count - first), length, rng)[0]
