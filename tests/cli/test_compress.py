import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from edgediag.compression import job
from edgediag.compression.search_space import SEARCH_SPACE
from edgediag.compression.settings import Settings
from edgediag.report.page import write_report
from edgediag.storage.bundle import open_bundle
from tests import tones
from tests.cli.runner import run_cli

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
TEACHER_OPTIONS = ["--window", tones.WINDOW, "--normalize", "zscore", "--modality=vibration=0", "--modality=acoustic=1"]


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    torch.save(tones.get_trained_teacher().state_dict(), directory / "tones.pth")
    tones.write_dataset(directory / "calibration", seed=0)
    tones.write_dataset(directory / "test", seed=1)
    (directory / "job.toml").write_text(
        f"Model = '{tones.SOURCE}'\ncalibration = 'calibration'\nout = 'bundle'\nwindow = {tones.WINDOW}\nseed = 5\n"
        "normalize = 'zscore'\nmax-recall-drop = 3\nrare = ['bar']\n[modality]\nvibration = 0\nacoustic = [1]\n"
    )
    return directory


@pytest.fixture(scope="module")
def compress_outcome(project_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "effort_factor", 0.05)
        options = "--config", project_directory / "job.toml", "--seed", 1, "--json"
        return run_cli("compress", project_directory / "tones.pth", *options)


def test_command_line_overrides_config_file(compress_outcome, project_directory):
    assert compress_outcome.status == 0, compress_outcome.stderr
    report = compress_outcome.report
    assert report["bundle"] == str(project_directory / "bundle")
    assert report["seed"] == 1
    assert report["modes"]["vibration"]["files"][-1]["evidence"]["guards"][1]["allowed_drop"] == 0.03
    assert report["modes"]["vibration"]["latency_ms"]["p50"] > 0
    assert "Rare: bar. Healthy: healthy." in compress_outcome.stderr


def test_compress_writes_same_page_as_report_command(compress_outcome, project_directory):
    page = project_directory / "bundle" / "report.html"
    assert compress_outcome.report["report"] == str(page)
    assert f"Report: {page}" in run_cli("inspect", page.parent).stdout
    assert run_cli("report", page.parent, "--out", project_directory / "again.html").status == 0
    assert page.read_bytes() == (project_directory / "again.html").read_bytes()


def test_existing_bundle_requires_force(compress_outcome, project_directory):
    outcome = run_cli("compress", project_directory / "tones.pth", "--config", project_directory / "job.toml")
    assert outcome.status == 2
    assert "--force" in outcome.stderr


def test_bundle_summary_shows_guard_margins(compress_outcome, project_directory):
    text = " ".join(run_cli("inspect", project_directory / "bundle").stdout.split())
    assert "bar recall (rare) 100.0% 100.0% 3.0 +3.0" in text
    assert "passed on thin evidence" in text
    assert "may have been trained on" in text


def test_device_commands_run_without_torch(compress_outcome, project_directory):
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnxscript', 'safetensors']))"
    program = [sys.executable, "-c", f"{block_imports}; from edgediag.cli.app import main; main()"]
    for arguments, expected in [
        (["infer", project_directory / "bundle", project_directory / "test/bar/take.wav", "--json"], '"label": "bar"'),
        (["evaluate", project_directory / "bundle", "--data", project_directory / "test"], "macro-F1"),
        (["profile", project_directory / "bundle", "--runs", "5"], "latency p99"),
        (["report", project_directory / "bundle", "--out", project_directory / "device.html"], "Report: "),
        (
            ["compress", project_directory / "tones.pth", "--config", project_directory / "job.toml"],
            "pip install './device[compress]'",
        ),
    ]:
        result = subprocess.run([*program, *arguments], capture_output=True, text=True)
        assert expected in result.stdout + result.stderr
        assert result.returncode == 2 * (arguments[0] == "compress")


def test_inspect_needs_no_recordings(project_directory):
    report = run_cli(
        "inspect", project_directory / "tones.pth", "--model", tones.SOURCE, *TEACHER_OPTIONS, "--json"
    ).report
    assert report["prunable_fraction"] == 1
    assert report["macs"] == 2 * (29 * 40 * 16 + 27 * 40 * 120) + 320
    assert [(layer["name"], layer["width"]) for layer in report["layers"]][-2:] == [("acoustic.2", 40), ("fc", 4)]
    assert (
        "fc is locked: the class outputs"
        in run_cli("inspect", project_directory / "tones.pth", "--config", project_directory / "job.toml").stdout
    )


def test_checkpoint_and_onnx_file_score_same_as_bundled_teacher(compress_outcome, project_directory):
    example = tuple(torch.zeros(1, 1, tones.WINDOW) for _ in range(2))
    torch.onnx.export(
        tones.get_trained_teacher(), example, project_directory / "mine.onnx", external_data=False, verbose=False
    )
    data = ["--data", project_directory / "test", "--json"]
    expected = run_cli("evaluate", project_directory / "bundle", *data).report["modes"]
    for model in (["--model", tones.SOURCE, project_directory / "tones.pth"], [project_directory / "mine.onnx"]):
        modes = run_cli("evaluate", *model, *TEACHER_OPTIONS, *data).report["modes"]
        assert {name: mode["confusion"] for name, mode in modes.items()} == {
            name: mode["teacher"]["confusion"] for name, mode in expected.items()
        }


@pytest.mark.parametrize("is_bundle", [True, False])
def test_evaluate_counts_false_alarms_of_class_in_healthy_option(
    is_bundle, compress_outcome, project_directory, tmp_path
):
    shutil.copytree(project_directory / "test", tmp_path / "test")
    shutil.copy(project_directory / "test/outer/take.wav", tmp_path / "test/inner/take.wav")
    model = (
        [project_directory / "bundle"]
        if is_bundle
        else ["--model", tones.SOURCE, project_directory / "tones.pth", *TEACHER_OPTIONS]
    )
    modes = run_cli("evaluate", *model, "--data", tmp_path / "test", "--healthy", "INNER", "--json").report["modes"]
    assert modes["vibration+acoustic"]["false_alarms"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--calibration is needed"),
        (["--config", "absent.toml"], "Cannot read absent.toml"),
        (["--calibration", "c", "--out", "o"], "--model FILE.py:NAME"),
    ],
)
def test_missing_input_is_reported(arguments, message, project_directory):
    outcome = run_cli("compress", project_directory / "tones.pth", *arguments)
    assert outcome.status == 2
    assert message in outcome.stderr


def test_config_file_cannot_set_trust(project_directory, tmp_path):
    (tmp_path / "job.toml").write_text("trust = true")
    outcome = run_cli("inspect", project_directory / "tones.pth", "--config", tmp_path / "job.toml")
    assert outcome.status == 2
    assert "'trust'" in outcome.stderr


def test_unmet_budget_exits_with_status_3(project_directory, tmp_path):
    arguments = ["--config", project_directory / "job.toml", "--out", tmp_path / "bundle", "--max-params", 10]
    outcome = run_cli("compress", project_directory / "tones.pth", *arguments)
    assert outcome.status == 3
    assert "The nearest has" in outcome.stderr


def test_demo_runs_every_stage_and_keeps_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "effort_factor", 0.05)
    monkeypatch.setattr("edgediag.training.settings.TrainSettings.effort_factor", 0.15)
    monkeypatch.setattr("edgediag.compression.recipes.SEARCH_SPACE", SEARCH_SPACE[:3])
    monkeypatch.setattr(job, "compress", partial(job.compress, modes=["vibration+acoustic", "vibration"]))
    outcome = run_cli("demo", "--out", tmp_path / "demo")
    assert outcome.status == 0, outcome.stderr
    assert all(phrase in outcome.stdout for phrase in ("is simulated", "Verdict: passed", "latency p99"))
    assert "\nbroken_rotor_bar " in outcome.stdout.split("edgediag infer")[1]
    assert "unfamiliar" in outcome.stdout.split("cables swapped")[1]
    assert "other order" in " ".join(outcome.stderr.split() + outcome.stdout.split())
    assert f"Report: {tmp_path / 'demo' / 'bundle' / 'report.html'}" in outcome.stdout
    assert run_cli("demo", "--out", tmp_path / "demo").status == 2


def test_demo_without_out_prints_no_temporary_paths(tmp_path, monkeypatch):
    bundle = open_bundle(shutil.copytree(Path(__file__).parents[1] / "stored" / "bundle-1-details", tmp_path / "edge"))
    write_report(bundle)
    monkeypatch.setattr("edgediag.training.job.train", lambda *_, **__: bundle)
    monkeypatch.setattr("edgediag.importers.network.load_teacher", lambda _: None)
    monkeypatch.setattr("edgediag.compression.job.compress", lambda *_, **__: bundle)
    for stage in ("profile", "infer"):
        monkeypatch.setattr(f"edgediag.cli.demo.{stage}", lambda *_, **__: None)
    outcome = run_cli("demo")
    assert outcome.status == 0
    assert "Verdict:" in outcome.stdout
    assert str(bundle.path) not in outcome.stdout
