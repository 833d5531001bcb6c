import itertools
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from edgediag.backends.native.backend import NativeBackend
from edgediag.compression.channels import analyze_channels
from edgediag.compression.inspection import inspect_graph
from edgediag.compression.search_space import SEARCH_SPACE, StudentBuilder
from edgediag.compression.surgery import remove_channels
from edgediag.graph import cost, storage
from edgediag.graph.run import predict
from edgediag.importers.adapter import Adapter, adapt_model
from edgediag.importers.teacher import Preprocessor, Teacher, make_classifier
from edgediag.spec.errors import InputError, UnsupportedError
from edgediag.training.loop import optimize_graph
from edgediag.training.losses import Minibatch, Objective
from edgediag.training.relations import find_feature_name
from tests import zoo
from tests.agreement import assert_close, assert_export_matches, assert_removal_is_exact

UNSUPPORTED_BY_NATIVE = {
    "channel_shuffle",
    "fft_in_forward",
    "stft_in_forward",
    "shared_encoder_over_the_batch",
    "careless",
}


@cache
def capture_zoo_model(name) -> tuple[Teacher, Adapter, Preprocessor, torch.Tensor]:
    torch.manual_seed(0)
    entry = zoo.ZOO[name]
    return zoo.capture_teacher(zoo.randomize_norms(entry.build()), entry.channels, entry.normalize)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_capture_removal_and_export_change_no_output(name, monkeypatch):
    teacher, adapter, preprocessor, windows = capture_zoo_model(name)
    for sensors in teacher.spec.list_modes():
        graph, mode_windows = teacher.graph(sensors), windows[:, teacher.spec.get_channel_indices(sensors)]
        expected = make_classifier(adapter.compute_logits, preprocessor, sensors)(mode_windows.numpy())
        logits = predict(graph, mode_windows)
        activation = (
            torch.log_softmax
            if "log_softmax" in name
            else torch.softmax
            if "softmax" in name or "voting" in name
            else None
        )
        assert_close(activation(logits, 1) if activation else logits, expected)

        sliced = assert_removal_is_exact(graph, mode_windows, np.random.default_rng(0))
        assert cost.compute_size(sliced).parameters < cost.compute_size(graph).parameters
        assert predict(sliced, mode_windows).shape == (len(mode_windows), zoo.CLASSES)
        model = assert_export_matches(sliced, mode_windows).SerializeToString()
        assert_close(
            storage.GraphModule(storage.from_bytes(storage.to_bytes(sliced)))(mode_windows),
            predict(sliced, mode_windows),
        )
    monkeypatch.setattr("edgediag.backends.native.toolchain.FLAGS", ("-O0",))  # compiles four times as fast
    with pytest.raises(UnsupportedError, match="no kernel for") if name in UNSUPPORTED_BY_NATIVE else nullcontext():
        assert_close(NativeBackend(model).compute_logits(mode_windows.numpy()), predict(sliced, mode_windows))
    if zoo.ZOO[name].convolutional:
        assert inspect_graph(teacher.graph()).prunable_fraction >= 0.95


@pytest.mark.parametrize("name", zoo.ZOO)
def test_students_can_be_pruned_and_trained(name):
    teacher, _, _, windows = capture_zoo_model(name)
    sensors = teacher.spec.list_modes()[-1]
    windows = torch.randn(
        16, len(teacher.spec.get_channel_indices(sensors)), zoo.WINDOW, generator=torch.Generator().manual_seed(0)
    )
    builder = StudentBuilder(teacher.graph(sensors), windows)
    assert_close(predict(builder.build_unpruned(), windows), predict(builder.teacher, windows))

    student = builder.build_student(SEARCH_SPACE[0], 4)
    assert cost.compute_size(student).macs < cost.compute_size(builder.teacher).macs
    batches = itertools.repeat(Minibatch([windows], torch.arange(16) % zoo.CLASSES))
    trained = optimize_graph(student, batches, Objective(find_feature_name(student)), 2, 1e-2)
    before, after = predict(student, windows), predict(trained, windows)
    assert after.isfinite().all()
    assert not torch.equal(before, after)


def test_dead_channels_of_flattened_branches_are_removed_at_their_exact_offsets():
    torch.manual_seed(0)
    module, dead_channels = zoo.randomize_norms(zoo.build_flattened_branches()), {"a.0": [0, 4], "b.0": [1, 2, 9]}
    for layer, indices in dead_channels.items():
        norm = module.get_submodule(layer.replace("0", "1"))
        norm.weight.data[indices] = norm.bias.data[indices] = 0
    teacher, adapter, preprocessor, windows = zoo.capture_teacher(module, zoo.TWO_SENSORS)
    graph = teacher.graph()
    channels = analyze_channels(graph)
    keep = channels.make_keep_mask()
    for name, title in graph.titles.items():
        if title in dead_channels:
            keep[channels.labels[name].ids[dead_channels[title]]] = False
    sliced = remove_channels(graph, channels, keep)
    assert sliced.nodes[-1]["weight"].shape == (4, 4 * 16 + 7 * 8)
    assert_close(predict(sliced, windows), adapter.compute_logits(preprocessor(windows)))


@pytest.mark.parametrize(
    ("name", "locked_layer", "reason"),
    [
        ("layer_norm_across_channels", "before.0", "works across channels"),
        ("mean_across_channels", "before.0", "works across channels"),
        ("channel_shuffle", "before.0", "several axes"),
        ("hidden_as_wide_as_the_classes", "3", "class outputs"),
    ],
)
def test_only_unprunable_layers_are_locked_and_have_reason(name, locked_layer, reason):
    layers = {layer.name: layer for layer in inspect_graph(capture_zoo_model(name)[0].graph()).layers}
    assert reason in layers[locked_layer].locked
    assert not layers[locked_layer].groups
    prunable_layers = [layer for layer in layers.values() if layer.groups]
    assert len(prunable_layers) == 2
    assert not any(layer.locked for layer in prunable_layers)


def test_residual_stream_and_its_gate_form_one_group():
    groups = inspect_graph(capture_zoo_model("residual_with_squeeze_excite")[0].graph()).groups
    assert sorted(group.layers for group in groups) == [["down.0", "skip"], ["squeeze"], ["stem.0", "body.0", "excite"]]


@pytest.mark.parametrize("name", ["flattened_branches", "stacked_then_split", "stacked"])
def test_mode_has_no_layers_for_absent_sensor(name):
    teacher, _, _, windows = capture_zoo_model(name)
    mode_windows = windows[:, teacher.spec.get_channel_indices(["acoustic"])]
    model = assert_export_matches(
        StudentBuilder(teacher.graph(["acoustic"]), mode_windows).build_unfitted(SEARCH_SPACE[-1], 99), mode_windows
    )
    convs = [node for node in model.graph.node if node.op_type == "Conv"]
    weights = {constant.name: constant.dims for constant in model.graph.initializer}
    assert len(convs) == (2 if name == "stacked" else 1)
    assert weights[convs[0].input[1]][1] == 1


@pytest.mark.parametrize("name", ["unequal_branches_after_a_joint_norm", "attention_with_a_class_token"])
def test_student_output_depends_on_every_sensor(name):
    teacher, _, _, windows = capture_zoo_model(name)
    student = StudentBuilder(teacher.graph(), windows).build_student(SEARCH_SPACE[0], 4)
    for row in range(windows.shape[1]):
        changed = windows.clone()
        changed[:, row] = windows[:, row].flip(0)
        assert not torch.allclose(predict(student, changed), predict(student, windows), atol=1e-6)


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.clone])
def test_single_output_is_score_of_second_class(activation):
    torch.manual_seed(0)
    _, _, preprocessor, windows = capture_zoo_model("plain")
    model = zoo.Net(lambda self, x: activation(self.fc(x[:, 0])[:, 0]), fc=nn.Linear(zoo.WINDOW, 1)).eval()
    graph = Teacher(adapt_model(model, preprocessor(windows), class_count=2), preprocessor, windows).graph()
    assert_close(
        predict(graph, windows).softmax(1)[:, 1], model.fc(preprocessor(windows)[0][:, 0])[:, 0].sigmoid().detach()
    )


def test_branch_of_absent_sensor_has_no_empty_weights():
    teacher, _, _, windows = capture_zoo_model("unequal_branches_after_a_joint_norm")
    student = StudentBuilder(teacher.graph(["acoustic"]), windows[:, 1:]).build_student(SEARCH_SPACE[0], 4)
    assert all(node["weight"].numel() for node in student.nodes if node.is_layer)
    assert_export_matches(student, windows[:, 1:])


def test_mac_and_parameter_counts_match_formulas():
    size = cost.compute_size(capture_zoo_model("stacked")[0].graph())
    assert size.macs == 64 * 8 * 2 * 9 + 64 * 8 * 8 * 3 + 8 * 4
    assert size.parameters == 8 * (2 * 9 + 1) + 8 * (8 * 3 + 1) + 4 * (8 + 1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.net(x if x.sum() > 0 else -x), "depends on the data"),
        (lambda self, x, labels: self.net(x), "needs labels"),
        (lambda self, x: self.net(x - x.mean(0)), "other windows"),
        (lambda self, x: self.net(x + torch.randn_like(x)), "chance"),
    ],
)
def test_model_without_static_path_is_rejected_with_wrapper_hint(forward, message):
    with pytest.raises(InputError, match=f"(?s){message}.*class Wrapper"):
        zoo.capture_teacher(zoo.Net(forward, net=nn.Sequential(zoo.make_conv_block(1, 8), zoo.make_head(8))).eval())
