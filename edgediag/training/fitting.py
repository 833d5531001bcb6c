"""Supervised training of a whole network, with the class weights of eq. 2 and modality dropout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgediag.importers.network import Network
from edgediag.importers.teacher import Preprocessor
from edgediag.signals.recording import Recording
from edgediag.spec.model import ModelSpec
from edgediag.training.batches import iter_supervised_batches
from edgediag.training.loop import CPU, LOW_MEMORY_OPTIONS, optimize_graph
from edgediag.training.losses import Minibatch, Objective, compute_class_weights
from edgediag.training.relations import find_feature_name

LEARNING_RATE = 1e-2


def encode_labels(recordings: Sequence[Recording], classes: Sequence[str]) -> Tensor:
    """Return the index in `classes` of each recording's label."""
    indices = {name: index for index, name in enumerate(classes)}
    return torch.tensor([indices[str(recording.label)] for recording in recordings])


def count_windows_per_class(recordings: Sequence[Recording], labels: Tensor, spec: ModelSpec) -> Tensor:
    """Return the number of non-overlapping windows per class of `spec`."""
    windows = torch.tensor([float(recording.length // spec.window) for recording in recordings])
    return labels.bincount(windows, len(spec.classes))


def create_balanced_batches(
    recordings: Sequence[Recording],
    labels: Tensor,
    spec: ModelSpec,
    batch_size: int,
    rng: np.random.Generator,
    teacher_logits: Tensor | None = None,
) -> tuple[Iterator[Minibatch], Tensor]:
    """Return endless batches, and the class weights γ for their loss.

    Classes are also sampled by γ, so that all classes contribute equally to the loss.
    """
    weights = compute_class_weights(count_windows_per_class(recordings, labels, spec))
    sampling_weights = (
        np.array([recording.length // spec.window for recording in recordings]) * weights[labels].double().numpy()
    )
    return iter_supervised_batches(
        recordings, sampling_weights, labels, Preprocessor(spec), batch_size, rng, teacher_logits
    ), weights


def train_network(
    network: Network,
    recordings: Sequence[Recording],
    steps: int,
    batch_size: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
    on_step: Callable[[], None] = lambda: None,
    low_memory: bool = False,
) -> Network:
    """Return a copy of `network` that is trained on `recordings`. `low_memory` saves memory, and takes longer."""
    batches, weights = create_balanced_batches(
        recordings, encode_labels(recordings, network.spec.classes), network.spec, batch_size, rng
    )
    objective = Objective(find_feature_name(network.graph), class_weights=weights.to(device))
    graph = optimize_graph(
        network.graph,
        batches,
        objective,
        steps,
        LEARNING_RATE,
        device=device,
        on_step=on_step,
        options=LOW_MEMORY_OPTIONS if low_memory else None,
    )
    return replace(network, graph=graph)
