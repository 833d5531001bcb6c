"""Bundles as earlier releases wrote them, for the task in `tones.py`. They are never remade: each must keep opening."""

import shutil
from pathlib import Path

import pytest

from edgediag import Diagnoser, InputError
from edgediag.report.page import write_report
from edgediag.storage.bundle import open_bundle
from edgediag.storage.details import DETAILS
from tests.cli.runner import run_cli
from tests.report.parsing import Page
from tests.tiny_bundle import write_tiny_bundle

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["bundle-1", "bundle-2", "bundle-3"])
def test_stored_bundle_opens_and_diagnoses_in_every_mode(name):
    torch = pytest.importorskip("torch")
    from edgediag import load_student
    from tests import tones

    diagnoser, (windows, labels) = Diagnoser(STORED / name), tones.make_labelled_windows(8, seed=9)
    assert list(diagnoser.manifest.modes) == ["vibration+acoustic", "vibration", "acoustic"]
    for mode_name, mode in diagnoser.manifest.modes.items():
        mode_windows = windows[:, [("vibration", "acoustic").index(sensor) for sensor in mode.sensors]]
        results = [diagnoser.predict(**dict(zip(mode.sensors, window, strict=True))) for window in mode_windows]
        assert [result.label for result in results] == [tones.CLASSES[label] for label in labels]
        assert (
            load_student(STORED / name, mode_name)(torch.from_numpy(mode_windows)).argmax(1).tolist() == labels.tolist()
        )
        assert diagnoser.bundle.has_file(mode.teacher_path)


@pytest.mark.parametrize("name", ["bundle-2", "bundle-3"])
def test_stored_bundle_detects_unfamiliar_input_and_gives_a_complete_report(name, tmp_path):
    from tests import tones

    diagnoser, ((vibration, acoustic), *_) = Diagnoser(STORED / name), tones.make_labelled_windows(1, seed=9)[0]
    assert diagnoser.predict(vibration=acoustic, acoustic=vibration).status == "unfamiliar"
    text = Page(write_report(diagnoser.bundle, tmp_path / "page.html").read_bytes()).text
    assert "Guards on varied windows" in text
    assert "Swapped sensors" in text


def test_a_bundle_without_details_gives_a_report_that_says_so(tmp_path):
    text = Page(write_report(open_bundle(STORED / "bundle-1"), tmp_path / "page.html").read_bytes()).text
    assert "did not record its confusion matrices" in text
    assert "Candidates:" not in text
    assert "healthy 100.0% 100.0% 90.2–100.0 +1.0 25 +3.9 s" in text
    assert "vibration.0 16 of 40" in text


def test_stored_details_and_profile_give_a_complete_report(tmp_path):
    bundle = open_bundle(shutil.copytree(STORED / "bundle-1-details", tmp_path / "edge"))
    (bundle.path / "report.html").write_text(
        "<!DOCTYPE html>\n<!-- Written by edgediag report -->\nan earlier release's"
    )
    text = Page(write_report(bundle).read_bytes()).text
    assert "did not record" not in text
    assert "5 guards held" in text
    assert all(
        phrase in text for phrase in ("bar 1 49 healthy 2 163", "Chosen: passes with room", "Prototypes: student")
    )


def test_details_are_checked_on_opening_but_not_parsed(tmp_path):
    bundle = write_tiny_bundle(
        tmp_path / "edge", lambda _, files: files.update({DETAILS: b'{"from": "a later release"}'})
    )
    assert Diagnoser(bundle.path).classes
    with pytest.raises(InputError, match=r"details\.json .* Upgrade"):
        write_report(bundle)
    (bundle.path / DETAILS).write_bytes(b"{}")
    with pytest.raises(InputError, match=r"details\.json was changed"):
        Diagnoser(bundle.path)


@pytest.mark.usefixtures("no_child_processes")
def test_shipped_model_can_be_profiled():
    outcome = run_cli(
        "profile",
        Path(__file__).parents[2] / "models/ottawa-motor",
        "--runs",
        5,
        "--warmup",
        0,
        "--backend",
        "cpu",
        "--json",
    )
    assert [mode["parameters"] for mode in outcome.report["modes"].values()] == [5480, 2744, 8440]
