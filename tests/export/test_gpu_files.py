"""The files that are written for TensorRT: through ONNX Runtime, and through TensorRT-RTX's real parser and builder."""

from functools import cache

import numpy as np
import onnx
import pytest
import torch

from edgediag import Diagnoser, GuardError, compress
from edgediag.backends.onnxruntime import open_session
from edgediag.backends.tensorrt.library import TensorRt, find_fp32_layers, find_preprocessing_layers
from edgediag.compression.settings import Settings
from edgediag.compression.time_model import estimate_latency_us
from edgediag.export.half import to_fp16
from edgediag.export.onnx_model import to_onnx
from edgediag.export.quantize import to_int8
from edgediag.spec.target import load_target
from edgediag.storage.portable import detect_precision, to_portable, to_standalone
from tests import tones, zoo
from tests.cli.runner import run_cli

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
MODELS = ["image", "residual_with_squeeze_excite", "flattened_branches", "depthwise_and_grouped", "perceptron"]
MODELS += ["transformer", "plain"]  # one goes through `torch.onnx`, and one overflows integer kernels


@pytest.fixture(scope="module")
def rtx():
    return TensorRt(pytest.importorskip("tensorrt_rtx_bindings", reason="TensorRT-RTX has no wheels for this machine"))


@pytest.fixture
def small_job(monkeypatch, tmp_path):
    monkeypatch.setattr(Settings, "effort_factor", 0.05)
    return tones.write_dataset(tmp_path / "calibration", seed=0)


@cache
def export_all_precisions(name, normalize=None):
    """The model's file in each precision, and some windows."""
    torch.manual_seed(0)
    entry = zoo.ZOO[name]
    teacher, _, _, windows = zoo.capture_teacher(
        zoo.randomize_norms(entry.build()), entry.channels, normalize or entry.normalize
    )
    portable = to_portable(fp32 := to_onnx(teacher.graph()))
    files = {"fp32": fp32, "fp16": to_fp16(portable), "int8": to_int8(portable, windows.numpy(), "tensorrt")}
    return files, windows.numpy()


def compute_outputs(model, window):
    return open_session(model, 1, simulate_int8=True).run(["logits", "inverse_levels"], {"samples": window[None]})


def assert_same_outputs(actual, expected, tolerance):
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=tolerance * np.abs(expected[0]).max())
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-4)
    assert [(array.dtype, array.shape) for array in actual] == [(array.dtype, array.shape) for array in expected]


@pytest.mark.parametrize("name", MODELS)
def test_every_precision_matches_fp32_and_builds(name, request):
    files, windows = export_all_precisions(name)
    for precision, tolerance in (("fp32", 1e-4), ("fp16", 0.01), ("int8", 0.1)):
        assert detect_precision(files[precision]) == precision
        expected = compute_outputs(files["fp32"], windows[0])
        assert_same_outputs(compute_outputs(to_portable(files[precision]), windows[0]), expected, tolerance)
    assert all(request.getfixturevalue("rtx").build(model) for model in files.values())


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_preprocessing_stays_in_fp32(precision):
    files, windows = export_all_precisions(
        "image", "zscore+logmel:n_fft=32,hop=8,mels=8"
    )  # it has a convolution of its own
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(to_standalone(files[precision]))).graph
    producers = {name: node for node in graph.node for name in node.output}
    preprocessor = [
        node for node in graph.node if node.name.startswith("preprocessing") and "Linear" not in node.op_type
    ]
    sources = {producers[name].op_type for node in preprocessor for name in node.input if name in producers}
    assert {"Conv", "MatMul"} <= sources
    assert not sources & {"Cast", "DequantizeLinear"}
    for gain in (1e-7, 1e5):  # beyond what FP16 holds
        actual, expected = (
            compute_outputs(files[precision], gain * windows[0]),
            compute_outputs(files["fp32"], gain * windows[0]),
        )
        assert_same_outputs(actual, expected, 0.1)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_parses_only_portable_files_and_preprocessing_layers_are_found(precision, rtx):
    files, _ = export_all_precisions("image", "zscore+logmel:n_fft=32,hop=8,mels=8")
    trt, logger = rtx.module, rtx.module.Logger(rtx.module.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    rejected_network, network = builder.create_network(0), builder.create_network(0)
    assert not trt.OnnxParser(rejected_network, logger).parse(files["fp32"])
    assert (parser := trt.OnnxParser(network, logger)).parse(files[precision]), parser.get_error(0)
    fp32_preprocessing = list(find_preprocessing_layers(network))
    assert {layer.get_output(0).dtype for layer in fp32_preprocessing} <= {trt.float32, trt.int64}
    assert {"ELEMENTWISE", "CONSTANT", "CONVOLUTION"} <= {layer.type.name for layer in fp32_preprocessing}
    if precision == "fp16":
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        computing = [layer for layer in layers if layer.num_inputs and layer.type.name != "CAST"]
        typed = {layer.name for layer in computing if layer.get_output(0).dtype == trt.float32}
        found = {layer.name for layer in find_fp32_layers(network)} & {layer.name for layer in computing}
        assert typed <= found
        assert typed - {layer.name for layer in fp32_preprocessing}
        fp16_layers = [layer for layer in computing if layer.get_output(0).dtype == trt.float16]
        convolutions = {layer.name for layer in fp16_layers if layer.type.name == "CONVOLUTION"}
        assert convolutions
        assert not convolutions & found


def test_a_jetson_bundle_builds_in_every_mode_and_precision_and_runs_on_the_cpu(small_job, tmp_path, request):
    torch.save(tones.get_trained_teacher().state_dict(), tmp_path / "net.pth")
    outcome = run_cli(
        *("compress", tmp_path / "net.pth", "--model", tones.SOURCE, "--window", tones.WINDOW, "--normalize", "zscore"),
        *("--modality", "vibration=0", "--modality", "acoustic=1", "--calibration", small_job),
        *("--target", "jetson-orin-nano", "--out", tmp_path / "edge"),
    )
    assert "Target: jetson-orin-nano" in outcome.stdout
    assert "latency (" not in outcome.stdout
    diagnoser = Diagnoser(tmp_path / "edge")
    assert {student.file.precision for student in diagnoser.students.values()} == {"fp32"}
    for mode in diagnoser.manifest.modes.values():
        assert [file.precision for file in mode.files] == ["fp16", "fp32", "int8"]
        assert mode.size.macs < mode.teacher_size.macs
        for path in (*(file.path for file in mode.files), mode.teacher_path):
            assert request.getfixturevalue("rtx").build(diagnoser.bundle.read(path))


def test_precision_that_fails_guards_is_omitted(small_job, tmp_path, monkeypatch):
    def quantize_and_negate(*arguments):
        model = onnx.load_from_string(to_int8(*arguments))
        next(node for node in model.graph.node if node.name == "logits").op_type = "Neg"
        return model.SerializeToString()

    monkeypatch.setattr("edgediag.export.quantize.to_int8", quantize_and_negate)
    with pytest.warns(UserWarning, match="int8 fails the guards"):
        bundle = compress(
            tones.get_trained_teacher(),
            small_job,
            out=tmp_path / "edge",
            progress=False,
            target="raspberry-pi-5",
            modes=["vibration+acoustic"],
            **tones.SETTINGS,
        )
    assert {file.precision for mode in bundle.manifest.modes.values() for file in mode.files} == {"fp32"}


def test_latency_budget_is_rejected_for_remote_target(small_job, tmp_path):
    settings = tones.SETTINGS | {"out": tmp_path / "edge", "progress": False, "target": "jetson-agx-orin"}
    with pytest.raises(GuardError, match="parameters and is still too large"):
        compress(tones.get_trained_teacher(), small_job, max_params=10, **settings)
    with pytest.raises(ValueError, match="the target is jetson-agx-orin"):
        compress(tones.get_trained_teacher(), small_job, max_latency=1, **settings)


def test_time_estimate_prefers_wide_layers_on_gpu_and_narrow_on_cpu():
    def graph(width, depth):
        layers = [
            zoo.make_conv_block(1, width),
            *(zoo.make_conv_block(width, width) for _ in range(depth - 1)),
            zoo.make_head(width),
        ]
        return zoo.capture_teacher(torch.nn.Sequential(*layers).eval())[0].graph()

    shapes = {"wide": graph(64, 2), "deep": graph(8, 5)}
    for name, best in (
        ("cpu", "deep"),
        ("raspberry-pi-5", "deep"),
        ("jetson-orin-nano", "wide"),
        ("desktop-gpu", "wide"),
    ):
        assert min(shapes, key=lambda shape: estimate_latency_us(shapes[shape], load_target(name))) == best
