from dataclasses import replace
from itertools import islice, pairwise, repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from edgediag import InputError
from edgediag.graph.run import make_example_inputs, run, trace
from edgediag.training.blockwise.footprint import Footprint
from edgediag.training.blockwise.mentor import compute_nhsic
from edgediag.training.blockwise.rounds import (
    RoundState,
    Schedule,
    Update,
    UpdateAverage,
    compute_local_update,
    run_task,
    sample_sites,
)
from edgediag.training.blockwise.stages import Block, BlockSplitter, build_stage
from edgediag.training.initialization import build_network
from edgediag.training.job import load_training_set
from edgediag.training.losses import Minibatch
from edgediag.training.settings import TrainSettings
from tests import tones
from tests.training.test_training import compute_accuracy


class SequenceModel(nn.Module):
    """Time-first layers, a class token and a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv1d(2, 12, 16, 8)
        self.token = nn.Parameter(torch.randn(1, 1, 12))
        self.attend = nn.TransformerEncoderLayer(12, 2, 24, batch_first=True)
        self.recur = nn.GRU(12, 12, batch_first=True)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.embed(x).transpose(1, 2)], 1)
        return self.head(self.recur(self.attend(x))[0][:, -1])


@pytest.fixture(scope="module")
def task_data():
    settings = TrainSettings(**tones.SETTINGS, classes=tones.CLASSES, architecture="resnet", width=8)
    dataset, spec = load_training_set(tones.make_labelled_windows(200, 0), settings, None)
    return dataset.recordings, build_network(spec, settings), settings


def build_round_state(network, **schedule):
    cuts = BlockSplitter(network.graph).cuts
    blocks = [Block(0, 0, cuts[2]), Block(cuts[1], cuts[2], cuts[5]), Block(cuts[4], cuts[5], cuts[-1])]
    return RoundState.create_initial(
        network, blocks, Schedule(**{"sweeps": 5, "local_steps": 2, "batch_size": 16} | schedule)
    )


def test_nhsic_is_one_for_a_rotated_copy_and_low_for_unrelated_rows():
    x, other = torch.randn(2, 200, 3, generator=torch.Generator().manual_seed(0))
    assert compute_nhsic(x, 7 * x @ torch.linalg.qr(other[:3]).Q + 1) == pytest.approx(1, abs=1e-3)
    assert 0 <= compute_nhsic(x, other) < 0.1
    assert compute_nhsic(x, torch.ones(200, 1)) == 0


@pytest.mark.parametrize("model", [None, tones.ToneNet, SequenceModel])
def test_smallest_blocks_together_train_every_layer(task_data, model):
    recordings, network, settings = task_data
    network = build_network(network.spec, settings, model()) if model else network
    blocks = list(BlockSplitter(network.graph).iter_smallest_blocks())
    initial_state = RoundState.create_initial(network, blocks, Schedule(sweeps=1, local_steps=2, batch_size=16))
    trained = initial_state.train_locally(recordings, np.random.default_rng(0))
    pairs = zip(network.graph.nodes, trained.graph.nodes, strict=True)
    has_changed = [
        any(map(lambda a, b: not a.equal(b), old.parameters, new.parameters)) for old, new in pairs if old.parameters
    ]
    assert len(blocks) > 2
    assert all(has_changed)


def test_round_changes_only_its_block_and_preceding_layer(task_data):
    recordings, network, _ = task_data
    state = replace(build_round_state(network), round=1)
    average, task = UpdateAverage(), state.create_task()
    average.add(task, compute_local_update(task, recordings, np.random.default_rng(0)), "site")
    pairs = enumerate(zip(network.graph.nodes, state.advance(average).network.graph.nodes, strict=True))
    changed = [index for index, (old, new) in pairs if old.parameters and not old["weight"].equal(new["weight"])]
    block = state.blocks[1]
    assert changed == [
        index for index in range(block.first_trained, block.stop) if network.graph.nodes[index].parameters
    ]


def test_chunked_frozen_blocks_match_full_batch(task_data, monkeypatch):
    task = replace(build_round_state(task_data[1]), round=2).create_task()
    inputs = make_example_inputs(task.graph, 19)
    monkeypatch.setattr(
        "edgediag.training.blockwise.rounds.optimize_graph", lambda _, batches, *__, **___: next(batches)
    )
    batch = run_task(task, repeat(Minibatch(inputs, torch.zeros(19))), None)
    expected = trace(task.graph, inputs)
    for name, value in zip(list(task.trainable_graph.inputs)[:-1], batch.inputs, strict=False):
        assert torch.allclose(value, expected[name], atol=1e-5)


def test_harmonizer_advances_each_round_and_ends_on_last_block(task_data):
    def list_depths(state):
        return [replace(state, round=index).create_task().config.depth for index in range(state.rounds)]

    assert list_depths(build_round_state(task_data[1])) == [0, 0.5, 1] * 4 + [1] * 3
    sequential_state = build_round_state(task_data[1], harmonizer=False)
    assert list_depths(sequential_state) == [0] * 5 + [0.5] * 5 + [1] * 5
    assert all(block.first_trained == block.start for block in sequential_state.blocks)


def test_blockwise_training_learns_all_classes_when_each_site_lacks_one(task_data):
    recordings, network, _ = task_data
    sites = [[recording for recording in recordings if recording.label != name] for name in tones.CLASSES[:3]]
    rng = np.random.default_rng(0)

    def run_round(state, average):
        for site_recordings in sites:
            average.add(task := state.create_task(), compute_local_update(task, site_recordings, rng), "")

    assert compute_accuracy(build_round_state(network, sweeps=10, local_steps=6).run_remaining_rounds(run_round)) > 0.9


def test_spare_memory_extends_task_except_in_final_rounds(task_data):
    state = build_round_state(task_data[1])
    nodes = state.network.graph.nodes
    first, second, last = state.blocks

    def get_trained_range(round_index, fits):
        trained_nodes = replace(state, round=round_index).create_task(fits).trainable_graph.by_name
        indices = [index for index, node in enumerate(nodes) if node.name in trained_nodes]
        return indices[0], indices[-1] + 1

    assert get_trained_range(1, lambda _: True) == (0, len(nodes))
    assert get_trained_range(1, lambda block: block.first_trained > 0) == (second.first_trained, last.stop)
    assert get_trained_range(1, lambda block: block.stop < last.stop) == (first.start, second.stop)
    assert get_trained_range(state.rounds - 1, lambda _: True) == (last.first_trained, last.stop)


def test_average_weights_by_window_count_and_rejects_implausible_updates(task_data):
    recordings, network, _ = task_data
    average = UpdateAverage()
    task = build_round_state(network).create_task()
    first, second = (compute_local_update(task, recordings, np.random.default_rng(seed)).tensors for seed in (0, 1))
    key = next(iter(first))
    average.add(task, Update(first, 1), "a")
    for invalid_tensor in (first[key] * np.nan, first[key] + 5, first[key][:1]):
        with pytest.raises(InputError, match="update of faulty"):
            average.add(task, Update(first | {key: invalid_tensor}, 9), "faulty")
    average.add(task, Update(second, 3), "b")
    assert torch.allclose(
        average.apply_to(network.graph.by_name[key.split("/")[0]])["weight"],
        (first[key] + 3 * second[key]) / 4,
        atol=1e-6,
    )


@given(st.data())
def test_plan_tiles_graph_with_blocks_that_fit(task_data, data):
    splitter = BlockSplitter(task_data[1].graph)
    count = len(splitter.graph.nodes)
    costs = data.draw(st.lists(st.integers(0, 9), min_size=count, max_size=count))
    max_cost = data.draw(st.integers(1, 9 * count))

    def fits(block):
        return sum(costs[block.first_trained : block.stop]) <= max_cost

    blocks = splitter.plan(fits)
    assert (blocks is not None) == all(map(fits, splitter.iter_smallest_blocks()))
    if blocks:
        assert all(map(fits, blocks))
        assert (blocks[0].start, blocks[-1].stop) in ((0, count), (splitter.cuts[0], count))
        assert all(block.stop == next_block.start for block, next_block in pairwise(blocks))


def test_footprint_scales_with_batch_size_and_is_smaller_for_blocks(task_data):
    small, large = (Footprint(task_data[1], size) for size in (1000, 4000))
    assert 3 < large.measure_block(large.full_block) / small.measure_block(small.full_block) < 4
    assert large.measure_minimum() < 0.8 * large.measure_block(large.full_block)
    assert large.plan_blocks(large.measure_minimum() - 0.01) is None
    assert len(large.plan_blocks(large.measure_minimum())) > 2
    block = next(large.splitter.iter_smallest_blocks())
    block_stage = build_stage(task_data[1].graph, block, large.splitter.build_output_module(block))
    assert run(block_stage.graph, *make_example_inputs(block_stage.graph)).shape == (2, 4)


@given(st.integers(1, 30), st.integers(1, 30))
def test_sample_sites_selects_every_site_before_repeating_one(site_count, sites_per_round):
    sites_per_round = min(sites_per_round, site_count)
    selection_counts = np.zeros(site_count)
    for selected in islice(sample_sites(range(site_count), sites_per_round, np.random.default_rng(0)), 12):
        selection_counts[selected] += 1
        assert len(set(selected)) == sites_per_round
        assert np.ptp(selection_counts) <= 1
