"""Data sets of ready windows and their labels, in memory or in an .npz file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgediag.readers.columns import Column
from edgediag.readers.formats import MAX_COLUMNS, translate_read_errors
from edgediag.readers.formats.arrays import load_archive
from edgediag.readers.selection import select_columns
from edgediag.signals.recording import ColumnsRead, Dataset, Recording
from edgediag.signals.resample import check_rate
from edgediag.signals.samples import to_samples
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import Modality
from edgediag.spec.model import Samples

Windows = ArrayLike | Mapping[str, ArrayLike]
MAX_CLASSES = 10_000
UNLABELLED = "(no label)"


def read_ready_windows(
    path: Path, modalities: Sequence[Modality], classes: Sequence[str] | None, require_labels: bool = True
) -> Dataset:
    """Load the .npz file at `path` as a data set. The file's `classes` array takes precedence over `classes`."""
    with translate_read_errors(path):
        arrays = {name.casefold(): array for name, array in load_archive(path).items()}

        def find_array(*class_names: str) -> NDArray[Any] | None:
            return next((arrays[name] for name in class_names if name in arrays), None)

        windows: Windows | None = find_array("windows", "x", "data")
        if all(modality.name.casefold() in arrays for modality in modalities):
            windows = {modality.name: arrays[modality.name.casefold()] for modality in modalities}
        labels = find_array("labels", "y")
        rate = find_array("rate", "sample_rate", "fs")
        class_names = find_array("classes")
        if windows is None or (labels is None and require_labels):
            raise InputError(
                f"{path} holds {', '.join(arrays) or 'nothing'}. A data set needs the arrays `labels` and "
                "`windows` (or one per modality, named after it): numpy.savez(path, windows=..., labels=...)."
            )
        return build_window_dataset(
            windows,
            labels,
            modalities,
            classes if class_names is None else class_names.astype(str).tolist(),
            source=str(path),
            rate=None if rate is None else check_rate(float(rate.item()), str(path)),
            groups=find_array("groups"),
        )


def build_window_dataset(
    windows: Windows,
    labels: ArrayLike | None,
    modalities: Sequence[Modality],
    classes: Sequence[str] | None,
    *,
    source: str = "the array of windows",
    rate: float | None = None,
    groups: NDArray[Any] | None = None,
) -> Dataset:
    """Return a data set with one recording per window. `classes` names the `labels` that are class indices."""
    signals, columns = _split_by_modality(windows, modalities, source)
    if labels is None:
        labels, classes = [UNLABELLED] * len(next(iter(signals.values()))), None
    label_names, classes = _resolve_label_names(np.asarray(labels), classes, source)
    counts = {name: len(array) for name, array in signals.items()} | {"labels": len(label_names)}
    if groups is not None:
        counts["groups"] = len(groups)
    if len(set(counts.values())) > 1:
        raise InputError(f"In {source}, the counts differ: {counts}. Give one label per window.")
    if len({array.shape[2] for array in signals.values()}) > 1:
        raise InputError(f"In {source}, the modalities' windows differ in length. Resample them to one rate.")
    recordings = tuple(
        Recording(
            {name: array[index] for name, array in signals.items()},
            rate,
            f"window {index} of {source}",
            label,
            None if groups is None else str(groups[index]),
            columns,
        )
        for index, label in enumerate(label_names)
    )
    return Dataset(recordings, tuple(classes), rate)


def _split_by_modality(
    windows: Windows, modalities: Sequence[Modality], source: str
) -> tuple[dict[str, Samples], dict[str, ColumnsRead]]:
    """Return each modality's windows (n, channels, window), and the columns that were selected for it."""
    if isinstance(windows, Mapping):
        if missing := [modality.name for modality in modalities if modality.name not in windows]:
            raise InputError(f"There are no windows for {', '.join(missing)}, only for {list(windows)}. Add them.")
        return {modality.name: _to_window_array(windows[modality.name], source) for modality in modalities}, {}
    array = _to_window_array(windows, source)
    channels = [Column("", array[:, index]) for index in range(array.shape[1])]
    selected = select_columns(channels, modalities, source).items()
    signals = {name: np.stack([column.values[:] for column in choice.columns], axis=1) for name, choice in selected}
    return signals, {name: choice.read for name, choice in selected}


def _to_window_array(windows: ArrayLike, source: str) -> Samples:
    """Return `windows` as float32 samples of shape (n, channels, window)."""
    try:
        array = np.asarray(windows)
    except ValueError as error:
        raise InputError(f"In {source}, the windows differ in shape. Cut them to one length.") from error
    shaped = array[:, None] if array.ndim == 2 else array
    if array.dtype.kind not in "fiu" or shaped.ndim != 3 or shaped.shape[1] > min(shaped.shape[2], MAX_COLUMNS):
        raise InputError(
            f"In {source}, the windows are {array.dtype} of shape {array.shape}. "
            "They must be real numbers of shape (n, window) or (n, channels, window)."
        )
    return to_samples(shaped)


def _resolve_label_names(
    labels: NDArray[Any], classes: Sequence[str] | None, source: str
) -> tuple[list[str], Sequence[str]]:
    """Return each window's class name, and all classes in their default order."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"In {source}, the labels have shape {labels.shape}. Give one name or class index per window.")
    if labels.dtype.kind not in "fiub":
        names: list[str] = labels.astype(str).tolist()
        return names, classes or sorted(set(names))
    class_count = len(classes) if classes else MAX_CLASSES
    if (invalid_labels := labels[~np.isin(labels, np.arange(class_count))]).size:
        raise InputError(
            f"In {source}, the label {invalid_labels[0]} is not a class index from 0 to {class_count - 1}. "
            "Count classes from 0, or give names as labels."
        )
    indices = labels.astype(int)
    classes = classes or [str(index) for index in range(indices.max(initial=0) + 1)]
    return [classes[index] for index in indices], classes
