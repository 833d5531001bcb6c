"""On a Jetson whose power mode has switched cores off, importing ONNX Runtime would abort the process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from edgediag import fit_baseline
from edgediag.backends.onnxruntime import require_all_cores_online
from edgediag.storage.novelty import NoveltyModel
from tests.cli.runner import make_frames, write_dataset, write_wav
from tests.tiny_bundle import write_tiny_bundle

OFFLINE_CORE_FILES = {"sys/devices/system/cpu/online": "0-7", "sys/devices/system/cpu/present": "0-11"}
PROGRAM = """
import pathlib, platform, soundfile, sys
import edgediag.baseline.job, edgediag.export.standalone
from edgediag.backends import sysfs
from edgediag.cli.app import main

sysfs.ROOT, platform.machine = pathlib.Path(sys.argv[1]), lambda: "aarch64"
for command in sys.argv[2:]:
    try:
        main(command.split())
    except SystemExit as stop:
        print("status", stop.code or 0, "onnxruntime" in sys.modules)
"""


def test_native_runs_and_onnxruntime_is_rejected_without_import(board, tmp_path):
    write_tiny_bundle(tmp_path / "edge", left_out=("vibration", "acoustic"))
    write_wav(tmp_path / "pump.wav", make_frames("rotor", "rotor"))
    write_dataset(tmp_path / "test")
    accepted_commands = ["infer edge pump.wav", "evaluate edge --data test", "profile edge --runs 2 --warmup 0"]
    rejected_commands = ["infer edge pump.wav --backend onnxruntime", "profile edge/vibration+acoustic.fp32.onnx"]
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, board(OFFLINE_CORE_FILES), *accepted_commands, *rejected_commands],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    statuses = [line for line in process.stdout.splitlines() if line.startswith("status ")]
    assert statuses == ["status 0 False"] * 3 + ["status 2 False"] * 2, process.stderr
    assert "rotor" in process.stdout
    assert "The teacher is left out" in process.stderr
    assert process.stderr.count("Error: ONNX Runtime cannot start here, since only the cores 0-7 of 0-11") == 2


def test_baseline_falls_back_on_native_backend(board, monkeypatch, tmp_path):
    soundfile.write(tmp_path / "run.wav", np.random.default_rng(0).normal(0, 0.1, 40 * 64), 8000)
    onnxruntime_bundle = fit_baseline(tmp_path / "run.wav", out=tmp_path / "usual", window=64)
    board(OFFLINE_CORE_FILES)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    native_bundle = fit_baseline(tmp_path / "run.wav", out=tmp_path / "own", window=64)
    means = [
        NoveltyModel.from_bytes(bundle.read("vibration.novelty.npz")).means
        for bundle in (native_bundle, onnxruntime_bundle)
    ]
    np.testing.assert_allclose(*means, atol=1e-3)


def test_offline_cores_are_allowed_on_x86(board, monkeypatch):
    board(OFFLINE_CORE_FILES)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert require_all_cores_online() is None
