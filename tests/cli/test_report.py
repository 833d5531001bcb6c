import shutil
from pathlib import Path

import numpy as np
import pytest

from edgediag import Diagnoser
from edgediag.storage.bundle import open_bundle, write_bundle
from tests.cli.runner import run_cli
from tests.report.parsing import Page
from tests.storage.directories import read_contents
from tests.tiny_bundle import make_tiny_bundle_parts, write_tiny_bundle


@pytest.fixture
def bundle(tmp_path):
    return write_tiny_bundle(tmp_path / "<i>edge").path


def render_report_text(bundle) -> str:
    outcome = run_cli("report", bundle, "--json")
    assert outcome.report == {"report": str(bundle / "report.html")}
    return Page((bundle / "report.html").read_bytes()).text


def test_rewriting_or_deleting_report_leaves_bundle_unchanged(bundle):
    before = read_contents(bundle)
    assert render_report_text(bundle) == render_report_text(bundle)
    assert "<i>edge 3 classes" in render_report_text(bundle)
    assert open_bundle(bundle)
    (bundle / "report.html").unlink()
    assert read_contents(bundle) == before


def test_report_replaces_other_file_only_with_force(bundle, tmp_path):
    (out := tmp_path / "mine.html").write_text("<!DOCTYPE html>\n<p>mine")
    refused = run_cli("report", bundle, "--out", out)
    assert refused.status == 2
    assert "--force" in refused.stderr
    assert out.read_text().endswith("mine")
    assert run_cli("report", bundle, "--out", out, "--force").stdout == f"Report: {out}\n"
    assert "Passed" in Page(out.read_bytes()).text


@pytest.mark.parametrize(
    ("name", "message"),
    [("manifest.json", "belongs to the bundle"), ("teacher", "is a folder"), ("manifest.json/x", "Cannot write")],
)
def test_force_does_not_overwrite_bundle_files(bundle, name, message):
    before, outcome = read_contents(bundle), run_cli("report", bundle, "--out", bundle / name, "--force")
    assert outcome.status == 2
    assert message in outcome.stderr
    assert read_contents(bundle) == before


@pytest.mark.usefixtures("no_child_processes")
def test_report_shows_saved_profile_only_for_matching_bundle(bundle, tmp_path):
    profile_command = ["profile", bundle, "--runs", 5, "--warmup", 0, "--backend", "cpu", "--json"]
    assert run_cli(*profile_command).status == 0
    assert "No device has been profiled" in render_report_text(bundle)
    processor = run_cli(*profile_command, "--save").report["machine"]["processor"]
    assert processor in render_report_text(bundle)
    assert "50 MiB" in render_report_text(bundle)

    cpu_target_text = (Path(__file__).parents[2] / "profiles" / "cpu.toml").read_text()
    (tmp_path / "tight.toml").write_text(f"{cpu_target_text}peak_memory_mib = 10")
    assert run_cli(*profile_command, "--save", "--target", tmp_path / "tight.toml").status == 3
    assert "Passed, but failed a check on a device" in render_report_text(bundle)
    assert "over budget: peak_memory_mib in vibration+acoustic" in render_report_text(bundle)

    write_bundle(bundle, *make_tiny_bundle_parts(window=128), force=True)
    assert "measured on another bundle" in run_cli("report", bundle).stderr
    assert "No device has been profiled" in render_report_text(bundle)


@pytest.mark.parametrize(
    "edit", [lambda page: page[:-1], lambda page: page[:9], lambda page: page.replace(b"Passed", b"Signed off")]
)
def test_edited_report_allows_diagnosis_and_is_replaced_only_with_force(tmp_path, edit):
    copy = shutil.copytree(Path(__file__).parents[1] / "stored" / "bundle-1-details", tmp_path / "edge")
    window = np.random.default_rng(0).normal(0, 0.01, 128).astype(np.float32)
    page = Path(run_cli("report", copy, "--json").report["report"])
    original, label_before = page.read_bytes(), Diagnoser(copy).predict(vibration=window).label
    assert not run_cli("inspect", copy).stderr
    page.write_bytes(edit(original))

    assert label_before
    assert Diagnoser(copy).predict(vibration=window).label == label_before
    inspected, refused = run_cli("inspect", copy), run_cli("report", copy)
    assert inspected.status == 0
    assert ("report.html was changed" in inspected.stderr) == (len(edit(original)) > 9)
    assert refused.status == 2
    assert "--force" in refused.stderr
    assert page.read_bytes() == edit(original)
    assert run_cli("report", copy, "--force").status == 0
    assert page.read_bytes() == original


def test_corrupt_profile_error_names_file(bundle):
    (bundle / "profiles").mkdir()
    (bundle / "profiles" / "pi.json").write_text('{"bundle": "')
    outcome = run_cli("report", bundle)
    assert outcome.status == 2
    assert "pi.json is not a profile" in outcome.stderr
