"""The cuda backend against ONNX Runtime: on a GPU if there is one, and always in Triton's interpreter."""

import os

import numpy as np
import pytest

pytest.importorskip("torch")  # tests.students and tests.agreement import it

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.backends.registry import CUDA
from edgediag.compiler.triton import schedule
from edgediag.spec.model import INVERSE_LEVELS, SAMPLES
from tests import students
from tests.agreement import assert_same_outputs, compute_outputs
from tests.tiny_bundle import WINDOW, make_tone_model


@pytest.fixture(params=students.KINDS)
def student(request):
    return students.export_student(request.param)


def assert_matches_onnxruntime(model, count):
    cpu, cuda = OnnxRuntimeBackend(model), CUDA.create_loader(1)(model)
    windows = np.random.default_rng(0).normal(0.5, 2, (count, *cpu.shapes[SAMPLES][1:])).astype(np.float32)
    # Plain TF32 rounds to 5e-4, and would fail this.
    assert_same_outputs(compute_outputs(cuda, windows), compute_outputs(cpu, windows), 3e-5)


def test_each_student_architecture_matches_onnxruntime(student, uses_real_gpu):
    assert_matches_onnxruntime(student, 200 if uses_real_gpu else 1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEDIAG_RANDOM_NETWORKS", "10"))))
def test_random_shapes_match_in_one_block_and_in_many(seed, uses_real_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "TRIPS_PER_LAUNCH", (1000, -1000)[seed % 2])
    assert_matches_onnxruntime(students.make_random_model(seed), 20 if uses_real_gpu else 1)


def test_inverse_levels_are_correct_for_extreme_flat_and_non_finite_channels(uses_real_gpu):
    noise = np.random.default_rng(0).standard_normal(WINDOW)
    channels = [
        1e-4 * noise,
        1e4 * noise,
        1000 + noise,
        np.full(WINDOW, 0.7),
        *(np.r_[noise[1:], x] for x in (np.nan, np.inf)),
    ]
    (levels,) = compute_outputs(CUDA.create_loader(1)(make_tone_model(6)), np.array([channels], np.float32))[
        INVERSE_LEVELS
    ]
    expected = np.r_[np.array([1e4, 1e-4, 1]) / noise.std(), 1e15, np.nan, np.nan]
    np.testing.assert_allclose(levels, expected, rtol=1e-4)
