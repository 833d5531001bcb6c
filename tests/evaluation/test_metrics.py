import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.evaluation.metrics import pool_scores, score_predictions


def test_scores_match_a_case_worked_by_hand():
    scores = score_predictions([0, 0, 0, 0, 1, 1], [0, 0, 0, 2, 1, 0], ["ok", "a", "absent", "unseen"], healthy="ok")
    assert scores.confusion == [[3, 0, 1, 0], [1, 1, 0, 0], [0] * 4, [0] * 4]
    assert scores.accuracy == pytest.approx(4 / 6)
    assert scores.recall == {"ok": 0.75, "a": 0.5, "absent": None, "unseen": None}
    assert scores.precision == {"ok": 0.75, "a": 1.0, "absent": 0.0, "unseen": None}
    assert scores.macro_f1 == pytest.approx((3 / 4 + 2 / 3) / 2)
    assert scores.false_alarms == 0.25


def test_false_alarms_are_unknown_without_healthy_windows():
    assert score_predictions([1], [0], ["ok", "a"], healthy="ok").false_alarms is None
    assert score_predictions([0], [0], ["ok", "a"]).false_alarms is None


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1))
def test_recall_is_precision_with_the_roles_swapped(pairs):
    truth, predicted = zip(*pairs, strict=True)
    scores = score_predictions(truth, predicted, "abc")
    assert scores.recall == score_predictions(predicted, truth, "abc").precision
    assert scores.accuracy == pytest.approx(sum(a == b for a, b in pairs) / len(pairs))


def test_pooled_scores_equal_scores_of_all_windows():
    truth, predicted, conditions, machines = [0, 1, 1, 0, 1], [0, 1, 0, 1, 1], list("xyxyx"), list("ppqqq")

    def score_rows(rows):
        return score_predictions(truth[rows], predicted[rows], ["ok", "a"], "ok", conditions[rows], machines[rows])

    assert pool_scores([score_rows(slice(3)), score_rows(slice(3, 5))], "ok") == score_rows(slice(5))
