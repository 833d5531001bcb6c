"""Bundles with auxiliary inputs, end to end on each backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from msgspec.structs import force_setattr, replace

from edgediag import Diagnoser, InputError
from edgediag.backends.onnxruntime import open_session
from edgediag.spec.model import LOGITS, SAMPLES, AuxiliaryInput
from edgediag.spec.sensors import CalibratedSensor
from edgediag.storage.probes import make_probe_windows
from tests.tiny_bundle import (
    ACOUSTIC,
    RATE,
    VIBRATION,
    WINDOW,
    make_sensor_tones,
    make_tone,
    make_tone_model,
    write_tiny_bundle,
)

pytestmark = pytest.mark.filterwarnings("ignore:Building TensorRT")

DEFAULT_BIAS = (0.0, 0.5, 0.0)
INPUTS = AuxiliaryInput("speed"), AuxiliaryInput("bias", 3, DEFAULT_BIAS)
ROTOR_SAMPLES = make_tone("rotor")


def make_model(channel_count):
    """Return `make_tone_model` with the logits multiplied by the input `speed`, and the input `bias` added."""
    model = onnx.load_from_string(make_tone_model(channel_count))
    model.graph.node[-1].output[0] = "tone_logits"
    model.graph.node.append(onnx.helper.make_node("Mul", ["tone_logits", "speed"], ["scaled_logits"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["scaled_logits", "bias"], [LOGITS]))
    for spec in INPUTS:
        model.graph.input.append(onnx.helper.make_tensor_value_info(spec.name, onnx.TensorProto.FLOAT, (1, spec.size)))
    return model.SerializeToString()


def compute_logits(window, speed, bias=DEFAULT_BIAS):
    feed = {SAMPLES: window[None], "speed": np.float32([[speed]]), "bias": np.float32([bias])}
    return open_session(make_model(len(window)), 1).run([LOGITS], feed)[0][0]


def assert_probabilities_match(diagnosis, speed, bias=DEFAULT_BIAS):
    exponentials = np.exp(compute_logits(ROTOR_SAMPLES[None], speed, bias))
    np.testing.assert_allclose(diagnosis.probabilities, exponentials / exponentials.sum(), rtol=1e-3)


def write_bundle(path, inputs=INPUTS, sensors=(VIBRATION,)):
    def add_auxiliary_inputs(manifest, files):
        force_setattr(manifest, "auxiliary_inputs", inputs)
        for name, mode in manifest.modes.items():
            probes = make_probe_windows([sensor for sensor in sensors if sensor.name in mode.sensors], WINDOW)
            logits = tuple(tuple(compute_logits(probe, speed=1).tolist()) for probe in probes)
            file = replace(mode.files[-1], probe_logits=logits)
            del files[mode.files[0].path]
            files[file.path] = make_model(len(mode.sensors))
            manifest.modes[name] = replace(mode, files=(file,))

    return write_tiny_bundle(path, add_auxiliary_inputs, sensors=sensors, familiar_radius=0.2).path


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("auxiliary") / "edge")


@pytest.fixture(params=["native", "onnxruntime"])
def cpu_backend(request):
    return request.param


@pytest.mark.parametrize("backend", ["native", "onnxruntime", "cuda", "tensorrt"])
def test_predict_uses_defaults_constants_and_overrides(backend, bundle, gpu_machine, interpreting_machine):
    if backend in ("cuda", "tensorrt"):
        (interpreting_machine if backend == "cuda" else gpu_machine)()
    diagnoser = Diagnoser(bundle, backend, auxiliary={"speed": 0.25})
    assert_probabilities_match(diagnoser.predict(vibration=ROTOR_SAMPLES), 0.25)
    overridden = diagnoser.predict(vibration=ROTOR_SAMPLES, auxiliary={"bias": [3, 0, -1]})
    assert_probabilities_match(overridden, 0.25, (3, 0, -1))
    assert_probabilities_match(diagnoser.predict(vibration=ROTOR_SAMPLES), 0.25)


def test_input_without_default_must_be_given(bundle, cpu_backend):
    diagnoser = Diagnoser(bundle, cpu_backend)
    for diagnose in (diagnoser.predict, diagnoser.diagnose, diagnoser.stream().feed):
        with pytest.raises(InputError, match="'speed' has no value"):
            diagnose(vibration=ROTOR_SAMPLES)
    assert_probabilities_match(diagnoser.predict(vibration=ROTOR_SAMPLES.tolist(), auxiliary={"speed": [2]}), 2)
    assert diagnoser.diagnose(vibration=ROTOR_SAMPLES, auxiliary={"speed": -1}).guess == "bearing"


def test_stream_values_persist_until_changed(bundle, cpu_backend):
    diagnoser = Diagnoser(bundle, cpu_backend, auxiliary={"speed": 1})
    stream = diagnoser.stream(auxiliary={"speed": 0.5})
    for overrides, expected_speed in ((None, 0.5), ({"speed": 0.1}, 0.1), (None, 0.1)):
        (diagnosis,) = stream.feed(vibration=ROTOR_SAMPLES, auxiliary=overrides)
        assert_probabilities_match(diagnosis, expected_speed)
    assert_probabilities_match(diagnoser.stream().feed(vibration=ROTOR_SAMPLES)[0], 1)


def test_resampled_recording_uses_override(bundle, cpu_backend):
    samples = make_tone("rotor", 8 * WINDOW, rate=2 * RATE)
    diagnoser = Diagnoser(bundle, cpu_backend, auxiliary={"speed": 1}, novelty=False)
    assert diagnoser.diagnose(vibration=samples, rate=2 * RATE, auxiliary={"bias": (9, 0, 0)}).label == "healthy"


def test_override_reaches_fallback_mode_and_novelty_explanation(tmp_path, cpu_backend):
    diagnoser = Diagnoser(write_bundle(tmp_path / "edge", sensors=(VIBRATION, ACOUSTIC)), cpu_backend)
    diagnosis = diagnoser.predict(vibration=ROTOR_SAMPLES, acoustic=np.zeros(WINDOW), auxiliary={"speed": 0.5})
    assert_probabilities_match(diagnosis, 0.5)
    sensors = make_sensor_tones("rotor") | {"acoustic": make_sensor_tones("healthy")["acoustic"]}
    assert "unlike the calibration set" in diagnoser.predict(**sensors, auxiliary={"speed": 1}).reason


def test_student_takes_declared_values_of_recording(bundle, cpu_backend):
    student = Diagnoser(bundle, cpu_backend).students["vibration"]
    recording_auxiliary = {"speed": np.float32([2]), "load": np.float32([7])}
    (record,) = student.run({"vibration": ROTOR_SAMPLES[None]}, WINDOW, 1, recording_auxiliary)
    np.testing.assert_allclose(record[student.columns[LOGITS]], compute_logits(ROTOR_SAMPLES[None], 2), atol=1e-3)


def test_threads_do_not_share_overrides(bundle, cpu_backend):
    diagnoser = Diagnoser(bundle, cpu_backend, auxiliary={"speed": 1})

    def collect_guesses(keywords):
        return {diagnoser.predict(vibration=ROTOR_SAMPLES, **keywords).guess for _ in range(100)}

    with ThreadPoolExecutor(4) as pool:
        guesses = pool.map(collect_guesses, [{}, {}, {"auxiliary": {"speed": 0}}, {"auxiliary": {"bias": (9, 0, 0)}}])
    assert list(guesses) == [{"rotor"}, {"rotor"}, {"bearing"}, {"healthy"}]


@pytest.mark.parametrize(
    ("auxiliary", "message"),
    [
        ({"load": 1}, "no auxiliary input called 'load'. It has speed, bias"),
        ({"speed": np.nan}, "'speed' must be finite"),
        ({"speed": 1e300}, "'speed' must be finite"),
        ({"speed": "fast"}, "'speed' must be real numbers"),
        ({"speed": None}, "'speed' must be real numbers"),
        ({"bias": 1}, r"'bias' has shape \(\), expected \(3,\)"),
        ({"bias": [[1], [2, 3]]}, "'bias' is not an array"),
        (30, "must be a mapping"),
    ],
)
def test_invalid_values_are_rejected(bundle, auxiliary, message):
    diagnoser = Diagnoser(bundle, auxiliary={"speed": 1})
    with pytest.raises(InputError, match=message):
        Diagnoser(bundle, auxiliary=auxiliary)
    with pytest.raises(InputError, match=message):
        diagnoser.stream(auxiliary=auxiliary)
    for diagnose in (diagnoser.predict, diagnoser.diagnose):
        with pytest.raises(InputError, match=message):
            diagnose(vibration=ROTOR_SAMPLES, auxiliary=auxiliary)


@pytest.mark.parametrize("inputs", [INPUTS[:1], (INPUTS[0], AuxiliaryInput("bias", 2, (0, 0)))])
def test_model_input_that_differs_from_manifest_is_rejected(tmp_path, cpu_backend, inputs):
    with pytest.raises(InputError, match=r"'bias' of shape \(1, 3\) is not in the manifest"):
        Diagnoser(write_bundle(tmp_path / "edge", inputs), cpu_backend)


def test_bundle_without_auxiliary_inputs_rejects_values_but_may_have_sensor_of_that_name(tmp_path, cpu_backend):
    sensor = CalibratedSensor("auxiliary", ("0",), VIBRATION.levels)
    diagnoser = Diagnoser(write_tiny_bundle(tmp_path / "edge", sensors=[sensor]).path, cpu_backend)
    assert diagnoser.predict(auxiliary=ROTOR_SAMPLES.tolist()).label == "rotor"
    assert diagnoser.diagnose(auxiliary=ROTOR_SAMPLES).label == "rotor"
    with pytest.raises(InputError, match="It has none"):
        diagnoser.predict(auxiliary={"speed": 1})
