"""The rules that choose a recording's status and label."""

import tracemalloc

import numpy as np
import pytest

from edgediag import Diagnoser
from edgediag.runtime.student import Student
from tests.cli.runner import run_cli, write_wav
from tests.tiny_bundle import WINDOW, make_sensor_tones, make_tone, write_tiny_bundle

LEVELS = {"vibration": 0.07, "acoustic": 0.015}


def make_samples(state, window_count, level):
    length = window_count * WINDOW
    if state == "noise":
        return np.random.default_rng(0).normal(0, level, length).astype(np.float32)
    return np.zeros(length, np.float32) if state == "dead" else make_tone(state, length, level)


def make_signals(*segments):
    """Return the signals for (state, window count) pairs. A state is a class, "noise" or "dead"."""
    return {
        name: np.concatenate([make_samples(*segment, level) for segment in segments]) for name, level in LEVELS.items()
    }


def make_signals_with_noisy_sensor(*segments, sensor="acoustic"):
    return make_signals(*segments) | {sensor: make_signals(("noise", sum(count for _, count in segments)))[sensor]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("summary") / "edge", familiar_radius=0.2).path


@pytest.fixture(scope="module")
def diagnoser(bundle):
    return Diagnoser(bundle)


@pytest.mark.parametrize("hop", [WINDOW // 8, WINDOW // 2, WINDOW])
@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        pytest.param([("healthy", 12), ("bearing", 8)], "bearing", id="last_part"),
        pytest.param([("healthy", 6), ("bearing", 4)], "bearing", id="short_recording"),
        pytest.param([("healthy", 300), ("rotor", 7), ("healthy", 300)], "rotor", id="long_recording"),
        pytest.param([("healthy", 30), ("bearing", 7), ("healthy", 9), ("rotor", 9)], "rotor", id="two_faults"),
        pytest.param([("healthy", 19), ("rotor", 2)] * 5, "healthy", id="scattered_faults"),
        pytest.param([("dead", 18), ("healthy", 2)], "no signal", id="mostly_dead"),
        pytest.param([("dead", 18), ("rotor", 2)], "no signal", id="mostly_dead_with_short_fault"),
        pytest.param([("dead", 30), ("healthy", 8), ("rotor", 5)], "rotor", id="mostly_dead_with_sustained_fault"),
        pytest.param([("dead", 8), ("healthy", 12)], "healthy", id="partly_dead"),
        pytest.param([("healthy", 40), ("noise", 10)], "unfamiliar", id="sustained_unfamiliar_part"),
        pytest.param([("healthy", 200), ("noise", 10)], "healthy", id="passing_disturbance"),
    ],
)
def test_result_depends_on_sustained_parts_at_any_hop(diagnoser, segments, expected, hop):
    summary = diagnoser.diagnose(hop=hop, **make_signals(*segments))
    assert (summary.label or summary.status) == expected


def test_alternating_fault_classes_form_one_sustained_fault(diagnoser):
    signals = make_signals(("healthy", 40), *[("rotor", 2), ("bearing", 1)] * 3)
    assert diagnoser.diagnose(**signals).label == "rotor"


def test_healthy_label_needs_more_than_half_of_the_diagnosed_windows(diagnoser):
    assert diagnoser.diagnose(**make_signals(("healthy", 2), ("rotor", 1), ("bearing", 1))).label != "healthy"


def test_overriding_fault_has_its_own_share_and_confidence(diagnoser):
    summary = diagnoser.diagnose(**make_signals(("healthy", 12), ("bearing", 8)))
    assert summary.share == 0.4
    assert summary.confidence > 0.95
    assert "bearing was found in 8 of 20 windows" in summary.notes[0]


def test_mostly_dead_recording_has_no_guess(diagnoser):
    summary = diagnoser.diagnose(**make_signals(("dead", 18), ("healthy", 2)))
    assert (summary.guess, summary.mode, summary.novelty) == (None, None, None)
    assert "Only 2 of 20 windows have a signal" in summary.notes[0]


@pytest.mark.parametrize(("sensor", "mode"), [("acoustic", "vibration"), ("vibration", "acoustic")])
def test_fault_is_diagnosed_without_the_unfamiliar_sensor(diagnoser, sensor, mode):
    summary = diagnoser.diagnose(**make_signals_with_noisy_sensor(("bearing", 20), sensor=sensor))
    assert summary.label == "bearing"
    assert summary.modes == {mode: 20}
    assert summary.excluded == (sensor,)
    assert summary.notes[0].startswith(f"{sensor} is unfamiliar")


def test_sustained_fault_is_found_without_the_unfamiliar_sensor(diagnoser):
    summary = diagnoser.diagnose(**make_signals_with_noisy_sensor(("healthy", 12), ("rotor", 8)))
    assert (summary.label, summary.share) == ("rotor", 0.4)


def test_fault_with_an_unfamiliar_sensor_overrides_a_long_healthy_part(diagnoser):
    chunks = make_signals(("healthy", 200)), make_signals_with_noisy_sensor(("rotor", 8))
    assert diagnoser.stream().summarize(chunks).label == "rotor"


@pytest.mark.parametrize(
    "signals",
    [
        pytest.param(make_signals_with_noisy_sensor(("healthy", 20)), id="healthy"),
        pytest.param(make_signals(("noise", 20)), id="both_unfamiliar"),
        pytest.param(make_signals_with_noisy_sensor(*[("rotor", 1), ("bearing", 1)] * 10), id="inconsistent_faults"),
        pytest.param(
            make_signals(("rotor", 20)) | {"acoustic": make_samples("bearing", 20, 0.015)}, id="sensors_disagree"
        ),
        pytest.param(
            {"vibration": make_samples("rotor", 20, 0.015), "acoustic": make_samples("noise", 20, 0.07)},
            id="levels_of_swapped_sensors",
        ),
    ],
)
def test_sensor_is_not_excluded_without_a_conclusive_fault(diagnoser, signals):
    assert diagnoser.diagnose(**signals).status == "unfamiliar"


def test_sensor_without_its_own_mode_is_excluded(tmp_path):
    path = write_tiny_bundle(tmp_path / "edge", familiar_radius=0.2, left_out=["acoustic"]).path
    assert Diagnoser(path).diagnose(**make_signals_with_noisy_sensor(("rotor", 20))).excluded == ("acoustic",)


def test_excluding_a_sensor_is_independent_of_chunk_boundaries(diagnoser):
    signals, size = make_signals_with_noisy_sensor(("healthy", 12), ("rotor", 8)), 300
    chunks = (
        {name: samples[start : start + size] for name, samples in signals.items()}
        for start in range(0, 20 * WINDOW, size)
    )
    assert diagnoser.stream().summarize(chunks).shares == diagnoser.diagnose(**signals).shares


def test_excluding_a_sensor_needs_bounded_memory(diagnoser):
    chunk, chunk_count = make_signals_with_noisy_sensor(("rotor", 200)), 200
    tracemalloc.start()
    try:
        summary = diagnoser.stream().summarize([chunk] * chunk_count)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert summary.label == "rotor"
    assert peak_bytes < chunk_count * 2 * chunk["vibration"].nbytes / 6


def test_few_unfamiliar_windows_run_no_other_mode(diagnoser, monkeypatch):
    modes, run = set(), Student.run
    monkeypatch.setattr(Student, "run", lambda student, *args: modes.add(student.mode) or run(student, *args))
    diagnoser.diagnose(**make_signals(("healthy", 50), ("noise", 1), ("healthy", 50)))
    assert modes == {"vibration+acoustic"}


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        (make_signals(("healthy", 12), ("bearing", 8)), [("bearing", "40.0%"), ("healthy", "60.0%")]),
        (make_signals(("dead", 18), ("healthy", 2)), [("no signal", "90.0%")]),
        (make_signals(("dead", 15), ("rotor", 5)), [("rotor", "25.0%"), ("no signal", "75.0%")]),
        pytest.param(
            {
                name: samples + 0.42 * make_sensor_tones("bearing", 8 * WINDOW)[name]
                for name, samples in make_signals(("rotor", 8)).items()
            },
            [("unfamiliar", "100.0%")],
            id="unfamiliar_run_of_familiar_windows",
        ),
    ],
)
def test_table_shows_shares_of_all_windows(bundle, tmp_path, signals, expected):
    path = write_wav(tmp_path / "pump.wav", np.stack(list(signals.values()), axis=1))
    rows = run_cli("infer", bundle, path).stdout.splitlines()[1:]
    assert [tuple(cell.strip() for cell in row.split("  ") if cell)[:2] for row in rows] == expected
