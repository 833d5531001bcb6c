"""NumPy files. Object arrays are refused, since loading them would unpickle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.readers.columns import Column
from edgediag.readers.formats import check_archive_size, check_column_count
from edgediag.readers.formats.variables import MIN_SIGNAL_LENGTH, extract_variable_columns
from edgediag.signals.samples import to_samples


def load_archive(path: Path) -> dict[str, NDArray[Any]]:
    check_archive_size(path)
    with np.load(path, allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in archive.files}


def read(path: Path) -> list[Column]:
    if path.suffix.lower() == ".npy":
        columns = extract_variable_columns({"": np.load(path, mmap_mode="r", allow_pickle=False)}, path)
    else:
        columns = _extract_archive_columns(load_archive(path), path)
    return [
        replace(column, values=to_samples(column.values[:])) if column.values[:0].dtype.kind in "iu" else column
        for column in columns
    ]


def _extract_archive_columns(arrays: dict[str, NDArray[Any]], path: Path) -> list[Column]:
    """Return the columns of an .npz file.

    Ready windows, identified by the array's name or by a label array, are concatenated with a break after each.
    """
    arrays = {"sample_rate" if name == "rate" else name: array for name, array in arrays.items()}
    label_counts = {
        len(array) for name, array in arrays.items() if name.casefold() in ("labels", "y") and array.ndim == 1
    }
    windows = {
        name: array.reshape(len(array), -1, array.shape[-1])
        for name, array in arrays.items()
        if array.ndim in (2, 3) and array.size and (name.casefold() == "windows" or _has_labels(array, label_counts))
    }
    if not windows:
        return extract_variable_columns(arrays, path)
    scalars = {name: array for name, array in arrays.items() if array.size == 1}
    columns = []
    for name, array in windows.items():
        window_count, channel_count, length = array.shape
        check_column_count(path, channel_count)
        joined = extract_variable_columns(scalars | {name: array.transpose(0, 2, 1).reshape(-1, channel_count)}, path)
        columns += [replace(column, breaks=tuple(range(length, window_count * length, length))) for column in joined]
    return columns


def _has_labels(array: NDArray[Any], label_counts: set[int]) -> bool:
    """Return whether `array` has one window per label. A row shorter than `MIN_SIGNAL_LENGTH` is a single sample."""
    return len(array) in label_counts and array.shape[-1] >= MIN_SIGNAL_LENGTH
