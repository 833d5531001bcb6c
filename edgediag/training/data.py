"""A job's labelled recordings, and the `ModelSpec` that they and its settings imply."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgediag.augmentation.conditions import has_impacts
from edgediag.datasets.dataset import DatasetSource, load_dataset
from edgediag.datasets.machines import list_machines
from edgediag.datasets.split import split_dataset
from edgediag.evaluation.guards import resolve_rare_and_healthy_classes
from edgediag.evaluation.validation_set import count_independent_windows
from edgediag.signals.recording import Dataset
from edgediag.spec.modalities import Modality, parse_modalities
from edgediag.spec.model import ModelSpec, Sensor
from edgediag.spec.settings import JobSettings

MIN_WINDOWS_TO_HOLD_OUT = 20  # windows of a class
_HELD_OUT_FRACTION = 0.1
_MIN_WINDOWS_FOR_TIME_SPLIT = 5  # per recording, since a split by time holds out at least one whole window
_IMPACT_SECONDS = 0.15  # 1.5 shaft revolutions at 600 rpm
_MAX_WINDOW, _MIN_WINDOWS_PER_RECORDING = 8192, 4


def build_sensors(dataset: Dataset, modalities: Sequence[Modality]) -> tuple[Sensor, ...]:
    """Return a `Sensor` for each of `modalities`, with its channel count in `dataset`."""
    return tuple(Sensor(modality.name, modality.columns, dataset.channels[modality.name]) for modality in modalities)


def build_spec(dataset: Dataset, settings: JobSettings) -> ModelSpec:
    """Return the spec of a model that is trained on `dataset` with `settings`."""
    spec = ModelSpec(
        classes=dataset.classes,
        sensors=build_sensors(dataset, parse_modalities(settings.modality)),
        window=settings.window,
        sample_rate=dataset.rate,
        normalize=settings.normalize,
        rare=resolve_rare_and_healthy_classes(dataset, (), None)[0],
    )
    spec.list_modes()  # raises InputError for more sensors than `compress` supports
    return spec


def choose_window(dataset: Dataset, default_window: int) -> int:
    """Return `default_window`, doubled until it spans `_IMPACT_SECONDS` if `dataset` has impacts and is long enough.

    Faults with impacts differ in how the impacts vary over a shaft revolution. Spectral lines show in a window of any
    length, and a short one is faster.
    """
    lengths = [recording.length for recording in dataset.recordings]
    window = default_window
    max_window = min(_MAX_WINDOW, min(lengths) // _MIN_WINDOWS_PER_RECORDING)
    while window < _IMPACT_SECONDS * (dataset.rate or 0) and 2 * window <= max_window:
        window *= 2
    is_impulsive = any(has_impacts(dataset.recordings, lengths, name, default_window) for name in dataset.channels)
    return window if is_impulsive else default_window


def split_held_out(dataset: Dataset, window: int) -> tuple[Dataset, Dataset]:
    """Split `dataset` into a training set and a held-out set.

    Whole machines are held out where a class has several. Otherwise long recordings are split by time, so that every
    operating condition stays in the training set. A class with fewer than `MIN_WINDOWS_TO_HOLD_OUT` windows is used
    entirely for training, so none of its machines is held out.
    """
    counts = dict(zip(dataset.classes, count_independent_windows(dataset, window), strict=True))
    scarce_recordings = tuple(
        recording for recording in dataset.recordings if counts[str(recording.label)] < MIN_WINDOWS_TO_HOLD_OUT
    )
    splittable = tuple(
        replace(recording, group=None)
        for recording in dataset.recordings
        if counts[str(recording.label)] >= MIN_WINDOWS_TO_HOLD_OUT
    )
    if not splittable:
        return dataset, replace(dataset, recordings=())
    by_time = float(np.median([recording.length for recording in splittable])) >= _MIN_WINDOWS_FOR_TIME_SPLIT * window
    training_set, held_out = split_dataset(
        replace(dataset, recordings=splittable), window, _HELD_OUT_FRACTION, by_time, list_machines(scarce_recordings)
    )
    return replace(training_set, recordings=training_set.recordings + scarce_recordings), held_out


def load_labelled_dataset(source: DatasetSource, settings: JobSettings, recorded: ModelSpec | None = None) -> Dataset:
    """Load the labelled recordings in `source`, resampled to the rate of a teacher file's `recorded` spec, if given."""
    rate = recorded.sample_rate if recorded else None
    dataset = load_dataset(
        source,
        parse_modalities(settings.modality),
        window=settings.window,
        classes=settings.classes,
        sample_rate=settings.sample_rate,
        model_rate=rate,
    )
    if recorded:
        recorded.check_channels(dataset.channels)
    return replace(dataset, rate=dataset.rate or rate)
