"""The exported C of a bundle with auxiliary inputs, on the host, against ONNX Runtime."""

import dataclasses
import subprocess

import numpy as np
import pytest
from msgspec.structs import force_setattr, replace

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.firmware.header import render_readme
from edgediag.firmware.host import HostBuild
from edgediag.firmware.model import load_firmware
from edgediag.firmware.runs import render_c_files
from edgediag.spec.errors import InputError
from edgediag.spec.model import LOGITS, AuxiliaryInput
from edgediag.storage.probes import make_probe_windows
from tests.firmware.models import (
    STATUSES,
    WARNING_FLAGS,
    ExportedLibrary,
    convert_for_microcontroller,
    needs,
    set_bundle_epsilon,
)
from tests.students import make_auxiliary_input_model
from tests.tiny_bundle import CLASSES, WINDOW, write_tiny_bundle

# Their order differs from the plan's, which is sorted.
INPUTS = AuxiliaryInput("speed", 1, (2.5,)), AuxiliaryInput("gains", 6), AuxiliaryInput("orders", 3, (3.5, -5.5, 0.25))
PROBE_VALUES = {"speed": np.float32([2.5]), "gains": np.ones(6, np.float32), "orders": np.float32([3.5, -5.5, 0.25])}
SCALES = np.float32([2e-5, 4e-6])


def write_bundle_with_inputs(path, inputs=INPUTS):
    """Write a tiny bundle in which every mode but `acoustic` reads the auxiliary inputs."""

    def add_auxiliary_inputs(manifest, files):
        force_setattr(manifest, "auxiliary_inputs", inputs)
        for name in ("vibration+acoustic", "vibration"):
            mode = manifest.modes[name]
            model = set_bundle_epsilon(make_auxiliary_input_model(len(mode.sensors), WINDOW, len(CLASSES)))
            probes = make_probe_windows(manifest.sensors[: len(mode.sensors)], WINDOW)
            logits = tuple(map(tuple, OnnxRuntimeBackend(model).compute_logits(probes, PROBE_VALUES).tolist()))
            files |= {file.path: model for file in mode.files}
            student_files = tuple(replace(file, probe_logits=logits) for file in mode.files)
            manifest.modes[name] = replace(mode, files=student_files, novelty_path=None)
            del files[mode.novelty_path]
        convert_for_microcontroller(manifest, files)

    return write_tiny_bundle(path, add_auxiliary_inputs)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle_with_inputs(tmp_path_factory.mktemp("auxiliary") / "bundle")


@pytest.fixture(scope="module", params=["fp32", "int16"])
def firmware(request, bundle):
    return load_firmware(bundle, precision=request.param)


@pytest.fixture(scope="module")
def library(firmware):
    return ExportedLibrary(firmware)


def make_int16_window(rng):
    return dict(zip(("vibration", "acoustic"), rng.normal(0, 3500, (2, 1, WINDOW)).astype(np.int16), strict=True))


def to_float_window(int16_window):
    return {name: samples * scale for (name, samples), scale in zip(int16_window.items(), SCALES, strict=True)}


@pytest.mark.parametrize(
    ("dead_sensor", "expected_mode"),
    [(None, "vibration+acoustic"), ("acoustic", "vibration"), ("vibration", "acoustic")],
)
def test_logits_match_onnx_runtime(dead_sensor, expected_mode, bundle, firmware, library):
    backend = OnnxRuntimeBackend(bundle.read(bundle.manifest.modes[expected_mode].files[0].path))
    rng = np.random.default_rng(0)
    for _ in range(5):
        int16_window = make_int16_window(rng)
        if dead_sensor:
            int16_window[dead_sensor][:] = 0
        window = to_float_window(int16_window)
        values = {spec.name: rng.uniform(0.5, 3, spec.size).astype(np.float32) for spec in INPUTS}
        samples = np.concatenate([window[sensor] for sensor in expected_mode.split("+")])
        (expected_logits,) = backend.compute_logits(samples[None], values)
        for arguments in ((window, None), (int16_window, SCALES)):
            result, mode_index = library.predict(*arguments, np.concatenate(list(values.values())))
            mode = firmware.modes[mode_index]
            assert mode.name == expected_mode
            assert result.guess == expected_logits.argmax()
            logits = library.scratch[mode.network.outputs[LOGITS] :][: len(CLASSES)]
            tolerance = {"fp32": 1e-4, "int16": 5e-3}[firmware.precision] * max(1, np.abs(expected_logits).max())
            np.testing.assert_allclose(logits, expected_logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_value_gives_no_signal(value, library):
    int16_window = make_int16_window(np.random.default_rng(0))
    window = to_float_window(int16_window)
    for index in range(sum(spec.size for spec in INPUTS)):
        values = np.concatenate(list(PROBE_VALUES.values()))
        values[index] = value
        for arguments in ((window, None), (int16_window, SCALES), ({"acoustic": window["acoustic"]}, None)):
            result, mode_index = library.predict(*arguments, values)
            assert (STATUSES[result.status], result.label, result.guess, mode_index) == ("no signal", -1, -1, -1)


def test_self_test_uses_defaults_or_ones(library):
    assert library.run_self_test() == 0


def test_single_mode_functions_receive_auxiliary_values(firmware):
    build = HostBuild(firmware)
    for index, mode in enumerate(firmware.modes):
        probes, scales = make_probe_windows(mode.sensors, WINDOW), np.full(mode.channel_count, 1e-5, np.float32)
        for records in (build.run(index, probes), build.run(index, np.rint(probes / 1e-5), scales)):
            np.testing.assert_allclose(records["logits"], mode.probe_logits, rtol=0, atol=0.02)


@needs("gcc", "g++")
@pytest.mark.parametrize("compiler", [["gcc", "-std=gnu99"], ["g++", "-std=c++11", "-xc++"]], ids=["c", "c++"])
def test_fields_and_readme_example_compile_with_reserved_names(compiler, bundle, tmp_path):
    firmware = load_firmware(bundle, precision="fp32")
    extra_inputs = [AuxiliaryInput(name) for name in ("class", "float", "linux", "network", "probe_levels")]
    firmware = dataclasses.replace(firmware, auxiliary_inputs=[*INPUTS, *extra_inputs])
    for file_name, text in render_c_files(firmware, "pump").items():
        (tmp_path / file_name).write_text(text)
    readme_example = render_readme(firmware, "pump").split("```")[1].removeprefix("c")
    (tmp_path / "main.c").write_text(
        f"{readme_example}\nfloat sum_fields(pump_auxiliary_inputs values) {{\n"
        "    return values.speed + values.gains[5] + values.class_ + values.float_ + values.network;\n}\n"
    )
    subprocess.run([*compiler, *WARNING_FLAGS, "-fsyntax-only", "main.c", "pump.c"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("inputs", [INPUTS[1:], (AuxiliaryInput("speed", 2), *INPUTS[1:])], ids=["missing", "size"])
def test_export_rejects_input_that_manifest_does_not_declare(inputs, tmp_path):
    with pytest.raises(InputError, match="does not fit the bundle's manifest"):
        load_firmware(write_bundle_with_inputs(tmp_path / "bundle", inputs))


def test_bundle_without_inputs_has_no_auxiliary_code(tmp_path):
    for text in render_c_files(load_firmware(write_tiny_bundle(tmp_path / "bundle"))).values():
        assert "auxiliary" not in text
