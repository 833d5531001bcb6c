"""The exported C's verdict against the reference in `runtime/verdict.py`, on seeded random windows."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.firmware.model import load_firmware
from edgediag.runtime.health import compute_level_limits
from edgediag.runtime.novelty import compute_softmax
from edgediag.runtime.verdict import compute_verdict
from edgediag.spec.clipping import is_clipped
from edgediag.spec.model import LOGITS
from edgediag.spec.sensors import compute_healthy_limits
from tests.agreement import compute_outputs
from tests.firmware.models import STATUSES, ExportedLibrary, build_firmware, convert_for_microcontroller, load_reference
from tests.tiny_bundle import CLASSES, WINDOW, add_healthy_levels, make_tone, write_tiny_bundle

WINDOW_COUNT = 400
TOLERANCES = {"fp32": 1e-3, "int16": 0.02}


@pytest.fixture(params=["fp32", "int16"])
def precision(request):
    return request.param


def convert_with_healthy_levels(manifest, files):
    convert_for_microcontroller(manifest, files)
    add_healthy_levels(manifest, files)


@pytest.fixture(params=["three_modes", "three_channels_without_novelty"])
def firmware_and_backends(request, precision, tmp_path):
    if request.param == "three_channels_without_novelty":
        firmware, backend = build_firmware(0, precision), load_reference(0)[1]
        (mode,) = firmware.modes
        sensors = [structs.replace(sensor, healthy_levels=sensor.levels) for sensor in mode.sensors]
        healthy = firmware.classes[np.argmax(mode.probe_logits[0])]  # a class that this random model does guess
        return replace(firmware, modes=[replace(mode, sensors=sensors)], healthy=healthy), [backend]
    bundle = write_tiny_bundle(tmp_path / "bundle", convert_with_healthy_levels, familiar_radius=0.2)
    firmware = load_firmware(bundle, precision=precision)
    paths = (bundle.manifest.modes[mode.name].files[0].path for mode in firmware.modes)
    return firmware, [OnnxRuntimeBackend(bundle.read(path)) for path in paths]


def draw_channel(rng, label, levels, length):
    """Return a noisy tone of class `label`: usually at the calibrated `levels`, or else at any level, or constant."""
    level = rng.uniform(*levels) * (10 ** rng.uniform(-4, 4) if rng.random() < 0.3 else 1)
    samples = make_tone(label, length, level) + level * (
        rng.normal(0, 10 ** rng.uniform(-2, 0.3), length) + rng.normal()
    )
    return np.full(length, rng.choice([0, level])) if rng.random() < 0.05 else samples


def draw_window(rng, firmware, as_int16):
    """Return the arguments of `ExportedLibrary.predict`, and the same window in floats. Some sensors are absent."""
    label, window, float_window, scales = rng.choice(CLASSES), {}, {}, []
    for sensor in firmware.sensors:
        samples = np.float32([draw_channel(rng, label, levels, firmware.window) for levels in sensor.levels])
        scales.append(np.float32(np.maximum(np.abs(samples).max(axis=1), 1e-20) / rng.choice([32767, -32767, 2047])))
        if rng.random() < 0.1:
            continue
        window[sensor.name] = float_window[sensor.name] = samples
        if as_int16:
            window[sensor.name] = np.rint(samples / scales[-1][:, None]).astype(np.int16)
            float_window[sensor.name] = window[sensor.name] * scales[-1][:, None]
        elif rng.random() < 0.15:  # 9e11 is just below the limit for samples
            samples.flat[rng.integers(samples.size)] = rng.choice([np.nan, np.inf, -np.inf, 2e12, -1e30, 9e11])
    return (window, np.concatenate(scales) if as_int16 else None), float_window


def compute_expected(firmware, backends, window):
    """Return the index of the first mode without a dead sensor, its reference verdict and its logits, or None."""
    for index, (mode, backend) in enumerate(zip(firmware.modes, backends, strict=True)):
        if all(sensor.name in window for sensor in mode.sensors):
            mode_window = {sensor.name: window[sensor.name] for sensor in mode.sensors}
            model_outputs = compute_outputs(backend, [np.concatenate(list(mode_window.values()))])
            limits = {sensor.name: compute_level_limits(sensor, ignores_gain=True) for sensor in mode.sensors}
            healthy_limits = compute_healthy_limits(mode.sensors, firmware.classes, firmware.healthy)
            verdict = compute_verdict(mode_window, model_outputs, limits, mode.novelty, healthy_limits)
            if not verdict.dead:
                return index, verdict, model_outputs[LOGITS][0]
    return None


@pytest.mark.parametrize("as_int16", [False, True], ids=["float_samples", "int16_samples"])
def test_verdict_matches_reference(as_int16, precision, firmware_and_backends):
    firmware, backends = firmware_and_backends
    library, rng, tolerance = ExportedLibrary(firmware), np.random.default_rng(0), TOLERANCES[precision]
    outcomes, other_units_count = Counter(), 0
    for _ in range(WINDOW_COUNT):
        arguments, window = draw_window(rng, firmware, as_int16)
        result, mode_index = library.predict(*arguments)
        status, expected = STATUSES[result.status], compute_expected(firmware, backends, window)
        if expected is None:
            assert (status, mode_index, result.label, result.guess, result.confidence) == ("no signal", -1, -1, -1, 0)
            assert np.isnan(result.novelty)
            outcomes[status, mode_index] += 1
            continue
        expected_mode_index, verdict, logits = expected
        assert mode_index == expected_mode_index
        flagged_sensors = [
            sensor.name for index, sensor in enumerate(firmware.sensors) if result.other_units >> index & 1
        ]
        assert flagged_sensors == [finding.sensor for finding in verdict.findings]
        other_units_count += bool(flagged_sensors)
        assert logits[result.guess] == pytest.approx(logits[verdict.guess], abs=tolerance)
        if result.guess != verdict.guess:  # a tie, within the tolerance
            continue
        expected_novelty = np.nan if verdict.novelty is None else verdict.novelty
        assert result.novelty == pytest.approx(expected_novelty, rel=tolerance, abs=tolerance, nan_ok=True)
        if abs(expected_novelty - 1) <= tolerance:  # either status is correct
            continue
        if expected_novelty > 1:
            assert (status, result.label, result.confidence) == ("unfamiliar", -1, 0)
        else:
            assert (status, result.label) == ("diagnosed", verdict.guess)
            assert result.confidence == pytest.approx(compute_softmax(logits[None])[0, verdict.guess], abs=tolerance)
        outcomes[status, mode_index] += 1

    statuses, modes = STATUSES[:2], range(len(firmware.modes))
    assert set(outcomes) == {("no signal", -1), *((status, index) for status in statuses for index in modes)}
    assert outcomes.total() > 0.95 * WINDOW_COUNT
    assert other_units_count > 0


@pytest.fixture(scope="module")
def unnormalized_library(tmp_path_factory):
    bundle = write_tiny_bundle(
        tmp_path_factory.mktemp("firmware") / "bundle",
        lambda manifest, _: structs.force_setattr(manifest, "normalization", "none"),
    )
    return ExportedLibrary(load_firmware(bundle, "vibration"))


@pytest.mark.parametrize(("level", "expected"), [(0.29, 0), (0.31, 1)])
def test_model_that_depends_on_the_gain_has_tighter_limits_for_other_units(unnormalized_library, level, expected):
    result, _ = unnormalized_library.predict({"vibration": make_tone("bearing", level=level)})
    assert result.other_units == expected


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_clipping_matches_reference(unnormalized_library, dtype):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(WINDOW_COUNT):
        signal = make_tone("healthy", level=1) + rng.normal(0, rng.choice([0, 0.1, 1]), WINDOW)
        signal = signal.clip(-rng.uniform(0.5, 4), rng.uniform(0.5, 4))
        channel = np.rint(signal * rng.choice([0, 2, 30, 8000])).astype(dtype)
        expected = is_clipped(np.float32(channel[None]))
        assert unnormalized_library.is_clipped(channel) == expected
        outcomes.add(expected)
    assert outcomes == {False, True}
