"""Each renderer's z-score against the reference in `spec/statistics.py`."""

import numpy as np
import pytest
from onnx import helper

from edgediag.compiler.c import network
from edgediag.compiler.c.machine import SCALAR, SSE2
from edgediag.compiler.int16 import ZSCORE_NORM, Int16MatMul, Int16ZScore, to_int16
from edgediag.compiler.plan import plan_model
from edgediag.compiler.triton import schedule
from edgediag.spec.model import INVERSE_LEVELS, LOGITS, SAMPLES
from edgediag.spec.statistics import VARIANCE_EPSILON, compute_level, compute_zscores
from tests.compiler.harness import run_c, run_triton
from tests.tiny_bundle import make_onnx_model

LENGTH = 250  # not a multiple of any vector's lanes
NOISE = np.random.default_rng(0).standard_normal(LENGTH)
IMPULSE = np.eye(LENGTH)[17]
# One channel each: a tiny and a huge gain, a large offset, the highest possible crest factor, and a constant.
FLOAT_SAMPLES = np.array([1e-6 * NOISE, 1e6 * NOISE, 1000 + NOISE, IMPULSE, np.full(LENGTH, 0.7)], np.float32)
INT16_SAMPLES = np.array(
    [3 * NOISE, 32767 * np.sign(NOISE), 30000 + 50 * NOISE, -32768 * IMPULSE, np.full(LENGTH, 7)], np.int16
)
INT16_SCALES = np.array([1e-6, 1e3, 1, 2**-15, 0.1], np.float32)
INT16_RESOLUTION = np.sqrt(LENGTH) / ZSCORE_NORM


def plan_zscore_model(capabilities):
    """Return a plan whose logits are the z-scores. An identity convolution makes the int16 form store them as int16."""
    channel_count = len(FLOAT_SAMPLES)
    nodes = [
        helper.make_node(
            "LayerNormalization", [SAMPLES, "scale"], ["zscores", "", INVERSE_LEVELS], epsilon=VARIANCE_EPSILON
        ),
        helper.make_node("Conv", ["zscores", "identity"], ["copy"]),
        helper.make_node("Flatten", ["copy"], [LOGITS]),
    ]
    weights = {
        "scale": np.full(LENGTH, np.sqrt((LENGTH - 1) / LENGTH), np.float32),
        "identity": np.eye(channel_count, dtype=np.float32)[..., None],
    }
    output_shapes = {LOGITS: (1, channel_count * LENGTH), INVERSE_LEVELS: (1, channel_count, 1)}
    return plan_model(
        make_onnx_model(nodes, {SAMPLES: (1, channel_count, LENGTH)}, output_shapes, weights), capabilities
    )


def assert_matches_reference(outputs, samples, tolerance):
    np.testing.assert_allclose(outputs[LOGITS], compute_zscores(samples).ravel(), rtol=1e-5, atol=tolerance)
    expected_inverse_levels = 1 / np.sqrt(compute_level(samples) ** 2 + VARIANCE_EPSILON)
    np.testing.assert_allclose(outputs[INVERSE_LEVELS], expected_inverse_levels, rtol=1e-5)


@pytest.mark.parametrize("unit", [SCALAR, SSE2], ids=["scalar", "vector"])
def test_c_zscore_matches_reference(unit, tmp_path):
    outputs = run_c(plan_zscore_model(network.CAPABILITIES), unit, {SAMPLES: FLOAT_SAMPLES[None]}, tmp_path)
    assert_matches_reference(outputs, FLOAT_SAMPLES, 1e-5)


def test_c_zscore_of_int16_samples_matches_reference(tmp_path):
    plan = plan_zscore_model(network.CAPABILITIES)
    outputs = run_c(plan, SCALAR, {SAMPLES: INT16_SAMPLES[None]}, tmp_path, INT16_SCALES)
    assert_matches_reference(outputs, INT16_SAMPLES * INT16_SCALES[:, None], 1e-5)


def test_int16_form_uses_integer_zscore():
    plan = to_int16(plan_zscore_model(network.CAPABILITIES))
    assert [type(step) for step in plan.steps[:2]] == [Int16ZScore, Int16MatMul]


def test_int16_zscore_of_float_samples_matches_reference(tmp_path):
    plan = to_int16(plan_zscore_model(network.CAPABILITIES))
    outputs = run_c(plan, SCALAR, {SAMPLES: FLOAT_SAMPLES[None]}, tmp_path)
    assert_matches_reference(outputs, FLOAT_SAMPLES, INT16_RESOLUTION)


def test_int16_zscore_of_int16_samples_matches_reference(tmp_path):
    plan = to_int16(plan_zscore_model(network.CAPABILITIES))
    outputs = run_c(plan, SCALAR, {SAMPLES: INT16_SAMPLES[None]}, tmp_path, INT16_SCALES)
    assert_matches_reference(outputs, INT16_SAMPLES * INT16_SCALES[:, None].astype(np.float64), INT16_RESOLUTION)


def test_triton_zscore_matches_reference():
    pytest.importorskip("triton")
    outputs = run_triton(plan_zscore_model(schedule.CAPABILITIES), {SAMPLES: FLOAT_SAMPLES[None]})
    assert_matches_reference(outputs, FLOAT_SAMPLES, 1e-5)
