"""Teachers that pruning cannot make fast: unusual networks, and ONNX files."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import edgediag
from edgediag import InputError
from edgediag.compression.recipes import plan_shapes
from edgediag.compression.search_space import SEARCH_SPACE, StudentBuilder
from edgediag.compression.settings import Settings
from edgediag.graph import cost, storage
from edgediag.graph.run import predict, zscore
from edgediag.importers.checkpoint import load_model
from edgediag.spec.target import load_target
from edgediag.training.relations import find_feature_name
from tests import tones, zoo
from tests.agreement import assert_close, assert_export_matches
from tests.zoo import Net


def make_builder(model, **options) -> StudentBuilder:
    teacher, _, _, windows = zoo.capture_teacher(model.eval(), **options)
    return StudentBuilder(teacher.graph(), torch.cat([windows, 3 * windows.flip(2), windows.roll(5, 2)]))


def plan_for_cpu(builder):
    return plan_shapes(SimpleNamespace(builder=builder, target=load_target("cpu")), None, False, False)


def build_recurrent_model():
    def forward(module, x):
        return module.out(module.lstm(module.stem(x).relu().transpose(1, 2))[0][:, -1])

    return Net(forward, stem=nn.Conv1d(1, 8, 8, 4), lstm=nn.LSTM(8, 64, batch_first=True), out=nn.Linear(64, 4))


def build_quadratic_model():
    def build_layer():
        convs = {name: nn.Conv1d(32, 32, 3, padding=1) for name in "abc"}
        return Net(lambda module, x: (module.a(x) * module.b(x) + module.c(x**2)).relu(), **convs)

    return nn.Sequential(nn.Conv1d(1, 32, 8, 2), *(build_layer() for _ in range(5)), zoo.make_head(32))


@pytest.mark.parametrize("build_model", [build_recurrent_model, build_quadratic_model])
def test_unprunable_teacher_gets_standard_student_first_and_keeps_its_blocks(build_model):
    builder = make_builder(build_model())
    shapes = plan_for_cpu(builder)
    assert shapes[0].standard
    assert cost.compute_size(builder.build_unfitted(shapes[0], 16)).macs < 30_000
    assert {node.name for node in builder.build_unfitted(SEARCH_SPACE[0], 16).nodes} == set(builder.teacher.by_name)


def test_sequential_teacher_gets_pruned_shapes_before_standard_ones():
    shapes = plan_for_cpu(
        make_builder(nn.Sequential(zoo.make_conv_block(1, 64, 16, 2), zoo.make_conv_block(64, 64), zoo.make_head(64)))
    )
    is_standard_student = [bool(shape.standard) for shape in shapes]
    assert not is_standard_student[0]
    assert is_standard_student == sorted(is_standard_student)


@pytest.mark.parametrize(("normalize", "uses_level"), [("zscore", False), ("none", True)])
def test_standard_student_uses_level_only_if_teacher_does(normalize, uses_level):
    builder = make_builder(build_quadratic_model(), normalize=normalize)
    student, windows = builder.build_student(plan_for_cpu(builder)[0], 8), builder.windows
    assert torch.allclose(predict(student, windows), predict(student, 9 * windows), atol=1e-3) != uses_level
    assert_close(predict(student, windows + 5), predict(student, windows))
    assert_export_matches(student, windows)


def test_spectral_onnx_teacher_also_gets_mlp_students(tmp_path):
    write_onnx_model(tmp_path / "net.onnx", "n", False, 18, length=zoo.WINDOW // 2)
    builder = make_builder(load_model(tmp_path / "net.onnx", None), channels=zoo.TWO_SENSORS, normalize="fft+log")
    shapes = plan_for_cpu(builder)
    assert {shape.standard for shape in shapes} == {"cnn", "mlp"}
    student = builder.build_student(next(shape for shape in shapes if shape.standard == "mlp"), 8)
    assert [node["weight"].shape for node in student.nodes if node.is_layer] == [(8, zoo.WINDOW), (4, 8)]
    assert_export_matches(student, builder.windows)


def write_onnx_model(
    path, batch, channels_last, opset, element_type=TensorProto.FLOAT, final_op="Softmax", length=zoo.WINDOW
):
    """Write a two-channel model with one hidden layer to `path`, and return its NumPy equivalent on (n, 2, length)."""
    rng, dtype = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(element_type)
    hidden_weight, output_weight, bias = (rng.standard_normal(shape) for shape in ((2 * length, 12), (12, 4), 4))
    initializers = {
        "first": hidden_weight.astype(dtype),
        "second": output_weight.astype(dtype),
        "bias": bias.astype(dtype),
    }
    initializers["flat"] = np.array([batch if isinstance(batch, int) else -1, 2 * length])
    steps = [
        ("Transpose", ["x"], {"perm": [0, 2, 1] if channels_last else [0, 1, 2]}),
        ("Reshape", ["0", "flat"], {}),
        ("MatMul", ["1", "first"], {}),
        ("Abs", ["2"], {}),
        ("MatMul", ["3", "second"], {}),
        ("Add", ["4", "bias"], {}),
        (final_op, ["5"], {}),
        ("ArgMax", ["6"], {"axis": 1}),
    ]
    graph = helper.make_graph(
        [
            helper.make_node(op, inputs, [str(index)], **attributes)
            for index, (op, inputs, attributes) in enumerate(steps)
        ],
        "teacher",
        [helper.make_tensor_value_info("x", element_type, (batch, length, 2) if channels_last else (batch, 2, length))],
        [
            helper.make_tensor_value_info("7", TensorProto.INT64, (batch, 1)),
            helper.make_tensor_value_info("6", element_type, (batch, 4)),
        ],
        [numpy_helper.from_array(array, name) for name, array in initializers.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return lambda windows: np.abs(windows.reshape(len(windows), -1) @ hidden_weight) @ output_weight + bias


@pytest.mark.parametrize(
    "model_options",
    [
        ("n", True, 13),
        (1, False, 21, TensorProto.FLOAT, "Identity"),
        (32, True, 18),
        ("n", False, 17, TensorProto.DOUBLE),
    ],
)
def test_onnx_teacher_gives_logits_in_every_mode_and_features_before_head(model_options, tmp_path):
    expected = write_onnx_model(tmp_path / "net.onnx", *model_options)
    teacher, _, _, windows = zoo.capture_teacher(load_model(tmp_path / "net.onnx", None), zoo.TWO_SENSORS)
    graph, normalized = teacher.graph(), zscore(windows).numpy()
    assert_close(predict(graph, windows), expected(normalized))
    assert graph.by_name[find_feature_name(graph)].op == "onnx"
    assert cost.compute_size(graph).macs == 2 * zoo.WINDOW * 12 + 12 * 4
    assert_close(predict(teacher.graph(["acoustic"]), windows[:, 1:]), expected(normalized * [[0], [1]]))
    assert_export_matches(storage.from_bytes(storage.to_bytes(graph)), windows)


@pytest.mark.parametrize(
    ("channels", "shape", "order"),
    [
        (2, ("SequenceLength", "BatchSize", 2), (1, 2, 0)),
        (2, ("n", 2, zoo.WINDOW, 1), (0, 1, 2, 3)),
        (2, ("n", zoo.WINDOW, 1, 2), (0, 3, 1, 2)),
        (2, ("n", 1, zoo.WINDOW, 2), (0, 3, 2, 1)),
        (1, ("n", 16, zoo.WINDOW // 16, 1), (0, 1, 2, 3)),
    ],
)
def test_onnx_teacher_accepts_sequence_and_image_layouts(channels, shape, order, tmp_path):
    """`order` permutes the file's axes to (batch, channels, time)."""
    weights = np.random.default_rng(0).standard_normal((channels * zoo.WINDOW, 4), np.float32)
    nodes = [
        helper.make_node("Transpose", ["x"], ["ordered"], perm=order),
        helper.make_node("Flatten", ["ordered"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, value_shape)
        for name, value_shape in (("x", shape), ("y", None))
    )
    graph = helper.make_graph(nodes, "teacher", [x], [y], [numpy_helper.from_array(weights, "weights")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), tmp_path / "a.onnx")
    teacher, _, _, windows = zoo.capture_teacher(load_model(tmp_path / "a.onnx", None), {"vibration": channels})
    assert_close(predict(teacher.graph(), windows), zscore(windows).flatten(1).numpy() @ weights)


def test_onnx_teacher_with_input_per_sensor_compresses_to_standard_students(tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "effort_factor", 0.1)
    example = (torch.ones(1, 1, tones.WINDOW), torch.ones(1, 1, tones.WINDOW))
    torch.onnx.export(tones.get_trained_teacher(), example, tmp_path / "net.onnx", verbose=False)
    arguments = {"calibration": tones.write_dataset(tmp_path / "data", 0), "progress": False, **tones.SETTINGS}
    bundle = edgediag.compress(tmp_path / "net.onnx", out=tmp_path / "bundle", **arguments)
    assert [mode.standard for mode in bundle.manifest.modes.values()] == [True] * 3
    assert "This is the standard student" in (bundle.path / "report.html").read_text("utf-8")
    windows, labels = tones.make_labelled_windows(100, seed=7)
    diagnoser = edgediag.Diagnoser(bundle.path)
    predictions = [diagnoser.predict(vibration=window[0], acoustic=window[1]).label for window in windows]
    assert np.mean(np.array(tones.CLASSES)[labels] == predictions) >= 0.97
    with pytest.raises(InputError, match="cannot be pruned"):
        edgediag.compress(tmp_path / "net.onnx", out=tmp_path / "other", recipe="paper", **arguments)


@pytest.mark.parametrize("content", [b"", b"no model"])
def test_invalid_onnx_file_is_rejected(content, tmp_path):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(InputError, match="cannot be read as an ONNX model"):
        load_model(tmp_path / "net.onnx", None)
