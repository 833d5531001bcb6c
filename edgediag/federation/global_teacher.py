"""The global teacher's training targets, and its training (Zhao and Zhang, eq. 12)."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgediag.federation.calibration import Calibration
from edgediag.federation.fusion import KnowledgePool, normalize_rows
from edgediag.federation.varied_windows import VariedWindows
from edgediag.importers.network import Network, add_logit_offsets
from edgediag.signals.recording import Recording
from edgediag.training.batches import iter_supervised_batches
from edgediag.training.fitting import LEARNING_RATE, create_balanced_batches, encode_labels
from edgediag.training.loop import CPU, optimize_graph
from edgediag.training.losses import NO_LABEL, TEMPERATURE, Minibatch, Objective
from edgediag.training.relations import Relations, find_feature_name

RARE_MARGIN = 2.0  # in logits
_TARGET_EPSILON = 1e-4  # added to a soft target before its logarithm is taken
_VARIED_FRACTION = 0.875  # of each batch; only varied windows carry knowledge of other operating conditions
_CHECK_TOLERANCE = 0.01


@dataclass(frozen=True)
class VariedTargets:
    """The varied windows of one set of sensors, with their soft targets."""

    windows: VariedWindows
    indices: Tensor  # the indices of the varied windows that are used
    labels: Tensor  # the label of each one's source window
    targets: Tensor  # q̄

    def select_classes(self, class_indices: Tensor) -> "VariedTargets":
        """Return the targets for `class_indices` only, without the variations of other classes' windows."""
        selected, labels = (self.labels[:, None] == class_indices).nonzero(as_tuple=True)
        return VariedTargets(
            self.windows, self.indices[selected], labels, normalize_rows(self.targets[selected][:, class_indices])
        )

    def iter_batches(self, network: Network, batch_size: int, rng: np.random.Generator) -> Iterator[Minibatch]:
        """Return endless class-balanced batches. They have q̄ and no labels, since a variation may change the class."""
        snippets = list(self.windows.iter_snippets())
        sampling_weights = 1 / self.labels.bincount()[self.labels].double().numpy()
        used_snippets = [snippets[row] for row in self.indices]
        no_labels = torch.full_like(self.labels, NO_LABEL)
        logits = _to_logits(self.targets)
        return iter_supervised_batches(
            used_snippets, sampling_weights, no_labels, network.preprocessor, batch_size, rng, logits, augment=False
        )


def _build_varied_targets(
    calibration: Calibration, pool: KnowledgePool, labels: Tensor, site_weights: Tensor | None
) -> Iterator[VariedTargets]:
    """Yield the targets of each set of sensors, and warn about sites whose variations differ from those drawn here.

    Sites with different sensors order the windows differently, so each set of sensors has its own variations.
    """
    by_sensors = defaultdict(list)
    for site_index, (name, site) in enumerate(pool.sites.items()):
        if len(site.varied_outputs):
            by_sensors[tuple(sorted(site.card.spec.channels))].append((site_index, name, site))
    for sensors, sites in sorted(by_sensors.items()):
        windows = VariedWindows(calibration, sensors)
        check_values = windows.compute_check_values()
        site_indices: list[int] = []
        varied_count = 0
        for site_index, name, site in sites:
            count = len(site.varied_outputs)
            if count <= len(windows.sources) and torch.allclose(site.varied_check, check_values, atol=_CHECK_TOLERANCE):
                site_indices.append(site_index)
                varied_count = max(varied_count, count)
            else:
                warnings.warn(
                    f"{name} drew different variations of the calibration set, so its varied_outputs are ignored. "
                    "Have that site describe again, with the same versions of edgediag and NumPy.",
                    stacklevel=2,
                )
        if site_indices:
            sources = torch.from_numpy(windows.sources[:varied_count])
            targets = pool.compute_varied_targets(site_indices, sources, labels, site_weights)
            yield VariedTargets(windows, torch.arange(varied_count), labels[sources], targets)


@dataclass(frozen=True)
class SoftTargets:
    """The global teacher's training data: the calibration windows, their fused targets, and the fused relations."""

    windows: Sequence[Recording]
    labels: Tensor  # the calibration set's labels, or else the sites' predictions
    labelled: bool
    targets: Tensor  # q̄
    relations: Relations | None
    varied: tuple[VariedTargets, ...] = ()

    @classmethod
    def from_pool(
        cls, calibration: Calibration, pool: KnowledgePool, site_weights: Tensor | None = None
    ) -> "SoftTargets":
        """Fuse the targets from `pool`. `site_weights` (K,) select the baselines' average with one weight per site."""
        windows = calibration.windows
        labelled = calibration.labelled
        labels = encode_labels(windows, pool.classes) if labelled else None
        targets = pool.compute_soft_targets(labels) if site_weights is None else pool.average_soft_outputs(site_weights)
        relations = pool.fuse_relations(pool.compute_weights() if site_weights is None else site_weights[:, None])
        labels = targets.argmax(1) if labels is None else labels
        varied = tuple(_build_varied_targets(calibration, pool, labels, site_weights))
        return cls(windows, labels, labelled, targets, relations, varied)

    @property
    def window_count(self) -> int:
        """The number of calibration windows plus the number of varied windows."""
        return len(self.windows) + sum(len(varied.indices) for varied in self.varied)

    def label_windows(self, classes: Sequence[str]) -> tuple[Recording, ...]:
        """Return `windows`, each labelled with the name in `classes` that `labels` gives it."""
        return tuple(
            replace(window, label=classes[label]) for window, label in zip(self.windows, self.labels, strict=True)
        )

    def select_classes(self, class_indices: Sequence[int]) -> "SoftTargets":
        """Return the targets for `class_indices` only, without other classes' windows, which would be mislabelled."""
        columns = torch.tensor(class_indices)
        relations = self.relations
        rows, labels = (self.labels[:, None] == columns).nonzero(as_tuple=True)
        if relations:
            matrices = (relations.prototype, relations.sensitivity, relations.valid_mask)
            relations = Relations(*(matrix[..., columns[:, None], columns] for matrix in matrices))
        targets = normalize_rows(self.targets[rows][:, columns])
        varied = tuple(
            selected
            for varied_targets in self.varied
            if len((selected := varied_targets.select_classes(columns)).indices)
        )
        return SoftTargets([self.windows[row] for row in rows], labels, self.labelled, targets, relations, varied)


def add_rare_margin(network: Network) -> Network:
    """Return `network` with `RARE_MARGIN` added to the logit of each rare class.

    A few windows cover little of a class, so its decision boundary would otherwise lie too close to them.
    """
    spec = network.spec
    return add_logit_offsets(network, torch.tensor([RARE_MARGIN * (name in spec.rare) for name in spec.classes]))


def distill_teacher(
    network: Network,
    targets: SoftTargets,
    steps: int,
    batch_size: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
    on_step: Callable[[], None] = lambda: None,
) -> Network:
    """Return a copy of `network` that is trained on `targets` with the loss of eq. 12."""
    varied_batch_size = int(_VARIED_FRACTION * batch_size / max(len(targets.varied), 1))
    varied_batches = [
        varied_targets.iter_batches(network, varied_batch_size, rng)
        for varied_targets in targets.varied
        if varied_batch_size
    ]
    logits = _to_logits(targets.targets)
    plain_batch_size = batch_size - varied_batch_size * len(varied_batches)
    windows = targets.label_windows(network.spec.classes)
    plain_batches, weights = create_balanced_batches(
        windows, targets.labels, network.spec, plain_batch_size, rng, logits
    )
    batches = map(_concatenate_batches, plain_batches, *varied_batches)
    relations = targets.relations.to(device) if targets.relations else None
    objective = Objective(find_feature_name(network.graph), relations, weights.to(device), targets.labelled)
    graph = optimize_graph(network.graph, batches, objective, steps, LEARNING_RATE, device=device, on_step=on_step)
    return replace(network, graph=graph)


def _to_logits(targets: Tensor) -> Tensor:
    return TEMPERATURE * (targets + _TARGET_EPSILON).log()


def _concatenate_batches(*batches: Minibatch) -> Minibatch:
    inputs = [torch.cat(tensors) for tensors in zip(*(batch.inputs for batch in batches), strict=True)]
    logits = torch.cat([batch.teacher_logits for batch in batches if batch.teacher_logits is not None])
    return Minibatch(inputs, torch.cat([batch.labels for batch in batches]), logits)
