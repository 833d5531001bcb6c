"""Loads the recordings of a `compress` run, and splits them into fitting and held-out sets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgediag.compression.settings import Settings
from edgediag.compression.unlabelled import label_segments, split_unlabelled
from edgediag.datasets.calibration import bind_column_names, calibrate_sensor
from edgediag.datasets.dataset import (
    DatasetSource,
    load_dataset,
    load_optionally_labelled_dataset,
    require_every_class,
    resample_dataset,
)
from edgediag.datasets.machines import match_machine_spellings
from edgediag.datasets.ready import UNLABELLED, Windows
from edgediag.datasets.split import check_no_overlap, sort_recordings, split_dataset
from edgediag.evaluation.guards import GuardRules, resolve_rare_and_healthy_classes
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import Modality, parse_modalities
from edgediag.spec.model import ModelSpec, Samples
from edgediag.spec.sensors import CalibratedSensor
from edgediag.training.data import load_labelled_dataset


@dataclass(frozen=True)
class CompressionData:
    """The data sets of a `compress` run, with the guard rules and sensor calibration derived from them."""

    fit: Dataset
    held_out: Dataset
    rules: GuardRules
    sensors: tuple[CalibratedSensor, ...]
    calibration: Dataset  # before the split
    has_validation_set: bool  # whether `held_out` is separate from `calibration`
    unlabelled_fit: Dataset | None = None
    unlabelled_held_out: Dataset | None = None

    def with_teacher_labels(self, predict_logits: Callable[[Samples], Samples], spec: ModelSpec) -> "CompressionData":
        """Return a copy whose unlabelled recordings are cut into segments and labelled by `predict_logits`."""
        if self.unlabelled_fit is None or self.unlabelled_held_out is None:
            return self
        datasets = self.unlabelled_fit, self.unlabelled_held_out
        fit, held_out = (label_segments(predict_logits, dataset, spec, self.sensors) for dataset in datasets)
        return replace(self, unlabelled_fit=fit, unlabelled_held_out=held_out)


def load_compression_data(
    calibration: DatasetSource,
    validation: DatasetSource | None,
    unlabelled: DatasetSource | Windows | None,
    settings: Settings,
    recorded_spec: ModelSpec | None = None,
) -> CompressionData:
    """Load the data sets and check that they agree. Without `validation`, hold out part of `calibration`.

    `recorded_spec` is the spec in the teacher's file, if it has one.
    """
    window, modalities = settings.window, parse_modalities(settings.modality)
    calibration_set = load_labelled_dataset(calibration, settings, recorded_spec)
    require_every_class(calibration_set, "calibration")
    if validation is None:
        fit, held_out = split_dataset(calibration_set, window)
    else:
        rates = {"sample_rate": settings.sample_rate, "model_rate": calibration_set.rate}
        named_modalities = bind_column_names(calibration_set, modalities)
        held_out = sort_recordings(
            load_dataset(validation, named_modalities, window=window, classes=calibration_set.classes, **rates)
        )
        fit, held_out = sort_recordings(calibration_set), match_machine_spellings(held_out, calibration_set)
        require_every_class(held_out, "validation")
        _require_same_channels(held_out, calibration_set, "validation")
        check_no_overlap(fit, held_out, window)
    max_drops = settings.max_accuracy_drop / 100, settings.max_recall_drop / 100
    rare, healthy = resolve_rare_and_healthy_classes(calibration_set, settings.rare, settings.healthy)
    if recorded_spec and not settings.rare:  # a small calibration set may be balanced, which hides the rare classes
        rare = tuple(name for name in calibration_set.classes if name in rare or name in recorded_spec.rare)
    rules = GuardRules(calibration_set.classes, rare, healthy, *max_drops)
    sensors = tuple(calibrate_sensor(modality, calibration_set, window, healthy) for modality in modalities)
    data = CompressionData(fit, held_out, rules, sensors, sort_recordings(calibration_set), validation is not None)
    if unlabelled is None:
        return data
    unlabelled_set = _load_unlabelled(
        unlabelled, bind_column_names(calibration_set, modalities), calibration_set, settings
    )
    unlabelled_fit, unlabelled_held_out = split_unlabelled(unlabelled_set, held_out, window)
    return replace(data, unlabelled_fit=unlabelled_fit, unlabelled_held_out=unlabelled_held_out)


def _load_unlabelled(
    source: DatasetSource | Windows, modalities: Sequence[Modality], calibration: Dataset, settings: Settings
) -> Dataset:
    named_modalities = bind_column_names(calibration, modalities)
    dataset, _ = load_optionally_labelled_dataset(
        source, named_modalities, settings.sample_rate, calibration.rate, use_labels=False
    )
    dataset = resample_dataset(dataset, None, calibration.rate)
    _require_same_channels(dataset, calibration, "unlabelled")
    for recording in dataset.recordings:
        if recording.length < settings.window:
            raise InputError(f"{recording.source} is shorter than a window of {settings.window:,} samples. Remove it.")
    recordings = tuple(replace(recording, label=UNLABELLED, machine=None) for recording in dataset.recordings)
    return Dataset(recordings, (UNLABELLED,), dataset.rate)


def _require_same_channels(dataset: Dataset, calibration: Dataset, role: str) -> None:
    if dataset.channels != calibration.channels:
        raise InputError(
            f"The {role} set has the channels {dataset.channels}, and the calibration set {calibration.channels}. "
            f"Choose the same columns in both with {format_setting('modality', 'NAME=COLUMNS')}."
        )


def list_held_out_names(data: CompressionData) -> list[str]:
    """Return the sorted names of the held-out recordings, as class and file name without the local directory."""
    fit_sources = {recording.source for recording in data.fit.recordings}

    def format_name(recording: Recording) -> str:
        window_name, separator, path = (
            recording.source.rpartition(" of ")
            if recording.source.startswith("window ")
            else ("", "", recording.source)
        )
        prefix = "the end of " if recording.source in fit_sources else ""
        return f"{recording.label}: {prefix}{window_name}{separator}{Path(path).name}"

    return sorted({recording.source: format_name(recording) for recording in data.held_out.recordings}.values())
