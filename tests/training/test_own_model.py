"""Tests that `train` preserves the behavior of a user's model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from torch import nn
from torch.nn import functional

import edgediag
from edgediag.graph.run import run, trace
from edgediag.importers.adapter import adapt_model
from edgediag.importers.network import Network, capture_network, has_training_only_behavior, read_network
from edgediag.importers.teacher import Teacher, TeacherModule
from edgediag.training.blockwise.rounds import RoundState, Schedule
from edgediag.training.blockwise.stages import BlockSplitter
from edgediag.training.job import load_training_set
from edgediag.training.settings import TrainSettings
from tests import tones, zoo
from tests.agreement import assert_close

SPEC = zoo.make_spec({"vibration": 2}, tones.WINDOW, None, "none")
DATA = tones.make_labelled_windows(64, 0)
QUICK_SETTINGS = {"window": tones.WINDOW, "steps": 4, "batch_size": 16, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:The teacher misses")


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv1d(2, 8, 8, 8)
        self.middle = middle()
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.middle(self.stem(x).relu()).mean(2))


class TimeFirstAdapter(nn.Module):
    def __init__(self, layer, input_count=1):
        super().__init__()
        self.layer, self.input_count = layer, input_count

    def forward(self, x):
        result = self.layer(*[x.transpose(1, 2)] * self.input_count)
        return (result[0] if isinstance(result, tuple) else result).transpose(1, 2)


class SharedWeightsModel(nn.Module):
    """A block used twice, a matrix used both ways, a normalised weight, a frozen layer and a layer with no bias."""

    def __init__(self):
        super().__init__()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
        self.shared = nn.Sequential(nn.Conv1d(8, 8, 3, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.frozen = nn.Conv1d(8, 8, 1).requires_grad_(False)
        self.matrix = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        x = self.frozen(self.shared(self.shared(self.normed(x)))).transpose(1, 2)
        return functional.linear((x @ self.matrix).tanh(), self.matrix).transpose(1, 2)


def capture_with_four_classes(model):
    return capture_network(model, structs.replace(SPEC, classes=tones.CLASSES))


@pytest.mark.parametrize(
    "middle",
    [
        lambda: nn.Dropout(0.5),
        lambda: nn.Dropout1d(0.5),
        lambda: nn.AlphaDropout(0.5),
        lambda: TimeFirstAdapter(nn.GRU(8, 8, 2, batch_first=True, dropout=0.5)),
        lambda: TimeFirstAdapter(nn.MultiheadAttention(8, 2, 0.5, batch_first=True), 3),
        lambda: TimeFirstAdapter(nn.TransformerEncoderLayer(8, 2, 8, 0.5, batch_first=True)),
    ],
    ids=["plain", "channels", "alpha", "recurrent", "attention", "transformer"],
)
def test_dropout_matches_pytorch_variance_in_training_and_is_off_in_inference(middle):
    model = Net(middle)
    window = torch.randn(1, 2, tones.WINDOW)
    network = Network.from_bytes(capture_with_four_classes(model).to_bytes(), "")
    graph, copies = network.graph, window.expand(1000, -1, -1)
    actual = trace(graph, [copies], training=True)[graph.output]
    expected = model(copies).detach()
    assert actual.std(0).tolist() == pytest.approx(expected.std(0).tolist(), rel=0.15)
    assert_close(run(graph, window), model.eval()(window).detach())
    assert not has_training_only_behavior(model, network.spec)


def test_weights_depend_on_dropout_rate_but_not_on_global_rng_state(tmp_path):
    def train_first_weight(rate, global_seed):
        model = Net(lambda: nn.Dropout(rate))
        rng_state = torch.manual_seed(global_seed).get_state()
        path = edgediag.train(DATA, out=tmp_path / "t", model=model, force=True, **QUICK_SETTINGS).path
        assert torch.equal(rng_state, torch.get_rng_state())
        return read_network(path).graph.nodes[0]["weight"].tolist()

    assert train_first_weight(0.9, 1) == train_first_weight(0.9, 2) != train_first_weight(0.0, 1)


@pytest.fixture(scope="module")
def shared_weights_network():
    return capture_with_four_classes(Net(SharedWeightsModel))


def test_graph_parameters_and_gradients_match_module(shared_weights_network):
    model = Net(SharedWeightsModel)
    windows = torch.randn(5, 2, tones.WINDOW)
    graph = shared_weights_network.graph.map_tensors(torch.clone)
    graph_parameters = [tensor.requires_grad_() for node in graph.nodes for tensor in node.parameters]
    trace(graph, [windows], training=True)[graph.output].square().sum().backward()
    model(windows).square().sum().backward()
    expected = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(graph_parameters) == len(expected)
    for parameter in expected:
        (graph_parameter,) = (tensor for tensor in graph_parameters if torch.equal(tensor, parameter))
        assert_close(graph_parameter.grad, parameter.grad)


def test_shared_layers_stay_tied_in_blockwise_training_and_are_plain_for_compress(shared_weights_network):
    dataset, spec = load_training_set(DATA, TrainSettings(window=tones.WINDOW), None)
    blocks = list(BlockSplitter(shared_weights_network.graph).iter_smallest_blocks())
    initial_state = RoundState.create_initial(
        replace(shared_weights_network, spec=spec), blocks, Schedule(sweeps=1, local_steps=2, batch_size=8)
    )
    network = initial_state.train_locally(dataset.recordings, np.random.default_rng(0))
    assert len(blocks) == 4  # the stem, the normalised layer, the shared block, and the matrix

    windows = torch.from_numpy(DATA[0][:5])
    module = TeacherModule(spec, network.graph)
    graph = Teacher(adapt_model(module, network.preprocessor(windows), None, 4), network.preprocessor, windows).unfolded
    first, second = (node for node in graph.nodes if node.layer == "middle.shared.0")
    assert torch.equal(first["weight"], second["weight"])
    assert not first["bias"].any()
    assert not torch.equal(first["weight"], Net(SharedWeightsModel).middle.shared[0].weight)
    first, second = (node for node in graph.nodes if node.op == "batch_norm")
    assert torch.equal(first["mean"], second["mean"])
    assert first["mean"].any()
    assert all(len(node.sources) == 1 for node in graph.nodes)


def test_train_reports_training_only_behavior_and_fully_frozen_model(tmp_path):
    class Noise(nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.randn_like(x) if self.training else x

    with pytest.warns(UserWarning, match="added noise"):
        edgediag.train(DATA, out=tmp_path / "t", model=Net(Noise), **QUICK_SETTINGS)
    with pytest.raises(edgediag.InputError, match="nothing to train"):
        edgediag.train(DATA, out=tmp_path / "u", model=Net(nn.Identity).requires_grad_(False), **QUICK_SETTINGS)
