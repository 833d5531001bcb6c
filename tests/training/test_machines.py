"""Tests of `train` and `compress` on a label table that names its machines."""

import numpy as np
import pytest
import soundfile

import edgediag
from edgediag.compression.settings import Settings
from edgediag.storage.details import MachineSplit, read_details
from tests import tones
from tests.cli.runner import run_cli

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
QUICK_OPTIONS = ["--window", tones.WINDOW, "--modality", "vibration=0", "--width", 8, "--steps", 40, "--batch-size", 32]
WINDOW_COUNT = 24


def write_table(directory, rows):
    """Write a recording for each (label, machine, index of the tone) in `rows`, and return the label table's path."""
    rng, lines = np.random.default_rng(0), ["File,Label,Machine"]
    for index, (label, machine, tone) in enumerate(rows):
        samples = tones.synthesize_signal(tone, WINDOW_COUNT * tones.WINDOW, rng)
        soundfile.write(directory / f"{index}.wav", samples.T, tones.RATE, subtype="FLOAT")
        lines.append(f"{index}.wav,{label},{machine}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Two machines that share `healthy` and `inner`. Only `[b]B` has `outer`."""
    rows = [("healthy", "A", 1), ("inner", "A", 2), ("healthy", "[b]B", 1), ("inner", "[b]B", 2), ("outer", "[b]B", 3)]
    return write_table(tmp_path_factory.mktemp("machines"), rows)


def test_cross_validation_prints_each_machine_and_leaves_teacher_unchanged(table, tmp_path):
    outcome = run_cli("train", "--data", table, "--out", tmp_path / "crossed", *QUICK_OPTIONS, "--cross-validate")
    text = " ".join(outcome.stdout.split())
    assert "A held out 48 100.0%" in text
    assert "Machines held out whole: A." in text
    assert "No whole machine was held out for outer," in text
    assert "A 48 100.0% 100.0% [b]B 72 66.7% outer 0.0% all machines 120 80.0%" in text
    assert "The fold without [b]B could not learn outer" in text

    report = run_cli("train", "--data", table, "--out", tmp_path / "plain", *QUICK_OPTIONS, "--json").report
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "crossed").read_bytes()
    assert list(report["fit"]["vibration"]["machines"]) == ["[b]B"]
    assert report["machine_split"]["held_out"] == ["A"]
    assert report["cross_validation"] == {}


def test_cross_validation_runs_if_a_fold_has_one_class(tmp_path):
    table = write_table(tmp_path, [("healthy", "A", 1), ("inner", "B", 2)])
    options = {"window": tones.WINDOW, "modality": "vibration=0", "width": 8, "steps": 40, "batch_size": 32}
    result = edgediag.train(table, out=tmp_path / "t", cross_validate=True, progress=False, **options)
    assert result.unlearned_classes == {"A": ["healthy"], "B": ["inner"]}
    assert result.cross_validation["vibration"].accuracy == 0


def test_cross_validation_without_machines_is_refused_before_training(tmp_path):
    data = tones.write_dataset(tmp_path / "data", 0)
    outcome = run_cli("train", "--data", data, "--out", tmp_path / "t", *QUICK_OPTIONS, "--cross-validate")
    assert outcome.status == 2
    assert "--cross-validate scores each machine" in outcome.stderr
    assert not (tmp_path / "t").exists()


def test_compress_scores_whole_calibration_set_and_each_machine(tmp_path, monkeypatch):
    """The teacher is wrong on `inner` of machine C, which is fitted on because only it has `bar`."""
    monkeypatch.setattr(Settings, "effort_factor", 0.05)
    rows = [(name, machine, tone) for machine in "AB" for tone, name in enumerate(tones.CLASSES) if name != "bar"]
    table = write_table(tmp_path, [*rows, ("bar", "C", 0), ("inner", "C", 3)])
    bundle = edgediag.compress(
        tones.get_trained_teacher(),
        table,
        out=tmp_path / "edge",
        modes=["vibration+acoustic"],
        progress=False,
        **tones.SETTINGS,
    )
    details = read_details(bundle)
    mode = details.modes["vibration+acoustic"]
    assert details.machine_split in (MachineSplit([name], ["C"], ["bar"]) for name in "AB")
    assert {name: scores.teacher_accuracy for name, scores in mode.machines.items()} == {"A": 1, "B": 1, "C": 0.5}
    assert mode.calibration.teacher_accuracy == 7 / 8
    evaluated = run_cli("evaluate", bundle.path, "--data", table, "--json").report["modes"]["vibration+acoustic"]
    assert mode.calibration.accuracy == pytest.approx(evaluated["accuracy"], abs=0.01)
