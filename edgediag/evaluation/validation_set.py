"""The held-out windows on which the guards are decided."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.augmentation.variations import WIDE_VARIATIONS, stretch_samples
from edgediag.datasets.overlap import align_recordings
from edgediag.signals.recording import Dataset
from edgediag.spec.model import Samples
from edgediag.storage.evidence import Subset

STRESS_SPEED = 0.02
STRESS_NOISE = 0.1  # of a window's deviation: 20 dB below the signal
_DENSE_WINDOWS = 160  # per class; windows overlap, by up to 15/16, until there are this many
_VARIED_WINDOWS = 400  # per class, before those with a low teacher margin are removed
_UNLABELLED_WINDOWS = 250  # per class, likewise
_MIN_WINDOWS = 20  # a class with fewer gets no guard on a wider set
_MIN_MARGIN_FRACTION = 0.25  # of the teacher's median margin on the class's labelled windows
_MAX_SAMPLES = 40_000_000  # bounds memory and time on large sets, which are then sampled evenly


@dataclass(frozen=True)
class WindowSet:
    windows: Samples  # (n, channels, window)
    labels: NDArray[np.intp]
    independent: NDArray[np.intp]  # per class, the equivalent number of non-overlapping windows
    shares: NDArray[np.float64]  # per class, its weight in the accuracy

    def compute_margins(self, logits: Samples) -> NDArray[np.float64]:
        """Return, per window, the true class's logit minus the highest other logit, or −1 if that is not finite."""
        is_true_class = np.arange(logits.shape[1]) == self.labels[:, None]
        with np.errstate(invalid="ignore"):
            differences = logits[is_true_class].astype(np.float64) - np.where(is_true_class, -np.inf, logits).max(
                axis=1
            )
        margins: NDArray[np.float64] = np.where(np.isfinite(differences), differences, -1.0)
        return margins


@dataclass(frozen=True)
class ValidationSet(WindowSet):
    stressed: Samples  # the same windows, alternately noisier, faster and slower
    wider: Mapping[Subset, WindowSet] = field(default_factory=dict)
    conditions: Sequence[str | None] = ()  # per window


def build_validation_set(dataset: Dataset, window: int) -> ValidationSet:
    rng = np.random.default_rng(0)  # the same for every seed
    sensors, max_count = list(dataset.channels), get_max_windows_per_class(dataset, window)
    windows, stressed, conditions = [], [], []
    labels: list[int] = []
    for index, name in enumerate(dataset.classes):
        recordings = [recording for recording in dataset.recordings if recording.label == name]
        start_range = sum(recording.length - window for recording in recordings)
        hop = int(np.clip(start_range // _DENSE_WINDOWS, max(window // 16, 1), window))
        positions = [
            (recording, start) for recording in recordings for start in range(0, recording.length - window + 1, hop)
        ]
        for position_index in np.linspace(0, len(positions) - 1, min(len(positions), max_count)).round().astype(int):
            recording, start = positions[position_index]
            padding = min(window // 16, start, recording.length - window - start)
            context = np.concatenate(
                [recording.signals[s][:, start - padding : start + window + padding] for s in sensors]
            )
            windows.append(context[:, padding : padding + window])
            stressed.append(_apply_stress(context, windows[-1], len(labels) % 3, rng))
            labels.append(index)
            conditions.append(recording.condition)
    available = count_independent_windows(dataset, window)
    shares = available / available.sum()
    return ValidationSet(
        np.stack(windows),
        np.array(labels),
        np.minimum(available, max_count),
        shares,
        np.stack(stressed),
        conditions=conditions,
    )


def count_independent_windows(dataset: Dataset, window: int) -> NDArray[np.intp]:
    """Return the number of non-overlapping windows per class. Samples that recordings share count once."""
    spans = defaultdict(list)
    for recording, (timeline, start) in zip(
        dataset.recordings, align_recordings(dataset.recordings, window), strict=True
    ):
        spans[str(recording.label), timeline].append((start, start + recording.length))
    counts = dict.fromkeys(dataset.classes, 0)
    for (label, _), class_spans in spans.items():
        covered, covered_end = 0, min(class_spans)[0]
        for start, stop in sorted(class_spans):
            covered += max(stop - max(start, covered_end), 0)
            covered_end = max(covered_end, stop)
        counts[label] += covered // window
    return np.array(list(counts.values()))


def add_wider_sets(
    validation_set: ValidationSet, teacher: Callable[[Samples], Samples], labelled: Dataset, unlabelled: Dataset | None
) -> ValidationSet:
    """Return `validation_set` with varied windows of `labelled`, and windows of `unlabelled`. Both are held out.

    Only windows that `teacher` classifies correctly with a clear margin are kept: on others, agreement is chance.
    A varied window is scored at a small offset from the one that selected it, so the teacher gains nothing by chance.
    """
    rng, window = np.random.default_rng(1), validation_set.windows.shape[2]
    classes, max_count = len(labelled.classes), get_max_windows_per_class(labelled, window)
    margins = validation_set.compute_margins(teacher(validation_set.windows))
    min_margins = _MIN_MARGIN_FRACTION * np.array(
        [max(np.median(margins[validation_set.labels == label]), 0) for label in range(classes)]
    )

    def select_confident_windows(drawn: tuple[Samples, NDArray[np.intp]], independent: NDArray[np.intp]) -> WindowSet:
        spans, labels = drawn
        selection_set = WindowSet(spans[..., :window], labels, independent, np.ones(classes))
        is_confident = selection_set.compute_margins(teacher(selection_set.windows)) > min_margins[labels]
        is_confident &= np.bincount(labels[is_confident], minlength=classes)[labels] >= _MIN_WINDOWS
        counts = np.bincount(labels[is_confident], minlength=classes)
        shares = (counts > 0) / max(int(np.count_nonzero(counts)), 1)
        return WindowSet(
            spans[is_confident, :, -window:], labels[is_confident], np.minimum(independent, counts), shares
        )

    shift = window // 8 - 1  # odd for the usual windows, so that no stride hides it
    drawn = sample_balanced_windows(
        labelled, classes * min(_VARIED_WINDOWS, max_count), window + shift, rng, WIDE_VARIATIONS
    )
    wider: dict[Subset, WindowSet] = {"varied": select_confident_windows(drawn, validation_set.independent)}
    if unlabelled:
        class_count = len({recording.label for recording in unlabelled.recordings})
        drawn = sample_balanced_windows(unlabelled, class_count * min(_UNLABELLED_WINDOWS, max_count), window, rng)
        wider["unlabelled"] = select_confident_windows(drawn, count_independent_windows(unlabelled, window))
    return replace(validation_set, wider={name: subset for name, subset in wider.items() if len(subset.labels)})


def get_max_windows_per_class(dataset: Dataset, window: int) -> int:
    return max(_MAX_SAMPLES // (sum(dataset.channels.values()) * window * len(dataset.classes)), 32)


def _apply_stress(context: Samples, window: Samples, stress_index: int, rng: np.random.Generator) -> Samples:
    if not stress_index:
        noise = rng.standard_normal(window.shape, np.float32)
        noisier: Samples = window + STRESS_NOISE * window.std(1, keepdims=True) * noise
        return noisier
    changed = stretch_samples(context, round(context.shape[1] / (1 + STRESS_SPEED * (-1) ** stress_index)))
    start = (changed.shape[1] - window.shape[1]) // 2
    return changed.take(np.arange(start, start + window.shape[1]), 1, mode="wrap")
