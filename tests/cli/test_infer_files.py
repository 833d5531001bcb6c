"""Which columns, which rate and which files `infer` reads."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from edgediag.datasets.calibration import calibrate_sensor
from edgediag.datasets.dataset import load_dataset
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.spec.modalities import parse_modalities
from edgediag.storage.bundle import write_bundle
from tests.cli.runner import make_frames, run_cli, write_wav
from tests.tiny_bundle import RATE, VIBRATION, WINDOW, make_tiny_bundle_parts, write_tiny_bundle

ROTOR_FRAMES = make_frames("rotor", "rotor")
VIBRATION_SAMPLES, ACOUSTIC_SAMPLES = ROTOR_FRAMES.T
HEALTHY_SAMPLES = make_frames("healthy", "healthy")[:, 0]


def write_csv(path, columns, rate=RATE):
    path.parent.mkdir(exist_ok=True)
    table = np.column_stack([np.arange(len(VIBRATION_SAMPLES)) / rate, *columns.values()])
    np.savetxt(path, table, delimiter=",", header=",".join(["time", *columns]), comments="")
    return path


def write_calibrated_bundle(directory):
    """Write a bundle whose sensors are calibrated on the files in `directory`, and return its path."""
    manifest, files = make_tiny_bundle_parts()
    modalities = parse_modalities(["vibration=0", "acoustic=1"])
    dataset = load_dataset(directory, modalities, window=WINDOW, model_rate=RATE)
    sensors = tuple(calibrate_sensor(modality, dataset, WINDOW) for modality in modalities)
    return write_bundle(directory.parent / "edge", msgspec.structs.replace(manifest, sensors=sensors), files).path


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A bundle that records no column names or counts, as in format 1."""
    return write_tiny_bundle(tmp_path_factory.mktemp("files") / "edge").path


@pytest.fixture(scope="module")
def named_bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("named") / "data"
    directory.mkdir()
    write_csv(directory / "rotor/a.csv", {"DE": VIBRATION_SAMPLES, "Room": ACOUSTIC_SAMPLES, "FE": HEALTHY_SAMPLES})
    return write_calibrated_bundle(directory)


@pytest.mark.parametrize(
    ("columns", "expected_columns"),
    [
        (
            {
                "Speed_RPM": 900 + np.arange(len(VIBRATION_SAMPLES)) / 1000,
                "vib": VIBRATION_SAMPLES,
                "mic": ACOUSTIC_SAMPLES,
            },
            ["vib", "mic"],
        ),
        (
            {"Microphone (V)": ACOUSTIC_SAMPLES, "Accelerometer (g)": VIBRATION_SAMPLES},
            ["Accelerometer (g)", "Microphone (V)"],
        ),
        ({"ch1": VIBRATION_SAMPLES, "ch2": ACOUSTIC_SAMPLES}, ["ch1", "ch2"]),
    ],
)
def test_columns_are_selected_by_header_and_reported(bundle, tmp_path, columns, expected_columns):
    file = write_csv(tmp_path / "a.csv", columns)
    [result] = run_cli("infer", bundle, file, "--json").lines
    assert (result["label"], result["sample_rate"]) == ("rotor", RATE)
    assert result["columns"] == {"vibration": expected_columns[:1], "acoustic": expected_columns[1:]}
    description = "vibration={}; acoustic={}".format(*expected_columns)
    assert f"({RATE} Hz; {description})" in run_cli("infer", bundle, file).stdout
    assert f"({RATE} Hz; {description})" in run_cli("infer", bundle, file, "--per-window").stderr
    assert next(csv.DictReader(io.StringIO(run_cli("infer", bundle, file, "--csv").stdout)))["columns"] == description


def test_columns_are_matched_by_calibration_names_or_count(named_bundle, tmp_path):
    shuffled = write_csv(
        tmp_path / "a.csv",
        {"FE": HEALTHY_SAMPLES, "ROOM (V)": ACOUSTIC_SAMPLES, "spare": HEALTHY_SAMPLES, "de": VIBRATION_SAMPLES},
    )
    same_count = write_wav(tmp_path / "b.wav", np.column_stack([VIBRATION_SAMPLES, ACOUSTIC_SAMPLES, HEALTHY_SAMPLES]))
    results = run_cli("infer", named_bundle, shuffled, same_count, "--json").lines
    assert [(result["label"], result["columns"]["vibration"]) for result in results] == [
        ("rotor", ["de"]),
        ("rotor", [0]),
    ]
    renamed = write_csv(tmp_path / "c.csv", {"NDE": HEALTHY_SAMPLES, "Room": ACOUSTIC_SAMPLES, "FE": HEALTHY_SAMPLES})
    for file in (renamed, write_wav(tmp_path / "d.wav", ROTOR_FRAMES)):
        outcome = run_cli("infer", named_bundle, file)
        assert (outcome.status, outcome.stdout) == (2, "")
        assert "--modality vibration=" in outcome.stderr


def test_extra_channels_require_modality_option(bundle, tmp_path):
    file = write_wav(
        tmp_path / "four.wav", np.column_stack([HEALTHY_SAMPLES, HEALTHY_SAMPLES, VIBRATION_SAMPLES, ACOUSTIC_SAMPLES])
    )
    outcome = run_cli("infer", bundle, file)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "--modality" in outcome.stderr
    with_modality = run_cli("infer", bundle, file, "--modality", "vibration=2", "--modality", "acoustic=3", "--json")
    assert with_modality.lines[0]["label"] == "rotor"


def test_mono_file_needs_no_option_for_single_channel_bundle(tmp_path):
    bundle = write_tiny_bundle(tmp_path / "edge", sensors=[msgspec.structs.replace(VIBRATION, columns=("2",))]).path
    assert (
        run_cli("infer", bundle, write_wav(tmp_path / "mono.wav", VIBRATION_SAMPLES), "--json").lines[0]["label"]
        == "rotor"
    )


def test_file_without_sample_rate_requires_option(bundle, tmp_path):
    np.save(tmp_path / "a.npy", make_frames("rotor", "rotor", rate=2 * RATE))
    outcome = run_cli("infer", bundle, tmp_path / "a.npy")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "--sample-rate" in outcome.stderr
    [result] = run_cli("infer", bundle, tmp_path / "a.npy", "--sample-rate", 2 * RATE, "--json").lines
    assert (result["label"], result["sample_rate"]) == ("rotor", 2 * RATE)


def test_low_sample_rate_is_rejected_unless_calibrated_at_it(bundle, tmp_path):
    file = write_wav(tmp_path / "data/rotor/slow.wav", ROTOR_FRAMES, RATE // 4)
    for arguments in (("infer", bundle, file), ("evaluate", bundle, "--data", tmp_path / "data")):
        outcome = run_cli(*arguments)
        assert (outcome.status, outcome.stdout) == (2, "")
        assert f"sampled at {RATE // 4} Hz" in outcome.stderr
    assert run_cli("infer", write_calibrated_bundle(tmp_path / "data"), file).status == 0


def test_directory_scan_follows_symlinks_and_reports_broken_ones(bundle, tmp_path):
    write_wav(tmp_path / "elsewhere/linked.aiff", ROTOR_FRAMES)
    write_wav(tmp_path / "takes/a.wav", ROTOR_FRAMES).rename(tmp_path / "takes/a.rec")
    (tmp_path / "takes/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "takes/loop").symlink_to(tmp_path / "takes")
    (tmp_path / "takes/gone").symlink_to(tmp_path / "nowhere")
    outcome = run_cli("infer", bundle, tmp_path / "takes", "--json")
    assert [Path(result["recording"]).name for result in outcome.lines] == ["a.rec", "linked.aiff"]
    assert outcome.status == 2
    assert "gone" in outcome.stderr


def test_unlistable_subdirectory_is_reported(bundle, tmp_path, monkeypatch):
    def iter_directory(directory, original=Path.iterdir):  # patched, since file permissions do not apply to root
        if directory.name == "locked":
            raise PermissionError(13, "Permission denied")
        return original(directory)

    write_wav(tmp_path / "locked/a.wav", ROTOR_FRAMES)
    monkeypatch.setattr(Path, "iterdir", iter_directory)
    outcome = run_cli("infer", bundle, tmp_path)
    assert outcome.status == 2
    assert "locked cannot be listed" in outcome.stderr


@pytest.mark.parametrize("options", [[], ["--per-window"]])
def test_infer_fails_when_no_input_has_signal(bundle, tmp_path, options):
    silent, live = write_wav(tmp_path / "silent.wav", 0 * ROTOR_FRAMES), write_wav(tmp_path / "live.wav", ROTOR_FRAMES)
    outcome = run_cli("infer", bundle, silent, *options)
    assert outcome.status == 2
    assert "Nothing could be diagnosed" in outcome.stderr
    assert run_cli("infer", bundle, silent, live, *options).status == 0
    assert run_cli("infer", bundle, "-", *options).status == 2


def test_memory_error_is_not_reported_as_damaged_file(bundle, tmp_path, monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    monkeypatch.setattr("edgediag.readers.formats.text.read", raise_memory_error)
    outcome = run_cli("infer", bundle, write_csv(tmp_path / "a.csv", {"vib": VIBRATION_SAMPLES}))
    assert outcome.status == 1
    assert "Out of memory" in outcome.stderr
    assert "damaged" not in outcome.stderr


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_full_disk_on_stdout_prints_one_error_line(bundle, tmp_path):
    program = "from edgediag.cli.app import main; main()"
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-c", program, "infer", bundle, write_wav(tmp_path / "a.wav", ROTOR_FRAMES)]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True, check=False)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "No space left" in process.stderr


@pytest.mark.parametrize("scale", [1, 2**-15])
def test_integer_arrays_are_scaled_like_wav_samples(bundle, scale):
    counts, diagnoser = (VIBRATION_SAMPLES * 32768).astype(np.int16), Diagnoser(bundle, scale=scale)
    encodings = (counts / 32768, counts, counts.astype(np.int32) << 16)
    window_results = [diagnoser.predict(vibration=samples[:WINDOW]) for samples in encodings]
    recording_results = [diagnoser.diagnose(vibration=samples) for samples in encodings]
    for results in (window_results, recording_results):
        assert len({(result.label, round(result.confidence or 0, 4), result.notes) for result in results}) == 1
    assert (window_results[0].label == "rotor") == (scale == 1)
