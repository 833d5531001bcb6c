"""Reading a baseline's recordings, and holding a part of them out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from edgediag.datasets.dataset import load_files
from edgediag.datasets.split import sort_recordings
from edgediag.evaluation.guards import HEALTHY_NAMES
from edgediag.runtime.sources import list_files
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import Modality

HEALTHY = "healthy"
MIN_WINDOWS = 32
_HELD_OUT_PERIOD = 4
_MIN_SEGMENT_WINDOWS = 8  # windows, where a recording is cut into more than four segments
_MAX_SEGMENTS = 32  # per recording


def load_healthy(paths: Sequence[Path], modalities: Sequence[Modality], window: int, rate: float | None) -> Dataset:
    if not paths:
        raise InputError("No recordings are given. Give files or folders with recordings of the healthy machine.")
    for directory in filter(Path.is_dir, paths):
        _reject_class_directories(directory)
    _reject_sibling_classes([file for path in paths for file in list_files(path)])
    files = {file.resolve(): file for path in paths for file in list_files(path)}
    dataset = sort_recordings(load_files(list(files.values()), HEALTHY, modalities, window, rate))
    require_min_windows(dataset, window)
    return dataset


def count_windows(dataset: Dataset, window: int) -> int:
    return sum(recording.length // window for recording in dataset.recordings)


def require_min_windows(dataset: Dataset, window: int, condition: str = "") -> None:
    """Raise InputError if `dataset` has too few windows for a baseline. The message starts with `condition`."""
    if count_windows(dataset, window) < MIN_WINDOWS:
        duration = f"at least {MIN_WINDOWS * window / dataset.rate:.3g} s" if dataset.rate else "longer"
        raise InputError(
            f"{condition or 'The'} recordings hold fewer than {MIN_WINDOWS} windows of {window:,} samples, "
            f"which is too little to tell how they vary. Record for {duration}, "
            f"or give a smaller {format_setting('window')}."
        )


def split_held_out(dataset: Dataset, window: int) -> tuple[Dataset, Dataset]:
    """Return (fit, held out). Every fourth segment is held out, so a condition late in a recording is fitted too."""
    segments = []
    for recording in dataset.recordings:
        windows = recording.length // window
        count = _HELD_OUT_PERIOD * max(min(windows // _MIN_SEGMENT_WINDOWS, _MAX_SEGMENTS) // _HELD_OUT_PERIOD, 1)
        edges = np.linspace(0, recording.length, 1 + (count if windows >= count else 1)).astype(int)
        segments += [recording.slice_samples(start, stop) for start, stop in pairwise(edges.tolist())]
    held_out = segments[_HELD_OUT_PERIOD - 1 :: _HELD_OUT_PERIOD]
    del segments[_HELD_OUT_PERIOD - 1 :: _HELD_OUT_PERIOD]
    return replace(dataset, recordings=tuple(segments)), replace(dataset, recordings=tuple(held_out))


def _reject_class_directories(directory: Path) -> None:
    """Raise InputError if `directory` has a subdirectory per class: its faults would be learned as healthy."""
    subdirectories = {file.parent for file in list_files(directory)} - {directory}
    ancestors = {path for subdirectory in subdirectories for path in (subdirectory, *subdirectory.parents)} - set(
        directory.parents
    )
    healthy = sorted(path for path in ancestors if path.name.casefold() in HEALTHY_NAMES)
    if healthy and not all(any(map(subdirectory.is_relative_to, healthy)) for subdirectory in subdirectories):
        raise InputError(
            f"{directory} seems to hold a folder per class, and a baseline takes all that it is given for healthy. "
            f"Give {healthy[0]}. If the others are healthy too, move them into it."
        )


def _reject_sibling_classes(files: Sequence[Path]) -> None:
    """Raise InputError if `files` come from a healthy class's directory and from another directory beside it.

    A shell expands `train/*` and `train/*/*.wav` to such lists. A name such as `healthy_warm` is not another class.
    """
    directories = {file.absolute().parent for file in files}
    for healthy in sorted(directory for directory in directories if directory.name.casefold() in HEALTHY_NAMES):
        siblings = (directory for directory in directories if directory.parent == healthy.parent)
        if others := sorted(
            directory.name for directory in siblings if not directory.name.casefold().startswith(HEALTHY_NAMES)
        ):
            raise InputError(
                f"{healthy.parent} seems to hold a folder per class, "
                "and a baseline takes all that it is given for healthy, "
                f"also {', '.join(others)}. Give {healthy}. If the others are healthy too, move them into it."
            )
