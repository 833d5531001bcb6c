"""Every operation that derives a recording preserves its auxiliary inputs."""

import numpy as np
import pytest

from edgediag.datasets.dataset import load_dataset
from edgediag.datasets.split import split_dataset
from edgediag.readers.reading import RecordingStream
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.modalities import Modality

WINDOW = 128
RATE = 8_000
MODALITIES = (Modality("vibration"), Modality("acoustic"))


def make_recording(rpm) -> Recording:
    """Return a recording whose source is also its shaft speed, so that a derived recording can be traced back."""
    vibration, acoustic = np.random.default_rng(rpm).standard_normal((2, 1, 1_000), np.float32)
    signals = {"vibration": vibration, "acoustic": acoustic}
    return Recording(signals, RATE, str(rpm), "healthy", auxiliary={"rpm": np.float32([rpm])})


def make_dataset(recording_count):
    return Dataset(tuple(make_recording(1_500 + index) for index in range(recording_count)), ("healthy",), RATE)


def assert_auxiliary_matches_source(recordings):
    assert recordings
    for recording in recordings:
        assert list(recording.auxiliary) == ["rpm"]
        np.testing.assert_array_equal(recording.auxiliary["rpm"], np.float32([int(recording.source)]), strict=True)


def test_auxiliary_is_empty_by_default():
    assert Recording({"vibration": np.zeros((1, 8), np.float32)}, None, "zeros").auxiliary == {}


def test_slicing_preserves_auxiliary():
    assert_auxiliary_matches_source([make_recording(1_500).slice_samples(100, 300)])


def test_resampling_preserves_auxiliary():
    dataset = load_dataset(make_dataset(2), MODALITIES, window=WINDOW, model_rate=RATE / 2)
    assert [recording.length for recording in dataset.recordings] == [500, 500]
    assert_auxiliary_matches_source(dataset.recordings)


def test_selecting_sensors_preserves_auxiliary():
    dataset = load_dataset(make_dataset(2), MODALITIES[1:], window=WINDOW)
    assert dataset.channels == {"acoustic": 1}
    assert_auxiliary_matches_source(dataset.recordings)


@pytest.mark.parametrize("by_time", [False, True])
def test_splitting_preserves_auxiliary(by_time):
    for subset in split_dataset(make_dataset(8), WINDOW, by_time=by_time):
        assert_auxiliary_matches_source(subset.recordings)


def test_reading_stream_preserves_auxiliary():
    recording = make_recording(1_500)
    blocks = iter([recording.slice_samples(0, 400).signals, recording.slice_samples(400, 1_000).signals])
    stream = RecordingStream(recording.source, RATE, blocks, auxiliary=recording.auxiliary)
    assert_auxiliary_matches_source([stream.read_all()])
