"""The model-local functions of the `edgediag` domain, and the migration of files that spell them out."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgediag.backends.onnxruntime import open_session
from edgediag.baseline.features import build_feature_model
from edgediag.compiler.named_operators import read_model
from edgediag.export.onnx_model import to_onnx
from edgediag.importers.adapter import adapt_model
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.spec.errors import InputError
from edgediag.storage.migrations.onnx_operators import upgrade_onnx
from edgediag.storage.portable import to_portable, to_standalone
from tests import zoo

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored/onnx-2"
# Per file of format 2: its `normalize`, its channel count, its window and the named operator that it spells out.
OLD_FILES = {
    "fft": ("zscore+fft:divide=1+log:eps=0.01+zscore", 2, 36, "PowerSpectrum"),
    "mel": ("logmel:n_fft=16,hop=5,mels=4", 1, 64, "MelSpectrogram"),
    "tensorrt": ("zscore", 1, 32, "ZScore"),
}


def upgrade_file(name, model=None):
    manifest = SimpleNamespace(is_baseline=False, normalization=OLD_FILES[name][0])
    return upgrade_onnx(manifest, model or (STORED / f"{name}.onnx").read_bytes())


def export_equivalent_model(name):
    """Return what this release writes for the model in the stored file `name`."""
    normalize, channel_count, window, _ = OLD_FILES[name]
    conv, pool = (nn.Conv2d, nn.AdaptiveAvgPool2d) if name == "mel" else (nn.Conv1d, nn.AdaptiveAvgPool1d)
    model = nn.Sequential(conv(channel_count, 3, 3), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(3, 2)).eval()
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) % 7 - 2).reshape(parameter.shape) / 8
    preprocessor = Preprocessor(zoo.make_spec({"v": channel_count}, window, 8000.0, normalize))
    windows = torch.randn(6, channel_count, window, generator=torch.Generator().manual_seed(1))
    exported = to_onnx(Teacher(adapt_model(model, preprocessor(windows), None, 2), preprocessor, windows).graph())
    return to_portable(exported) if name == "tensorrt" else exported


def list_functions(model):
    return [function.name for function in onnx.load_from_string(model).functions]


def compute_logits(model, channel_count, window):
    samples = np.random.default_rng(0).standard_normal((1, channel_count, window), np.float32)
    return open_session(model, 1).run(["logits"], {"samples": samples})[0]


def get_named_node(model):
    """Return the spectrum node that the compiler reads from `model`, or else its z-score."""
    nodes = {node.op: node for node in read_model(model, True).list_required_nodes()}
    return nodes.get("PowerSpectrum") or nodes.get("MelSpectrogram") or nodes["LayerNormalization"]


@pytest.mark.parametrize("name", OLD_FILES)
def test_upgraded_file_matches_old_file_and_new_export(name):
    _, channel_count, window, function = OLD_FILES[name]
    upgraded, exported = upgrade_file(name), export_equivalent_model(name)
    assert list_functions(upgraded) == [function]
    assert list_functions(exported) == [function]
    expected = compute_logits((STORED / f"{name}.onnx").read_bytes(), channel_count, window)
    for model in (upgraded, exported, to_standalone(exported)):
        np.testing.assert_allclose(compute_logits(model, channel_count, window), expected, atol=1e-5)
    attributes, expected_attributes = get_named_node(upgraded).attributes, get_named_node(exported).attributes
    assert attributes.keys() == expected_attributes.keys()
    for key, value in attributes.items():
        assert value == pytest.approx(expected_attributes[key], rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("name", OLD_FILES)
def test_upgrade_is_idempotent(name):
    assert upgrade_file(name, upgrade_file(name)) == upgrade_file(name)


def test_upgrade_names_the_spectrum_of_an_old_baseline():
    model = (ROOT / "examples/monitor/baseline/vibration.fp32.onnx").read_bytes()
    upgraded = upgrade_onnx(SimpleNamespace(is_baseline=True, normalization="zscore"), model)
    assert get_named_node(upgraded).attributes == {"gain": 1.0}


def test_upgrade_does_not_import_onnx_for_a_plain_zscore():
    script = (
        "import sys, types; from edgediag.storage.migrations.onnx_operators import upgrade_onnx;"
        "upgrade_onnx(types.SimpleNamespace(is_baseline=False, normalization='zscore'), b'model');"
        "print('onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_spectrum_is_inlined_for_a_backend_without_spectra():
    ops = {node.op for node in read_model(upgrade_file("mel"), False).nodes}
    assert not any("MelSpectrogram" in op for op in ops)


def test_standalone_file_uses_only_the_default_domain():
    model = onnx.load_from_string(to_standalone(upgrade_file("fft")))
    assert not model.functions
    assert [opset.domain for opset in model.opset_import] == [""]


def test_attribute_that_disagrees_with_the_function_body_is_rejected():
    model = onnx.load_from_string(upgrade_file("mel"))
    call = next(node for node in model.graph.node if node.op_type == "MelSpectrogram")
    next(attribute for attribute in call.attribute if attribute.name == "hop").i = 50
    with pytest.raises(InputError, match="MelSpectrogram node is invalid"):
        read_model(model.SerializeToString(), True)


def test_baseline_feature_names_follow_the_output_order():
    bands = ["log_band_energy_0_4", "log_band_energy_4_8", "log_band_energy_8_12", "log_band_energy_12_16"]
    expected = [f"{name}[{channel}]" for channel in (0, 1) for name in (*bands, "log_kurtosis", "log_level")]
    assert list(build_feature_model(2, 32).feature_names) == expected
