import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgediag.backends.onnxruntime import open_session
from tests.cli.runner import run_cli
from tests.tiny_bundle import CLASSES, convert_for_gpu, make_sensor_tones, write_tiny_bundle


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tiny_bundle(tmp_path / "edge", convert_for_gpu).path


def test_exported_onnx_file_is_self_contained(bundle):
    assert run_cli("export", bundle, "--format", "onnx").status == 0
    session = open_session("edge.vibration+acoustic.fp32.onnx", 1)
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    samples = np.stack([make_sensor_tones("bearing")[sensor["name"]] for sensor in metadata["sensors"]])
    logits, inverse_levels = session.run(["logits", "inverse_levels"], {"samples": samples[None]})
    assert (metadata["classes"], metadata["classes"][logits.argmax()]) == (list(CLASSES), "bearing")
    np.testing.assert_allclose(1 / inverse_levels.ravel(), samples.std(1), rtol=1e-4)
    assert all(len(node.output) == 1 for node in onnx.load("edge.vibration+acoustic.fp32.onnx").graph.node)


def test_existing_file_is_replaced_only_with_force(bundle):
    Path("mine.onnx").write_text("precious")
    arguments = "export", bundle, "--out", "mine.onnx", "--mode", "acoustic", "--precision", "fp16"
    assert "--force" in run_cli(*arguments).stderr
    assert Path("mine.onnx").read_text() == "precious"
    assert run_cli(*arguments, "--force", "--json").report["files"][0]["precision"] == "fp16"
    assert open_session("mine.onnx", 1).get_inputs()[0].shape == [1, 1, 256]


def test_export_and_infer_share_cached_engines(bundle, gpu_machine, engine_cache):
    machine = gpu_machine()
    files = run_cli("export", bundle, "--format", "tensorrt", "--precision", "int8", "--json").report["files"]
    assert {Path(file["path"]) for file in files} == set(engine_cache.glob("*.engine"))
    assert len(files) == 3
    build_count = len(machine.trt.builds)
    assert run_cli("export", bundle, "--precision", "int8", "--out", "both.engine").status == 0
    assert Path("both.engine").read_bytes() == Path(files[0]["path"]).read_bytes()
    frames = np.stack(list(make_sensor_tones("rotor").values()), 1).tobytes()
    outcome = run_cli("infer", bundle, "-", "--backend", "tensorrt", "--precision", "int8", "--json", stdin=frames)
    assert (outcome.lines[0]["label"], len(machine.trt.builds)) == ("rotor", build_count)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "tflite"], "Choose tensorrt, onnx or c"),
        (["--format", "onnx", "--precision", "int4"], "--precision fp16 or --precision fp32 or --precision int8"),
        (["--format", "onnx", "--mode", "sound"], "Choose from vibration+acoustic"),
        (["--format", "onnx", "--out", "."], "is a folder"),
        (["--out", "edge/acoustic.fp32.onnx", "--force"], "belongs to the bundle"),
        (["--out", "edge/manifest.json/x.onnx"], "Cannot write"),
    ],
)
def test_invalid_options_are_reported(arguments, message, bundle):
    outcome = run_cli("export", bundle, *arguments)
    assert outcome.status == 2
    assert message in outcome.stderr
