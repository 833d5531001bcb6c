"""Finds one mode's student: the fastest that passes the guards with a margin, or the most accurate within a budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from edgediag.compression import recipes
from edgediag.compression.candidate import Candidate, Evaluator
from edgediag.compression.microcontroller import describe_target_violation
from edgediag.compression.search_space import SEARCH_SPACE, CandidateShape
from edgediag.compression.settings import Settings
from edgediag.compression.standard_student import is_standard_student
from edgediag.evaluation.guards import Answers, compute_tolerance_used, evaluate_guards
from edgediag.graph import cost
from edgediag.graph.ir import Graph
from edgediag.report.guard_text import format_guard_title
from edgediag.spec.errors import GuardError, format_setting
from edgediag.storage.evidence import Evidence, ReferenceName

_WEAK_ACCURACY_GAP = 0.05  # a mode is weak if the teacher's accuracy is this far below its all-sensor accuracy
_WEAK_RECALL_GAP = 0.15  # or if its recall of any class is this far below
_MIN_MODE_ACCURACY = 0.7
_MIN_MODE_RECALL_RATIO = 0.7  # relative to each class's recall by the teacher with every sensor
# Fractions of the latency budget. The remainder covers the checks in `predict` and timing noise.
_PLANNED_LATENCY_FRACTION, _FINAL_LATENCY_FRACTION = 0.8, 0.9
# The next shape is skipped after a student that exceeds the allowed drop by this much: in accuracy, or in any guard.
_SKIP_ACCURACY_SHORTFALL, _SKIP_GUARD_SHORTFALL = 0.09, 0.25
_MAX_WEAK_MODE_ATTEMPTS = 3  # a skipped shape counts too, once the mode is accurate enough to keep
# A student that passes within this tolerance is accepted if the next shape needs over this many times its MACs.
_NEAR_MARGIN_TOLERANCE, _MAX_MARGIN_COST_RATIO = 1.5, 2.5
_WEAK_REFERENCE_SHAPE = SEARCH_SPACE[2]


@dataclass(frozen=True)
class Reference:
    """The model against which the guards measure a drop: the teacher or, in a weak mode, the best candidate."""

    candidate: Candidate
    is_teacher: bool
    evaluator: Evaluator

    def evaluate_guards(self, answers: Answers) -> Evidence:
        name: ReferenceName = "teacher" if self.is_teacher else "best candidate"
        return evaluate_guards(
            self.evaluator.validation_set, self.evaluator.rules, answers, self.candidate.answers, name
        )

    def passes_guards(self, answers: Answers) -> bool:
        return self.evaluate_guards(answers).verdict != "failed"

    def compute_tolerance_used(self, answers: Answers) -> float:
        """Return the largest fraction that `answers` use of any limit that defines the safety margin."""
        return compute_tolerance_used(
            self.evaluator.validation_set, self.evaluator.rules, answers, self.candidate.answers
        )

    def has_margin(self, answers: Answers) -> bool:
        """Return whether `answers` pass with a safety margin, which the manual calls "room"."""
        return self.compute_tolerance_used(answers) <= 1


class Search:
    """The search for one mode's student.

    `teacher` is the teacher in this mode, and `full_teacher` the teacher with every sensor. A mode is *weak* if
    `teacher` is too far below `full_teacher` to be the reference.
    """

    def __init__(
        self,
        context: recipes.SearchContext,
        evaluator: Evaluator,
        settings: Settings,
        teacher: Candidate,
        full_teacher: Candidate,
    ) -> None:
        self.context, self.evaluator, self.settings = context, evaluator, settings
        self.teacher, self.full_teacher = teacher, full_teacher
        self.is_weak_mode = teacher.accuracy < full_teacher.accuracy - _WEAK_ACCURACY_GAP or bool(
            (teacher.recalls < full_teacher.recalls - _WEAK_RECALL_GAP).any()
        )
        self.has_budget = settings.max_params is not None or settings.max_latency is not None
        self._has_limits = self.has_budget or bool(context.target.core)  # a target's memory only rules students out
        self.candidates: list[Candidate] = []
        self._skipped_count = 0

    @property
    def reference(self) -> Reference:
        best = max([self.teacher, *self.candidates], key=self._rank_as_reference) if self.is_weak_mode else self.teacher
        return Reference(best, best is self.teacher, self.evaluator)

    def find_student(self) -> Candidate | str:
        """Return the selected student, the teacher if no student passes, or the reason to leave the mode out.

        Raise GuardError if no model passes the guards within the budget.
        """
        for graph in self._iter_students():
            self._add_candidate(graph)
            if self._should_stop():
                break
        if self.is_weak_mode and (reason := self._find_rejection_reason(self.reference.candidate)):
            return f"its best student {reason}; these sensors alone do not tell the classes apart"
        passing = [candidate for candidate in self._list_passing_candidates() if self._fits_budget(candidate.graph)]
        if self._has_limits and not passing:
            return self._require_teacher_within_budget()
        if not passing:
            return self.teacher
        reference = self.reference
        tolerance = {candidate: reference.compute_tolerance_used(candidate.answers) for candidate in passing}
        if self.has_budget:
            return max(passing, key=lambda candidate: (round(candidate.accuracy, 3), -tolerance[candidate]))
        if self.settings.recipe == "paper":
            return passing[0]
        return min(passing, key=lambda candidate: max(tolerance[candidate], 1))  # the first with a margin

    def _find_rejection_reason(self, candidate: Candidate) -> str | None:
        """Return why `candidate` is too inaccurate to serve the mode, or None if it is accurate enough.

        Such a model would mislabel a fault that it cannot detect, possibly as healthy.
        """
        if candidate.accuracy < _MIN_MODE_ACCURACY:
            return f"scored {candidate.accuracy:.0%}, and a mode needs {_MIN_MODE_ACCURACY:.0%}"
        min_recalls = _MIN_MODE_RECALL_RATIO * self.full_teacher.recalls
        worst_class = int((candidate.recalls - min_recalls).argmin())
        if candidate.recalls[worst_class] < min_recalls[worst_class]:
            class_name = self.evaluator.rules.classes[worst_class]
            recall, min_recall = candidate.recalls[worst_class], min_recalls[worst_class]
            return f"found {recall:.0%} of {class_name}, and a mode needs {min_recall:.0%}"
        return None

    def _rank_as_reference(self, candidate: Candidate) -> tuple[bool, float]:
        """Return the sort key of `candidate` as a reference. Mean recall gives a rare class the same weight as any."""
        return self._find_rejection_reason(candidate) is None, float(candidate.recalls.mean())

    def _iter_students(self) -> Iterator[Graph]:
        """Train and yield students, cheapest first. The caller must score each before it takes the next."""
        if self.settings.recipe == "paper":
            yield from recipes.iter_paper_students(self.context)
            return
        if self.has_budget and self.is_weak_mode:  # the reference must not shrink with the budget
            shape = self.context.builder.to_supported_shape(_WEAK_REFERENCE_SHAPE)
            yield recipes.prune_and_train_student(self.context, shape, rebalance=True)
        fits_budget = (
            partial(self._fits_budget, latency_fraction=_PLANNED_LATENCY_FRACTION) if self._has_limits else None
        )
        must_shrink = not self.is_weak_mode and not self._fits_budget(self.teacher.graph)
        shapes = recipes.plan_shapes(self.context, fits_budget, retrain=self.is_weak_mode, must_shrink=must_shrink)
        while shapes and not self._exceeds_margin_cost_limit(shapes[0]):
            yield recipes.prune_and_train_student(self.context, shapes.pop(0), rebalance=not self.has_budget)
            # After a large shortfall, the next shape could pass only by chance. The last shape is never skipped.
            if self._has_large_shortfall(self.candidates[-1]):
                self._skipped_count += len(shapes) > 1
                del shapes[: min(1, len(shapes) - 1)]

    def _has_large_shortfall(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is far below the teacher, in accuracy or in any one guard."""
        teacher = self.full_teacher if self.is_weak_mode else self.teacher
        if teacher.accuracy - candidate.accuracy > self.evaluator.rules.accuracy_drop + _SKIP_ACCURACY_SHORTFALL:
            return True
        if self.is_weak_mode:
            return False
        return self.reference.evaluate_guards(candidate.answers).tightest.margin < -_SKIP_GUARD_SHORTFALL

    def _exceeds_margin_cost_limit(self, shape: CandidateShape) -> bool:
        """Return whether a student has passed with nearly enough margin, and `shape` would be several times slower."""
        if self.is_weak_mode or self.has_budget:
            return False
        near_margin_candidates = [
            candidate
            for candidate in self._list_passing_candidates()
            if self.reference.compute_tolerance_used(candidate.answers) <= _NEAR_MARGIN_TOLERANCE
        ]
        return any(
            recipes.count_macs(self.context, shape) > _MAX_MARGIN_COST_RATIO * candidate.size.macs
            for candidate in near_margin_candidates
        )

    def _add_candidate(self, graph: Graph) -> None:
        candidate = self.evaluator.score_graph(graph)
        self.candidates.append(candidate)
        size, outcome, kind = candidate.size, "", " (standard student)" * is_standard_student(candidate.graph)
        if not self.is_weak_mode:
            has_margin = self.reference.has_margin(candidate.answers)
            pass_text = "passes with room" if has_margin else "passes narrowly"
            outcome = f", {self._describe_failed_guard(candidate) or pass_text}"
        self.context.reporter.print_message(f"  {size.macs:>11,} MACs: {candidate.accuracy:.1%}{outcome}{kind}")

    def _list_passing_candidates(self) -> list[Candidate]:
        reference = self.reference
        return [candidate for candidate in self.candidates if reference.passes_guards(candidate.answers)]

    def _should_stop(self) -> bool:
        latest = self.candidates[-1]
        if self.is_weak_mode:  # continue while the reference may still improve
            ideal = Reference(self.full_teacher, True, self.evaluator)
            matches_full_teacher = ideal.passes_guards(latest.answers) and ideal.has_margin(latest.answers)
            is_rejected = self._find_rejection_reason(self.reference.candidate) is not None
            attempt_count = len(self.candidates) + (0 if is_rejected else self._skipped_count)
            return not self.has_budget and (matches_full_teacher or attempt_count >= _MAX_WEAK_MODE_ATTEMPTS)
        if not self.reference.passes_guards(latest.answers):
            return False
        if self.settings.recipe == "paper":
            return True
        has_margin = self.reference.has_margin(latest.answers)
        if self.has_budget:
            return has_margin and latest.accuracy > 0.9995
        return has_margin or len(self._list_passing_candidates()) >= 2

    def _fits_budget(self, graph: Graph, latency_fraction: float = _FINAL_LATENCY_FRACTION) -> bool:
        max_parameters, max_latency_ms = self.settings.max_params, self.settings.max_latency
        if max_parameters is not None and cost.compute_size(graph).parameters > max_parameters:
            return False
        if describe_target_violation(graph, self.context.target):
            return False
        if max_latency_ms is None:
            return True
        return self.evaluator.measure_latency(graph) <= latency_fraction * max_latency_ms

    def _describe_failed_guard(self, candidate: Candidate) -> str:
        """Return a description of the worst guard that `candidate` fails, or "" if it passes all."""
        tightest = self.reference.evaluate_guards(candidate.answers).tightest
        if tightest.passed:
            return ""
        return f"fails on {format_guard_title(tightest)} ({tightest.student:.1%} against {tightest.reference:.1%})"

    def _require_teacher_within_budget(self) -> Candidate:
        """Return the teacher if it passes within the budget. Otherwise raise GuardError with the nearest result."""
        if self._fits_budget(self.teacher.graph) and self.reference.passes_guards(self.teacher.answers):
            return self.teacher
        within_budget = [candidate for candidate in self.candidates if self._fits_budget(candidate.graph)]
        if within_budget:
            nearest = max(
                within_budget, key=lambda candidate: self.reference.evaluate_guards(candidate.answers).tightest.margin
            )
            graph, failure = nearest.graph, self._describe_failed_guard(nearest)
        else:
            builder = self.context.builder
            smallest = builder.build_unfitted(builder.to_supported_shape(SEARCH_SPACE[0]), recipes.MIN_WIDTH)
            graph = self.candidates[0].graph if self.settings.recipe == "paper" else smallest
            failure = describe_target_violation(graph, self.context.target) or "is still too large"
        is_timed = self.context.target.this_machine
        latency_text = f", takes {self.evaluator.measure_latency(graph):.3f} ms" if is_timed else ""
        limit_names = f"{format_setting('max_params')} or {format_setting('max_latency')}"
        if self.context.target.core:
            limit_names = (
                f"{format_setting('max_params')} or " * self.has_budget + "the budgets in a copy of the target's file"
            )
        raise GuardError(
            f"In mode {self.context.mode}, no student within the budget passes the guards. The nearest has "
            f"{cost.compute_size(graph).parameters:,} parameters{latency_text} "
            f"and {failure}.\nRaise {limit_names}, allow a larger drop, "
            f"or try {format_setting('effort', 'thorough')}."
        )
