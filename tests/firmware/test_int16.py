"""The 16-bit form against ONNX Runtime, and on each emulated core against the host build.

EDGEDIAG_RANDOM_NETWORKS=20 tries that many random networks and every kind of student in each test.
"""

import os
import subprocess

import numpy as np
import pytest

from edgediag.compiler.int16 import Int16MatMul
from edgediag.firmware.arm import ArmBuild
from edgediag.firmware.emulator import Emulator
from edgediag.firmware.estimate import estimate_footprint
from edgediag.firmware.host import HostBuild
from edgediag.firmware.runs import render_c_files
from edgediag.spec.model import FEATURES, LOGITS
from tests import students
from tests.agreement import compute_outputs
from tests.firmware.models import (
    build_firmware,
    load_reference,
    make_noise_windows,
    needs,
    needs_emulator,
    quantize_windows,
)

RANDOM_NETWORK_COUNT = int(os.environ.get("EDGEDIAG_RANDOM_NETWORKS", "0"))
EXHAUSTIVE_MODELS = [*students.KINDS, *students.C_KINDS, *range(RANDOM_NETWORK_COUNT)] if RANDOM_NETWORK_COUNT else []
RESULT_FIELDS = ["status", "label", "guess", "confidence", "novelty", "logits"]


def make_extreme_windows(name):
    """Return the windows most likely to overflow: a spike, a slow and a fast square wave, and a bipolar spike."""
    windows = np.zeros_like(make_noise_windows(name, 4))
    sample_indices = np.arange(windows.shape[2])
    windows[0, :, 100], windows[1], windows[2] = (
        30,
        np.where(sample_indices // 64 % 2, 3, -3),
        np.where(sample_indices % 2, 3, -3),
    )
    windows[3, :, 100:102] = 30, -30
    return windows


@pytest.mark.parametrize(
    "name", EXHAUSTIVE_MODELS or ["two_branches", "se_resnet", "wide_kernel", "all_the_rest", "logmel", 0, 1]
)
def test_int16_matches_fp32_on_normal_and_extreme_signals(name):
    firmware, windows = (
        build_firmware(name, "int16"),
        np.concatenate([make_noise_windows(name, 20), make_extreme_windows(name)]),
    )
    if "mel" in str(name) or name == "fft":  # the logarithm of an empty band is dominated by rounding error
        windows = windows[:20]
    build, (mode,) = HostBuild(firmware), firmware.modes
    assert any(isinstance(step, Int16MatMul) for step in mode.plan.steps)
    int16_windows, scales = quantize_windows(windows)
    for records, samples in (
        (build.run(0, windows), windows),
        (build.run(0, int16_windows, scales), int16_windows * scales[:, None]),
    ):
        expected = compute_outputs(load_reference(name)[1], samples.astype(np.float32))
        errors = np.abs(records["logits"] - expected[LOGITS]).max(axis=1)
        assert (errors < 0.005 * np.maximum(np.abs(expected[LOGITS]).max(axis=1), 1)).all()
        if mode.novelty:
            novelties = mode.novelty.score_windows(expected[FEATURES], records["guess"])
            np.testing.assert_allclose(records["novelty"], novelties, rtol=0.05)


@needs_emulator
@pytest.mark.parametrize(
    ("name", "core"),
    [(name, core) for name in EXHAUSTIVE_MODELS for core in ("m4", "m55")]
    or [("wide_kernel", "m4"), ("wide_kernel", "m55"), ("se_resnet", "m3"), (0, "m7"), (0, "m55")],
)
def test_emulated_core_is_bit_identical_to_host(name, core, tmp_path):
    firmware, windows = (
        build_firmware(name, "int16"),
        np.concatenate([make_noise_windows(name, 4), make_extreme_windows(name)]),
    )
    build, host = ArmBuild(firmware, f"cortex-{core}", tmp_path), HostBuild(firmware)
    emulator = Emulator(build)
    for arguments in ((windows,), quantize_windows(windows)):
        emulated_records, host_records = emulator.run(0, *arguments), host.run(0, *arguments)
        assert [emulated_records[field].tobytes() for field in RESULT_FIELDS] == [
            host_records[field].tobytes() for field in RESULT_FIELDS
        ]
    assert emulator.count_failed_probes() == 0
    assembly = subprocess.check_output(["arm-none-eabi-objdump", "-d", "main.elf"], cwd=tmp_path, text=True)
    assert ("smlad" in assembly) == (core in ("m4", "m7"))
    assert ("vadd.f32" in assembly) == (core != "m3")

    measured, (mode,) = build.measure_footprint(0), firmware.modes
    estimate = estimate_footprint(mode.plan, "int16", f"cortex-{core}", mode.gaussian_count)
    assert -2048 < estimate.flash - measured.flash < 4096
    assert 0.97 < estimate.ram / measured.ram < 1.1


@needs("gcc")
@pytest.mark.parametrize("name", EXHAUSTIVE_MODELS or ["wide_kernel", 1])
def test_arbitrary_samples_cause_no_undefined_behavior(name, tmp_path):
    for file_name, text in render_c_files(build_firmware(name, "int16")).items():
        (tmp_path / file_name).write_text(text)
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(void) {
    size_t count = MODEL_CHANNELS * MODEL_WINDOW;
    float *samples = malloc(4 * count), *scratch = malloc(MODEL_SCRATCH_BYTES), scales[MODEL_CHANNELS];
    while (fread(samples, 4, count, stdin) == count) {
        for (int channel = 0; channel < MODEL_CHANNELS; channel++) scales[channel] = samples[channel];
        model_int16_predict_vibration((int16_t *)samples, scales, scratch);
        printf("%d\\n", model_predict_vibration(samples, scratch).status);
    }
    fflush(stdout);
    _Exit(0);
}""")
    flags = "-std=c99 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -Dalways_inline=unused"
    subprocess.run(["gcc", *flags.split(), "main.c", "model.c", "-lm"], cwd=tmp_path, check=True)
    live_window = make_noise_windows(name, 1)
    random_bits = np.random.default_rng(0).integers(2**32, size=live_window.shape, dtype=np.uint32).view(np.float32)
    dead_windows = [random_bits, *(live_window * factor for factor in (0, 1e-30, 1e13, 1e30, np.nan, np.inf))]
    input_data = np.concatenate([live_window, make_extreme_windows(name), *dead_windows]).tobytes()
    statuses = subprocess.check_output([tmp_path / "a.out"], input=input_data).split()
    assert [status == b"2" for status in statuses] == [False] * 5 + [True] * len(dead_windows)


@needs_emulator
@pytest.mark.parametrize("flags", ["-O0", "-Og -fno-omit-frame-pointer -xc++"])
def test_debug_build_is_bit_identical_to_host(flags, tmp_path):
    firmware, windows = build_firmware("wide_kernel", "int16"), make_noise_windows("wide_kernel", 4)
    build = ArmBuild(firmware, "cortex-m4", tmp_path)
    build.compile(*flags.split(), "-Wall", "-Wextra", "-Werror", "-c", "model.c")
    emulated_records, host_records = Emulator(build).run(0, windows), HostBuild(firmware).run(0, windows)
    assert [emulated_records[field].tobytes() for field in RESULT_FIELDS] == [
        host_records[field].tobytes() for field in RESULT_FIELDS
    ]
