"""Builds the distillation set: training snippets, with the teacher's logits and relations computed once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.augmentation.variations import NO_VARIATIONS, WIDE_VARIATIONS, Variations
from edgediag.graph import cost
from edgediag.graph.ir import Graph
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.model import ModelSpec, Samples
from edgediag.training.batches import DistillationSet
from edgediag.training.losses import NO_LABEL
from edgediag.training.relations import Relations, compute_outputs_and_sensitivities, compute_relations

_BASE_SNIPPET_COUNT = 16_000
_MIN_SNIPPETS = 512
_MAX_SAMPLES = 70_000_000  # bounds memory for long windows and many channels
_MAX_TEACHER_MACS = 10**12  # bounds the inference time of a large teacher
_RELATION_WINDOWS = 512
_SLACK_DIVISOR = 4  # a snippet is longer than a window by window // _SLACK_DIVISOR samples
UNCHANGED_SHARE = 0.25  # the fraction of the snippets, and of each batch, that is not varied


@dataclass(frozen=True)
class _Source:
    """A data set and its augmentation, from which the fraction `share` of the snippets is drawn."""

    dataset: Dataset
    variations: Variations
    share: float
    is_labelled: bool


def prepare_distillation(
    teacher: Graph,
    predict_logits: Callable[[Samples], Samples],
    spec: ModelSpec,
    labelled: Dataset,
    unlabelled: Dataset | None,
    effort_factor: float,
    rng: np.random.Generator,
) -> DistillationSet:
    """Return snippets of `labelled` and `unlabelled`, most of them widely augmented, with the teacher's logits.

    `predict_logits` runs `teacher` on raw windows. The recordings of `unlabelled` carry the teacher's labels, which
    only balance the sampling. `effort_factor` scales the number of snippets.
    """
    slack = spec.window // _SLACK_DIVISOR
    max_snippets = min(
        _MAX_SAMPLES // (spec.total_channels * (spec.window + slack)),
        _MAX_TEACHER_MACS // max(cost.compute_size(teacher).macs, 1),
    )
    snippet_count = max(min(int(_BASE_SNIPPET_COUNT * min(effort_factor, 2)), max_snippets), _MIN_SNIPPETS)
    sources = _make_sources(labelled, unlabelled)
    source_counts = [max(round(source.share * snippet_count), 1) for source in sources]
    all_samples = np.zeros((sum(source_counts), spec.total_channels, spec.window + slack), np.float32)
    snippets: list[Recording] = []
    rows, labels, logits = [], [], []
    for source, source_count in zip(sources, source_counts, strict=True):
        length = spec.window + slack
        if source.is_labelled:  # a label is valid for the recorded samples, not for a circularly extended window
            length = min(length, *(recording.length for recording in source.dataset.recordings))
        first_row = len(snippets)
        samples = all_samples[first_row : first_row + source_count, :, :length]
        _, class_indices = sample_balanced_windows(
            source.dataset, source_count, length, rng, source.variations, out=samples
        )
        order = np.argsort(class_indices, kind="stable")  # so that each batch has its share of every class
        snippets += [
            Recording(
                {name: samples[index, span] for name, span in spec.get_channel_slices().items()},
                spec.sample_rate,
                "snippet",
            )
            for index in order
        ]
        rows.append(first_row + order)
        labels.append(class_indices[order] if source.is_labelled else np.full(len(order), NO_LABEL))
        logits.append(predict_logits(samples[:, :, (length - spec.window) // 2 :][:, :, : spec.window])[order])
    all_logits = torch.from_numpy(np.concatenate(logits))
    return DistillationSet(
        spec,
        samples=torch.from_numpy(all_samples),
        snippets=snippets,
        snippet_rows=np.concatenate(rows),
        sampling_weights=all_logits.isfinite().all(1).double().numpy(),
        labels=torch.from_numpy(np.concatenate(labels)),
        teacher_logits=all_logits,
        teacher_relations=_compute_teacher_relations(teacher, labelled, spec.window, rng),
    )


def _make_sources(labelled: Dataset, unlabelled: Dataset | None) -> list[_Source]:
    """Return an unchanged and an augmented source per data set. `unlabelled` gets its share by length, up to half."""
    datasets = [(labelled, 1.0)]
    if unlabelled:
        unlabelled_length, labelled_length = (
            sum(recording.length for recording in dataset.recordings) for dataset in (unlabelled, labelled)
        )
        share = min(unlabelled_length / (unlabelled_length + labelled_length), 0.5)
        datasets = [(labelled, 1 - share), (unlabelled, share)]
    return [
        _Source(dataset, variations, share * variation_share, dataset is labelled and variations is NO_VARIATIONS)
        for dataset, share in datasets
        for variations, variation_share in ((NO_VARIATIONS, UNCHANGED_SHARE), (WIDE_VARIATIONS, 1 - UNCHANGED_SHARE))
    ]


def _compute_teacher_relations(teacher: Graph, labelled: Dataset, window: int, rng: np.random.Generator) -> Relations:
    class_count = len(labelled.classes)
    windows, labels = map(
        torch.from_numpy, sample_balanced_windows(labelled, max(_RELATION_WINDOWS, 8 * class_count), window, rng)
    )
    batches = (
        ([batch_windows], batch_labels)
        for batch_windows, batch_labels in zip(windows.split(32), labels.split(32), strict=True)
    )
    _, features, gradients = compute_outputs_and_sensitivities(teacher, batches)
    return compute_relations(features, gradients, labels, class_count)
