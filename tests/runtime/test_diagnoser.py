"""`Diagnoser.predict` on both CPU backends."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import force_setattr, replace

from edgediag import Diagnoser, InputError
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.backends.registry import BACKENDS
from edgediag.runtime.diagnoser import UnitsWarning
from edgediag.spec.sensors import CalibratedSensor
from tests.tiny_bundle import (
    ACOUSTIC,
    CLASSES,
    WINDOW,
    make_sensor_tones,
    make_tone,
    make_tone_model,
    write_tiny_bundle,
)

RNG = np.random.default_rng(0)
LSB_NOISE = RNG.choice([-1, 1], WINDOW) / 32768


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def diagnoser(request, tmp_path_factory):
    return Diagnoser(write_tiny_bundle(tmp_path_factory.mktemp("runtime") / "edge").path, request.param)


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("sensors", [("vibration", "acoustic"), ("vibration",), ("acoustic",)])
def test_each_mode_returns_softmax_of_its_model(diagnoser, label, sensors):
    windows = {name: make_sensor_tones(label)[name] for name in sensors}
    result = diagnoser.predict(**windows)
    exponentials = np.exp(
        OnnxRuntimeBackend(make_tone_model(len(sensors))).compute_logits(np.stack(list(windows.values()))[None])[0]
    )
    assert (result.label, result.mode, result.notes, result.clipped) == (label, "+".join(sensors), (), ())
    np.testing.assert_allclose(result.probabilities, exponentials / exponentials.sum(), rtol=1e-4)
    assert result.confidence == pytest.approx(result.probabilities.max())
    assert len(repr(result)) < 100


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        lambda x: x[None],
        lambda x: np.stack([x, -x], axis=1)[:, 0],
    ],
)
def test_result_is_independent_of_array_type_and_keyword_order(diagnoser, convert):
    vibration, acoustic = make_tone("rotor"), make_tone("bearing", level=0.015) + make_tone("rotor", level=0.005)
    expected = diagnoser.predict(vibration=vibration, acoustic=acoustic).probabilities
    for _ in range(2):  # the second call reuses the first one's buffers
        result = diagnoser.predict(acoustic=convert(acoustic), vibration=convert(vibration))
        np.testing.assert_allclose(result.probabilities, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "invalid",
    [
        0.5,
        np.float32(1),
        np.ones(1),
        np.ones(WINDOW - 1),
        make_tone("rotor")[:, None],
        np.stack([make_tone("rotor")] * 2),
        np.array(["x"] * WINDOW),
        [[1.0], [1.0, 2.0]],
        "pump.wav",
    ],
)
def test_invalid_samples_are_rejected(diagnoser, invalid):
    with pytest.raises(InputError, match="vibration"):
        diagnoser.predict(vibration=invalid)


@pytest.mark.parametrize("samples", [make_tone("rotor"), None])
def test_unknown_sensor_is_rejected(diagnoser, samples):
    with pytest.raises(InputError, match="Use vibration or acoustic"):
        diagnoser.predict(vibration=make_tone("rotor"), sound=samples)


def test_none_marks_sensor_as_absent(diagnoser):
    assert diagnoser.predict(vibration=make_tone("rotor"), acoustic=None).mode == "vibration"
    assert "No sensor is live" in diagnoser.predict().reason


@given(
    offset=st.floats(-2, 2, width=32) | st.floats(-40000, 40000, width=32),
    noise=st.sampled_from([0, 1]),
    non_finite=st.sampled_from([None, None, np.nan, np.inf, -np.inf]),
)
def test_dead_sensor_is_dropped_at_any_offset(diagnoser, offset, noise, non_finite):
    dead = (offset + noise * LSB_NOISE).astype(np.float32)
    if non_finite is not None:
        dead = np.where(np.arange(WINDOW) == 17, non_finite, make_tone("healthy", level=0.015))
    result = diagnoser.predict(vibration=make_tone("rotor"), acoustic=dead)
    assert (result.label, result.mode, result.dead) == ("rotor", "vibration", ("acoustic",))
    all_dead = diagnoser.predict(vibration=dead, acoustic=dead)
    assert (all_dead.label, all_dead.confidence, all_dead.mode, all_dead.probabilities) == (None,) * 4
    assert "No sensor is live" in all_dead.reason


@given(gain=st.floats(0.1, 10), offset=st.floats(-100, 100))
def test_live_sensor_is_diagnosed_at_moderate_gain_and_offset(diagnoser, gain, offset):
    result = diagnoser.predict(
        **{name: samples * gain + offset for name, samples in make_sensor_tones("bearing").items()}
    )
    assert (result.label, result.mode, result.notes) == ("bearing", "vibration+acoustic", ())
    assert result.confidence == pytest.approx(diagnoser.predict(**make_sensor_tones("bearing")).confidence, abs=1e-3)


def test_wrong_units_are_reported_unless_scale_corrects_them(diagnoser):
    counts = make_tone("rotor") * 32768
    with pytest.warns(UnitsWarning, match="scale") as caught:
        results = [diagnoser.predict(vibration=counts) for _ in range(2)]
    assert len(caught) == 1
    assert all(result.label == "rotor" for result in results)
    assert all("other units" in result.notes[0] for result in results)
    faint = diagnoser.predict(vibration=make_tone("rotor") / 1000)
    assert faint.label is None
    assert "scale={'vibration': " in faint.notes[1]
    for samples, scale in ((counts, 2**-15), (make_tone("rotor") / 1000, {"vibration": 1000})):
        scaled = Diagnoser(diagnoser.bundle.path, diagnoser.backend, scale=scale)
        for result in (scaled.predict(vibration=samples), scaled.predict(vibration=samples.tolist())):
            assert (result.label, result.notes) == ("rotor", ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "no guarded fp16 file .* `precision='int8'` or `precision='fp32'`"),
        ({"backend": "tpu"}, "no backend"),
        ({"threads": 0}, "1 or more"),
        ({"scale": 0}, "other than zero"),
        ({"scale": {"sound": 2}}, "no sensor"),
    ],
)
def test_invalid_settings_are_rejected(diagnoser, options, message):
    with pytest.raises(InputError, match=message):
        Diagnoser(diagnoser.bundle.path, **options)


def test_flat_channel_makes_sensor_dead_unless_flat_in_calibration(tmp_path):
    triaxial = CalibratedSensor("vibration", (), ((0.05, 0.1), (0.05, 0.1), (0.0, 0.0)))
    diagnoser = Diagnoser(write_tiny_bundle(tmp_path / "edge", sensors=[triaxial, ACOUSTIC]).path)
    axes, acoustic = (
        np.stack([make_tone("rotor"), make_tone("rotor"), np.zeros(WINDOW)]),
        make_sensor_tones("rotor")["acoustic"],
    )
    assert diagnoser.predict(vibration=axes, acoustic=acoustic).mode == "vibration+acoustic"
    axes[1] = 0.3
    assert diagnoser.predict(vibration=axes, acoustic=acoustic).mode == "acoustic"
    with pytest.raises(InputError, match=rf"\(3, {WINDOW}\)"):
        diagnoser.predict(vibration=axes[0])


def test_missing_mode_gives_no_diagnosis_and_stored_reason(tmp_path):
    diagnoser = Diagnoser(write_tiny_bundle(tmp_path / "edge", left_out=["acoustic"]).path)
    for vibration in (None, np.zeros(WINDOW)):
        result = diagnoser.predict(vibration=vibration, acoustic=make_sensor_tones("rotor")["acoustic"])
        assert result.label is None
        assert "no acoustic mode: its accuracy stayed at 41%" in result.reason


def test_clipping_flag_is_unaffected_by_later_calls(diagnoser):
    noisy = make_tone("rotor") + RNG.normal(0, 0.02, WINDOW)
    clipped = diagnoser.predict(vibration=np.minimum(noisy, 0.09), acoustic=make_sensor_tones("rotor")["acoustic"])
    unclipped = diagnoser.predict(vibration=noisy, acoustic=np.round(make_sensor_tones("rotor")["acoustic"], 3))
    assert (clipped.clipped, unclipped.clipped) == (("vibration",), ())


def test_concurrent_predict_calls_do_not_overwrite_results(diagnoser):
    inputs = [make_sensor_tones(label) for label in CLASSES] + [
        make_sensor_tones("rotor") | {"acoustic": np.zeros(WINDOW)}
    ]
    expected = [diagnoser.predict(**sensors).probabilities for sensors in inputs]
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda sensors: [diagnoser.predict(**sensors) for _ in range(500)], inputs))
    for results, probabilities in zip(batches, expected, strict=True):
        assert {result.label for result in results} == {CLASSES[probabilities.argmax()]}
        np.testing.assert_allclose([result.probabilities for result in results], [probabilities] * 500, rtol=1e-4)


@pytest.mark.parametrize("model", [make_tone_model(1, gain=-10), b"not for this engine"])
def test_precision_is_skipped_if_probe_logits_differ(tmp_path, model):
    bundle = write_tiny_bundle(tmp_path / "edge", lambda _, files: files.update({"vibration.int8.onnx": model}))
    with pytest.warns(UserWarning, match=r"vibration\.int8\.onnx is not used"):
        diagnoser = Diagnoser(bundle.path, "onnxruntime")
    assert [student.file.precision for student in diagnoser.students.values()] == ["int8", "fp32", "int8"]
    assert diagnoser.predict(vibration=make_tone("rotor")).label == "rotor"


def test_fp32_is_rejected_if_probe_logits_differ(tmp_path):
    def corrupt_fp32_file(manifest, files):
        mode = manifest.modes["vibration"]
        manifest.modes["vibration"] = replace(mode, files=mode.files[1:])
        files["vibration.fp32.onnx"] = make_tone_model(1, gain=-10)

    with pytest.raises(InputError, match=r"vibration\.fp32\.onnx cannot be used"):
        Diagnoser(write_tiny_bundle(tmp_path / "edge", corrupt_fp32_file).path)


def test_predict_does_not_import_heavy_modules(diagnoser):
    script = "import sys, edgediag; edgediag.Diagnoser(*sys.argv[1:]).predict(); print(*sys.modules)"
    command = [sys.executable, "-c", script, diagnoser.bundle.path, diagnoser.backend]
    heavy_modules = {"torch", "onnx", "scipy", "rich", "typer", "soundfile", "soxr", "psutil", "edgediag.compiler"}
    imported = {*heavy_modules, "onnxruntime"} & set(subprocess.check_output(command, text=True).split())
    assert imported == {diagnoser.backend} - {"native"}


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
@pytest.mark.parametrize("gain", [np.nan, [10, np.nan, 10], [10, 10, np.inf]])
def test_non_finite_logits_give_no_label(backend, gain, tmp_path, monkeypatch):
    broken = BACKENDS[backend].create_loader(1)(make_tone_model(1, gain=np.array(gain)))
    monkeypatch.setattr("edgediag.runtime.models.load_verified_model", lambda _, __, files, ___: (files[0], broken))
    diagnoser = Diagnoser(write_tiny_bundle(tmp_path / "one", sensors=[ACOUSTIC]).path, backend)
    samples = make_sensor_tones("healthy")["acoustic"]
    for result in (diagnoser.predict(acoustic=samples), diagnoser.diagnose(acoustic=samples)):
        assert (result.status, result.label, result.guess) == ("no signal", None, None)
        assert "not finite" in result.notes[0]


@pytest.mark.parametrize(
    ("normalize", "is_reported"),
    [("zscore", False), ("fft+zscore", False), ("global:mean=0,std=1", True), ("fft", True), ("logmel", True)],
)
def test_g_instead_of_si_units_is_reported_only_for_gain_dependent_models(normalize, is_reported, tmp_path, recwarn):
    bundle = write_tiny_bundle(
        tmp_path / "edge", lambda manifest, _: force_setattr(manifest, "normalization", normalize)
    )
    result = Diagnoser(bundle.path).predict(vibration=make_tone("rotor") / 9.81)
    assert any("other units" in note for note in result.notes) == is_reported
