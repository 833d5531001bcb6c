"""The compiler's test models as firmware, and the tools that build it."""

import ctypes
import dataclasses
import shutil
from functools import cache

import numpy as np
import onnx
import pytest
from msgspec.structs import force_setattr, replace

from edgediag.backends.native.library import load_library_from_bytes
from edgediag.backends.native.toolchain import build_library
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.evaluation.gaussians import fit_gaussians
from edgediag.firmware.arm import COMPILER, EMULATOR
from edgediag.firmware.model import Firmware, ModeModel, plan_for_c
from edgediag.firmware.runs import render_c_files
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES
from edgediag.spec.sensors import CalibratedSensor
from edgediag.spec.target import load_target
from edgediag.storage.probes import make_probe_windows
from tests import students
from tests.agreement import compute_outputs

STATUSES = "diagnosed", "unfamiliar", "no signal"  # indexed by the C's `status`
WARNING_FLAGS = "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} is not installed; see .ci/run")


needs_emulator = needs(COMPILER, EMULATOR)


def set_bundle_epsilon(model):
    """Return `model` with a bundle's epsilon in its first node, the z-score. ONNX's default inflates low levels."""
    proto = onnx.load_from_string(model)
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("epsilon", 1e-30))
    return proto.SerializeToString()


@cache
def load_reference(name):
    model = (
        set_bundle_epsilon(students.make_random_model(name)) if isinstance(name, int) else students.export_student(name)
    )
    return model, OnnxRuntimeBackend(model)


def make_noise_windows(name, count, seed=0):
    """Return `count` windows of noise with random spectral tilts and levels, in the input shape of the model `name`."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(count, *load_reference(name)[1].shapes[SAMPLES][1:]))
    colored = noise + rng.uniform(-0.9, 0.9, (count, 1, 1)) * np.roll(noise, 1, axis=2)
    return (0.5 + rng.uniform(1, 2, (count, 1, 1)) * colored).astype(np.float32)


@cache
def build_firmware(name, precision):
    model, backend = load_reference(name)
    (_, channel_count, window), class_count = backend.shapes[SAMPLES], backend.shapes[LOGITS][1]
    sensors, novelty = [CalibratedSensor("vibration", (), ((1.0, 3.0),) * channel_count)], None
    if FEATURES in backend.shapes:
        features = compute_outputs(backend, make_noise_windows(name, 40 * class_count, seed=1))[FEATURES]
        novelty = fit_gaussians(features, np.arange(len(features)) % class_count)
        median_score = np.median(novelty.score_windows(features, np.zeros(len(features), int)))
        novelty = dataclasses.replace(novelty, limits=np.full(class_count, median_score, np.float64))
    mode = ModeModel(
        sensors, plan_for_c(model, precision), novelty, backend.compute_logits(make_probe_windows(sensors, window))
    )
    return Firmware([f"class {index}" for index in range(class_count)], [mode], precision)


def quantize_windows(windows):
    """Return `windows` as full-range int16, and each channel's scale."""
    scales = np.abs(windows).max(axis=(0, 2)) / 32767
    return np.rint(windows / scales[:, None]).astype(np.int16), scales


def convert_for_microcontroller(manifest, _):
    """Give a tiny bundle a Cortex-M4 target, and an int16 form of each mode."""
    force_setattr(manifest, "target", load_target("cortex-m4").device)
    for name, mode in manifest.modes.items():
        fp32 = mode.files[1]
        manifest.modes[name] = replace(mode, files=(fp32, replace(fp32, precision="int16")))


class ModelResult(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("status", "label", "guess")),
        *((name, ctypes.c_float) for name in ("confidence", "novelty")),
        ("other_units", ctypes.c_uint),
    )


class ExportedLibrary:
    """Calls the public functions of the exported C, built for the host."""

    def __init__(self, firmware):
        header, source = render_c_files(firmware).values()
        self._library = load_library_from_bytes(
            build_library(source.replace('#include "model.h"', header), ["-ffp-contract=off"])
        )
        self._library.model_predict.restype = self._library.model_int16_predict.restype = ModelResult
        self._firmware, self.scratch = firmware, np.zeros(firmware.scratch_bytes // 4, np.float32)

    def predict(self, window, scales=None, auxiliary=None):
        """Return the result of `model_predict`, or with `scales` of `model_int16_predict`, and the index of its mode.

        `window` has the contiguous samples of each sensor that is present. `auxiliary` has the struct's floats.
        """
        addresses = [
            window[sensor.name].ctypes.data if sensor.name in window else None for sensor in self._firmware.sensors
        ]
        self.scratch[:] = np.nan
        pointers = [array.ctypes for array in (scales, auxiliary, self.scratch) if array is not None]
        function = self._library.model_predict if scales is None else self._library.model_int16_predict
        mode_index = ctypes.c_int()
        result = function((ctypes.c_void_p * len(addresses))(*addresses), *pointers, ctypes.byref(mode_index))
        return result, mode_index.value

    def is_clipped(self, channel):
        """Return the result of `model_is_clipped`, or of `model_int16_is_clipped` if `channel` is int16."""
        function = self._library.model_int16_is_clipped if channel.dtype == np.int16 else self._library.model_is_clipped
        return bool(function(channel.ctypes))

    def run_self_test(self):
        samples = np.empty(
            (max(mode.channel_count for mode in self._firmware.modes), self._firmware.window), np.float32
        )
        self.scratch[:] = np.nan
        return self._library.model_self_test(samples.ctypes, self.scratch.ctypes)
