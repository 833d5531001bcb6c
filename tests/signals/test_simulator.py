from collections import Counter

import numpy as np
import pytest

from edgediag.datasets.dataset import load_dataset
from edgediag.signals.simulator import CLASSES, MODALITIES, RARE_CLASS, RATE, simulate, write_wav_folders
from edgediag.signals.windows import make_sliding_windows


def test_simulation_is_deterministic_and_round_trips_through_wav(tmp_path):
    write_wav_folders(simulate(1, 8), tmp_path)
    loaded = load_dataset(tmp_path, MODALITIES, window=2_048)
    assert (loaded.classes, loaded.rate) == (CLASSES, RATE)
    seconds = Counter()
    for actual, expected in zip(loaded.recordings, simulate(1, 8).recordings, strict=True):
        np.testing.assert_allclose(actual.signals["acoustic"], expected.signals["acoustic"], atol=1e-4)
        np.testing.assert_allclose(actual.signals["vibration"], expected.signals["vibration"], atol=1e-4)
        seconds[actual.label] += actual.length / RATE
    assert seconds[RARE_CLASS] == pytest.approx(seconds["healthy"] / 5)


@pytest.mark.parametrize(
    ("sensor", "label", "order"), [("vibration", "outer_race", 3.585), ("acoustic", "inner_race", 5.415)]
)
def test_bearing_faults_show_in_the_envelope_at_their_defect_frequency(sensor, label, order):
    recording = next(recording for recording in simulate(0, 4, 1).recordings if recording.label == label)
    frequencies = np.fft.rfftfreq(recording.length, 1 / RATE)
    shaft_hz = frequencies[np.argmax(np.abs(np.fft.rfft(recording.signals["vibration"][0])) * (frequencies < 60))]
    ringing = np.fft.irfft(np.fft.rfft(recording.signals[sensor][0]) * (np.abs(frequencies - 3_000) < 1_000))
    assert frequencies[np.argmax(np.abs(np.fft.rfft(ringing**2)) * (frequencies > 60))] == pytest.approx(
        order * shaft_hz, rel=0.01
    )


@pytest.mark.parametrize("sensor", ["vibration", "acoustic"])
def test_classes_are_separable_from_one_window_of_either_sensor(sensor):
    def compute_band_levels(seed):
        recordings = simulate(seed, 8).recordings
        windows_by_recording = [
            make_sliding_windows(recording.signals[sensor], 2_048, 1_024)[:, 0] for recording in recordings
        ]
        windows = np.concatenate(windows_by_recording)
        power = np.abs(np.fft.rfft(windows / windows.std(1, keepdims=True))) ** 2
        bands = np.log(np.add.reduceat(power, np.geomspace(6, 900, 16).astype(int), axis=1))
        labels = np.repeat(
            [CLASSES.index(recording.label) for recording in recordings], list(map(len, windows_by_recording))
        )
        return np.column_stack([bands, np.ones(len(bands))]), labels

    (train, train_labels), (test, test_labels) = compute_band_levels(0), compute_band_levels(1)
    weights = np.linalg.lstsq(train, np.eye(len(CLASSES))[train_labels], rcond=None)[0]
    assert np.mean((test @ weights).argmax(1) == test_labels) > 0.8
