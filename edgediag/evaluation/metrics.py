"""Classification metrics. Rates are fractions; a rate over no windows is None, never zero."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike, NDArray

_Item = TypeVar("_Item")


class Scores(Struct, frozen=True):
    windows: int
    accuracy: float
    macro_f1: float  # over the classes that have windows
    false_alarms: float | None  # the share of healthy windows that were called a fault
    recall: dict[str, float | None]
    precision: dict[str, float | None]
    confusion: list[list[int]]  # a row per true class, a column per predicted class
    conditions: dict[str, "Scores"] = {}  # the same figures for each condition that the data set names
    machines: dict[str, "Scores"] = {}  # likewise for each machine

    @property
    def lowest_recall(self) -> tuple[str, float]:
        return min(((name, rate) for name, rate in self.recall.items() if rate is not None), key=lambda pair: pair[1])


def compute_confusion_matrix(truth: ArrayLike, predicted: ArrayLike, classes: int) -> NDArray[np.intp]:
    """Return the (classes, classes) counts of (true, predicted) pairs of class indices."""
    pairs = np.ravel_multi_index((np.asarray(truth, np.intp), np.asarray(predicted, np.intp)), (classes, classes))
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def score_predictions(
    truth: ArrayLike,
    predicted: ArrayLike,
    classes: Sequence[str],
    healthy: str | None = None,
    conditions: Sequence[str | None] = (),
    machines: Sequence[str | None] = (),
) -> Scores:
    """Score the class indices `predicted` against `truth`. `conditions` and `machines` are per window too."""
    true_indices, predicted_indices = np.asarray(truth), np.asarray(predicted)

    def score_subsets(names: Sequence[str | None]) -> dict[str, Scores]:
        return {
            name: score_predictions(true_indices[rows], predicted_indices[rows], classes, healthy)
            for name, rows in _group_by_name((name, row) for row, name in enumerate(names)).items()
        }

    scores = _score_confusion(compute_confusion_matrix(truth, predicted, len(classes)), classes, healthy)
    return structs.replace(scores, conditions=score_subsets(conditions), machines=score_subsets(machines))


def pool_scores(parts: Sequence[Scores], healthy: str | None = None) -> Scores:
    """Return the scores over all windows of `parts`, which have the same classes."""

    def pool_subsets(subsets: Iterable[dict[str, Scores]]) -> dict[str, Scores]:
        groups = _group_by_name(pair for subset in subsets for pair in subset.items())
        return {name: pool_scores(group, healthy) for name, group in groups.items()}

    return structs.replace(
        _score_confusion(np.sum([part.confusion for part in parts], axis=0), list(parts[0].recall), healthy),
        conditions=pool_subsets(part.conditions for part in parts),
        machines=pool_subsets(part.machines for part in parts),
    )


def _score_confusion(confusion: NDArray[np.intp], classes: Sequence[str], healthy: str | None) -> Scores:
    hits, true_counts, predicted_counts = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    if not true_counts.any():
        raise ValueError("There are no windows to score: truth is empty.")

    def compute_hit_rates(totals: NDArray[np.intp]) -> dict[str, float | None]:
        return {
            name: float(hits[index] / totals[index]) if totals[index] else None for index, name in enumerate(classes)
        }

    recall = compute_hit_rates(true_counts)
    healthy_recall = None if healthy is None else recall[healthy]
    return Scores(
        windows=int(true_counts.sum()),
        accuracy=float(hits.sum() / true_counts.sum()),
        macro_f1=float(np.mean(2 * hits[true_counts > 0] / (true_counts + predicted_counts)[true_counts > 0])),
        false_alarms=None if healthy_recall is None else 1 - healthy_recall,
        recall=recall,
        precision=compute_hit_rates(predicted_counts),
        confusion=confusion.tolist(),
    )


def _group_by_name(pairs: Iterable[tuple[str | None, _Item]]) -> dict[str, list[_Item]]:
    """Return the items of each name in `pairs`. Shorter names sort first, so that 900 rpm precedes 1200 rpm."""
    groups = defaultdict(list)
    for name, item in pairs:
        if name is not None:
            groups[name].append(item)
    return {name: groups[name] for name in sorted(groups, key=lambda name: (len(name), name))}
