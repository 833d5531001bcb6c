"""`compress --mode`, and every command on a bundle that lacks the mode with every sensor."""

import pytest
import torch

import edgediag
from edgediag.compression.settings import Settings
from tests import tones
from tests.cli.runner import run_cli

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
CONFIG = f"""
model = '{tones.SOURCE}'
calibration = 'calibration'
out = 'bundle'
window = {tones.WINDOW}
normalize = 'zscore'
modality = {{vibration = 0, acoustic = 1}}
"""
MISSING_MODE_REASON = "The bundle has no vibration+acoustic mode: it was not requested."


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    torch.save(tones.get_trained_teacher().state_dict(), directory / "tones.pth")
    tones.write_dataset(directory / "calibration", seed=0)
    return directory


def run_compress(directory, config_line, *options):
    (directory / "job.toml").write_text(CONFIG + config_line)
    return run_cli("compress", directory / "tones.pth", "--config", directory / "job.toml", *options)


@pytest.fixture(scope="module")
def compress_outcome(project_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "effort_factor", 0.05)
        outcome = run_compress(project_directory, "mode = ['vibration']", "--mode", "acoustic")
    assert outcome.status == 0, outcome.stderr
    return outcome


@pytest.fixture(scope="module")
def bundle_path(compress_outcome, project_directory):
    """A bundle with only the mode of its second sensor."""
    return project_directory / "bundle"


def test_mode_option_overrides_config_and_omitted_modes_are_not_failures(compress_outcome):
    assert "Modes not requested: vibration+acoustic, vibration." in compress_outcome.stdout
    assert "Left out" not in compress_outcome.stdout
    assert "Warning" not in compress_outcome.stderr


@pytest.mark.parametrize(
    ("config_line", "options", "message"),
    [
        ("", ["--mode", "sound", "--mode", "vibration"], "--mode names the unknown mode 'sound'."),
        ("", ["--mode", "acoustic+vibration,sound"], "--mode names the unknown mode 'sound'."),
        ("", ["--mode", ""], "--mode names the unknown mode ''."),
        ("mode = 'sound'", [], "--mode names the unknown mode 'sound'."),
        ("mode = []", [], "--mode is empty."),
    ],
)
def test_invalid_mode_is_refused_with_choices(config_line, options, message, project_directory):
    outcome = run_compress(project_directory, config_line, *options)
    assert outcome.status == 2
    assert f"{message} Choose from vibration+acoustic, vibration, acoustic" in outcome.stderr


def test_diagnoser_uses_largest_available_mode(bundle_path):
    diagnoser = edgediag.Diagnoser(bundle_path)
    vibration, acoustic = tones.make_labelled_windows(1, seed=3)[0][0]
    result = diagnoser.predict(vibration=vibration, acoustic=acoustic)
    assert (result.label, result.mode, result.reason) == ("bar", "acoustic", MISSING_MODE_REASON)
    assert diagnoser.predict(acoustic=acoustic).reason is None
    assert diagnoser.predict(vibration=vibration).label is None


def test_load_student_defaults_to_first_mode(bundle_path):
    windows, labels = tones.make_labelled_windows(4, seed=3)
    logits = edgediag.load_student(bundle_path)(torch.from_numpy(windows[:, 1:]))
    assert logits.argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize("options", [[], ["--only", "acoustic"]])
def test_infer_uses_largest_available_mode(options, bundle_path, project_directory):
    result = run_cli("infer", bundle_path, project_directory / "calibration/bar/take.wav", "--json", *options).report
    assert (result["label"], result["mode"]) == ("bar", "acoustic")


def test_evaluate_scores_only_built_modes(bundle_path, project_directory):
    report = run_cli("evaluate", bundle_path, "--data", project_directory / "calibration", "--json").report
    assert list(report["modes"]) == ["acoustic"]
    assert report["modes"]["acoustic"]["accuracy"] >= 0.98
    assert report["left_out"] == dict.fromkeys(["vibration+acoustic", "vibration"], "it was not requested")


@pytest.mark.usefixtures("no_child_processes")
def test_profile_times_only_built_modes(bundle_path):
    assert list(run_cli("profile", bundle_path, "--runs", 5, "--json").report["modes"]) == ["acoustic"]


@pytest.mark.parametrize("file_format", ["onnx", "c"])
def test_export_defaults_to_built_modes(file_format, bundle_path, tmp_path):
    outcome = run_cli("export", bundle_path, "--format", file_format, "--out", tmp_path / f"model.{file_format}")
    assert outcome.status == 0, outcome.stderr
    assert "acoustic" in outcome.stdout
