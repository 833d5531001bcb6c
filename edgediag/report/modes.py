"""The values that the report shows for one mode."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgediag.storage.details import ComparedScores, Counts, ModeDetails, Trial
from edgediag.storage.evidence import Guard
from edgediag.storage.manifest import Manifest, Mode, StudentFile

_MIN_ACCURACY_GAP = 0.02  # below the held-out accuracy, for a score to be listed as a concern


@dataclass(frozen=True)
class ModeView:
    name: str
    mode: Mode
    details: ModeDetails | None
    manifest: Manifest

    @property
    def file(self) -> StudentFile:
        """The mode's default student file."""
        return self.mode.files[0]

    @property
    def is_teacher(self) -> bool:
        """Whether the bundle holds the teacher itself, because no student passed the guards."""
        return self.details.chosen is None if self.details else self.mode.size == self.mode.teacher_size

    @property
    def has_teacher_reference(self) -> bool:
        return self.file.evidence.reference == "teacher"

    @property
    def accuracy(self) -> float:
        return next(guard.student for guard in self.file.evidence.guards if guard.label is None)

    @property
    def recall_classes(self) -> tuple[str, ...]:
        """The classes over which the lowest recall is taken: the rare ones, or all if none is rare."""
        return self.manifest.rare or self.manifest.classes

    @property
    def recall(self) -> float | None:
        return min((guard.student for guard in self._recall_guards), default=None)

    @property
    def teacher_recall(self) -> float | None:
        if self.details:
            return self.recalls[0]
        return min((guard.reference for guard in self._recall_guards if self.has_teacher_reference), default=None)

    @property
    def calibration(self) -> ComparedScores | None:
        """The scores on the whole calibration set, if the bundle recorded them."""
        return self.details.calibration if self.details else None

    @property
    def calibration_recalls(self) -> tuple[float, float] | None:
        """The student's and the teacher's lowest recall of `recall_classes` on the whole calibration set."""
        if not (scores := self.calibration):
            return None
        return (
            min(scores.recall[name] for name in self.recall_classes),
            min(scores.teacher_recall[name] for name in self.recall_classes),
        )

    @property
    def is_worse_on_calibration_set(self) -> bool:
        return self.calibration is not None and self.calibration.accuracy < self.accuracy - _MIN_ACCURACY_GAP

    @property
    def weak_machines(self) -> list[tuple[str, ComparedScores]]:
        """The machines on which the student's accuracy is clearly below the held-out one, lowest first."""
        machines = self.details.machines.items() if self.details else ()
        weak_machines = (pair for pair in machines if pair[1].accuracy < self.accuracy - _MIN_ACCURACY_GAP)
        return sorted(weak_machines, key=lambda pair: pair[1].accuracy)

    @property
    def measured_speedup(self) -> float | None:
        return compute_ratio(self.details.teacher.latency_ms, self.details.latency_ms) if self.details else None

    @property
    def trials(self) -> list[Trial]:
        """The teacher, then the candidates."""
        return [self.details.teacher, *self.details.candidates] if self.details else []

    @property
    def recalls(self) -> list[float]:
        return [min(trial.recall[name] for name in self.recall_classes) for trial in self.trials]

    @property
    def speeds(self) -> list[float]:
        """Each trial's speed relative to the teacher's: measured if the trials were timed, otherwise estimated."""
        costs = [trial.latency_ms or trial.estimated_cost for trial in self.trials]
        return [compute_ratio(costs[0], cost) or 1 for cost in costs]

    @property
    def _recall_guards(self) -> list[Guard]:
        return [guard for guard in self.file.evidence.guards if guard.label in self.recall_classes]


def find_labelled_disturbances(views: Sequence[ModeView]) -> dict[str, dict[str, float]]:
    """Return, per disturbance and mode, the fraction of disturbed windows that get a label, where it is over half."""
    fractions: dict[str, dict[str, float]] = {}
    for view in views:
        if view.details and view.details.novelty:
            for disturbance, unfamiliar_fraction in view.details.novelty.disturbed.items():
                if unfamiliar_fraction < 0.5:
                    fractions.setdefault(disturbance, {})[view.name] = 1 - unfamiliar_fraction
    return fractions


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    """Return `numerator / denominator`, or None if either is None or 0."""
    return numerator / denominator if numerator and denominator else None


def list_misclassifications(confusion: Counts) -> list[tuple[int, int, int]]:
    """Return the nonzero off-diagonal cells of `confusion` as (count, true class, predicted class), largest first."""
    cells = (
        (count, true_class, predicted_class)
        for true_class, row in enumerate(confusion)
        for predicted_class, count in enumerate(row)
    )
    return sorted((cell for cell in cells if cell[0] and cell[1] != cell[2]), key=lambda cell: -cell[0])
