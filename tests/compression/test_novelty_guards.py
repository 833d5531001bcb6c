"""The outliers, the guard on detection and the outlier exposure of `compress`."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal

import edgediag
from edgediag import GuardError
from edgediag.augmentation.disturbances import add_knocks
from edgediag.compression import novelty
from edgediag.compression.data import CompressionData
from edgediag.compression.novelty import ModeNovelty
from edgediag.compression.novelty_inputs import NoveltyInputs, trim_outliers
from edgediag.compression.search import Search
from edgediag.compression.settings import Settings
from edgediag.datasets.split import split_dataset
from edgediag.evaluation.guards import GuardRules
from edgediag.evaluation.validation_set import build_validation_set
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.features import compute_signal_features
from edgediag.spec.model import FEATURES, ModelSpec, Sensor
from edgediag.storage.novelty import RUN_WINDOWS, NoveltyModel
from tests import tones

WINDOW, RATE, LENGTH = 256, 8000, 256 * 120
CLASSES = ("fault", "healthy")
RULES = GuardRules(CLASSES, healthy="healthy")
SPEC = ModelSpec(classes=CLASSES, sensors=(Sensor("sound", (), 1),), window=WINDOW, sample_rate=RATE, normalize="")


def synthesize_signal(label, seed=0):
    """Return noise with a tone at 1 kHz. A fault adds a tone at 94 Hz, and has a slightly louder tone at 1 kHz."""
    time, is_fault = np.arange(LENGTH) / RATE, label == "fault"
    noise = np.random.default_rng([seed, is_fault]).standard_normal(LENGTH)
    tone_sum = (1 + 0.3 * is_fault) * np.sin(2 * np.pi * 1000 * time) + 3 * is_fault * np.sin(2 * np.pi * 94 * time)
    return (noise + tone_sum).astype(np.float32)


def make_dataset(**signals):
    """Return a recording per class, and one per keyword. A keyword is the file name, which starts with the label."""
    signals = {label: synthesize_signal(label) for label in CLASSES} | signals
    recordings = (
        Recording({"sound": samples[None]}, RATE, f"{name}.wav", name.split("_")[0])
        for name, samples in signals.items()
    )
    return Dataset(tuple(recordings), CLASSES, RATE)


def add_outlier(label, kind, start):
    samples = synthesize_signal(label)
    if kind == "standstill":
        samples[start : start + 4 * WINDOW] *= 0.01
    else:
        samples[start : start + 20] += 60 * np.cos(np.arange(20))
    return samples


def extract_features(windows):
    """A student that guesses a fault from the low tone. Its features are band powers and the signal features."""
    powers = np.abs(np.fft.rfft(windows[:, 0] / (windows[:, 0].std(axis=1, keepdims=True) + 1e-9))) ** 2 / WINDOW
    logits = np.stack([powers[:, 2:5].sum(axis=1) - 12, np.zeros(len(windows))], axis=1)
    features = np.hstack([np.log(powers[:, 8:128].reshape(-1, 10, 12).mean(axis=2)), compute_signal_features(windows)])
    return logits.astype(np.float32), features.astype(np.float32)


def fit_mode(dataset):
    fit, held_out = split_dataset(dataset, WINDOW)
    data = CompressionData(fit, held_out, RULES, (), calibration=dataset, has_validation_set=False)
    inputs = NoveltyInputs.prepare(data, build_validation_set(held_out, WINDOW))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(novelty, "make_feature_extractor", lambda _: extract_features)
        patch.setattr(novelty.Evaluator, "open_backend", lambda *_: SimpleNamespace(shapes={FEATURES: (1, 15)}))
        return ModeNovelty.fit(b"", inputs, novelty.Evaluator(inputs.validation_set, RULES, [0]), SPEC, ["sound"])


def compute_run_means(samples):
    features = extract_features(samples.reshape(-1, 1, WINDOW))[1]
    return features.reshape(-1, RUN_WINDOWS, features.shape[1]).mean(axis=1)


def score_as_healthy(model, samples):
    means = compute_run_means(samples)
    return np.median(model.score_runs(means, np.ones(len(means), int)))


@pytest.fixture(scope="module")
def clean_model():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return NoveltyModel.from_bytes(fit_mode(make_dataset()).model.to_bytes())


@pytest.fixture(scope="module")
def filtered_fault():
    sections = signal.cheby1(4, 1, 160, "highpass", fs=RATE, output="sos")
    return signal.sosfilt(sections, synthesize_signal("fault", seed=1))


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("kind", ["standstill", "transient"])
@pytest.mark.parametrize("start", [5000, 28_000], ids=["fit", "held_out"])
def test_outlier_is_reported_with_its_file_and_index(label, kind, start):
    subsets = split_dataset(make_dataset(**{label: add_outlier(label, kind, start)}), WINDOW)
    (span,) = trim_outliers(*subsets, WINDOW, "healthy")[2]
    assert (span.recording, span.kind) == (f"{label}.wav", kind)
    assert start - 2 * WINDOW < span.start <= start


@pytest.mark.parametrize(("kind", "start"), [("standstill", 28_000), ("transient", 5000), ("transient", 28_000)])
def test_outlier_does_not_widen_the_healthy_class(clean_model, kind, start):
    with pytest.warns(UserWarning, match=f"a {kind} in healthy.wav, from"):
        model = fit_mode(make_dataset(healthy=add_outlier("healthy", kind, start))).model
    features, guesses = extract_features(add_outlier("healthy", "transient", 9)[None, None, :WINDOW])[1], np.array([1])
    assert model.score_windows(features, guesses) > 0.7 * clean_model.score_windows(features, guesses)


def test_quieter_machine_is_a_condition_and_not_a_standstill():
    dataset = make_dataset(healthy_quiet=0.02 * synthesize_signal("healthy", seed=1))
    assert not trim_outliers(*split_dataset(dataset, WINDOW), WINDOW, "healthy")[2]


def test_held_out_part_that_is_all_standstill_is_replaced():
    samples = synthesize_signal("healthy")
    samples[LENGTH * 3 // 4 :] *= 0.01
    held_out = trim_outliers(*split_dataset(make_dataset(healthy=samples), WINDOW), WINDOW, "healthy")[1]
    assert [recording.signals["sound"].std() > 1 for recording in held_out.recordings] == [True, True]


def test_fault_behind_a_high_pass_filter_is_unfamiliar(clean_model, filtered_fault):
    assert score_as_healthy(clean_model, filtered_fault) > 1


def test_fault_behind_a_high_pass_filter_is_familiar_without_outlier_exposure(filtered_fault, monkeypatch):
    monkeypatch.setattr(novelty, "score_filtered_runs", lambda *_: np.empty(0))
    assert score_as_healthy(fit_mode(make_dataset()).model, filtered_fault) < 1


def test_tightened_run_limit_accepts_another_healthy_recording(clean_model):
    assert score_as_healthy(clean_model, synthesize_signal("healthy", seed=1)) < 1


def test_similar_filter_is_named_only_for_a_filtered_fault(clean_model, filtered_fault):
    faulty, healthy = (
        compute_run_means(samples).mean(axis=0) for samples in (filtered_fault, synthesize_signal("healthy", seed=1))
    )
    assert clean_model.find_similar_filter(faulty, 1).endswith("filter on sound")
    assert clean_model.find_similar_filter(healthy, 1) is None


def test_healthy_class_with_constant_knocking_fails_the_guard_on_detection():
    samples = synthesize_signal("healthy", seed=1)
    knocking = add_knocks(samples.reshape(-1, 1, WINDOW), np.random.default_rng(0)).ravel()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        failure = fit_mode(make_dataset(healthy_handled=knocking)).describe_detection_failure()
    assert "with added impacts" in failure
    assert "recordings of healthy are healthy_handled.wav" in failure


@pytest.fixture
def compress_with_missed_tone(tmp_path, monkeypatch, each_model_captured_once):
    """Return a function that runs `compress`, where the modes with `channel_count` channels miss an added tone."""
    monkeypatch.setattr(Settings, "effort_factor", 0.05)
    monkeypatch.setattr(Search, "find_student", lambda search: search.teacher)

    def run_compress(channel_count, **settings):
        def compute_rates(model, extract_features, windows, healthy_index):
            return {"an added tone": float(windows.shape[1] != channel_count)}

        monkeypatch.setattr(novelty, "compute_detection_rates", compute_rates)
        calibration, settings = tones.write_dataset(tmp_path / "calibration", seed=0), tones.SETTINGS | settings
        return edgediag.compress(
            tones.get_trained_teacher(), calibration, out=tmp_path / "bundle", progress=False, **settings
        )

    return run_compress


@pytest.mark.filterwarnings("ignore:In mode")
def test_single_sensor_mode_that_misses_a_change_is_left_out(compress_with_missed_tone):
    assert "100% with an added tone" in compress_with_missed_tone(1).manifest.left_out["acoustic"]


@pytest.mark.filterwarnings("ignore:In mode")
@pytest.mark.parametrize(("channel_count", "modes"), [(2, None), (1, ["acoustic"])])
def test_full_or_requested_mode_that_misses_a_change_is_refused(compress_with_missed_tone, channel_count, modes):
    with pytest.raises(GuardError, match=r"guard on detection.*an added tone.*healthy.take\.wav"):
        compress_with_missed_tone(channel_count, modes=modes)
