"""The training loop that teachers, students and blocks share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from edgediag.graph.ir import Graph
from edgediag.spec.errors import InputError, format_setting
from edgediag.training.batches import DistillationSet
from edgediag.training.losses import Minibatch, Objective
from edgediag.training.relations import find_feature_name

CPU = torch.device("cpu")
LOW_MEMORY_OPTIONS: dict[str, dict[str, float]] = {"conv": {"lean": True}}  # saves memory, and takes longer


class Gating(Protocol):
    """Gates that are learned along with the weights."""

    logits: Tensor
    learning_rate: float

    def apply(self, graph: Graph) -> tuple[Graph, Tensor]:
        """Return `graph` with the gates inserted, and the gates' loss term."""

    def observe(self, progress: float) -> None:
        """Update the gates' state after a backward pass. `progress` is the fraction of the steps that are done."""


@dataclass(frozen=True)
class TrainingConfig:
    """The training inputs that all candidates of one mode share."""

    distillation_set: DistillationSet  # on `device`
    sensors: Sequence[str]  # the mode's sensors
    rng: np.random.Generator
    device: torch.device = field(default_factory=lambda: CPU)
    on_step: Callable[[], None] = lambda: None


def compute_cosine_decay(progress: float) -> float:
    """Return the learning-rate factor at `progress` (0 to 1): a short warm-up, then a cosine decay to zero."""
    return min(1.0, 0.05 + progress * 20) * (1 + math.cos(math.pi * progress)) / 2


def choose_device(name: str, prefer_gpu: bool = True) -> torch.device:
    """Return the device called `name`, or raise InputError if it is not available.

    "auto" is a CUDA GPU if `prefer_gpu` is set and there is one, and otherwise the CPU.
    """
    if name == "auto":
        name = "cuda" if prefer_gpu and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        float(torch.ones(1, device=device))
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"{format_setting('device', name)} is not available. Use {format_setting('device', 'cpu')}, "
            "or a PyTorch that has it."
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    """Return the value of the `device` setting that selects `device`, followed by the model name for a GPU."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


@contextlib.contextmanager
def use_thread_count(count: int) -> Iterator[int]:
    """Run PyTorch on `count` threads within the context, and yield the previous thread count."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield previous_count
    finally:
        torch.set_num_threads(previous_count)


def train_student(
    graph: Graph,
    config: TrainingConfig,
    steps: int,
    learning_rate: float,
    schedule: Callable[[float], float] = compute_cosine_decay,
    gating: Gating | None = None,
    weight_decay: float = 0.05,
) -> Graph:
    """Return a copy of the student `graph`, trained by eq. 14 on the teacher's targets in `config.distillation_set`."""
    batches = config.distillation_set.iter_batches(config.sensors, config.rng)
    objective = Objective(find_feature_name(graph), config.distillation_set.teacher_relations)
    return optimize_graph(
        graph, batches, objective, steps, learning_rate, schedule, gating, weight_decay, config.device, config.on_step
    )


@torch.enable_grad()
def optimize_graph(
    graph: Graph,
    batches: Iterator[Minibatch],
    objective: Callable[[Graph, Minibatch], Tensor],
    steps: int,
    learning_rate: float,
    schedule: Callable[[float], float] = compute_cosine_decay,
    gating: Gating | None = None,
    weight_decay: float = 0.05,
    device: torch.device = CPU,
    on_step: Callable[[], None] = lambda: None,
    momentum: float = 0.9,
    options: Mapping[str, Mapping[str, float]] | None = None,
) -> Graph:
    """Return a copy of `graph` that is trained with AdamW to minimize `objective`. Frozen nodes do not change.

    `schedule` maps the fraction of `steps` done to a factor on `learning_rate`. `options` maps an operator name to
    arguments that its nodes get during training only.
    """
    graph = graph.map_tensors(lambda tensor: tensor.detach().to(device, copy=True).contiguous())
    training_graph = graph.replace_nodes(node.with_args(**(options or {}).get(node.op, {})) for node in graph.nodes)
    groups = _build_parameter_groups(graph, learning_rate, weight_decay)
    weights = [tensor for group in groups for tensor in group["params"]]
    if gating:
        groups.append({"params": [gating.logits], "lr": gating.learning_rate, "weight_decay": 0.0})
    optimizer = torch.optim.AdamW(groups, betas=(momentum, 0.999), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step / steps))

    for step in range(steps):
        optimizer.zero_grad()
        gated_graph, gate_loss = gating.apply(training_graph) if gating else (training_graph, 0.0)
        (gate_loss + objective(gated_graph, next(batches).to(device))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 10.0, foreach=True)
        if gating:
            gating.observe((step + 1) / steps)
        optimizer.step()
        scheduler.step()
        on_step()
    return graph.map_tensors(lambda tensor: tensor.detach().cpu())


def _build_parameter_groups(graph: Graph, learning_rate: float, weight_decay: float) -> list[dict[str, Any]]:
    """Return the optimizer's parameter groups.

    Batch norms, the layers that feed them and the classifier tolerate the full `learning_rate`. Other layers, such as
    attention, get a capped one.
    """
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for node in graph.nodes:
        consumer = graph.get_sole_user(node.name)
        uses_full_learning_rate = "batch_norm" in (node.op, consumer and consumer.op) or node.name == graph.output
        for leaf in node.parameters:
            settings = (
                learning_rate if uses_full_learning_rate else min(learning_rate, 3e-3),
                weight_decay if leaf.ndim > 1 else 0.0,
            )
            groups.setdefault(settings, []).append(leaf.requires_grad_())
    return [{"params": tensors, "lr": rate, "weight_decay": decay} for (rate, decay), tensors in groups.items()]
