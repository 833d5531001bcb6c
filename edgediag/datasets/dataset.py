"""Loads labelled data sets from directories, label tables and arrays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from edgediag.datasets.label_table import list_table_entries
from edgediag.datasets.listing import Entry, EntryFile, list_class_directories, select_entries
from edgediag.datasets.ready import UNLABELLED, Windows, build_window_dataset, read_ready_windows
from edgediag.readers.formats import TABLE_READERS, detect_reader
from edgediag.readers.reading import apply_stated_rate, check_band, check_bands, get_recorded_rates, stream_selection
from edgediag.signals.folders import find_recordings
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.resample import is_same_rate, resample, resolve_rate
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import Modality
from edgediag.spec.names import rejoin_split_names

DatasetSource = str | Path | Dataset | tuple[Windows, ArrayLike]


def load_dataset(
    source: DatasetSource,
    modalities: Sequence[Modality],
    *,
    window: int,
    classes: Sequence[str] | None = None,
    sample_rate: float | None = None,
    model_rate: float | None = None,
) -> Dataset:
    """Load a directory per class, a table of file and label, or ready windows (an .npz file or `(windows, labels)`).

    `sample_rate` is the rate of files that record none, and `model_rate` the rate to resample to. Without a
    `model_rate`, a set of mixed rates is resampled to `sample_rate`. `classes` may name classes with no recording.
    Raise InputError if a recording is shorter than `window`, or if a file's rate is unknown. NumPy files need no rate
    if there is no `model_rate`.
    """

    def convert_rate(dataset: Dataset) -> Dataset:
        for modality in modalities:
            check_band(dataset.rate or sample_rate, modality, "The data set")
        return resample_dataset(dataset, sample_rate, model_rate)

    if isinstance(source, Dataset):
        dataset = convert_rate(_select_modalities(source, modalities))
    elif not isinstance(source, str | Path):
        if not isinstance(source, tuple | list) or len(source) != 2:
            raise InputError("A data set is a path or a (windows, labels) pair. Pass the labels with the windows.")
        dataset = convert_rate(build_window_dataset(*source, modalities, classes))
    elif (path := Path(source)).suffix.lower() == ".npz":
        dataset = convert_rate(read_ready_windows(path, modalities, classes))
    elif path.is_dir():
        dataset = _read_entries(list_class_directories(path, modalities), sample_rate, model_rate)
    elif not path.exists() or detect_reader(path) in TABLE_READERS:
        dataset = _read_entries(list_table_entries(path, modalities), sample_rate, model_rate)
        if all(name.isdecimal() for name in dataset.classes):  # class indices sort numerically: 2 before 10
            dataset = replace(dataset, classes=tuple(sorted(dataset.classes, key=float)))
    else:
        raise InputError(
            f"{path} is not a data set. Give a folder per class, a CSV table of file and label, "
            "or an .npz file of windows and labels."
        )
    if classes is not None:
        dataset = replace(
            dataset, classes=rejoin_split_names(classes, [str(recording.label) for recording in dataset.recordings])
        )
    _validate_dataset(dataset, window)
    return dataset


def load_optionally_labelled_dataset(
    source: DatasetSource | Windows,
    modalities: Sequence[Modality],
    sample_rate: float | None,
    model_rate: float | None,
    use_labels: bool,
) -> tuple[Dataset, bool]:
    """Return the data set at `source`, and whether it has labels. With `use_labels` false, it counts as unlabelled.

    `source` is anything that `load_dataset` takes, a directory of unlabelled recordings, or unlabelled windows. The
    recordings are not resampled to `model_rate`, but if it is set, the rate of every file must be known.
    """
    path = Path(source) if isinstance(source, str | Path) else None
    is_ready = path is None or path.suffix.lower() == ".npz"
    if path and path.is_dir():
        files = find_recordings(path)
        if not use_labels or all(file.parent == path for file in files):
            entries = [Entry((EntryFile(file, tuple(modalities)),), UNLABELLED) for file in files]
            source = _read_entries(entries, sample_rate, None)
    elif path and is_ready:
        source = read_ready_windows(path, modalities, None, require_labels=False)
    elif not isinstance(source, str | Path | Dataset | tuple):
        source = build_window_dataset(source, None, modalities, None)
    dataset = load_dataset(cast(DatasetSource, source), modalities, window=1, sample_rate=sample_rate)
    if model_rate and not dataset.rate and not is_ready:
        raise _make_missing_rate_error(dataset.recordings[0].source)
    return dataset, use_labels and dataset.classes != (UNLABELLED,)


def load_files(
    files: Sequence[Path], label: str, modalities: Sequence[Modality], window: int, sample_rate: float | None
) -> Dataset:
    """Load `files` as a data set in which every recording has the class `label`."""
    dataset = _read_entries([Entry((EntryFile(file, tuple(modalities)),), label) for file in files], sample_rate, None)
    _validate_dataset(dataset, window)
    return dataset


def require_every_class(dataset: Dataset, role: str) -> None:
    """Raise InputError unless `dataset` has two or more classes, each with a recording. `role` names it in errors."""
    labels = {recording.label for recording in dataset.recordings}
    if missing := [name for name in dataset.classes if name not in labels]:
        raise InputError(
            f"The {role} set has no recording of {', '.join(missing)}, so that class cannot be learned or "
            "checked by the guards. Add recordings of it."
        )
    if len(labels) < 2:
        raise InputError(f"The {role} set has one class only. Give a folder with a subfolder for each class.")


def _read_entries(entries: Sequence[Entry], sample_rate: float | None, model_rate: float | None) -> Dataset:
    selections = [apply_stated_rate(selection, sample_rate) for selection in select_entries(entries)]
    rates: dict[float | None, str] = {}
    for entry, selection in zip(entries, selections, strict=True):
        rates = get_recorded_rates(selection, entry.source) | rates
        for file in entry.files:
            check_bands(selection, file.modalities, str(file.path))
    rate = resolve_rate(rates, sample_rate, model_rate)
    if rate is None and rates:
        has_only_arrays = all(detect_reader(file.path) == "arrays" for entry in entries for file in entry.files)
        if model_rate or not has_only_arrays:
            raise _make_missing_rate_error(rates[None])
    recordings = tuple(
        replace(
            stream.read_all(),
            label=entry.label,
            group=entry.group or entry.source,
            machine=entry.machine,
            condition=entry.condition,
            columns={name: replace(choice.read, rate=choice.columns[0].rate) for name, choice in selection.items()},
        )
        for entry, selection in zip(entries, selections, strict=True)
        for stream in stream_selection(selection, entry.source, rate)
    )
    return Dataset(recordings, tuple(sorted({entry.label for entry in entries})), rate)


def _make_missing_rate_error(source: str) -> InputError:
    return InputError(
        f"{source} does not record its sample rate. State it with {format_setting('sample_rate')}, "
        "or, if the files' rates differ, in a table of file, label and rate."
    )


def _select_modalities(dataset: Dataset, modalities: Sequence[Modality]) -> Dataset:
    names = [modality.name for modality in modalities]
    for recording in dataset.recordings:
        if not recording.signals.keys() >= set(names):
            raise InputError(f"{recording.source} has {list(recording.signals)}, not {names}. Name those modalities.")
    recordings = (
        replace(recording, signals={name: recording.signals[name] for name in names})
        for recording in dataset.recordings
    )
    return replace(dataset, recordings=tuple(recordings))


def resample_dataset(dataset: Dataset, sample_rate: float | None, model_rate: float | None) -> Dataset:
    """Return `dataset` resampled to `model_rate`, if set. `sample_rate` is assumed if `dataset` has no rate."""
    source_rate = dataset.rate or sample_rate
    rate = resolve_rate({dataset.rate: "the data set"}, sample_rate, model_rate)

    def convert_rate(recording: Recording) -> Recording:
        signals = recording.signals
        if source_rate and rate and not is_same_rate(source_rate, rate):
            signals = {name: resample(samples, source_rate, rate) for name, samples in signals.items()}
        return replace(recording, signals=signals, rate=rate)

    return Dataset(tuple(map(convert_rate, dataset.recordings)), dataset.classes, rate)


def _validate_dataset(dataset: Dataset, window: int) -> None:
    if not dataset.recordings:
        raise InputError("The data set is empty. Add labelled recordings to it.")
    if len(set(dataset.classes)) < len(dataset.classes):
        raise InputError(f"A class is listed twice in {', '.join(dataset.classes)}. Name each once.")
    if unknown_labels := sorted({str(recording.label) for recording in dataset.recordings} - set(dataset.classes)):
        raise InputError(
            f"The data set has the labels {_format_truncated_list(unknown_labels)}, which are not among the classes "
            f"{', '.join(dataset.classes)}. Rename or remove those recordings, or correct {format_setting('classes')}."
        )
    if short_recordings := [
        f"{recording.source} ({recording.length:,} samples)"
        for recording in dataset.recordings
        if recording.length < window
    ]:
        raise InputError(
            f"Shorter than a window of {window:,} samples: {_format_truncated_list(short_recordings)}. "
            f"Remove or replace these recordings, or correct {format_setting('window')}."
        )
    for recording in dataset.recordings:
        for name, samples in recording.signals.items():
            if len(samples) != dataset.channels[name]:
                raise InputError(
                    f"{recording.source} has {len(samples)} {name} channels, but {dataset.recordings[0].source} has "
                    f"{dataset.channels[name]}. Choose the same columns in both with "
                    f"{format_setting('modality', f'{name}=COLUMNS')}."
                )
            if not (is_finite := np.isfinite(samples).all(axis=0)).all():
                raise InputError(
                    f"{recording.source} has {np.count_nonzero(~is_finite):,} NaN, infinite or missing {name} samples, "
                    f"the first at sample {is_finite.argmin():,}. Cut that span out, or remove the recording."
                )


def _format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")
