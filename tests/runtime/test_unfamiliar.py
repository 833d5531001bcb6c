"""Status, guess and novelty, for windows, streams and recordings. A window is familiar if it is near a pure tone."""

import pickle
import warnings

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from edgediag import Diagnoser
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.runtime.diagnoser import NoveltyWarning
from edgediag.spec.features import (
    MIN_ROUGHNESS,
    compute_signal_features,
    list_signal_feature_names,
    prepend_layer_feature_names,
)
from edgediag.spec.model import FEATURES, LOGITS
from edgediag.spec.sensors import CalibratedSensor
from edgediag.storage.novelty import NoveltyModel
from edgediag.storage.probes import make_probe_windows
from tests import students
from tests.agreement import compute_outputs
from tests.cli.runner import make_frames, run_cli, write_dataset, write_wav
from tests.tiny_bundle import VIBRATION, WINDOW, make_sensor_tones, make_tone, write_tiny_bundle

RADIUS = 0.2


def make_noise(length=WINDOW, level=0.07):
    return np.random.default_rng(0).normal(0, level, length).astype(np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("unfamiliar") / "edge", familiar_radius=RADIUS).path


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def diagnoser(request, bundle):
    return Diagnoser(bundle, request.param)


@pytest.mark.parametrize("share", [0.1, 0.7, 1.2, 3])
def test_a_window_over_the_limit_keeps_only_its_guess(diagnoser, share):
    samples, student = make_tone("rotor") + share * make_noise(), diagnoser.students["vibration"]
    features = compute_outputs(student.backend, [samples[None]])[FEATURES]
    (expected,) = student.novelty.score_windows(features, np.array([2]))
    assert (expected > 1) == (share > 1)
    (streamed,) = diagnoser.stream().feed(vibration=samples)
    for result in (diagnoser.predict(vibration=samples), streamed, diagnoser.diagnose(vibration=samples)):
        assert (result.guess, result.mode, result.novelty) == ("rotor", "vibration", pytest.approx(expected, rel=1e-3))
        assert (result.status, result.label) == (("unfamiliar", None) if share > 1 else ("diagnosed", "rotor"))
        assert (result.confidence is None) == bool(result.notes) == (share > 1)


@pytest.mark.filterwarnings("ignore:Building TensorRT")
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_a_gpu_scores_novelty_as_the_cpu_does(backend, interpreting_machine, tmp_path):
    interpreting_machine()
    path, samples = write_tiny_bundle(tmp_path / "edge", sensors=[VIBRATION], familiar_radius=RADIUS).path, make_noise()
    result, expected = (Diagnoser(path, name).predict(vibration=samples) for name in (backend, "cpu"))
    assert (result.status, result.novelty) == ("unfamiliar", pytest.approx(expected.novelty, rel=1e-4))


def test_without_novelty_every_window_has_its_guess_for_a_label(diagnoser):
    unchecked = Diagnoser(diagnoser.bundle.path, diagnoser.backend, novelty=False)
    for result in (unchecked.predict(vibration=make_noise()), unchecked.diagnose(vibration=make_noise(9 * WINDOW))):
        assert (result.status, result.label, result.notes) == ("diagnosed", result.guess, ())
        assert result.novelty > 1


def test_no_signal_has_no_guess(diagnoser):
    for result in (diagnoser.predict(vibration=np.ones(WINDOW)), diagnoser.diagnose(vibration=np.ones(9 * WINDOW))):
        assert (result.status, result.label, result.guess, result.novelty) == ("no signal", None, None, None)


def test_unfamiliar_sensor_is_named_and_not_dropped(diagnoser):
    sensors = {"vibration": make_tone("healthy"), "acoustic": make_noise(level=0.06)}
    for result in (pickle.loads(pickle.dumps(diagnoser.predict(**sensors))), diagnoser.diagnose(**sensors)):
        assert (result.status, result.mode) == ("unfamiliar", "vibration+acoustic")
        assert "acoustic looks strange and vibration does not" in result.notes[0]
        assert "level of acoustic is above" in result.notes[0]
        assert "level of vibration" not in result.notes[0]


def test_a_streams_note_follows_each_episode(diagnoser):
    healthy = make_sensor_tones("healthy")
    chunks = healthy | {"acoustic": make_noise(level=0.015)}, healthy, healthy | {"vibration": make_noise()}
    first, second, third = diagnoser.stream().iterate_diagnoses(chunks)
    assert "acoustic looks strange" in first.reason
    assert not second.reason
    assert "vibration looks strange" in third.reason


@pytest.mark.parametrize(
    ("label", "noise_count", "expected"),
    [("healthy", 4, "healthy"), ("healthy", 12, None), ("rotor", 12, "rotor"), ("rotor", 24, None)],
)
def test_unfamiliar_burst_is_reported_and_removes_a_healthy_label_sooner(diagnoser, label, noise_count, expected):
    summary = diagnoser.diagnose(
        vibration=np.r_[make_noise(noise_count * WINDOW), make_tone(label, (40 - noise_count) * WINDOW)]
    )
    assert (summary.label, summary.unfamiliar, summary.undiagnosed) == (expected, noise_count / 40, noise_count)
    assert (summary.status == "unfamiliar") == (summary.novelty > 1) == (expected is None)
    assert "unlike the calibration set" in summary.notes[0]


@pytest.mark.parametrize("windows", [8, 2100])
def test_a_recording_is_unfamiliar_by_a_shift_that_no_window_shows(diagnoser, windows):
    shifted = np.tile(make_tone("rotor") + 0.55 * make_tone("bearing"), windows)
    assert diagnoser.predict(vibration=shifted[:WINDOW]).label == "rotor"
    summary = diagnoser.diagnose(vibration=shifted)
    assert (summary.status, summary.guess, summary.unfamiliar, summary.windows) == ("unfamiliar", "rotor", 0, windows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """An exported student with its real features, which knows a tone in noise on one sensor and a hum on the other."""
    rng, model = np.random.default_rng(0), students.export_student("two_branches")
    time = np.arange(WINDOW) + rng.uniform(0, 999, (400, 1, 1))
    windows = (np.sin(time * [[0.9], [0.2]]) + rng.normal(0, 0.2, (400, 2, WINDOW))).astype(np.float32)
    features = compute_outputs(OnnxRuntimeBackend(model), windows)[FEATURES]
    whitener = np.linalg.inv(np.linalg.cholesky(np.cov(features.T) + 1e-6 * np.eye(features.shape[1]))) / 20
    tiled = (np.stack([array] * 4).astype(np.float32) for array in (features.mean(0), whitener))
    sensors = [CalibratedSensor(name, (), ((0.6, 0.8),)) for name in ("vibration", "acoustic")]

    def replace_student(manifest, files):
        ((name, mode),) = manifest.modes.items()
        logits = compute_outputs(OnnxRuntimeBackend(model), make_probe_windows(sensors, WINDOW))[LOGITS].tolist()
        manifest.modes[name] = replace(mode, files=(replace(mode.files[1], probe_logits=logits),))
        files[mode.files[1].path] = model
        names = prepend_layer_feature_names(list_signal_feature_names(2), features.shape[1])
        files[mode.novelty_path] = NoveltyModel(np.arange(4), *tiled, np.ones(4), np.ones(4), tuple(names)).to_bytes()

    options = {"sensors": sensors, "left_out": ("vibration", "acoustic"), "classes": tuple("abcd")}
    return Diagnoser(
        write_tiny_bundle(tmp_path_factory.mktemp("fitted") / "edge", replace_student, **options).path
    ), windows[0]


def test_signal_feature_references_match_their_documented_formulas(fitted):
    window = fitted[1]
    zscores = stats.zscore(window, axis=1, ddof=1)
    block_means = zscores.reshape(2, -1, 16).mean(2)
    kurtosis, slope, *roughness = (
        np.mean(values**2, 1) for values in (zscores**2, np.diff(zscores), np.diff(zscores, 2), np.diff(block_means, 2))
    )
    expected = np.r_[kurtosis, slope, np.log(slope), (np.ravel(roughness) + MIN_ROUGHNESS) ** -0.5]
    assert compute_signal_features(window) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_rendered_signal_features_match_the_reference(fitted, backend):
    student = Diagnoser(fitted[0].bundle.path, backend).students["vibration+acoustic"]
    rng, names = np.random.default_rng(0), list_signal_feature_names(2)
    white = rng.laplace(size=(20, 2, WINDOW))
    windows = (white + rng.uniform(-1, 1, (20, 2, 1)) * np.roll(white, 1, axis=2)).astype(np.float32)
    columns = [student.novelty.feature_names.index(name) for name in names]
    features = compute_outputs(student.backend, windows)[FEATURES][:, columns]
    assert features == pytest.approx(compute_signal_features(windows), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda v, a: (v, a), None),
        (lambda v, a: (a, v), "with vibration and acoustic in the other order"),
        (lambda v, a: (v, make_noise(level=0.7)), "band of acoustic is higher"),
        (lambda v, a: (np.sin(np.arange(WINDOW) / 9), a), "band of vibration is lower"),
        (lambda v, a: (v + 9 * (np.arange(WINDOW) % 99 == 5), a), "sharper peaks in vibration"),
    ],
)
def test_note_names_the_difference(fitted, change, note):
    diagnoser, window = fitted
    vibration, acoustic = change(*window)
    result = diagnoser.predict(vibration=vibration, acoustic=acoustic)
    assert note in result.reason if note else result.status == "diagnosed"


def test_bundle_without_novelty_warns_once_and_labels_every_window(tmp_path):
    def remove_novelty(manifest, _):
        manifest.modes.update({name: replace(mode, novelty_path=None) for name, mode in manifest.modes.items()})

    path = write_tiny_bundle(tmp_path / "edge", remove_novelty).path
    with pytest.warns(NoveltyWarning) as caught:
        diagnoser = Diagnoser(path)
        results = diagnoser.predict(vibration=make_noise()), diagnoser.diagnose(vibration=make_noise(9 * WINDOW))
    assert len(caught) == 1
    assert all(result.label == result.guess and result.label and result.novelty is None for result in results)
    with warnings.catch_warnings(record=True) as caught:
        Diagnoser(path, novelty=False)
    assert not caught


def test_infer_and_evaluate_report_unfamiliar_windows(bundle, tmp_path):
    noise_samples = np.stack([make_noise(3 * WINDOW), make_noise(3 * WINDOW, 0.015)], axis=1)
    file, burst = (
        write_wav(tmp_path / "a.wav", noise_samples),
        write_wav(tmp_path / "b.wav", np.r_[make_frames(*["rotor"] * 27), noise_samples]),
    )
    (summary,), windows = (run_cli("infer", bundle, file, "--json", *flags).lines for flags in ([], ["--per-window"]))
    assert {(line["status"], line["label"], line["confidence"]) for line in (summary, *windows)} == {
        ("unfamiliar", None, None)
    }
    assert summary["unfamiliar"] == 1
    assert all(line["guess"] and line["novelty"] > 1 for line in (summary, *windows))
    assert run_cli("infer", bundle, file, "--json", "--no-novelty").lines[0]["label"] == summary["guess"]
    rows = [line.split()[:2] for line in run_cli("infer", bundle, file, burst).stdout.splitlines()[1:]]
    assert rows == [["unfamiliar", "100.0%"], ["rotor", "90.0%"], ["unfamiliar", "10.0%"]]

    data = write_dataset(tmp_path / "data")
    write_wav(data / "healthy" / "run.wav", np.r_[make_frames("rotor"), noise_samples[: 2 * WINDOW]])
    options = "--data", data, "--hop", WINDOW, "--json"
    on, off = (
        run_cli("evaluate", bundle, *options, *flags).report["modes"]["vibration"] for flags in ([], ["--no-novelty"])
    )
    assert (on["unfamiliar"], on["wrong_labels"]) == (pytest.approx(2 / 9), pytest.approx(1 / 9))
    assert (off["unfamiliar"], off["wrong_labels"]) == (0, pytest.approx(1 - on["accuracy"]))
