"""The C and the Python rendering of a window's verdict, against the reference in `runtime/verdict.py`."""

import numpy as np
import pytest

from edgediag import Diagnoser
from edgediag.backends.onnxruntime import open_session
from edgediag.runtime.health import compute_level_limits
from edgediag.runtime.verdict import compute_verdict
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES
from edgediag.spec.sensors import CalibratedSensor, compute_healthy_limits
from tests.tiny_bundle import ACOUSTIC, CLASSES, WINDOW, add_healthy_levels, make_tone, write_tiny_bundle

pytestmark = pytest.mark.filterwarnings("ignore::edgediag.runtime.diagnoser.UnitsWarning")

TWO_AXES = CalibratedSensor("vibration", ("0", "2"), ((0.05, 0.1), (0.5, 0.9)))
SCALES = {"vibration": 1.0, "acoustic": -4.0}  # a power of two, so that scaling is exact
WINDOW_COUNT = 400
MAX_MODEL_NOVELTY = 7  # the novelty model of the tiny bundle cannot give more


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_tiny_bundle(
        tmp_path_factory.mktemp("verdict") / "edge",
        add_healthy_levels,
        sensors=[TWO_AXES, ACOUSTIC],
        familiar_radius=0.2,
    )


def make_random_channel(rng, label, level):
    """Return a noisy tone that has one of the faults of a sensor about a third of the time."""
    samples = make_tone(label, level=level) + rng.normal(0, level * rng.choice([0.02, 0.3, 1]), WINDOW)
    match rng.integers(20):
        case 0 | 1:
            samples *= 10 ** rng.uniform(-3, 3)
        case 2:
            samples *= rng.choice([0, 1e-20, 1e16])
        case 3:
            samples[rng.integers(WINDOW)] = rng.choice([np.nan, np.inf, -1e13])
        case 4:
            samples += level * rng.choice([3, -300])
        case 5 | 6:
            samples = samples.clip(-level * rng.uniform(0.8, 3), level * rng.uniform(0.8, 3))
    return samples.astype(np.float32)


def compute_reference(diagnoser, sessions, window):
    """Return the reference verdict in the mode that has exactly the sensors of `window`."""
    mode = "+".join(window)
    limits = {sensor.name: compute_level_limits(sensor, ignores_gain=True) for sensor in diagnoser.manifest.sensors}
    logits, features = sessions[mode].run([LOGITS, FEATURES], {SAMPLES: np.concatenate([*window.values()])[None]})
    sensors = [sensor for sensor in diagnoser.manifest.sensors if sensor.name in window]
    outputs, healthy_limits = {LOGITS: logits, FEATURES: features}, compute_healthy_limits(sensors, CLASSES, "healthy")
    return compute_verdict(window, outputs, limits, diagnoser.students[mode].novelty, healthy_limits)


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
@pytest.mark.parametrize("entry_point", ["predict", "stream"])
def test_rendering_matches_reference_on_random_windows(bundle, backend, entry_point):
    diagnoser, rng = Diagnoser(bundle.path, backend, scale=SCALES, precision="fp32"), np.random.default_rng(0)
    sessions = {mode: open_session(bundle.read(f"{mode}.fp32.onnx"), 1) for mode in bundle.manifest.modes}
    stream, outcomes = diagnoser.stream(), set()
    for label in rng.choice(CLASSES, WINDOW_COUNT):
        window = {
            sensor.name: np.stack([make_random_channel(rng, label, np.mean(levels)) for levels in sensor.levels])
            for sensor in bundle.manifest.sensors
        }
        unscaled = {name: samples / np.float32(SCALES[name]) for name, samples in window.items()}
        diagnosis = diagnoser.predict(**unscaled) if entry_point == "predict" else stream.feed(**unscaled)[0]

        expected = compute_reference(diagnoser, sessions, window)
        assert [(finding.sensor, finding.state, finding.ratio) for finding in diagnosis.findings] == [
            (finding.sensor, finding.state, pytest.approx(finding.ratio)) for finding in expected.findings
        ]
        outcomes |= {diagnosis.status, *(finding.state for finding in expected.findings)}
        live_window = {name: samples for name, samples in window.items() if name not in expected.dead}
        if not live_window:
            assert diagnosis.status == "no signal"
            continue
        expected = compute_reference(diagnoser, sessions, live_window)
        assert diagnosis.mode == "+".join(live_window)
        assert diagnosis.clipped == expected.clipped
        assert diagnosis.guess == CLASSES[expected.guess]
        assert diagnosis.novelty == pytest.approx(expected.novelty, abs=0.01)
        assert diagnosis.status == ("unfamiliar" if diagnosis.novelty > 1 else "diagnosed")
        outcomes |= {"clipped"} if expected.clipped else set()
        outcomes |= {"excess level"} if expected.novelty > MAX_MODEL_NOVELTY else set()
    assert outcomes == {
        *("diagnosed", "unfamiliar", "no signal", "clipped", "excess level"),
        *("not finite", "huge", "flat", "faint", "quiet", "loud"),
    }


@pytest.mark.parametrize(
    ("logits", "features", "expected"),
    [([0, 2, 1], [np.nan] * 3, (1, 1e9)), ([0, np.inf, 1], [0, 0.5, 0], (None, None))],
)
def test_reference_handles_outputs_that_are_not_finite(bundle, logits, features, expected):
    outputs = {LOGITS: np.float32([logits]), FEATURES: np.float32([features])}
    novelty_model = Diagnoser(bundle.path, "onnxruntime").students["acoustic"].novelty
    limits = {"acoustic": compute_level_limits(ACOUSTIC, ignores_gain=True)}
    verdict = compute_verdict({"acoustic": make_tone("bearing", level=0.015)[None]}, outputs, limits, novelty_model)
    assert (verdict.guess, verdict.novelty) == expected
