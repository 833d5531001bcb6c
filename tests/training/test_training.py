import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from msgspec import structs
from torch import nn

import edgediag
from edgediag import InputError
from edgediag.compression.data import load_compression_data
from edgediag.compression.settings import parse_settings
from edgediag.graph.ir import Node, Ref
from edgediag.graph.run import run
from edgediag.graph.storage import GraphModule, to_bytes
from edgediag.importers.adapter import adapt_model
from edgediag.importers.checkpoint import copy_for_inference
from edgediag.importers.network import Network, adapt_network_to_spec, add_logit_offsets, read_network
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.resample import resample
from edgediag.spec.recorded import complete_training_settings
from edgediag.training.data import choose_window
from edgediag.training.fitting import create_balanced_batches, encode_labels
from edgediag.training.initialization import build_network
from edgediag.training.job import load_training_set
from edgediag.training.losses import compute_class_weights
from edgediag.training.settings import TrainSettings
from tests import tones
from tests.augmentation.test_conditions import make_impacts
from tests.cli.runner import run_cli as command

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
QUICK_SETTINGS = {**tones.SETTINGS, "steps": 60, "batch_size": 32, "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tones.write_dataset(tmp_path_factory.mktemp("tones"), 0)


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    return edgediag.train(
        data, out=tmp_path_factory.mktemp("teacher") / "t.safetensors", width=8, **QUICK_SETTINGS
    ).path


def compute_accuracy(network, sensors=("vibration", "acoustic")):
    windows, labels = tones.make_labelled_windows(200, 9)
    rows = [("vibration", "acoustic").index(name) for name in sensors]
    predicted = network.make_classifier(sensors)(windows[:, rows]).argmax(1)
    return np.mean(np.array(network.spec.classes)[predicted] == np.array(tones.CLASSES)[labels])


def test_class_weights_follow_eq_2_over_the_classes_present():
    assert compute_class_weights(torch.tensor([100.0, 0, 4])).tolist() == pytest.approx([1 / 6, 0, 5 / 6])


def test_batches_balance_classes_and_keep_one_sensor_per_window(data):
    dataset, spec = load_training_set(data, TrainSettings(**tones.SETTINGS), None)
    labels = encode_labels(dataset.recordings, spec.classes)
    batches, weights = create_balanced_batches(dataset.recordings, labels, spec, 8000, np.random.default_rng(0))
    batch = next(batches)
    class_mass = batch.labels.bincount() * weights
    assert (class_mass / class_mass.sum()).tolist() == pytest.approx([0.25] * 4, abs=0.02)
    absent = torch.stack([(sensor_input == 0).all(2)[:, 0] for sensor_input in batch.inputs])
    assert absent.float().mean(1).tolist() == pytest.approx([0.15, 0.15], abs=0.02)
    assert not absent.all(0).any()


def test_held_out_scores_use_windows_excluded_from_training(tmp_path):
    """The last tenth of `inner` is the tone of `outer`, and `bar` has too few windows to hold any out."""
    data = tones.write_dataset(tmp_path / "data", 0)
    samples = soundfile.read(data / "inner/take.wav")[0]
    samples[-8 * tones.WINDOW :] = tones.synthesize_signal(3, 8 * tones.WINDOW, np.random.default_rng(1)).T
    soundfile.write(data / "inner/take.wav", samples, tones.RATE, subtype="FLOAT")
    trained = edgediag.train(data, out=tmp_path / "t", width=8, **QUICK_SETTINGS)
    fit, held_out = (scores["vibration+acoustic"] for scores in (trained.fit, trained.held_out))
    assert (fit.windows, held_out.windows) == (16 + 3 * 72, 3 * 8)
    assert fit.recall["inner"] == 1
    assert held_out.recall == {"bar": None, "healthy": 1, "inner": 0, "outer": 1}


@pytest.mark.parametrize(
    ("rate", "length", "has_impacts", "window"),
    [
        (12_000, 40_000, True, 2048),
        (25_600, 40_000, True, 4096),
        (200_000, 80_000, True, 8192),
        (200_000, 20_000, True, 4096),
        (25_600, 2048, True, 2048),
        (None, 40_000, True, 2048),
        (25_600, 40_000, False, 2048),
    ],
)
def test_default_window_grows_with_sample_rate_only_for_impacts(rate, length, has_impacts, window):
    samples = make_impacts(length) if has_impacts else np.sin(np.arange(length, dtype=np.float32))[None]
    assert choose_window(Dataset((Recording({"a": samples}, rate, "", "x"),), ("x",), rate), 2048) == window


def test_train_lengthens_only_default_window(tmp_path):
    data = np.stack([make_impacts(20_000, period) for period in (200, 300)]), ["a", "b"]
    options = {"out": tmp_path / "t", "sample_rate": 25_600, "width": 2, "steps": 1, "force": True, "progress": False}
    with pytest.warns(UserWarning, match="misses much"):
        assert [edgediag.train(data, window=window, **options).setup.window for window in (None, 2048)] == [4096, 2048]


@pytest.mark.parametrize("architecture", ["branches", "wide-kernel", "resnet"])
def test_each_architecture_learns_with_either_sensor_missing(data, tmp_path, architecture):
    edgediag.train(data, out=tmp_path / "t", architecture=architecture, width=8, **QUICK_SETTINGS | {"steps": 100})
    network = read_network(tmp_path / "t")
    assert min(compute_accuracy(network, mode) for mode in network.spec.list_modes()) > 0.9


def test_user_model_is_copied_and_standalone_parameters_are_trained(data, tmp_path):
    class Offset(tones.ToneNet):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(1, 4))
            self.register_buffer("fixed", torch.full((1, 4), 2.0))

        def forward(self, vibration, acoustic):
            return (super().forward(vibration, acoustic) + self.offset) * self.fixed

    edgediag.train(data, out=tmp_path / "t", model=(model := Offset()), **QUICK_SETTINGS)
    network = read_network(tmp_path / "t")
    added, scaled = (node["other"] for node in network.graph.nodes[-2:])
    assert added.abs().sum() > 0
    assert scaled.tolist() == [[2.0] * 4]
    assert not model.offset.any()
    assert compute_accuracy(network) > 0.9
    windows = tones.make_labelled_windows(4, 0)[0]
    shifted = add_logit_offsets(network, torch.arange(4.0))
    before, after = (candidate.make_classifier(["vibration", "acoustic"])(windows) for candidate in (network, shifted))
    assert after - before == pytest.approx(np.tile(np.arange(4), (4, 1)), abs=1e-4)


def test_teacher_file_supplies_settings_and_recordings_are_resampled(teacher, data, tmp_path):
    for file in data.glob("*/*.wav"):
        (tmp_path / file.parent.name).mkdir()
        samples = resample(soundfile.read(file, dtype="float32")[0].T[:, :2048], tones.RATE, 2 * tones.RATE)
        soundfile.write(tmp_path / file.parent.name / file.name, samples.T[:, ::-1], 2 * tones.RATE, subtype="FLOAT")
    swapped = ["--modality", "acoustic=0", "--modality", "vibration=1"]
    modes = command("evaluate", teacher, "--data", tmp_path, *swapped, "--json").report["modes"]
    assert list(modes) == ["vibration+acoustic", "vibration", "acoustic"]
    assert modes["vibration+acoustic"]["accuracy"] > 0.95
    spec = read_network(teacher).spec
    loaded = load_compression_data(tmp_path, None, None, parse_settings({}, spec), spec)
    assert loaded.rules.rare == ("bar",)
    assert loaded.fit.rate == tones.RATE  # although the classes are balanced here


def test_teacher_file_graph_is_reused_and_equals_its_capture(teacher, monkeypatch):
    def build_graph(model):
        preprocessor = Preprocessor(module.spec)
        windows = torch.from_numpy(tones.make_labelled_windows(5, 0)[0])
        graph = Teacher(
            adapt_model(copy_for_inference(model), preprocessor(windows), None, 4), preprocessor, windows
        ).graph()
        return graph.replace_nodes(replace(node, layer="") for node in graph.nodes)

    module = edgediag.load_teacher(teacher)
    module.tensors[-1].data = module.tensors[-1] + 1  # a user's edit must be used
    captured = build_graph(GraphModule(module.graph))
    monkeypatch.delattr(torch.export, "export")
    assert to_bytes(build_graph(module)) == to_bytes(captured)


def test_files_without_sample_rate_require_option(teacher, data, tmp_path):
    for file in data.glob("*/*.wav"):
        (tmp_path / file.parent.name).mkdir()
        np.savetxt(tmp_path / file.parent.name / "take.csv", soundfile.read(file)[0][:1024], delimiter=",")
    refused = command("evaluate", teacher, "--data", tmp_path)
    assert refused.status == 2
    assert "--sample-rate" in refused.stderr
    outcome = command("evaluate", teacher, "--data", tmp_path, "--sample-rate", 8000, "--json")
    assert outcome.report["modes"]["vibration"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    "option", [["--window", 64], ["--normalize", "minmax"], ["--classes", "b,a"], ["--model", "x"]]
)
def test_option_that_contradicts_teacher_file_is_rejected(teacher, data, option):
    outcome = command("evaluate", teacher, "--data", data, *option)
    assert outcome.status == 2
    assert f"Leave out {option[0]}" in outcome.stderr


def test_refit_to_other_classes_and_fewer_sensors_preserves_logits(teacher):
    old = read_network(teacher)
    new = adapt_network_to_spec(
        old, structs.replace(old.spec, classes=("outer", "new", "bar"), sensors=old.spec.sensors[1:])
    )
    windows = tones.make_labelled_windows(8, 0)[0][:, 1:]
    before, after = (candidate.make_classifier(["acoustic"])(windows) for candidate in (old, new))
    assert after[:, [0, 2]] == pytest.approx(before[:, [3, 0]], abs=1e-5)


def test_sensor_keeps_global_statistics_when_other_is_removed(teacher):
    spec = structs.replace(read_network(teacher).spec, normalize="global:mean=0/-1.5e+2,std=2+log")
    assert complete_training_settings(spec, {"modality": "acoustic=0"})["normalize"] == "global:mean=-1.5e+2,std=2+log"
    with pytest.raises(InputError, match="each of the 1 channels"):
        Preprocessor(structs.replace(spec, sensors=spec.sensors[1:]))


@pytest.mark.parametrize(
    ("normalize", "message"), [("none", "nothing can be learned"), ("log", "`normalize='log'` gives NaN")]
)
def test_near_constant_or_nan_inputs_are_rejected(tmp_path, normalize, message):
    windows, labels = tones.make_labelled_windows(40, 0)
    with pytest.raises(InputError, match=message):
        edgediag.train((1e-4 * windows, labels), out=tmp_path / "t", **QUICK_SETTINGS | {"normalize": normalize})


def test_train_replaces_only_teacher_file_and_only_with_force(teacher, data, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    shutil.copy(teacher, tmp_path / "t")
    with pytest.raises(InputError, match="never replaced"):
        edgediag.train(data, out=tmp_path / "notes.txt", force=True, **QUICK_SETTINGS)
    with pytest.raises(InputError, match="force=True"):
        edgediag.train(data, out=tmp_path / "t", **QUICK_SETTINGS)
    edgediag.train(data, out=tmp_path / "t", force=True, width=8, **QUICK_SETTINGS)
    assert (tmp_path / "t").read_bytes() == teacher.read_bytes()  # the same seed gives the same teacher
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_corrupted_or_truncated_teacher_is_rejected_with_its_path(teacher, data, tmp_path):
    content = teacher.read_bytes()
    rng = np.random.default_rng(0)
    for offset in rng.integers(len(content), size=20):
        for damaged in (content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]):
            (tmp_path / "bad.safetensors").write_bytes(damaged)
            outcome = command("evaluate", tmp_path / "bad.safetensors", "--data", data)
            assert outcome.status == 2
            assert "bad.safetensors" in outcome.stderr


def test_teacher_graph_cannot_open_files(teacher, tmp_path):
    network = read_network(teacher)
    graph = network.graph
    opened = Node("file", "aten.from_file.default", {"filename": str(tmp_path / "x"), "shared": True, "size": 4})
    added = Node("sum", "aten.add.Tensor", {"input": Ref(graph.output), "other": Ref("file")})
    with pytest.raises(InputError, match="from_file"):
        Network.from_bytes(
            Network(network.spec, graph.with_nodes([*graph.nodes, opened, added], "sum")).to_bytes(), "t"
        )
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(("window", "normalize"), [(16, "zscore"), (101, "fft+log"), (1024, "logmel")])
def test_built_in_architectures_accept_any_window_and_preprocessing(data, window, normalize):
    for architecture in ("branches", "resnet"):
        values = tones.SETTINGS | {"window": window, "normalize": normalize}
        settings = TrainSettings(**values, architecture=architecture, width=4)
        network = build_network(load_training_set(data, settings, None)[1], settings)
        assert run(network.graph, *network.preprocessor(torch.randn(3, 2, window))).shape == (3, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="budgets are checked on Linux")
def test_blockwise_training_meets_reported_minimum_budget(data, tmp_path):
    def train(budget):
        options = ["--window=128", "--modality=vibration=0", "--width=48", "--batch-size=1024", "--steps=3", "--json"]
        arguments = ["train", "--data", data, "--out", tmp_path / "t", "--memory-budget", str(budget), *options]
        return subprocess.run([Path(sys.executable).with_name("edgediag"), *arguments], capture_output=True, text=True)

    refused = train(50)
    assert refused.returncode == 2
    assert not (tmp_path / "t").exists()
    min_budget = int(re.search(r"smallest that can is (\d+) MB", refused.stderr)[1])
    report = json.loads(train(min_budget).stdout)
    assert report["blocks"] > 1
    assert min_budget - 60 < report["peak_memory_mb"] <= min_budget
