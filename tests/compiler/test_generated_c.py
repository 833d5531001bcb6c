"""The generated C against ONNX Runtime and NumPy, for each vector unit, as a program under the sanitizers."""

import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from edgediag.backends.native.backend import NativeBackend, pack_gaussians
from edgediag.backends.native.library import detect_vector_unit
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.compiler.c import machine
from edgediag.compiler.c.diagnosis import CLIPPING, render_diagnosis
from edgediag.compiler.c.helpers import prepend_helpers
from edgediag.compiler.c.network import CAPABILITIES, render_network
from edgediag.compiler.plan import plan_model
from edgediag.compiler.steps import MatMul, MelSpectrogram, PowerSpectrum
from edgediag.spec.clipping import is_clipped
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES
from edgediag.storage.novelty import NoveltyModel
from tests import students
from tests.agreement import assert_same_outputs, compute_outputs

MODELS = [
    *students.KINDS,
    *sorted(students.C_KINDS.keys() - {"four_heads"}),
    *range(int(os.environ.get("EDGEDIAG_RANDOM_NETWORKS", "3"))),
]
SANITIZER_FLAGS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
# Sanitizer checks in every inlined helper would take seconds to build.
FAST_BUILD_FLAGS = "-Dalways_inline=unused", "-Wno-psabi"
ARM_FLAGS = "-static", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
# The vector unit, the compiler command, and the emulator command.
BUILDS = {
    "AVX-512": (machine.AVX512, ["gcc", *SANITIZER_FLAGS], []),
    "AVX2": (machine.AVX2, ["gcc", *SANITIZER_FLAGS], []),
    "none": (machine.SCALAR, ["gcc", "-std=c99", *SANITIZER_FLAGS], []),
    "NEON": (machine.NEON, ["aarch64-linux-gnu-gcc", *ARM_FLAGS], ["qemu-aarch64"]),
}
# Each array is a separate allocation of the exact size, and the scratch memory starts as NaN.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static void *read_array(size_t count) {
    void *values = malloc(4 * count + !count);
    if (fread(values, 4, count, stdin) != count) exit(2);
    return values;
}
int main(void) {
    float *weights = read_array(%d), *gaussians = read_array(%d), *scratch = read_array(%d);
    float *cells = malloc(4 * WINDOW);
    const int32_t *first_gaussians = read_array(CLASSES + 1);
    const float *samples[CHANNELS];
    for (int channel = 0; channel < CHANNELS; channel++) samples[channel] = read_array(WINDOW);
    network(samples, weights, scratch);
    int predicted_class = find_best_class(scratch);
    float novelty = compute_squared_novelty(scratch, predicted_class, first_gaussians, gaussians);
    float results[] = {predicted_class, novelty, is_clipped(samples[0], WINDOW, cells)};
    fwrite(results, 4, 3, stdout);
    fwrite(scratch, 4, %d, stdout);
    fflush(stdout);
    _Exit(0);
}
"""


def get_model(name):
    return students.make_random_model(name) if isinstance(name, int) else students.export_student(name)


def make_novelty_model(plan, rng):
    """Return a random novelty model with two Gaussians per class."""
    count, size = 2 * plan.sizes[LOGITS], plan.sizes.get(FEATURES, 0)
    means, whiteners = rng.normal(size=(count, size)), np.tril(rng.normal(size=(count, size, size)))
    limits, names = np.ones(count // 2), tuple(f"feature[{index}]" for index in range(size))
    return NoveltyModel(np.arange(count) // 2, means.astype("f"), whiteners.astype("f"), limits, limits, names)


@pytest.fixture(params=BUILDS)
def build(request):
    unit, compiler, emulator = BUILDS[request.param]
    if missing_tools := [tool for tool in (compiler[0], *emulator) if not shutil.which(tool)]:
        pytest.skip(f"{' and '.join(missing_tools)} is not installed; .ci/run names the packages")
    if unit.flags and detect_vector_unit() not in (unit.name, "AVX-512"):
        # The compiler builds the same vectors from narrower instructions.
        unit = replace(unit, flags=machine.VECTOR_UNITS[detect_vector_unit()].flags, assembly={})
    return unit, [*compiler, *unit.flags], emulator


@pytest.mark.parametrize("name", MODELS)
def test_sanitized_build_matches_onnx_runtime(name, build, tmp_path):
    (unit, compiler, emulator), rng = build, np.random.default_rng(0)
    if unit.lanes == 16 and not unit.assembly and name not in ("two_branches", "fft", 0):
        pytest.skip("this processor has no AVX-512, and emulating its vectors is slow to compile")
    plan = plan_model(get_model(name), CAPABILITIES)
    network, novelty = render_network(plan, unit), make_novelty_model(plan, rng)
    clip_level = 3.5 if len(str(name)) % 2 else 99  # about half of the models get a clipped window
    window = np.minimum(rng.normal(0.5, 2, plan.shapes[SAMPLES]), clip_level).astype("f")
    gaussians, scratch = pack_gaussians(novelty, unit.lanes), np.full(network.scratch_floats, np.nan, "f")
    main = MAIN % (network.weights.size, gaussians.size, scratch.size, scratch.size)
    diagnosis = render_diagnosis(plan.shapes, network.outputs, unit.lanes)
    (tmp_path / "model.c").write_text(prepend_helpers(network.code + diagnosis + CLIPPING, unit) + main)
    subprocess.run([*compiler, *FAST_BUILD_FLAGS, "model.c", "-o", "model", "-lm"], cwd=tmp_path, check=True)
    input_arrays = network.weights, gaussians, scratch, 2 * np.arange(plan.sizes[LOGITS] + 1, dtype=np.int32), window
    stdout = subprocess.check_output(
        [*emulator, tmp_path / "model"], input=b"".join(map(np.ndarray.tobytes, input_arrays))
    )
    (predicted_class, compute_squared_novelty, clipped), scratch = np.split(np.frombuffer(stdout, "f"), [3])

    expected = compute_outputs(OnnxRuntimeBackend(get_model(name)), window)
    actual = {output: scratch[None, offset : offset + plan.sizes[output]] for output, offset in network.outputs.items()}
    assert_same_outputs(actual, expected, 3e-5)
    assert predicted_class == expected[LOGITS].argmax()
    assert clipped == is_clipped(window[0, :1])
    if FEATURES in expected:
        (expected_novelty,) = novelty.score_windows(expected[FEATURES], np.array([predicted_class], np.intp))
        assert compute_squared_novelty**0.5 == pytest.approx(expected_novelty, rel=1e-4)


@pytest.mark.parametrize("name", ["se_resnet", "all_the_rest", "logmel", "four_heads", 0])
def test_optimized_library_matches_onnx_runtime(name):
    reference = OnnxRuntimeBackend(get_model(name))
    windows = np.random.default_rng(0).normal(0.5, 2, (20, *reference.shapes[SAMPLES][1:])).astype(np.float32)
    assert_same_outputs(
        compute_outputs(NativeBackend(get_model(name)), windows), compute_outputs(reference, windows), 3e-5
    )


@pytest.mark.parametrize(
    ("name", "operator"), [("fft", PowerSpectrum), ("logmel", MelSpectrogram), ("uncentred_mel", MelSpectrogram)]
)
def test_spectrum_is_lowered_to_one_step_without_matmuls(name, operator):
    operators = [type(step) for step in plan_model(students.export_student(name), CAPABILITIES).steps]
    assert operators.count(operator) == 1
    assert operators.count(MatMul) == 2  # the network's convolution and linear layer
