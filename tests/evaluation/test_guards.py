from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from edgediag.evaluation.guards import (
    Answers,
    GuardRules,
    compute_rate_interval,
    compute_tolerance_used,
    evaluate_guards,
    resolve_rare_and_healthy_classes,
)
from edgediag.evaluation.validation_set import ValidationSet, add_wider_sets, build_validation_set
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.errors import InputError
from tests import tones

RULES = GuardRules(("healthy", "common", "scarce"), rare=("scarce",), healthy="healthy")


def make_validation_set(*counts):
    labels, independent = np.repeat(np.arange(3), counts), np.array(counts)
    return ValidationSet(None, labels, independent, independent / independent.sum(), None)


def make_answers(validation_set, *mistakes):
    """Return answers that are correct by a wide margin, except for the first `mistakes[c]` windows of class c."""
    margins = np.full(len(validation_set.labels), 8.0)
    for label, count in enumerate(mistakes):
        margins[np.flatnonzero(validation_set.labels == label)[:count]] = -1
    return Answers(margins, margins.copy(), np.zeros(len(margins), np.intp))


def list_failed_guards(validation_set, student, reference=None):
    evidence = evaluate_guards(validation_set, RULES, student, reference or make_answers(validation_set))
    return [guard.label for guard in evidence.guards if not guard.passed]


def test_student_that_loses_only_the_rare_class_fails():
    validation_set = make_validation_set(2000, 2000, 10)
    evidence = evaluate_guards(
        validation_set, RULES, make_answers(validation_set, 0, 0, 10), make_answers(validation_set)
    )
    assert evidence.guards[0].student == pytest.approx(4000 / 4010)
    assert evidence.guards[0].passed
    assert evidence.verdict == "failed"
    assert list_failed_guards(validation_set, make_answers(validation_set, 0, 0, 10)) == ["scarce"]


@pytest.mark.parametrize(
    ("mistakes", "failed"),
    [
        ((100, 0, 2), []),
        ((101, 0, 0), ["healthy"]),
        ((0, 5, 0), []),
        ((0, 6, 0), ["common"]),
        ((0, 0, 3), ["scarce"]),
        ((100, 5, 2), [None]),
    ],
)
def test_each_guard_passes_up_to_its_allowed_drop(mistakes, failed):
    validation_set = make_validation_set(10_000, 100, 100)
    assert list_failed_guards(validation_set, make_answers(validation_set, *mistakes)) == failed


def test_drop_is_relative_to_the_reference():
    validation_set = make_validation_set(100, 100, 100)
    assert (
        list_failed_guards(
            validation_set, make_answers(validation_set, 0, 0, 31), make_answers(validation_set, 0, 0, 30)
        )
        == []
    )


def test_thin_evidence_passes_with_the_requested_window_count():
    validation_set = make_validation_set(5000, 5000, 3)
    evidence = evaluate_guards(validation_set, RULES, make_answers(validation_set), make_answers(validation_set))
    needed = [guard.windows_needed for guard in evidence.guards]
    assert evidence.verdict == "passed on thin evidence"
    assert needed[:3] == [0, 0, 0]
    for count, expected_verdict in [(3 + needed[3], "passed"), (2 + needed[3], "passed on thin evidence")]:
        larger = make_validation_set(5000, 5000, count)
        assert evaluate_guards(larger, RULES, make_answers(larger), make_answers(larger)).verdict == expected_verdict


def test_drop_bound_is_wilson_bound_on_independent_windows():
    validation_set = replace(make_validation_set(400, 400, 400), independent=np.array([400, 400, 100]))
    guard = evaluate_guards(
        validation_set, RULES, make_answers(validation_set, 0, 0, 4), make_answers(validation_set)
    ).guards[3]
    assert guard.drop_bound == pytest.approx(binomtest(1, 100).proportion_ci(0.9, "wilson").high)


def test_marginal_student_passes_but_exceeds_the_tolerance():
    validation_set = make_validation_set(1000, 1000, 20)
    reference, low_margin, stress_sensitive = (
        make_answers(validation_set),
        make_answers(validation_set),
        make_answers(validation_set),
    )
    low_margin.margins[-20:] = low_margin.stressed_margins[-20:] = np.geomspace(0.01, 9, 20)
    stress_sensitive.stressed_margins[:50] = -1
    assert list_failed_guards(validation_set, low_margin) == list_failed_guards(validation_set, stress_sensitive) == []
    assert compute_tolerance_used(validation_set, RULES, reference, reference) == 0
    assert compute_tolerance_used(validation_set, RULES, low_margin, reference) > 1
    assert compute_tolerance_used(validation_set, RULES, stress_sensitive, reference) > 1


def test_margins_count_a_tie_or_nan_as_wrong():
    logits = np.array([[3, 1, 2], [1, 1, 0], [np.nan, 0, 5]], np.float32)
    assert Answers.from_classifier(make_validation_set(1, 1, 1), lambda _: logits).margins.tolist() == [1, 0, -1]


def make_dataset(**lengths):
    noise = np.random.default_rng(0).standard_normal
    recordings = [Recording({"v": noise((1, n), np.float32)}, None, name, name) for name, n in lengths.items()]
    return Dataset(tuple(recordings), tuple(lengths), None)


def test_roles_come_from_lengths_and_names_unless_given():
    dataset = make_dataset(Normal=900, inner=1000, outer=1100, bar=200)
    assert resolve_rare_and_healthy_classes(dataset, (), None) == (("bar",), "Normal")
    assert resolve_rare_and_healthy_classes(dataset, ["OUTER"], "inner") == (("outer",), "inner")
    with pytest.raises(InputError, match=r"`rare=.cage.` is not a class\. Choose from Normal"):
        resolve_rare_and_healthy_classes(dataset, ["cage"], None)


def test_overlapping_held_out_windows_do_not_count_as_independent():
    validation_set = build_validation_set(make_dataset(long=64 * 300, short=64 * 3 + 5), window=64)
    assert validation_set.independent.tolist() == [300, 3]
    assert (validation_set.labels == 1).sum() > 30
    assert validation_set.stressed.shape == validation_set.windows.shape
    assert (validation_set.stressed != validation_set.windows).any(axis=(1, 2)).all()


@pytest.mark.parametrize(("right", "count"), [(4, 4), (0, 7), (81, 90)])
def test_rate_interval_matches_scipy_wilson_interval(right, count):
    expected = binomtest(right, count).proportion_ci(0.9, "wilson")
    assert compute_rate_interval(right / count, count) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("hop", [1, 8, 64])
def test_ready_windows_count_as_the_recording_that_they_were_cut_from(hop):
    dataset = make_dataset(a=64 * 10, b=64 * 4)
    cut = [
        replace(recording, signals={"v": (window - window.mean()) / window.std()})
        for recording in dataset.recordings
        for window in make_sliding_windows(recording.signals["v"], 64, hop)
    ]
    assert build_validation_set(replace(dataset, recordings=tuple(cut)), 64).independent.tolist() == [10, 4]


def test_varied_windows_are_selected_by_teacher_margin():
    rng = np.random.default_rng(0)
    recordings = [Recording({"v": tones.synthesize_signal(n, 4000, rng)[:1]}, None, "", str(n)) for n in range(4)]
    dataset = Dataset(tuple(recordings), tuple("0123"), None)

    def run_teacher(windows):
        power = np.abs(np.fft.rfft(windows[:, 0]))
        return np.log(np.stack([power[:, 4 + 13 * n : 9 + 13 * n].max(1) for n in range(4)], 1))

    plain = build_validation_set(dataset, 128)
    varied = add_wider_sets(plain, run_teacher, dataset, None).wider["varied"]
    margins = varied.compute_margins(run_teacher(varied.windows))
    assert 400 < len(margins) < 1600
    assert np.mean(margins > 0) > 0.95
    assert (varied.independent <= plain.independent).all()

    def predict_by_first_sample(windows):
        """Answer correctly only if the first sample is above the mean, which a shift makes random."""
        return np.where(windows[:, 0, :1] > windows[:, 0].mean(1, keepdims=True), run_teacher(windows), [0, 0, 0, 0])

    chance_set = add_wider_sets(plain, predict_by_first_sample, dataset, None).wider["varied"]
    assert 0.3 < np.mean(chance_set.compute_margins(predict_by_first_sample(chance_set.windows)) > 0) < 0.7


def test_a_student_that_is_perfect_on_plain_windows_fails_if_it_loses_a_class_on_varied_ones():
    plain = make_validation_set(1000, 1000, 1000)
    wide = replace(plain, wider={"varied": make_validation_set(200, 200, 200)})

    def get_verdict(*mistakes):
        student, teacher = (
            replace(
                make_answers(plain), wider_margins={"varied": make_answers(wide.wider["varied"], *error_counts).margins}
            )
            for error_counts in (mistakes, ())
        )
        evidence = evaluate_guards(wide, RULES, student, teacher)
        return evidence.verdict, evidence.tightest.subset, evidence.tightest.label

    assert get_verdict(0, 22, 0)[0] == "passed"
    assert get_verdict(0, 23, 0) == ("failed", "varied", "common")
    assert get_verdict(9, 9, 9) == ("failed", "varied", None)
