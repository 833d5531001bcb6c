"""The calibration set that all sites share: its windows, and a fingerprint to verify that all copies are equal."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import structs

from edgediag.datasets.dataset import DatasetSource, load_optionally_labelled_dataset, resample_dataset
from edgediag.datasets.ready import Windows
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.model import ModelSpec
from edgediag.spec.recorded import merge_modalities
from edgediag.storage.checksum import compute_checksum
from edgediag.training.data import build_sensors

CalibrationSource = DatasetSource | Windows
_TARGET_WINDOW_COUNT = 2048  # long recordings are subsampled to about this many windows in total
MAX_RECORDINGS = 50_000


def hash_recording(recording: Recording, sensors: Iterable[str]) -> bytes:
    """Return the SHA-256 of the names, shapes and samples of `sensors` in `recording`."""
    digest = hashlib.sha256()
    for name in sorted(sensors):
        digest.update(f"{name}{recording.signals[name].shape}".encode())
        digest.update(np.ascontiguousarray(recording.signals[name], "<f4").data)
    return digest.digest()


def combine_fingerprints(fingerprints: Iterable[bytes]) -> str:
    """Return one fingerprint for a set of recordings. It does not depend on their names, labels or order."""
    return compute_checksum(sorted(fingerprints))


def cut_evenly_spaced_windows(recordings: Sequence[Recording], window: int, max_count: int) -> list[list[Recording]]:
    """Return a list of evenly spaced windows per recording: about `max_count` in total, and at least one each.

    Each window includes up to half a window of context on either side.
    """
    windows_by_recording = []
    for recording in recordings:
        count = min(recording.length // window, max(max_count // len(recordings), 1))
        centers = ((2 * index + 1) * recording.length // (2 * count) for index in range(count))
        extents = ((center, min(window, center, recording.length - center)) for center in centers)
        windows_by_recording.append(
            [recording.slice_samples(center - radius, center + radius + window % 2) for center, radius in extents]
        )
    return windows_by_recording


@dataclass(frozen=True)
class Calibration:
    """A loaded calibration set, with the `window` length and sample `rate` at which its windows are cut."""

    dataset: Dataset  # not resampled, since resampling rounds differently on different processors
    labelled: bool
    window: int
    rate: float | None

    def __post_init__(self) -> None:
        if len(self.dataset.recordings) > MAX_RECORDINGS:
            raise InputError(
                f"The calibration set has {len(self.dataset.recordings):,} recordings, expected at most "
                f"{MAX_RECORDINGS:,}. Use a subset."
            )

    @cached_property
    def _windows_by_recording(self) -> list[list[Recording]]:
        recordings = resample_dataset(self.dataset, None, self.rate).recordings
        if short_recording := next((recording for recording in recordings if recording.length < self.window), None):
            raise InputError(
                f"{short_recording.source} is shorter than a window of {self.window:,} samples. Remove it."
            )
        return cut_evenly_spaced_windows(recordings, self.window, _TARGET_WINDOW_COUNT)

    @cached_property
    def windows(self) -> list[Recording]:
        return [window for windows in self._windows_by_recording for window in windows]

    def compute_fingerprint_and_order(self, sensors: Iterable[str]) -> tuple[str, list[int]]:
        """Return the fingerprint of the samples of `sensors`, and the indices of `windows` in canonical order.

        The order depends only on those samples, so all parties with the same sensors agree on it.
        """
        fingerprints = [hash_recording(recording, list(sensors)) for recording in self.dataset.recordings]
        starts = np.cumsum([0, *map(len, self._windows_by_recording)]).tolist()
        order = sorted(range(len(fingerprints)), key=fingerprints.__getitem__)
        window_order = [
            window_index
            for recording_index in order
            for window_index in range(starts[recording_index], starts[recording_index + 1])
        ]
        return combine_fingerprints(fingerprints), window_order


def load_calibration(
    source: CalibrationSource, spec: ModelSpec, columns: Sequence[str], sample_rate: float | None, use_labels: bool
) -> tuple[ModelSpec, Calibration]:
    """Load the sensors of `spec` from `source`, and return the spec with the columns used, and the calibration set.

    Each NAME=COLUMNS entry of `columns` overrides the columns that `spec` records for that sensor.
    """
    modalities = parse_modalities(merge_modalities(spec, columns))
    dataset, labelled = load_optionally_labelled_dataset(source, modalities, sample_rate, spec.sample_rate, use_labels)
    spec.check_channels(dataset.channels)
    calibration = Calibration(dataset, labelled, spec.window, spec.sample_rate)
    return structs.replace(spec, sensors=build_sensors(dataset, modalities)), calibration
