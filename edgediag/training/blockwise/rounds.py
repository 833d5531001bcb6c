"""Training in rounds, a block at a time (ScaleFL, Wu et al.). With one block and no mentor, it is FedAvg.

A coordinator holds the `RoundState` and sends each round's `Task` to the sites. Each site returns an `Update`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct
from torch import Tensor

from edgediag.graph.ir import Graph, Node, iter_leaves, map_leaves
from edgediag.graph.run import trace
from edgediag.importers.network import Network
from edgediag.signals.recording import Recording
from edgediag.spec.errors import InputError
from edgediag.spec.model import ModelSpec
from edgediag.training.blockwise.mentor import BAND_ENERGIES_INPUT_NAME, Mentor, compute_band_energies
from edgediag.training.blockwise.stages import Block, BlockSplitter, Stage, build_stage, get_live_values
from edgediag.training.fitting import create_balanced_batches, encode_labels
from edgediag.training.loop import CPU, LOW_MEMORY_OPTIONS, compute_cosine_decay, optimize_graph
from edgediag.training.losses import Minibatch

ROUND_LEARNING_RATE = 1e-2
_FROZEN_CHUNK_COUNT = 8  # the frozen blocks process a batch in chunks, which minimizes their memory use
_FINAL_ROUNDS_FRACTION = 0.2  # the final rounds train only the last block, so that it converges on fixed features
_MAX_WINDOWS = 10**9
_MAX_STEP_SIZE = 8  # a bound on Adam's change to a weight in one step, in multiples of the learning rate


class Schedule(Struct, frozen=True, kw_only=True):
    sweeps: Annotated[int, Meta(ge=1)]  # the number of rounds per block
    local_steps: Annotated[int, Meta(ge=1)]
    batch_size: Annotated[int, Meta(ge=2)]
    mentor: bool = True
    harmonizer: bool = True  # without it, each block gets all its rounds consecutively


class TaskConfig(Struct, frozen=True, kw_only=True):
    spec: ModelSpec
    steps: Annotated[int, Meta(ge=1)]
    batch_size: Annotated[int, Meta(ge=2)]
    learning_rate: Annotated[float, Meta(gt=0)]
    summaries: tuple[str, ...]  # the names of the mentor's Z values; empty disables the mentor
    depth: float | None  # 0 for the first block, 1 for the last, None for a whole network


@dataclass(frozen=True)
class Task:
    """One round's work for a site: the graph of a stage, and the settings to train it with."""

    config: TaskConfig
    graph: Graph

    @property
    def trainable_graph(self) -> Graph:
        """The subgraph after the frozen nodes. Its inputs are the live values there, and the mentor's band energies."""
        index = next(index for index, node in enumerate(self.graph.nodes) if not node.frozen)
        return Graph(
            dict.fromkeys([*get_live_values(self.graph, index), BAND_ENERGIES_INPUT_NAME], ()),
            self.graph.nodes[index:],
            self.graph.output,
        )


@dataclass(frozen=True)
class Update:
    """A site's result for one round: the trained tensors by name, and its number of training windows."""

    tensors: dict[str, Tensor]
    windows: int


def _collect_trained_tensors(graph: Graph) -> dict[str, Tensor]:
    """Return the tensors of `graph` that training changes, by name: parameters and batch norm statistics."""
    return {
        f"{node.name}/{key}/{index}": leaf
        for node in graph.nodes
        for key in (*node.learned, "mean", "variance")
        for index, leaf in enumerate(iter_leaves(node.args.get(key)))
        if isinstance(leaf, Tensor)
    }


def run_task(task: Task, batches: Iterator[Minibatch], weights: Tensor | None, device: torch.device = CPU) -> Graph:
    """Run the steps of `task` on `batches`, and return the trained copy of `task.trainable_graph`."""
    config = task.config
    trainable = task.trainable_graph.map_tensors(lambda x: x.to(device))
    live_names = list(trainable.inputs)[:-1]
    frozen = Graph(task.graph.inputs, task.graph.nodes[: -len(trainable.nodes)], "").map_tensors(lambda x: x.to(device))

    @torch.no_grad()
    def run_frozen_nodes(batch: Minibatch) -> Minibatch:
        batch = batch.to(device)
        batch_size = len(batch.labels)
        values = dict(zip(frozen.inputs, batch.inputs, strict=True))
        chunk_size = max(batch_size // _FROZEN_CHUNK_COUNT, 1)
        for start in range(0, batch_size if frozen.nodes else 0, chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = trace(frozen, [tensor[rows] for tensor in batch.inputs], live_names)
            for name in set(live_names) - set(frozen.inputs):
                if not start:  # keep the chunk's memory layout, which the next layer expects
                    shape = (batch_size, *chunk[name].shape[1:])
                    order = sorted(range(len(shape)), key=lambda axis: (axis > 0, -chunk[name].stride(axis)))
                    values[name] = torch.empty_permuted(shape, order, dtype=chunk[name].dtype, device=device)
                values[name][rows] = chunk[name]
        x = compute_band_energies(batch.inputs) if config.summaries else batch.labels
        return Minibatch([*(values[name] for name in live_names), x], batch.labels)

    # A round is short: batch norm statistics must adapt quickly, and Adam's momentum would only repeat the first steps.
    options = {**LOW_MEMORY_OPTIONS, "batch_norm": {"momentum": min(max(1.2 / config.steps, 0.1), 0.5)}}
    objective = Mentor(
        trainable, config.summaries, config.depth or 0.0, None if weights is None else weights.to(device)
    )
    arguments = trainable, map(run_frozen_nodes, batches), objective, config.steps, config.learning_rate
    return optimize_graph(*arguments, schedule=lambda _: 1.0, device=device, momentum=0.0, options=options)


def compute_local_update(
    task: Task, recordings: Sequence[Recording], rng: np.random.Generator, device: torch.device = CPU
) -> Update:
    """Run `task` on a site's `recordings`, and return the update for this round."""
    spec = task.config.spec
    batches, weights = create_balanced_batches(
        recordings, encode_labels(recordings, spec.classes), spec, task.config.batch_size, rng
    )
    windows = sum(recording.length // spec.window for recording in recordings)
    return Update(_collect_trained_tensors(run_task(task, batches, weights, device)), windows)


class UpdateAverage:
    """The running average of one round's updates, which holds one copy of each tensor.

    Each tensor is averaged over the sites that trained it, weighted by their window counts.
    """

    def __init__(self) -> None:
        self._means: dict[str, Tensor] = {}
        self._windows = Counter[str]()

    def add(self, task: Task, update: Update, site: str) -> None:
        """Add the `update` of `site`. Raise InputError, and add nothing, if it cannot be the result of `task`."""
        if problem := _find_update_problem(task, update):
            raise InputError(f"The update of {site} is not valid: {problem}. Check its data and its installation.")
        for name, tensor in update.tensors.items():
            self._windows[name] += update.windows
            self._means[name] = self._means.get(name, tensor).lerp(tensor, update.windows / self._windows[name])

    def apply_to(self, node: Node) -> Node:
        """Return `node` with each tensor replaced by its average, if any site trained it."""

        def get_averaged_argument(key: str) -> object:
            names = (f"{node.name}/{key}/{index}" for index, _ in enumerate(iter_leaves(node.args[key])))
            return map_leaves(node.args[key], lambda leaf: self._means.get(next(names), leaf))

        return replace(node, args={key: get_averaged_argument(key) for key in node.args})


def _find_update_problem(task: Task, update: Update) -> str | None:
    """Return the reason why `update` cannot be the result of `task`, or None if it is plausible."""
    sent_tensors = _collect_trained_tensors(task.trainable_graph)
    config = task.config
    if not 0 < update.windows <= _MAX_WINDOWS:
        return f"its window count is {update.windows}, expected 1 to {_MAX_WINDOWS:,}"
    if update.tensors.keys() != sent_tensors.keys():
        return "it holds other tensors than the block has"
    total_learning_rate = config.steps * config.learning_rate
    for name, sent in sent_tensors.items():
        tensor, role = update.tensors[name], name.split("/")[-2]
        if tensor.shape != sent.shape or tensor.dtype != sent.dtype:
            return f"{name} is {tensor.dtype} {tuple(tensor.shape)}, expected {sent.dtype} {tuple(sent.shape)}"
        if not tensor.isfinite().all() or (role == "variance" and (tensor < 0).any()):
            return f"{name} holds NaN or impossible values"
        if (
            role not in ("mean", "variance")
            and ((tensor - sent).abs() > total_learning_rate * (_MAX_STEP_SIZE + sent.abs())).any()
        ):
            return f"{name} moved further than {config.steps} steps can take it"
    return None


@dataclass(frozen=True)
class RoundState:
    """The state of block-wise training between two rounds."""

    network: Network
    blocks: tuple[Block, ...]
    modules: tuple[tuple[Node, ...], ...]  # per block, its output module
    schedule: Schedule
    round: int = 0  # the number of finished rounds

    @classmethod
    def create_initial(cls, network: Network, blocks: Sequence[Block], schedule: Schedule) -> "RoundState":
        """Return the state before the first round, with a new output module for each of `blocks`."""
        if not schedule.harmonizer:
            blocks = [Block(block.start, block.start, block.stop) for block in blocks]
        splitter = BlockSplitter(network.graph)
        return cls(
            network, tuple(blocks), tuple(tuple(splitter.build_output_module(block)) for block in blocks), schedule
        )

    @property
    def rounds(self) -> int:
        return self.schedule.sweeps * len(self.blocks)

    def _get_round_plan(self) -> tuple[int, float, bool]:
        """Return this round's block index, the learning-rate decay (0 to 1), and whether other blocks may train too."""
        sweeps = self.schedule.sweeps
        block_count = len(self.blocks)
        if not self.schedule.harmonizer or block_count == 1:
            return self.round // sweeps, (self.round % sweeps + 0.5) / sweeps, False
        sweeps -= int(_FINAL_ROUNDS_FRACTION * sweeps)
        if (final_round := self.round - sweeps * block_count) >= 0:
            return block_count - 1, (final_round + 0.5) / (self.rounds - sweeps * block_count), False
        return self.round % block_count, (self.round // block_count + 0.5) / sweeps, True

    def create_task(self, fits: Callable[[Block], bool] = lambda _: False) -> Task:
        """Return the task for this round's block, extended by later and then earlier blocks while `fits` accepts it."""
        first, decay, can_extend = self._get_round_plan()
        block_count = len(self.blocks)

        def merge_blocks(first: int, last: int) -> Block:
            return Block(self.blocks[first].first_trained, self.blocks[first].start, self.blocks[last].stop)

        last = first
        while can_extend and last + 1 < block_count and fits(merge_blocks(first, last + 1)):
            last += 1
        while can_extend and first and fits(merge_blocks(first - 1, last)):
            first -= 1
        block_stage = build_stage(self.network.graph, merge_blocks(first, last), self.modules[last])
        depth = last / (block_count - 1) if last - first + 1 < block_count else None
        return build_task(
            block_stage, self.network.spec, self.schedule, ROUND_LEARNING_RATE * compute_cosine_decay(decay), depth
        )

    def advance(self, average: UpdateAverage) -> "RoundState":
        """Return the next round's state, with the tensors of `average`."""
        graph = self.network.graph
        network = replace(self.network, graph=graph.replace_nodes(map(average.apply_to, graph.nodes)))
        modules = tuple(tuple(map(average.apply_to, module)) for module in self.modules)
        return replace(self, network=network, modules=modules, round=self.round + 1)

    def run_remaining_rounds(self, run_round: Callable[["RoundState", UpdateAverage], None]) -> Network:
        """Run the remaining rounds, and return the trained network.

        `run_round` distributes a round's tasks, and adds their updates to the average.
        """
        state = self
        while state.round < state.rounds:
            run_round(state, average := UpdateAverage())
            state = state.advance(average)
        return state.network

    def train_locally(
        self, recordings: Sequence[Recording], rng: np.random.Generator, on_round: Callable[[], None] = lambda: None
    ) -> Network:
        """Run the remaining rounds in this process on `recordings`, and return the trained network."""

        def run_round(state: RoundState, average: UpdateAverage) -> None:
            average.add(task := state.create_task(), compute_local_update(task, recordings, rng), "this device")
            on_round()

        return self.run_remaining_rounds(run_round)


def sample_sites(sites: Sequence[int], sites_per_round: int, rng: np.random.Generator) -> Iterator[list[int]]:
    """Yield each round's `sites_per_round` sites. The least often selected go first, so none is skipped by chance."""
    selection_counts = np.zeros(len(sites))
    while True:
        selected = np.argsort(selection_counts + rng.random(len(sites)))[:sites_per_round]
        selection_counts[selected] += 1
        yield [sites[index] for index in selected.tolist()]


def build_task(
    block_stage: Stage, spec: ModelSpec, schedule: Schedule, learning_rate: float, depth: float | None
) -> Task:
    """Return the task that trains `block_stage`. `depth` is as in `TaskConfig`, and None disables the mentor."""
    config = TaskConfig(
        spec=spec,
        steps=schedule.local_steps,
        batch_size=schedule.batch_size,
        learning_rate=learning_rate,
        summaries=block_stage.summaries if schedule.mentor and depth is not None else (),
        depth=depth,
    )
    return Task(config, block_stage.graph)
