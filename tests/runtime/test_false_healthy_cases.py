"""Real recordings that must not be called healthy, on the ready bundle."""

from pathlib import Path

import pytest

from tests.cli.runner import run_cli

BUNDLE = Path(__file__).parents[2] / "models/ottawa-motor"


@pytest.mark.parametrize(
    ("name", "options", "expected", "phrase"),
    [
        ("eight_times_the_vibration", (), ("unfamiliar", None), "The level of vibration is above"),
        ("low_cut_microphone", ("--only", "acoustic"), ("unfamiliar", None), "Its band"),
        ("mostly_dead", (), ("no signal", None), "Only 2 of 20 windows"),
        ("fault_in_the_last_part", (), ("diagnosed", "bearing"), "8 of 20 windows"),
        ("hissing_microphone", (), ("diagnosed", "bearing"), "acoustic is unfamiliar"),
    ],
)
def test_case_has_the_expected_result_and_note(name, options, expected, phrase, shared):
    path = shared / f"cases/false_healthy/{name}.wav"
    (result,) = run_cli("infer", BUNDLE, path, *options, "--backend", "onnxruntime", "--json").lines
    assert (result["status"], result["label"]) == expected
    assert phrase in " ".join(result["notes"])
