"""Models with inputs other than the samples, in each renderer, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from edgediag.compiler.c import network
from edgediag.compiler.c.machine import SCALAR, SSE2
from edgediag.compiler.int16 import to_int16
from edgediag.compiler.plan import plan_model
from edgediag.compiler.triton import schedule
from edgediag.spec.errors import InputError
from edgediag.spec.model import INVERSE_LEVELS, LOGITS, SAMPLES
from tests.agreement import assert_same_outputs
from tests.compiler.harness import run_c, run_triton
from tests.students import make_auxiliary_input_model
from tests.tiny_bundle import make_onnx_model


def make_linear_model(auxiliary_shape=(1, 5)):
    """Return an ONNX file whose linear layer reads the auxiliary input `orders` directly, and as its bias."""
    nodes = [
        helper.make_node("LayerNormalization", [SAMPLES, "ones"], ["zscores", "", INVERSE_LEVELS]),
        helper.make_node("MatMul", ["orders", "weight"], ["projected"]),
        helper.make_node("Add", ["projected", "orders"], [LOGITS]),
    ]
    weights = {"ones": np.ones(32, np.float32), "weight": np.random.default_rng(0).normal(size=(5, 5)).astype("f")}
    inputs = {SAMPLES: (1, 1, 32), "orders": auxiliary_shape}
    return make_onnx_model(nodes, inputs, {LOGITS: auxiliary_shape, INVERSE_LEVELS: (1, 1, 1)}, weights)


MODELS = {"convolutional": make_auxiliary_input_model(channels=2), "linear": make_linear_model()}


def run_reference(model):
    """Return random inputs, and ONNX Runtime's flattened outputs for them."""
    session, rng = onnxruntime.InferenceSession(model), np.random.default_rng(1)
    inputs = {value.name: rng.normal(1, 0.5, value.shape).astype(np.float32) for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs()]
    return inputs, {name: values.ravel() for name, values in zip(names, session.run(names, inputs), strict=True)}


def test_plan_lists_samples_then_auxiliary_inputs_then_outputs():
    plan = plan_model(make_auxiliary_input_model(), network.CAPABILITIES)
    assert plan.auxiliary_inputs == ("gains", "orders", "speed")
    assert list(plan.shapes) == [SAMPLES, "gains", "orders", "speed", LOGITS, INVERSE_LEVELS]


def test_plan_rejects_auxiliary_input_of_other_rank():
    with pytest.raises(InputError, match=r"'orders' has the shape \(1, 2, 5\), expected \(1, size\)"):
        plan_model(make_linear_model((1, 2, 5)), network.CAPABILITIES)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("unit", [SCALAR, SSE2], ids=["scalar", "vector"])
def test_c_matches_onnx_runtime(name, unit, tmp_path):
    inputs, expected = run_reference(MODELS[name])
    assert_same_outputs(run_c(plan_model(MODELS[name], network.CAPABILITIES), unit, inputs, tmp_path), expected, 3e-5)


@pytest.mark.parametrize("name", MODELS)
def test_int16_c_matches_onnx_runtime(name, tmp_path):
    inputs, expected = run_reference(MODELS[name])
    plan = to_int16(plan_model(MODELS[name], network.CAPABILITIES))
    assert_same_outputs(run_c(plan, SCALAR, inputs, tmp_path), expected, 1e-3)


def test_triton_matches_onnx_runtime():
    pytest.importorskip("triton")
    inputs, expected = run_reference(MODELS["convolutional"])
    assert_same_outputs(run_triton(plan_model(MODELS["convolutional"], schedule.CAPABILITIES), inputs), expected, 3e-5)
