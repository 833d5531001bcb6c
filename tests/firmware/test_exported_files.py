"""`export --format c` and `profile` for a microcontroller, as a firmware developer uses them."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import force_setattr

from edgediag import Diagnoser
from edgediag.firmware.arm import compute_max_stack_bytes
from edgediag.firmware.host import HostBuild
from edgediag.firmware.model import load_firmware
from edgediag.firmware.names import make_identifiers
from edgediag.firmware.runs import render_c_files
from edgediag.storage.bundle import open_bundle
from tests import students
from tests.cli.runner import run_cli
from tests.firmware.models import (
    STATUSES,
    WARNING_FLAGS,
    build_firmware,
    convert_for_microcontroller,
    needs,
    needs_emulator,
)
from tests.tiny_bundle import WINDOW, make_sensor_tones, write_tiny_bundle

ROOT = Path(__file__).parents[2]
SPECIAL_CHARACTER_CLASSES = ('a "b" \\ */ ??/ %s', "Wälzlager\n故障", "a  b")
COMPILERS = {
    "gcc": ["gcc", "-std=c99", "-O2"],
    "g++": ["g++", "-std=c++11", "-xc++"],
    "clang": ["clang", "-std=c99"],
    "clang++": ["clang++", "-std=c++11", "-xc++"],
}
COMPILER_PARAMS = [pytest.param(command, marks=needs(name), id=name) for name, command in COMPILERS.items()]
# Reads two-sensor windows from stdin, and diagnoses each with both models, from float and from int16 samples.
PROGRAM = r"""
#include <stdio.h>
#include "fp32.h"
#include "int16.h"
static float samples[2 * FP32_WINDOW], scratch[(FP32_SCRATCH_BYTES + INT16_SCRATCH_BYTES) / 4];
static int16_t counts[2 * FP32_WINDOW];
#define PRINT_RESULT(call) { mode = 0; __typeof__(call) r = call; \
    printf("%d %d %d %d %g %g\n", r.status, r.label, r.guess, mode, (double)r.confidence, (double)r.novelty); }
int main(void) {
    const float *sensors[] = {samples, samples + FP32_WINDOW}, *acoustic_only[] = {NULL, samples + FP32_WINDOW};
    const float scales[] = {1e-5f, -2e-6f};
    const int16_t *int16_sensors[] = {counts, counts + FP32_WINDOW};
    int mode;
    if (fp32_self_test(samples, scratch) || int16_self_test(samples, scratch)) return 1;
    for (int label = 0; label < FP32_CLASSES; label++) fprintf(stderr, "%s|", fp32_classes[label]);
    while (fread(samples, sizeof samples, 1, stdin) && fread(counts, sizeof counts, 1, stdin)) {
        PRINT_RESULT(fp32_predict(sensors, scratch, &mode))
        PRINT_RESULT(int16_predict(sensors, scratch, &mode))
        PRINT_RESULT(fp32_int16_predict(int16_sensors, scales, scratch, &mode))
        PRINT_RESULT(int16_int16_predict(int16_sensors, scales, scratch, &mode))
        PRINT_RESULT(fp32_predict(acoustic_only, scratch, &mode))
        PRINT_RESULT(fp32_predict_vibration_acoustic(samples, scratch))
    }
    return 0;
}
"""


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tiny_bundle(
        tmp_path / "edge", convert_for_microcontroller, classes=SPECIAL_CHARACTER_CLASSES, familiar_radius=0.2
    ).path


@pytest.fixture
def no_arm_tools(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda tool: None if "arm" in tool else which(tool))


def make_test_windows():
    noise, flat = np.random.default_rng(0).normal(0, 0.05, WINDOW), np.full(WINDOW, 0.01)
    normal_windows = [np.stack(list(make_sensor_tones(label).values())) for label in ("healthy", "bearing", "rotor")]
    vibration, acoustic = normal_windows[1]
    corrupted_signals = [np.where(np.arange(WINDOW) == 9, value, vibration) for value in (np.nan, 2e12)]
    abnormal_windows = [(noise, acoustic), (vibration, flat), (vibration / 100, acoustic), (flat, flat)]
    return np.array(
        [*normal_windows, *abnormal_windows, *((signal, acoustic) for signal in corrupted_signals)], np.float32
    )


@pytest.mark.parametrize("compiler", COMPILER_PARAMS)
def test_two_models_in_one_program_match_diagnoser(compiler, bundle, no_arm_tools):
    for precision in ("fp32", "int16"):
        outcome = run_cli(
            "export", bundle, "--format", "c", "--out", "c", "--name", precision, "--precision", precision
        )
        assert outcome.status == 0
    Path("c/main.c").write_text(PROGRAM)
    subprocess.run([*compiler, *WARNING_FLAGS, "main.c", "fp32.c", "int16.c", "-lm"], cwd="c", check=True)
    float_windows = make_test_windows()
    int16_windows = (
        np.where(np.abs(float_windows) < 1, float_windows / np.array([[1e-5], [-2e-6]]), 0).round().astype(np.int16)
    )
    int16_windows[-2:, 0] = 0  # int16 cannot represent the NaN or the huge sample of these windows
    data = b"".join(
        floats.tobytes() + integers.tobytes() for floats, integers in zip(float_windows, int16_windows, strict=True)
    )
    process = subprocess.run(["c/a.out"], input=data, capture_output=True, check=True)
    assert process.stderr.decode() == "".join(f"{name}|" for name in SPECIAL_CHARACTER_CLASSES)

    diagnoser, outcomes = Diagnoser(bundle, "onnxruntime"), set()
    for window, rows in zip(float_windows, np.loadtxt(process.stdout.splitlines()).reshape(-1, 6, 6), strict=True):
        full_result = diagnoser.predict(vibration=window[0], acoustic=window[1])
        for row, expected in zip(rows, [*[full_result] * 4, diagnoser.predict(acoustic=window[1])], strict=False):
            status, label, guess, mode = map(int, row[:4])
            class_names, mode_names = [*SPECIAL_CHARACTER_CLASSES, None], [*diagnoser.manifest.modes, None]
            assert (STATUSES[status], class_names[label]) == (expected.status, expected.label)
            assert mode_names[mode] == expected.mode
            assert (guess < 0) == (expected.guess is None)
            expected_values = expected.confidence or 0, np.nan if expected.novelty is None else expected.novelty
            np.testing.assert_allclose(row[4:], expected_values, rtol=0.02, atol=0.01)
        assert STATUSES[int(rows[5, 0])] == ("no signal" if full_result.dead else full_result.status)
        outcomes.add((full_result.status, full_result.mode))
    assert len(outcomes) == 5


@pytest.mark.parametrize("compiler", COMPILER_PARAMS[1:3])
def test_generated_c_compiles_without_warnings(compiler, tmp_path):
    exhaustive_models = (
        [*students.KINDS, *students.C_KINDS, 0, 1, 2] if "EDGEDIAG_RANDOM_NETWORKS" in os.environ else []
    )
    for name in exhaustive_models or ("all_the_rest", "logmel", "se_resnet"):
        for precision in ("fp32", "int16"):
            for file_name, text in render_c_files(build_firmware(name, precision)).items():
                (tmp_path / file_name).write_text(text)
            subprocess.run([*compiler, *WARNING_FLAGS, "-fsyntax-only", "model.c"], cwd=tmp_path, check=True)


def test_exported_baseline_matches_diagnoser_novelty():
    baseline = open_bundle(ROOT / "examples/monitor/baseline")
    firmware, diagnoser = load_firmware(baseline, "vibration"), Diagnoser(baseline.path, "onnxruntime")
    samples = (
        np.random.default_rng(0).normal(0, firmware.sensors[0].levels[0][0], (3, 1, firmware.window)).astype(np.float32)
    )
    expected = [diagnoser.predict(vibration=window).novelty for window in samples]
    np.testing.assert_allclose(HostBuild(firmware).run(0, samples)["novelty"], expected, rtol=1e-3)


def test_export_preserves_existing_user_files(bundle, no_arm_tools):
    Path("README.md").write_text("user's README")
    outcome = run_cli("export", bundle, "--out", ".")
    assert "(int16)" in outcome.stdout
    assert "Estimated" in outcome.stdout
    assert "flash" in outcome.stdout
    Path("model.c").write_text("edited")
    assert "--force" in run_cli("export", bundle, "--out", ".").stderr
    assert Path("model.c").read_text() == "edited"
    files = run_cli("export", bundle, "--out", ".", "--force", "--mode", "acoustic", "--json").report["files"]
    assert files == ["model.h", "model.c", "README.model.md"]
    assert Path("README.md").read_text() == "user's README"
    assert "vibration" not in Path("model.h").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "--name", "2fast"], "start with a letter"),
        (["export", "--name", "math"], "standard header"),
        (["export", "--precision", "int8"], "int16 for the integer form"),
        (["export", "--out", "edge/manifest.json"], "is a file"),
        (["export", "--format", "onnx", "--name", "x"], "--name is for C"),
        (["profile"], "sudo apt install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"),
        (["profile", "--target", "cortex-m7", "--save"], "is emulated"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message, bundle, no_arm_tools):
    outcome = run_cli(arguments[0], bundle, *arguments[1:])
    assert outcome.status == 2
    assert message in outcome.stderr


def test_export_rejects_unguarded_int16(tmp_path):
    path = write_tiny_bundle(tmp_path / "edge").path
    outcome = run_cli("export", path, "--format", "c", "--precision", "int16", "--out", tmp_path / "c")
    assert outcome.status == 2
    assert "--target cortex-m4" in outcome.stderr
    assert not (tmp_path / "c").exists()


@needs_emulator
def test_profile_counts_instructions_and_enforces_budgets(bundle):
    Path("small.toml").write_text((ROOT / "profiles/cortex-m4.toml").read_text().replace("ram_kib = 64", "ram_kib = 4"))
    outcome = run_cli("profile", bundle, "--target", "small.toml", "--precision", "fp32", "--json")
    assert outcome.status == 3
    assert "ram_kib in vibration+acoustic." in outcome.stderr
    for name, mode in outcome.report["modes"].items():
        macs = 6 * WINDOW * len(name.split("+"))
        assert macs < mode["instructions"] < 8 * macs
        assert 4 * 6 * WINDOW < mode["memory"]["flash"] < 16_000


@needs_emulator
def test_self_test_detects_mismatched_probe_logits(tmp_path):
    def corrupt_probe_logits(manifest, files):
        convert_for_microcontroller(manifest, files)
        force_setattr(manifest.modes["acoustic"].files[1], "probe_logits", ((1.0, 2.0, 3.0),) * 4)

    outcome = run_cli("profile", write_tiny_bundle(tmp_path / "edge", corrupt_probe_logits).path)
    assert outcome.status == 1
    assert "4 probe windows do not match" in outcome.stderr


@given(st.lists(st.text() | st.sampled_from(["a+b", "a_b", "A_B", "a_b_1", "1", "é", "e"]), max_size=8))
def test_identifiers_are_valid_and_distinct_for_any_names(names):
    macro_names = [f"X_{name}".upper() for name in make_identifiers(names)]
    assert len(set(macro_names)) == len(names)
    assert all(name.isascii() for name in macro_names)
    assert all(name.isidentifier() for name in macro_names)


def test_stack_usage_follows_deepest_call_chain():
    frames = {"a": 8, "m.c:b": 100, "m.c:c": 60, "m.c:d": 50}
    nodes = [
        f'node: {{ title: "{name}" label: "f\\nm.c:1:2\\n{size} bytes (static)" }}' for name, size in frames.items()
    ]
    calls = ("a", "m.c:b"), ("a", "m.c:c"), ("m.c:c", "m.c:d"), ("m.c:d", "memset")
    edges = [f'edge: {{ sourcename: "{caller}" targetname: "{callee}" }}' for caller, callee in calls]
    assert compute_max_stack_bytes("\n".join(nodes + edges), ["a"]) == 118
