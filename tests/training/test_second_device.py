"""Tests every kind of training on a simulated second device, and counts the transfers that a step makes."""

from dataclasses import replace
from itertools import pairwise, repeat

import numpy as np
import pytest
import torch

import edgediag
from edgediag.compression import recipes
from edgediag.compression.gates import BudgetGates
from edgediag.compression.mode_job import ModeJobs
from edgediag.compression.settings import Settings
from edgediag.training import loop
from edgediag.training.blockwise.rounds import RoundState, Schedule, compute_local_update
from edgediag.training.blockwise.stages import BlockSplitter
from edgediag.training.initialization import build_network
from edgediag.training.job import load_training_set
from edgediag.training.losses import NO_LABEL, Minibatch, Objective, compute_cross_entropy
from edgediag.training.relations import find_feature_name
from edgediag.training.settings import TrainSettings
from edgediag.training.transfer import transfer_tensors
from tests import tones, zoo
from tests.speedups import patch_max_varied_windows
from tests.stand_ins.second_device import (
    DEVICE,
    DEVICE_NAME,
    DEVICE_TO_HOST,
    HOST_TO_DEVICE,
    SYNCHRONIZATION,
    simulate_device,
)

pytestmark = [
    pytest.mark.usefixtures("each_model_captured_once"),
    pytest.mark.filterwarnings("ignore:The teacher misses much", "ignore:.*no faster student"),
]

STEP_COUNT = 4
WINDOWS, LABELS = tones.make_labelled_windows(160, seed=0)
DATA = WINDOWS, np.array(tones.CLASSES)[LABELS]
SETTINGS = tones.SETTINGS | {"classes": tones.CLASSES}


@pytest.fixture
def device():
    with simulate_device() as simulated:
        yield simulated


class StepLog:
    """Records the transfers between consecutive steps of each optimizer, which excludes those during setup."""

    def __init__(self, device, monkeypatch):
        self._transfer_counts = {}
        self._device = device
        step = torch.optim.lr_scheduler.LambdaLR.step

        def log_step(scheduler):
            step(scheduler)
            if scheduler.last_epoch:  # the constructor makes step 0
                counts = len(device.blocking_transfers), len(device.non_blocking_transfers)
                self._transfer_counts.setdefault(scheduler, []).append(counts)

        monkeypatch.setattr(torch.optim.lr_scheduler.LambdaLR, "step", log_step)

    def _get_intervals(self):
        return [interval for step_counts in self._transfer_counts.values() for interval in pairwise(step_counts)]

    def get_blocking_transfers(self):
        """Return the distinct sequences of blocking transfers that a step made."""
        return {tuple(self._device.blocking_transfers[start[0] : stop[0]]) for start, stop in self._get_intervals()}

    def get_non_blocking_counts(self):
        return {stop[1] - start[1] for start, stop in self._get_intervals()}


@pytest.fixture
def step_log(device, monkeypatch):
    return StepLog(device, monkeypatch)


def collect_tensors(graph):
    tensors = []
    graph.map_tensors(tensors.append)
    return tensors


@pytest.mark.parametrize(
    "operation",
    [
        lambda on_device, on_host: on_device + on_host,
        lambda on_device, on_host: on_host.mul_(on_device),
        lambda on_device, on_host: on_host.sum().add_(on_device.sum()),
        lambda on_device, on_host: torch.cat([on_device, on_host]),
        lambda on_device, on_host: on_host[on_device.long()],
        lambda on_device, on_host: on_device.index_select(0, on_host.long()),
    ],
)
def test_device_rejects_mixed_tensors(device, operation):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(3, device=DEVICE), torch.ones(3))


def test_device_rejects_conversion_to_numpy(device):
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        torch.ones(3, device=DEVICE).numpy()


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda tensor: tensor * torch.tensor(2.0), []),
        (lambda _: torch.ones(3).to(DEVICE, non_blocking=True), []),
        (lambda _: torch.ones(3).to(DEVICE), [HOST_TO_DEVICE]),
        (lambda tensor: tensor.copy_(torch.ones(3)), [HOST_TO_DEVICE]),
        (lambda tensor: tensor[torch.tensor([0, 1])], [HOST_TO_DEVICE]),
        (lambda tensor: tensor.cpu(), [DEVICE_TO_HOST]),
        (lambda tensor: tensor.tolist(), [DEVICE_TO_HOST]),
        (lambda tensor: tensor.sum().item(), [SYNCHRONIZATION]),
        (lambda tensor: bool(tensor.all()), [SYNCHRONIZATION]),
        (lambda tensor: tensor[tensor > 0], [SYNCHRONIZATION]),
    ],
)
def test_device_logs_blocking_transfers(device, operation, expected):
    operation(torch.ones(3, device=DEVICE))
    assert [kind for kind, _ in device.blocking_transfers] == expected


def test_simulation_ends_with_its_context():
    with simulate_device():
        pass
    assert type(torch.ones(1, device=DEVICE)) is torch.Tensor


def test_transfer_preserves_tensors_of_any_dtype_and_layout(device):
    tensors = [torch.tensor([True, False, True]), torch.arange(5), torch.empty(0, 4), torch.randn(3, 70).T]
    transferred = [tensor.cpu() for tensor in transfer_tensors(tensors, DEVICE)]
    torch.testing.assert_close(transferred, tensors, rtol=0, atol=0)


def test_cross_entropy_without_labels_is_zero_and_has_a_zero_gradient():
    logits = torch.randn(3, 4, requires_grad=True)
    (loss := compute_cross_entropy(logits, torch.full((3,), NO_LABEL), torch.ones(4))).backward()
    assert loss.item() == 0
    assert logits.grad.equal(torch.zeros(3, 4))


class PreparationFinishedError(Exception):
    """Ends `compress` before its search. Its argument is the `ModeJobs`."""


def prepare_jobs(output_directory, **settings) -> ModeJobs:
    prepare = ModeJobs.prepare

    def stop_after_preparation(*arguments):
        raise PreparationFinishedError(prepare(*arguments))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(PreparationFinishedError) as raised:
        patch.setattr(Settings, "effort_factor", 0.01)
        patch.setattr(ModeJobs, "prepare", stop_after_preparation)
        edgediag.compress(
            tones.get_trained_teacher(), DATA, out=output_directory, progress=False, **SETTINGS | settings
        )
    return raised.value.args[0]


@pytest.fixture(scope="module")
def distillation_set(tmp_path_factory):
    """Its labelled snippets are shorter than the unlabelled ones, and so are padded."""
    unlabelled = tones.make_labelled_windows(80, seed=1)[0]
    return prepare_jobs(tmp_path_factory.mktemp("jobs") / "bundle", unlabelled=unlabelled).distillation_set


def test_distillation_set_is_stored_once_in_host_memory(distillation_set):
    samples = distillation_set.to(loop.CPU).samples.numpy()
    signals = [signal for snippet in distillation_set.snippets for signal in snippet.signals.values()]
    assert all(np.may_share_memory(signal, samples) for signal in signals)


@pytest.mark.parametrize("sensor", ["vibration", "acoustic"])
def test_windows_cropped_on_the_device_equal_the_samplers(distillation_set, device, sensor):
    batch = next(distillation_set.to(DEVICE).iter_batches([sensor], np.random.default_rng(0)))
    assert batch.inputs[0].cpu().equal(distillation_set.sample_windows([sensor], len(batch.labels)))


def test_noise_replaces_at_most_one_sensor_of_a_window(distillation_set, device):
    sensors = ["vibration", "acoustic"]
    windows = next(distillation_set.to(DEVICE).iter_batches(sensors, np.random.default_rng(0))).inputs[0].cpu()
    is_replaced = (windows != distillation_set.sample_windows(sensors, len(windows))).any(2)
    assert set(is_replaced.sum(1).tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("recipe", "modes"),
    [("default", ["vibration+acoustic", "acoustic"]), ("paper", ["acoustic"])],
    ids=["default", "paper"],
)
def test_compress_blocks_only_where_gates_close(recipe, modes, tmp_path, monkeypatch, request):
    monkeypatch.setattr(Settings, "effort_factor", 0.015)
    monkeypatch.setattr(recipes, "estimate_step_count", lambda *_: 16)
    monkeypatch.setattr(BudgetGates, "_CLOSINGS", np.array([0.7]))  # in so few steps, several would share one
    model = tones.get_trained_teacher()
    step_log = request.getfixturevalue("step_log")
    options = {"recipe": recipe, "modes": modes, "device": DEVICE_NAME}
    bundle = edgediag.compress(model, DATA, out=tmp_path / "bundle", **options, **SETTINGS)
    closing = (DEVICE_TO_HOST, "aten._to_copy.default"), (HOST_TO_DEVICE, "aten._to_copy.default")
    assert list(bundle.manifest.modes) == modes
    assert step_log.get_blocking_transfers() == ({(), closing} if recipe == "default" else {()})
    assert step_log.get_non_blocking_counts() == {1}


def test_compress_trains_on_the_cpu_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert prepare_jobs(tmp_path / "bundle").device == loop.CPU


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "cuda"), (False, "cpu")])
def test_auto_device_is_gpu_when_available(monkeypatch, has_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch, "ones", lambda *_, device: 1)
    assert loop.choose_device("auto") == torch.device(expected)


def test_train_does_not_block(tmp_path, step_log, capsys):
    options = {"width": 4, "steps": STEP_COUNT, "batch_size": 8}
    edgediag.train(DATA, out=tmp_path / "teacher", device=DEVICE_NAME, **options, **SETTINGS)
    assert step_log.get_blocking_transfers() == {()}
    assert step_log.get_non_blocking_counts() == {1}
    assert f"Training on {DEVICE_NAME}." in capsys.readouterr().err


@pytest.fixture(scope="module")
def knowledge_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "site.knowledge"
    with pytest.MonkeyPatch.context() as patch:
        patch_max_varied_windows(patch)
        edgediag.describe(tones.get_trained_teacher(), DATA, DATA, out=path, **SETTINGS)
    return path


@pytest.mark.parametrize("unlabelled", [False, True])
def test_fuse_does_not_block(unlabelled, knowledge_path, tmp_path, step_log, monkeypatch, capsys):
    patch_max_varied_windows(monkeypatch)
    options = {"unlabelled": unlabelled, "width": 4, "steps": STEP_COUNT, "batch_size": 16, "classes": tones.CLASSES}
    edgediag.fuse([knowledge_path], DATA, out=tmp_path / "teacher", device=DEVICE_NAME, **options)
    assert step_log.get_blocking_transfers() == {()}
    assert step_log.get_non_blocking_counts() == {1}
    assert f"Training on {DEVICE_NAME}." in capsys.readouterr().err


@pytest.fixture(scope="module")
def round_state_and_recordings():
    settings = TrainSettings(**SETTINGS, width=4)
    dataset, spec = load_training_set(DATA, settings, None)
    network = build_network(spec, settings)
    blocks = list(BlockSplitter(network.graph).iter_smallest_blocks())
    schedule = Schedule(sweeps=1, local_steps=STEP_COUNT, batch_size=8)
    return RoundState.create_initial(network, blocks, schedule), dataset.recordings


@pytest.mark.parametrize("block_index", [0, 1, -1])
def test_local_update_does_not_block(block_index, round_state_and_recordings, step_log):
    state, recordings = round_state_and_recordings
    task = replace(state, round=block_index % state.rounds).create_task()
    update = compute_local_update(task, recordings, np.random.default_rng(0), DEVICE)
    assert step_log.get_blocking_transfers() == {()}
    assert step_log.get_non_blocking_counts() == {1}
    assert all(tensor.is_cpu for tensor in update.tensors.values())


@pytest.mark.parametrize("name", ["gru", "stft_in_forward", "computed_kernel", "careless"])
def test_graphs_with_unusual_operators_train_on_the_device(name):
    entry = zoo.ZOO[name]
    teacher, _, _, windows = zoo.capture_teacher(entry.build().eval(), entry.channels, entry.normalize)
    graph = teacher.graph()
    batches = repeat(Minibatch([windows], torch.arange(len(windows)) % zoo.CLASSES))
    objective = Objective(find_feature_name(graph))
    with simulate_device():
        trained = loop.optimize_graph(graph, batches, objective, 1, 1e-3, device=DEVICE)
    assert all(tensor.isfinite().all() for tensor in collect_tensors(trained))
