"""Eq. 16, extended: whether a student has kept the reference's accuracy and each class's recall."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from edgediag.evaluation.validation_set import ValidationSet, WindowSet
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import Samples
from edgediag.spec.names import rejoin_split_names
from edgediag.storage.evidence import Evidence, Guard, Kind, ReferenceName, Subset

Values = NDArray[np.float64]

OTHER_RECALL_DROP = 0.05
# On the wider subsets: for the accuracy, and for any class's recall. The user's limits apply if larger.
WIDER_DROPS = {"varied": (0.04, 0.11), "unlabelled": (0.02, 0.05)}
_RARE_FRACTION = 1 / 3  # of the median class's length
HEALTHY_NAMES = ("healthy", "normal")
_Z = NormalDist().inv_cdf(0.95)  # intervals are one-sided, at 95%
_MIN_ALLOWED_DROP = 0.005
_MAX_REQUIRED_WINDOWS = 1_000_000


@dataclass(frozen=True)
class GuardRules:
    """Which classes matter most, and how far each figure may drop, as fractions."""

    classes: tuple[str, ...]
    rare: tuple[str, ...] = ()
    healthy: str | None = None
    accuracy_drop: float = 0.01  # holds for the healthy class's recall too
    recall_drop: float = 0.02

    def get_class_guard(self, name: str) -> tuple[Kind, float]:
        """Return the kind of the class `name`, and the allowed drop in its recall."""
        if name == self.healthy:
            return "healthy", min(self.accuracy_drop, self.recall_drop) if name in self.rare else self.accuracy_drop
        return ("rare", self.recall_drop) if name in self.rare else ("other", max(OTHER_RECALL_DROP, self.recall_drop))


def find_rare_classes(amounts: Mapping[str, float]) -> tuple[str, ...]:
    """Return the classes whose amount of data is far below the median class's."""
    typical_amount = float(np.median(list(amounts.values()))) if len(amounts) > 2 else max(amounts.values())
    return tuple(name for name, amount in amounts.items() if amount < _RARE_FRACTION * typical_amount)


def find_healthy_class(classes: Sequence[str]) -> str | None:
    return next((name for name in classes if name.casefold() in HEALTHY_NAMES), None)


def resolve_rare_and_healthy_classes(
    dataset: Dataset, rare: Sequence[str], healthy: str | None
) -> tuple[tuple[str, ...], str | None]:
    """Return (rare classes, healthy class): `rare` and `healthy` if given, else inferred from lengths and names."""

    def resolve_class(name: str, option: str) -> str:
        matches = [class_name for class_name in dataset.classes if class_name.casefold() == name.strip().casefold()]
        if name not in matches and len(matches) != 1:
            raise InputError(
                f"{format_setting(option, name)} is not a class. Choose from {', '.join(dataset.classes)}."
            )
        return name if name in matches else matches[0]

    rare = rejoin_split_names(rare, dataset.classes)
    lengths = {
        name: sum(recording.length for recording in dataset.recordings if recording.label == name)
        for name in dataset.classes
    }
    return (
        tuple(dict.fromkeys(resolve_class(name, "rare") for name in rare)) or find_rare_classes(lengths),
        find_healthy_class(dataset.classes) if healthy is None else resolve_class(healthy, "healthy"),
    )


@dataclass(frozen=True)
class Answers:
    """A model's margins on each window of a validation set: positive where it is correct."""

    margins: Values
    stressed_margins: Values
    predicted: NDArray[np.intp]
    wider_margins: Mapping[Subset, Values] = field(default_factory=dict)

    @classmethod
    def from_classifier(cls, validation_set: ValidationSet, compute_logits: Callable[[Samples], Samples]) -> "Answers":
        logits, stressed = compute_logits(validation_set.windows), compute_logits(validation_set.stressed)
        wider = {
            name: subset.compute_margins(compute_logits(subset.windows))
            for name, subset in validation_set.wider.items()
        }
        return cls(
            validation_set.compute_margins(logits),
            validation_set.compute_margins(stressed),
            logits.argmax(axis=1),
            wider,
        )


def compute_accuracy(validation_set: ValidationSet, answers: Answers) -> float:
    return float(_compute_accuracy_weights(validation_set) @ (answers.margins > 0))


def compute_recalls(validation_set: ValidationSet, answers: Answers) -> Values:
    labels = validation_set.labels
    return np.bincount(labels, answers.margins > 0) / np.bincount(labels)


def _compute_accuracy_weights(windows: WindowSet) -> Values:
    """Return a weight per window. Classes use different hops, so each is weighted by its share of the data."""
    weights: Values = windows.shares[windows.labels] / np.bincount(windows.labels)[windows.labels]
    return weights


def evaluate_guards(
    validation_set: ValidationSet,
    rules: GuardRules,
    student: Answers,
    reference: Answers,
    name: ReferenceName = "teacher",
) -> Evidence:
    wider = (
        guard
        for subset, windows in validation_set.wider.items()
        for guard in _evaluate_guards(
            subset, windows, rules, student.wider_margins[subset], reference.wider_margins[subset]
        )
    )
    return Evidence(
        name,
        tuple(_evaluate_guards("labelled", validation_set, rules, student.margins, reference.margins)),
        tuple(wider),
    )


def _evaluate_guards(
    subset: Subset, windows: WindowSet, rules: GuardRules, student: Values, reference: Values
) -> Iterator[Guard]:
    """Yield the accuracy guard, then each class's recall guard. `student` and `reference` are margins per window."""
    is_correct, is_reference_correct = student > 0, reference > 0

    def evaluate_guard(kind: Kind, label: str | None, allowed: float, weights: Values, count: int) -> Guard:
        lost, gained = (
            float(weights @ (is_reference_correct & ~is_correct)),
            float(weights @ (is_correct & ~is_reference_correct)),
        )
        bound = _compute_wilson_upper_bound(lost, count) - gained
        missing_count = (
            0
            if bound <= allowed or subset != "labelled"
            else max(_count_required_windows(lost, allowed + gained) - count, 1)
        )
        rates = float(weights @ is_reference_correct), float(weights @ is_correct)
        return Guard(kind, label, *rates, allowed, count, bound, missing_count, subset)

    min_accuracy_drop, min_recall_drop = WIDER_DROPS.get(subset, (0, 0))
    allowed = max(rules.accuracy_drop, min_accuracy_drop)
    yield evaluate_guard("accuracy", None, allowed, _compute_accuracy_weights(windows), int(windows.independent.sum()))
    for index, name in enumerate(rules.classes):
        if (is_class := windows.labels == index).any():
            kind, allowed = rules.get_class_guard(name)
            yield evaluate_guard(
                kind, name, max(allowed, min_recall_drop), is_class / is_class.sum(), int(windows.independent[index])
            )


def compute_rate_interval(rate: float, count: int) -> tuple[float, float]:
    """Return Wilson's 90% interval for `rate` over `count` trials. Each end is a 95% bound, as in the guards."""
    return max(1 - _compute_wilson_upper_bound(1 - rate, count), 0), min(_compute_wilson_upper_bound(rate, count), 1)


def _compute_wilson_upper_bound(rate: float, count: int) -> float:
    spread = _Z * math.sqrt(max(rate * (1 - rate), 0) / count + (_Z / (2 * count)) ** 2)
    return (rate + _Z**2 / (2 * count) + spread) / (1 + _Z**2 / count)


def _count_required_windows(rate: float, limit: float) -> int:
    """Return the window count at which the upper Wilson bound of `rate` falls to `limit`."""
    if limit <= rate:
        return _MAX_REQUIRED_WINDOWS
    return min(math.ceil(_Z**2 * limit * (1 - limit) / (limit - rate) ** 2), _MAX_REQUIRED_WINDOWS)


def compute_tolerance_used(
    validation_set: ValidationSet, rules: GuardRules, student: Answers, reference: Answers
) -> float:
    """Return how close `student` is to failing on unseen data. At a value up to 1, it passes with a safety margin.

    It then uses at most half of the allowed drop in accuracy, and at most all of it on the stressed windows. A rare
    class's few windows can all be correct by chance, so the recall that their margins imply may drop twice as far.
    """
    weights, allowed = _compute_accuracy_weights(validation_set), max(rules.accuracy_drop, _MIN_ALLOWED_DROP)
    used_fractions = [
        float(weights @ (reference.margins > 0) - weights @ (student.margins > 0)) / (allowed / 2),
        float(weights @ (reference.stressed_margins > 0) - weights @ (student.stressed_margins > 0)) / allowed,
    ]
    for name in rules.rare:
        is_class = validation_set.labels == rules.classes.index(name)
        drop = _estimate_recall(reference, is_class) - _estimate_recall(student, is_class)
        used_fractions.append(drop / (2 * max(rules.recall_drop, _MIN_ALLOWED_DROP)))
    return max(used_fractions)


def _estimate_recall(answers: Answers, is_class: NDArray[np.bool_]) -> float:
    """Return the probability of a positive margin under a normal distribution fitted to the windows of `is_class`."""
    margins = np.concatenate([answers.margins[is_class], answers.stressed_margins[is_class]])
    return NormalDist().cdf(margins.mean() / max(margins.std(), 1e-9))
