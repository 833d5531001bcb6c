"""Standstills and transients in the healthy recordings must not make a baseline call faults healthy."""

import os

import numpy as np
import pytest
import soundfile
from scipy import signal

from edgediag import Diagnoser, GuardError, fit_baseline
from edgediag.storage.baseline import read_baseline
from tests.cli.runner import run_cli

RATE, WINDOW = 8000, 256
pytestmark = pytest.mark.filterwarnings("ignore:Left out of the fit")


def make_healthy_signal(window_count, seed=0, frequency=0.05):
    time = np.arange(window_count * WINDOW)
    return 0.1 * np.sin(2 * np.pi * frequency * time) + 0.02 * np.random.default_rng(seed).standard_normal(len(time))


def make_faulty_signal():
    samples = make_healthy_signal(20, seed=9)
    return samples + 0.04 * np.sin(2 * np.pi * 0.31 * np.arange(len(samples)))


def add_standstill(samples, start, length, rng):
    samples[..., start : start + length] = 0.005 * samples.std() * rng.standard_normal(length)


def add_knocks(samples, start, length, rng):
    """Add one knock at a random position for each 2,048 samples of `length`, or one if it is shorter."""
    level, time = samples.std(axis=-1, keepdims=True), np.arange(200)
    for position in rng.integers(samples.shape[-1] - 200, size=max(length // 2048, 1)):
        ringing = np.cos(rng.uniform(0.2, 2) * time) * np.exp(-time / 25)
        samples[..., position : position + 200] += rng.uniform(10, 60) * level * ringing


def add_run_up(samples, start, length, rng):
    speed = np.linspace(0.05, 1, length)
    for channel in np.atleast_2d(samples):
        channel[start : start + length] = speed**2 * np.interp(start + speed.cumsum(), range(len(channel)), channel)


def write_recording(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples.T, rate, "FLOAT")
    return path


@pytest.mark.parametrize(
    ("spoil", "kind"), [(add_standstill, "standstill"), (add_knocks, "transient"), (add_run_up, "standstill")]
)
def test_outliers_are_excluded_and_a_small_fault_is_still_found(spoil, kind, tmp_path):
    samples = make_healthy_signal(160)
    spoil(samples, 152 * WINDOW, 8 * WINDOW, np.random.default_rng(0))
    with pytest.warns(UserWarning, match=rf"a {kind} in .*run\.wav, from \d\.\d+ to \d\.\d+ s"):
        bundle = fit_baseline(write_recording(tmp_path / "run.wav", samples), out=tmp_path / "bundle", window=WINDOW)
    diagnoser = Diagnoser(bundle.path, "onnxruntime")
    assert diagnoser.diagnose(vibration=make_faulty_signal()).status == "unfamiliar"
    assert diagnoser.diagnose(vibration=make_healthy_signal(20, seed=1)).label == "healthy"
    assert f"a {kind} in run.wav" in (bundle.path / "report.html").read_text("utf-8")


def test_excluded_span_covers_the_standstill_and_little_else(tmp_path):
    samples = make_healthy_signal(160)
    add_standstill(samples, 10_000, 2_000, np.random.default_rng(0))
    bundle = fit_baseline(write_recording(tmp_path / "run.wav", samples), out=tmp_path / "bundle", window=WINDOW)
    (span,) = read_baseline(bundle).excluded
    assert 10_000 - WINDOW <= span.start <= 10_000
    assert 12_000 <= span.stop <= 12_000 + WINDOW


def test_rare_condition_in_its_own_recording_is_healthy(tmp_path):
    write_recording(tmp_path / "data/usual.wav", make_healthy_signal(400))
    write_recording(tmp_path / "data/rare.wav", make_healthy_signal(24, frequency=0.2))
    bundle = fit_baseline(tmp_path / "data", out=tmp_path / "bundle", window=WINDOW)
    samples = make_healthy_signal(20, seed=1, frequency=0.2)
    assert not read_baseline(bundle).excluded
    assert Diagnoser(bundle.path, "onnxruntime").diagnose(vibration=samples).label == "healthy"


def test_recordings_that_vary_too_much_are_refused_by_name(tmp_path):
    rng = np.random.default_rng(0)
    blocks = (
        10 ** rng.uniform(-0.5, 0.5)
        * signal.lfilter([1], [1, *np.poly(0.97 * np.exp([1j * angle, -1j * angle]))[1:].real], noise)
        for angle, noise in zip(rng.uniform(0.05, 3, 200), rng.standard_t(2, (200, WINDOW)), strict=True)
    )
    write_recording(tmp_path / "data/erratic.wav", 0.01 * np.concatenate(list(blocks)))
    outcome = run_cli("baseline", tmp_path / "data", "--window", WINDOW, "--out", tmp_path / "bundle")
    assert outcome.status == 3
    assert "would call changed windows healthy" in outcome.stderr
    assert "erratic.wav" in outcome.stderr
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("pattern", ["*", "*/*.wav"])
def test_class_directories_that_a_shell_expanded_are_rejected(pattern, tmp_path):
    for name in ("healthy", "worn"):
        write_recording(tmp_path / "train" / name / "run.wav", make_healthy_signal(40))
    outcome = run_cli("baseline", *(tmp_path / "train").glob(pattern), "--out", tmp_path / "bundle")
    assert outcome.status == 2
    assert f"also worn. Give {tmp_path / 'train/healthy'}" in outcome.stderr


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEDIAG_SPOILED_BASELINES", "1"))))
def test_spoiled_motor_baseline_finds_every_fault_or_is_refused(seed, shared, tmp_path):
    rng = np.random.default_rng(seed)
    for source in sorted(shared.glob("tasks/motor/train/healthy/*.wav")):
        samples, rate = soundfile.read(source)
        for spoil, share in zip((add_standstill, add_knocks, add_run_up), rng.dirichlet([0.5] * 3), strict=True):
            length = max(int(0.05 * share * len(samples)), 2)
            spoil(samples.T, int(rng.integers(len(samples) - length)), length, rng)
        write_recording(tmp_path / "data" / source.name, samples.T, rate)
    try:
        bundle = fit_baseline(tmp_path / "data", out=tmp_path / "bundle", modality={"vibration": 0, "acoustic": 1})
    except GuardError as error:
        assert "The least typical are" in str(error)
        return
    diagnoser = Diagnoser(bundle.path, "onnxruntime")
    for path in sorted(shared.glob("tasks/motor/calibration/*/*.wav")):
        vibration, acoustic = soundfile.read(path, dtype="float32")[0].T
        label = diagnoser.diagnose(vibration=vibration, acoustic=acoustic).label
        assert (label == "healthy") == (path.parent.name == "healthy"), path


def test_knocks_in_a_third_of_one_recordings_windows_are_excluded(tmp_path):
    rng, knocked = np.random.default_rng(0), make_healthy_signal(60, seed=1)
    for start in range(0, len(knocked), 3 * WINDOW):
        add_knocks(knocked[start : start + 2 * WINDOW], 0, 1, rng)
    write_recording(tmp_path / "data/steady.wav", make_healthy_signal(200))
    write_recording(tmp_path / "data/knocked.wav", knocked)
    bundle = fit_baseline(tmp_path / "data", out=tmp_path / "bundle", window=WINDOW)
    assert {span.recording for span in read_baseline(bundle).excluded} == {"knocked.wav"}
    assert Diagnoser(bundle.path, "onnxruntime").diagnose(vibration=make_faulty_signal()).status == "unfamiliar"
