import shutil
import sys

import numpy as np
from msgspec.structs import replace
from onnx import helper

from tests.cli.runner import run_cli, write_dataset
from tests.tiny_bundle import VIBRATION, make_onnx_model, make_tone_model, write_tiny_bundle

FEW_RUNS = ("--warmup", 1, "--runs", 5, "--backend", "cpu")


def test_profile_reports_student_and_teacher(tmp_path):
    bundle = write_tiny_bundle(tmp_path / "edge", sensors=[VIBRATION])
    report = run_cli("profile", bundle.path, *FEW_RUNS, "--json").report
    student = report["modes"]["vibration"]
    assert (student["parameters"], student["flops"], student["teacher"]["flops"]) == (100, 2000, 18000)
    assert student["file_bytes"] == len(bundle.read("vibration.int8.onnx"))
    for model in (student, student["teacher"]):
        assert 0 < model["latency_ms"]["p50"] <= model["latency_ms"]["p95"] <= model["latency_ms"]["p99"]
        assert model["peak_memory_mib"] > 10
    assert report["machine"]["cores"] >= 1


def test_profile_reports_only_size_of_missing_teacher(tmp_path, no_child_processes):
    bundle = write_tiny_bundle(tmp_path / "edge").path
    shutil.rmtree(bundle / "teacher")
    rows = [line.split() for line in run_cli("profile", bundle, *FEW_RUNS).stdout.splitlines()]
    assert rows.count(["parameters", "100", "900", "9.0×"]) == 3
    assert ["peak", "memory", "(MiB)", "50.0", "n/a"] in rows
    assert "needs the teacher" in run_cli("profile", bundle, "--data", tmp_path).stderr


def test_profile_rechecks_guards_on_data(tmp_path, no_child_processes):
    data = write_dataset(tmp_path / "data")
    passing = run_cli("profile", write_tiny_bundle(tmp_path / "good").path, *FEW_RUNS, "--data", data, "--json")
    assert (passing.status, passing.report["modes"]["acoustic"]["guards"][0]["passed"]) == (0, True)

    def corrupt_acoustic_student(manifest, files):
        files["acoustic.fp32.onnx"] = make_tone_model(1, gain=-1e-4)  # too small for the probes to notice
        mode = manifest.modes["acoustic"]
        manifest.modes["acoustic"] = replace(mode, files=(replace(mode.files[1], probe_logits=((0.0,) * 3,) * 4),))

    failing = run_cli(
        "profile", write_tiny_bundle(tmp_path / "bad", corrupt_acoustic_student).path, *FEW_RUNS, "--data", data
    )
    assert failing.status == 3
    assert "guards fail in: acoustic." in failing.stderr


def test_profile_measures_onnx_file_with_two_inputs_and_dynamic_axes(tmp_path, monkeypatch, no_child_processes):
    nodes = [
        helper.make_node("Conv", ["sound", "kernel"], ["filtered"]),
        helper.make_node("GlobalAveragePool", ["filtered"], ["pooled"]),
        helper.make_node("MatMul", ["shake", "dense"], ["projected"]),
        helper.make_node("Add", ["pooled", "projected"], ["y"]),
    ]
    weights = {"kernel": np.ones((1, 1, 5), np.float32), "dense": np.ones((32, 3), np.float32)}
    file = tmp_path / "mine.onnx"
    file.write_bytes(make_onnx_model(nodes, {"shake": ("n", 32), "sound": ("n", 1, "time")}, {"y": None}, weights))
    assert "--window" in run_cli("profile", file).stderr
    arguments = ("profile", file, *FEW_RUNS, "--window", 32)
    measured = run_cli(*arguments, "--json").report["modes"]["shake+sound"]
    assert (measured["parameters"], measured["macs"]) == (101, 28 * 5 + 96)
    monkeypatch.setitem(sys.modules, "onnx", None)
    without_onnx = run_cli(*arguments)
    assert ["MACs", "n/a"] in [line.split() for line in without_onnx.stdout.splitlines()]
    assert "pip install onnx" in without_onnx.stderr


def test_profile_rejects_non_onnx_file(tmp_path):
    (tmp_path / "teacher.pth").write_bytes(b"PK\3\4")
    outcome = run_cli("profile", tmp_path / "teacher.pth")
    assert outcome.status == 2
    assert "teacher.pth" in outcome.stderr
