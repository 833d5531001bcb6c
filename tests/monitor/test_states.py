"""Tests of `StateTracker` with windows of 0.1 s, an on delay of 5 s and an off delay of 30 s."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.monitor.states import HEALTHY, NO_DATA, SENSOR_FAULT, STOPPED, UNFAMILIAR, Condition, StateTracker

BEARING, ROTOR = Condition("fault", "bearing"), Condition("fault", "rotor")


def collect_changes(windows, initial_state=None, has_dead_sensor=False, tracker=None):
    """Feed the conditions `windows` to a tracker, and return (seconds, new state) for each state change."""
    tracker, changes = tracker or StateTracker(5, 30, 0.1, initial_state), []
    state = tracker.state
    for count, window in enumerate(windows, 1):
        tracker.update(window, has_dead_sensor or window == SENSOR_FAULT, 0.1)
        if tracker.state != state:
            changes.append((count / 10, state := tracker.state))
    return changes


def repeat_for_one_minute(*conditions):
    return [condition for condition in conditions for _ in range(600)]


def test_state_changes_after_its_delay():
    windows = repeat_for_one_minute(
        HEALTHY, BEARING, ROTOR, HEALTHY, SENSOR_FAULT, HEALTHY, UNFAMILIAR, STOPPED, HEALTHY
    )
    assert collect_changes(windows) == [
        *((5, HEALTHY), (65, BEARING), (125, ROTOR), (210, HEALTHY), (245, SENSOR_FAULT)),
        *((330, HEALTHY), (365, UNFAMILIAR), (425, STOPPED), (485, HEALTHY)),
    ]


def test_machine_starting_with_fault_is_never_healthy():
    assert collect_changes(repeat_for_one_minute(STOPPED, BEARING)) == [(5, STOPPED), (65, BEARING)]


@pytest.mark.parametrize(("present", "absent"), [(1, 4), (10, 40), (30, 120)])
def test_intermittent_fault_raises_single_persistent_alarm(present, absent):
    windows = ([BEARING] * present + [HEALTHY] * absent) * (36_000 // (present + absent))
    assert [state for _, state in collect_changes(windows, HEALTHY)] == [BEARING]


def test_sparse_fault_windows_neither_raise_nor_sustain_alarm():
    windows = random.Random(0).choices([HEALTHY, BEARING, UNFAMILIAR], [96, 2, 2], k=36_000)
    assert collect_changes(windows, HEALTHY) == []
    assert [state for _, state in collect_changes(windows, BEARING)] == [HEALTHY]


def test_mixed_fault_classes_raise_single_alarm_on_time():
    ((seconds, state),) = collect_changes(random.Random(0).choices([BEARING, ROTOR, UNFAMILIAR], k=36_000), HEALTHY)
    assert seconds == 5
    assert state.is_alarm


def test_fault_takes_precedence_over_dead_sensor():
    assert collect_changes(repeat_for_one_minute(HEALTHY, BEARING), has_dead_sensor=True) == [
        (5, SENSOR_FAULT),
        (65, BEARING),
    ]


def test_no_data_clears_previous_alarm():
    tracker = StateTracker(5, 30, 0.1, BEARING)
    tracker.mark_no_data()
    assert tracker.state == NO_DATA
    assert collect_changes(repeat_for_one_minute(HEALTHY), tracker=tracker) == [(5, HEALTHY)]


CONDITIONS = st.sampled_from([HEALTHY, BEARING, ROTOR, UNFAMILIAR, STOPPED, SENSOR_FAULT])
RUNS = st.lists(st.tuples(CONDITIONS, st.integers(1, 400)), max_size=12)


@given(RUNS, CONDITIONS)
def test_persistent_condition_becomes_state_after_any_history(runs, last):
    tracker = StateTracker(5, 30, 0.1)
    changes = collect_changes(
        [condition for condition, count in runs for _ in range(count)] + [last] * 350, tracker=tracker
    )
    assert tracker.state == last
    assert all(
        time - previous_time > 4.99 for (previous_time, _), (time, state) in pairwise(changes) if state == HEALTHY
    )


@given(RUNS)
def test_skipping_windows_after_unchanged_update_gives_same_state(runs):
    reference, skipping = StateTracker(5, 30, 0.1), StateTracker(5, 30, 0.1)
    for window, count in runs:
        collect_changes([window] * count, tracker=reference)
        all(skipping.update(window, window == SENSOR_FAULT, 0.1) for _ in range(count))
        assert skipping.state == reference.state
