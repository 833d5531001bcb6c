"""Bundles of format 2 are converted to format 3 as they are read."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgediag import Diagnoser
from edgediag.baseline.features import build_feature_model
from edgediag.spec.model import FEATURES
from edgediag.spec.statistics import compute_kurtosis, compute_mean_square, compute_zscores
from edgediag.storage.bundle import open_bundle
from edgediag.storage.novelty import NoveltyModel
from tests.agreement import compute_outputs

ROOT = Path(__file__).parents[2]
# One for each feature layout of format 2.
FORMAT_2_BUNDLES = "tests/stored/bundle-2", "tests/stored/bundle-2-smoothness", "examples/monitor/baseline"


@pytest.mark.parametrize("path", FORMAT_2_BUNDLES)
def test_migrated_novelty_model_scores_with_the_stored_whiteners(path):
    bundle = open_bundle(ROOT / path)
    assert bundle.manifest.format_version == 2
    for mode in bundle.manifest.modes.values():
        stored = np.load(io.BytesIO((bundle.path / mode.novelty_path).read_bytes()))
        model = NoveltyModel.from_bytes(bundle.read(mode.novelty_path))
        assert np.array_equal(model.scaled_whiteners, stored["whiteners"])
        assert len(set(model.feature_names)) == stored["means"].shape[1]


@pytest.mark.parametrize("path", FORMAT_2_BUNDLES)
def test_migrated_feature_names_identify_the_columns(path):
    diagnoser = Diagnoser(ROOT / path, "onnxruntime")
    student, rng = diagnoser.students["vibration+acoustic"], np.random.default_rng(0)
    window = np.stack([rng.laplace(size=diagnoser.window), rng.uniform(size=diagnoser.window).cumsum() % 7], dtype="f")
    (features,) = compute_outputs(student.backend, [window])[FEATURES]
    values = dict(zip(student.novelty.feature_names, features, strict=True))
    expected = {"kurtosis": compute_kurtosis(window)}
    if not diagnoser.manifest.is_baseline:
        expected["slope_power"] = compute_mean_square(np.diff(compute_zscores(window)))
    for name, channel_values in expected.items():
        for channel, value in enumerate(channel_values):
            key = f"{name}[{channel}]"
            assert (values[key] if key in values else np.exp(values[f"log_{key}"])) == pytest.approx(value, rel=0.02)


def test_migrated_baseline_has_the_feature_names_of_a_new_one():
    bundle = open_bundle(ROOT / "examples/monitor/baseline")
    model = NoveltyModel.from_bytes(bundle.read(bundle.manifest.modes["vibration+acoustic"].novelty_path))
    assert model.feature_names == tuple(build_feature_model(2, bundle.manifest.window).feature_names)


def test_second_opening_of_an_old_baseline_does_not_import_onnx():
    path = ROOT / "examples/monitor/baseline"
    Diagnoser(path, "onnxruntime")
    program = f"import sys, edgediag; edgediag.Diagnoser({str(path)!r}, 'onnxruntime'); print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "False"
