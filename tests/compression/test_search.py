"""The search's decisions, on synthetic candidates. Nothing is trained."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgediag.compression import recipes
from edgediag.compression.candidate import Candidate
from edgediag.compression.search import Search
from edgediag.compression.settings import Settings
from edgediag.evaluation.guards import Answers, GuardRules, compute_accuracy, compute_recalls
from edgediag.evaluation.validation_set import ValidationSet, WindowSet
from edgediag.graph.ir import Graph
from edgediag.progress import Reporter
from edgediag.spec.target import load_target
from edgediag.storage.manifest import Size

RULES = GuardRules(("healthy", "common", "scarce"), rare=("scarce",), healthy="healthy")
COUNTS = np.array([2450, 2450, 100])  # the rare class is 2% of the windows
VARIED = WindowSet(None, np.repeat(np.arange(3), 100), np.full(3, 100), np.full(3, 1 / 3))
HELD_OUT = ValidationSet(None, np.repeat(np.arange(3), COUNTS), COUNTS, COUNTS / COUNTS.sum(), None, {"varied": VARIED})


def make_candidate(*held_out_recalls, varied_recalls=(), macs=1):
    """Return a candidate with these recalls per class, on the held-out and the varied windows. The default is 100%."""

    def make_margins(windows, class_recalls):
        margins = np.full(len(windows.labels), 8.0)
        for label, recall in enumerate(class_recalls):
            rows = np.flatnonzero(windows.labels == label)
            margins[rows[round(recall * len(rows)) :]] = -1
        return margins

    margins = make_margins(HELD_OUT, held_out_recalls)
    answers = Answers(
        margins, margins, np.zeros(len(margins), np.intp), {"varied": make_margins(VARIED, varied_recalls)}
    )
    candidate = Candidate(
        Graph({}, (), ""), b"", answers, compute_accuracy(HELD_OUT, answers), compute_recalls(HELD_OUT, answers)
    )
    vars(candidate)["size"] = Size(1, macs)
    return candidate


@pytest.fixture
def run_search(monkeypatch):
    """A function that searches its candidates, cheapest first, and returns the outcome and the indices tried."""

    def search_candidates(*candidates, teacher=None):
        monkeypatch.setattr(recipes, "plan_shapes", lambda *_, **__: list(candidates))
        monkeypatch.setattr(recipes, "prune_and_train_student", lambda _, candidate, **__: candidate)
        monkeypatch.setattr(recipes, "count_macs", lambda _, candidate: candidate.size.macs)
        evaluator = SimpleNamespace(validation_set=HELD_OUT, rules=RULES, score_graph=lambda candidate: candidate)
        context = SimpleNamespace(reporter=Reporter(False), target=load_target("cpu"))
        search = Search(
            context, evaluator, Settings(window=64, normalize="none"), teacher or make_candidate(), make_candidate()
        )
        outcome = search.find_student()
        outcome = (
            candidates.index(outcome) if outcome in candidates else "teacher" if outcome is search.teacher else outcome
        )
        return outcome, [candidates.index(candidate) for candidate in search.candidates]

    return search_candidates


def test_search_stops_at_first_candidate_with_guard_margin(run_search):
    assert run_search(make_candidate(1, 1, 0.9), make_candidate(), make_candidate()) == (1, [0, 1])


def test_search_rejects_candidate_with_low_recall_on_varied_windows(run_search):
    assert run_search(
        make_candidate(varied_recalls=(1, 0.8)), make_candidate(varied_recalls=(1, 0.95)), make_candidate()
    ) == (1, [0, 1])


def test_search_prefers_candidate_with_larger_guard_margin(run_search):
    assert run_search(make_candidate(1, 0.985), make_candidate(), make_candidate()) == (1, [0, 1])


def test_search_tries_much_slower_candidate_only_after_very_small_margin(run_search):
    assert run_search(make_candidate(1, 0.985), make_candidate(macs=3)) == (0, [0])
    assert run_search(make_candidate(1, 0.982), make_candidate(macs=3)) == (1, [0, 1])


def test_search_stops_after_two_narrow_passes_and_selects_larger_margin(run_search):
    assert run_search(make_candidate(1, 0.987), make_candidate(1, 0.982), make_candidate()) == (0, [0, 1])


def test_search_skips_next_shape_after_large_shortfall_unless_it_is_last(run_search):
    assert run_search(make_candidate(1, 0.5), make_candidate(), make_candidate(), make_candidate()) == (2, [0, 2])
    assert run_search(make_candidate(varied_recalls=(1, 0.5)), make_candidate(), make_candidate()) == (2, [0, 2])
    assert run_search(make_candidate(1, 0.5), make_candidate()) == (1, [0, 1])


def test_search_returns_teacher_when_no_candidate_passes(run_search):
    assert run_search(make_candidate(1, 1, 0.9), make_candidate(0.98)) == ("teacher", [0, 1])


def test_best_candidate_is_reference_when_teacher_misses_rare_class(run_search):
    assert (
        run_search(
            make_candidate(1, 1, 0),
            make_candidate(1, 0.99, 0.95),
            make_candidate(1, 1, 0.3),
            teacher=make_candidate(1, 1, 0),
        )[0]
        == 1
    )


def test_weak_mode_search_stops_at_third_shape_when_accurate_enough(run_search):
    weak_teacher, inaccurate = make_candidate(0.2, 0.2, 0), make_candidate(1, 0.6, 1)
    assert run_search(
        inaccurate, make_candidate(), make_candidate(1, 0.97), make_candidate(), teacher=weak_teacher
    ) == (2, [0, 2])
    assert run_search(inaccurate, make_candidate(), make_candidate(1, 0.65), make_candidate(), teacher=weak_teacher)[
        1
    ] == [0, 2, 3]


def test_mode_is_left_out_when_no_candidate_detects_rare_class(run_search):
    outcome, _ = run_search(make_candidate(1, 1, 0), make_candidate(1, 1, 0.4), teacher=make_candidate(1, 1, 0))
    assert "found 40% of scarce, and a mode needs 70%" in outcome
