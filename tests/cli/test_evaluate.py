import shutil

import pytest

from tests.cli.runner import make_frames, run_cli, write_dataset, write_wav
from tests.tiny_bundle import CLASSES, WINDOW, write_tiny_bundle


@pytest.fixture
def bundle(tmp_path):
    return write_tiny_bundle(tmp_path / "edge").path


def test_each_mode_is_scored_on_only_its_sensors(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", CLASSES[:2])
    misleading = make_frames(*["bearing"] * 3)
    misleading[:, 1] = make_frames(*["healthy"] * 3)[:, 1]
    write_wav(data / "bearing" / "run.wav", misleading)
    modes = run_cli("evaluate", bundle, "--data", data, "--json").report["modes"]
    assert [modes[mode]["accuracy"] for mode in ("vibration", "acoustic")] == [1, 0.5]
    assert modes["acoustic"]["recall"] == {"healthy": 1, "bearing": 0, "rotor": None}
    assert modes["acoustic"]["confusion"] == [[5, 0, 0], [5, 0, 0], [0, 0, 0]]
    assert modes["acoustic"]["teacher"]["macro_f1"] == pytest.approx(1 / 3)
    text = run_cli("evaluate", bundle, "--data", data).stdout
    assert ["bearing", "healthy", "5"] in [line.split() for line in text.splitlines()]
    assert max(map(len, text.splitlines())) <= 80


def test_evaluate_runs_without_teacher_files_and_one_sensor(bundle, tmp_path):
    shutil.rmtree(bundle / "teacher")
    arguments = ("--data", write_dataset(tmp_path / "data"), "--modality", "acoustic=1", "--hop", WINDOW)
    modes = run_cli("evaluate", bundle, *arguments, "--json").report["modes"]
    assert [(name, mode["windows"], mode["teacher"]) for name, mode in modes.items()] == [("acoustic", 9, None)]
    assert "100.0%" in run_cli("evaluate", bundle, *arguments).stdout


def test_mismatched_units_channels_and_classes_are_reported(bundle, tmp_path):
    data = write_dataset(tmp_path / "data")
    assert "other units" in run_cli("evaluate", bundle, "--data", data, "--scale", 1000).stderr
    assert "the bundle takes" in run_cli("evaluate", bundle, "--data", data, "--modality", "vibration=0,1").stderr
    (data / "rotor").rename(data / "stator")
    outcome = run_cli("evaluate", bundle, "--data", data)
    assert outcome.status == 2
    assert "stator" in outcome.stderr


def test_condition_column_gives_scores_per_condition(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", CLASSES[:2])
    write_wav(data / "fast.wav", make_frames(*["healthy"] * 3))
    rows = ["healthy/run.wav;healthy;900 rpm", "bearing/run.wav;bearing;900 RPM", "fast.wav;bearing;[b]1200 rpm"]
    (table := data / "labels.csv").write_text("\n".join(["File;Label;Condition", *rows]))
    mode = run_cli("evaluate", bundle, "--data", table, "--json").report["modes"]["vibration"]
    for scores in (mode, mode["teacher"]):
        actual = [
            (name, condition["windows"], condition["accuracy"]) for name, condition in scores["conditions"].items()
        ]
        assert actual == [("900 rpm", 10, 1), ("[b]1200 rpm", 5, 0)]
    lines = [" ".join(line.split()) for line in run_cli("evaluate", bundle, "--data", table).stdout.splitlines()]
    assert "[b]1200 rpm 5 0.0% 0.0% bearing 0.0%" in lines


def test_machine_column_gives_scores_per_machine(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", CLASSES[:2])
    write_wav(data / "other.wav", make_frames(*["healthy"] * 3))
    rows = ["healthy/run.wav,healthy,Pump 1", "bearing/run.wav,bearing,pump 1", "other.wav,bearing,[b]Pump 2"]
    (table := data / "labels.csv").write_text("\n".join(["file,label,MACHINE", *rows]))
    mode = run_cli("evaluate", bundle, "--data", table, "--json").report["modes"]["vibration"]
    for scores in (mode, mode["teacher"]):
        accuracies = {name: machine["accuracy"] for name, machine in scores["machines"].items()}
        assert accuracies == {"Pump 1": 1, "[b]Pump 2": 0}
    lines = [" ".join(line.split()) for line in run_cli("evaluate", bundle, "--data", table).stdout.splitlines()]
    assert "[b]Pump 2 5 0.0% 0.0% bearing 0.0%" in lines
