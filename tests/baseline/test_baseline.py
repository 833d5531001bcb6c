"""A baseline of the simulated motor, and every command that takes a bundle."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import edgediag
from edgediag import Diagnoser, InputError, fit_baseline
from edgediag.backends.native.backend import NativeBackend
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.baseline.features import build_feature_model, compute_octaves
from edgediag.baseline.recordings import split_held_out
from edgediag.baseline.scores import compute_auroc
from edgediag.evaluation.novelty import make_feature_extractor
from edgediag.signals import simulator
from edgediag.signals.recording import Dataset, Recording
from tests.cli.runner import run_cli

SENSORS = "--modality", "vibration=0", "--modality", "acoustic=1"


@pytest.fixture(scope="module")
def motor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("motor")
    simulator.write_wav_folders(simulator.simulate(0, 24, 16), directory / "train")
    simulator.write_wav_folders(simulator.simulate(1, 6, 2), directory / "test")
    return directory


@pytest.fixture(scope="module")
def bundle(motor):
    """Made in a process that cannot import torch."""
    program = "import sys; sys.modules['torch'] = None; from edgediag.cli.app import main; main()"
    arguments = "baseline", motor / "train/healthy", *SENSORS, "--window", "1024", "--out", motor / "baseline"
    child = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "white noise" in child.stdout, child.stderr
    return motor / "baseline"


def make_noisy_tone(frequency, windows=40, seed=0, window=256):
    time = np.arange(windows * window)
    return 0.1 * np.sin(2 * np.pi * frequency * time) + 0.02 * np.random.default_rng(seed).standard_normal(len(time))


@pytest.mark.parametrize(("channels", "window"), [(1, 64), (2, 2048), (5, 512), (9, 1024)])
def test_features_match_scipy(channels, window):
    rng = np.random.default_rng(0)
    samples = (3 + 0.2 * signal.lfilter([1], [1, -0.8], rng.laplace(size=(1, channels, window)))).astype(np.float32)
    power = signal.periodogram(stats.zscore(samples[0], 1), window="hann", return_onesided=False, detrend=False)[1]
    bands = [
        power[:, start:stop].reshape(channels, -1, width).mean(2) + 1e-4
        for start, stop, width in compute_octaves(channels, window)
    ]
    expected = np.log(np.column_stack([*bands, stats.kurtosis(samples[0], 1, fisher=False), samples[0].std(1)]))
    assert expected.size <= 128
    assert make_feature_extractor(OnnxRuntimeBackend(build_feature_model(channels, window).onnx))(samples)[1][
        0
    ] == pytest.approx(expected.ravel(), abs=2e-3)


def test_native_backend_matches_onnx_runtime():
    model = build_feature_model(1, 256).onnx
    samples = np.random.default_rng(0).standard_normal((3, 1, 256), np.float32)
    assert NativeBackend(model).compute_logits(samples) == pytest.approx(
        OnnxRuntimeBackend(model).compute_logits(samples), abs=1e-3
    )


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_evaluate_flags_faults_but_not_new_healthy_recordings(bundle, motor, backend):
    scores = run_cli("evaluate", bundle, "--data", motor / "test", "--backend", backend, "--json").report["modes"]
    assert list(scores) == ["vibration+acoustic", "vibration", "acoustic"]
    full_mode = scores["vibration+acoustic"]
    flagged = {name: class_scores["unfamiliar_recordings"] for name, class_scores in full_mode["by_class"].items()}
    assert flagged["healthy"] == 0
    assert flagged["outer_race"] == flagged["unbalance"] == flagged["inner_race"] == 2
    assert full_mode["auroc"] > 0.95
    assert full_mode["false_alarms"] < 0.02


def test_every_command_accepts_a_baseline(bundle, motor, tmp_path, no_child_processes):
    files = [next((motor / "test" / name).iterdir()) for name in ("healthy", "outer_race")]
    results = run_cli("infer", bundle, *files, "--json").lines
    assert [(result["status"], result["label"]) for result in results] == [
        ("diagnosed", "healthy"),
        ("unfamiliar", None),
    ]
    assert "2 of 2" in run_cli("evaluate", bundle, "--data", motor / "test").stdout
    assert "It has seen no fault" in run_cli("inspect", bundle).stdout
    profile = run_cli("profile", bundle, "--runs", 3, "--warmup", 0, "--json", "--save").report["modes"]["vibration"]
    assert profile["teacher"] is None
    assert profile["latency_ms"]["p50"] > 0
    assert run_cli("report", bundle).status == 0
    page = (bundle / "report.html").read_text("utf-8")
    assert "untested on faults" in page
    assert "99th percentile" in page
    assert "Allowed drops" not in page
    assert run_cli("export", bundle, "--out", tmp_path / "baseline.onnx").status == 0
    assert "Use `edgediag evaluate`" in run_cli("profile", bundle, "--data", motor / "test").stderr
    with pytest.raises(InputError, match="is a baseline"):
        edgediag.load_student(bundle)


def test_signal_between_two_healthy_conditions_is_unfamiliar(tmp_path):
    """One recording holds both, the second only in its last quarter, and a dropout."""
    soundfile.write(
        tmp_path / "run.wav", np.r_[make_noisy_tone(0.05, 200), np.zeros(2560), make_noisy_tone(0.2, 60)], 8000, "FLOAT"
    )
    diagnoser = Diagnoser(fit_baseline(tmp_path, out=tmp_path / "bundle", window=256).path, "onnxruntime")
    signals = (
        make_noisy_tone(0.05, seed=1),
        make_noisy_tone(0.2, seed=2),
        make_noisy_tone(0.1, seed=3),
        2.5 * make_noisy_tone(0.05, seed=4),
    )
    assert [diagnoser.diagnose(vibration=samples).label for samples in signals] == ["healthy", "healthy", None, None]


@given(st.lists(st.integers(16, 9000), min_size=4, max_size=9))
def test_no_sample_is_both_fitted_and_held_out(lengths):
    edges = np.cumsum([0, *lengths])
    source = Recording({"v": np.arange(edges[-1], dtype=np.float32)[None]}, None, "", "healthy")
    dataset = Dataset((), ("healthy",), None)
    subsets = split_held_out(replace(dataset, recordings=tuple(map(source.slice_samples, edges, edges[1:]))), 16)
    assert all(
        subset.recordings and min(recording.length for recording in subset.recordings) >= 16 for subset in subsets
    )
    samples = np.hstack([recording.signals["v"][0] for subset in subsets for recording in subset.recordings])
    assert np.array_equal(np.sort(samples), np.arange(edges[-1]))


@given(*[st.lists(st.integers(0, 9), min_size=1)] * 2)
def test_the_auroc_is_the_mann_whitney_statistic(healthy, faulty):
    expected = stats.mannwhitneyu(faulty, healthy, method="asymptotic").statistic / len(healthy) / len(faulty)
    assert compute_auroc(healthy, faulty) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (make_noisy_tone(0.1, 31), (), "fewer than 32 windows"),
        (make_noisy_tone(0.1), ("--window", 300), "--window 300 is no power of two. Use 512"),
        (np.zeros(20_000), (), "vibration is a flat line"),
        (np.r_[make_noisy_tone(0.1), np.nan], (), "NaN"),
        (np.tile(make_noisy_tone(0.1)[:, None], 33), (), "33 channels"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, samples, options, message):
    soundfile.write(tmp_path / "run.wav", samples, 8000, "FLOAT")
    outcome = run_cli("baseline", tmp_path / "run.wav", "--out", tmp_path / "bundle", "--window", 256, *options)
    assert outcome.status == 2
    assert message in outcome.stderr
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(("argument", "suggestion"), [("train", "train/healthy"), (".", "test/healthy")])
def test_directory_with_class_subdirectories_is_rejected(argument, suggestion, motor, tmp_path):
    outcome = run_cli("baseline", motor / argument, "--out", tmp_path / "bundle")
    assert outcome.status == 2
    assert f"Give {motor / suggestion}" in outcome.stderr


def test_evaluate_accepts_a_healthy_class_name(bundle, motor, tmp_path):
    for name, source_name in (("good", "healthy"), ("worn", "outer_race")):
        (tmp_path / name).symlink_to(motor / "test" / source_name)
    outcome = run_cli("evaluate", bundle, "--data", tmp_path, "--healthy", "Good", "--json")
    assert outcome.report["modes"]["vibration"]["auroc"] > 0.95
    assert not outcome.stderr
    assert "is not a class" in run_cli("evaluate", bundle, "--data", tmp_path, "--healthy", "fine").stderr
