"""Diagnosis of windows, recordings and streams with a bundle. Nothing here needs torch."""

import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgediag.backends.registry import resolve_backend_name
from edgediag.runtime.auxiliary import get_default_auxiliary, parse_auxiliary, require_auxiliary, split_auxiliary
from edgediag.runtime.diagnosis import Diagnosis
from edgediag.runtime.health import compute_level_limits
from edgediag.runtime.models import open_models
from edgediag.runtime.modes import Block, Modes
from edgediag.runtime.results import DiagnosisBuilder, create_predict
from edgediag.runtime.samples import check_sensor_name, parse_samples
from edgediag.runtime.student import Student
from edgediag.spec.errors import InputError, format_setting
from edgediag.storage.bundle import open_bundle

if TYPE_CHECKING:  # imported on first use, so that they do not delay the first `predict`
    from edgediag.runtime.stream import Stream
    from edgediag.runtime.summary import Summary


class UnitsWarning(UserWarning):
    """A sensor's levels suggest other units than the calibration set's. Issued once per sensor and Diagnoser."""


class NoveltyWarning(UserWarning):
    """The bundle has no novelty model, so it cannot detect unfamiliar input. Issued on opening it."""


class Diagnoser:
    """Runs a bundle. One Diagnoser may be called from several threads.

    Args:
        path: The bundle's folder.
        backend: "native", "onnxruntime", "cuda" or "tensorrt"; or "cpu", the faster of the first two that can run it.
            The attribute `backend` names the one in use, and `backend_reason` says why.
        threads: CPU threads per inference, for ONNX Runtime.
        scale: The factor that turns your samples into the calibration set's units: one number, or one per sensor.
        precision: "fp32", "fp16" or "int8". By default, each mode runs the file that suits the backend best.
        novelty: With False, every window is labelled with its guess, however unlike the calibration set it is.
        auxiliary: The values of the bundle's auxiliary inputs, by name. They override the bundle's defaults, and the
            keyword `auxiliary` of `predict`, `diagnose` and `stream` overrides them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        backend: str = "cpu",
        threads: int = 1,
        *,
        scale: float | Mapping[str, float] = 1.0,
        precision: str | None = None,
        novelty: bool = True,
        auxiliary: Mapping[str, Any] | None = None,
    ) -> None:
        choices = resolve_backend_name(backend)
        if threads < 1:
            raise InputError(f"{format_setting('threads')} must be 1 or more, got {threads}.")
        self.bundle = bundle = open_bundle(path)
        self.manifest = manifest = bundle.manifest
        self.classes = manifest.classes
        self.window = manifest.window
        self.sample_rate = manifest.sample_rate
        self.channels = {sys.intern(name): count for name, count in manifest.spec.channels.items()}
        self.scales = self._parse_scales(scale)
        inputs = manifest.auxiliary_inputs
        constants = get_default_auxiliary(inputs) | parse_auxiliary(inputs, auxiliary)
        kind, self.backend_reason, models = open_models(bundle, choices, threads, precision)
        self.backend = kind.name
        limits = {sensor.name: compute_level_limits(sensor, manifest.spec.ignores_gain) for sensor in manifest.sensors}
        self.students = {
            mode: Student(bundle, mode, *model, limits, self.scales, constants) for mode, model in models.items()
        }
        self.modes = Modes(manifest, self.students, limits, self.scales, 1.0 if novelty else math.inf)
        if novelty and not all(student.novelty for student in self.students.values()):
            warnings.warn(
                f"{path} cannot tell unfamiliar input, except by its level. Compress again to add that.",
                NoveltyWarning,
                stacklevel=2,
            )
        self._warned_sensors: set[str] = set()
        self._predict, self._predict_frame_count = create_predict(self.modes, self._predict_fallback)
        if type(self).predict is Diagnoser.predict:
            vars(self)["predict"] = self._predict  # calling through the method would add a tenth to the latency

    def predict(self, /, **sensors: Any) -> Diagnosis:
        """Diagnose one window of raw samples, (window,) or (channels, window) per sensor that is present."""
        return self._predict(**sensors)

    def stream(
        self, *, rate: float | None = None, hop: int | None = None, auxiliary: Mapping[str, Any] | None = None
    ) -> "Stream":
        """Start a stream of chunks of any length. By default, `rate` is the bundle's and `hop` is one window."""
        from edgediag.runtime.stream import Stream

        return Stream(self.modes, rate, hop, auxiliary)

    def diagnose(self, /, *, rate: float | None = None, hop: int | None = None, **sensors: Any) -> "Summary":
        """Diagnose a whole recording, (length,) or (channels, length) per sensor."""
        return self.stream(rate=rate, hop=hop).summarize([sensors])

    def require_mode(self, sensors: Sequence[str]) -> None:
        """Raise InputError if the bundle has no mode that can run on `sensors`."""
        student, reason = self.modes.choose_student(tuple(sensors))
        if student is None:
            raise InputError(f"{reason} Use the sensors of one of its modes: {', '.join(self.manifest.modes)}.")

    def _predict_fallback(self, /, **arguments: Any) -> Diagnosis:
        """The slow path of `predict`, which validates the arguments and measures the levels exactly."""
        channels, modes = self.channels, self.modes
        sensors, overrides = split_auxiliary(arguments, channels)
        windows = {
            name: parse_samples(channels, name, values, self.window)
            for name, values in sensors.items()
            if values is not None or name not in channels
        }
        ordered_windows = {name: windows[name] for name in channels if name in windows}
        if overrides is None:
            are_floats = all(type(values) is np.ndarray and values.dtype.char in "fd" for values in arguments.values())
            if not are_floats or list(windows) != list(ordered_windows):
                return self._predict(**ordered_windows)  # the fast path can read the converted arguments
        else:
            overrides = parse_auxiliary(self.manifest.auxiliary_inputs, overrides)
            modes = modes.with_auxiliary({**modes.auxiliary, **overrides})
        require_auxiliary(self.manifest.auxiliary_inputs, modes.auxiliary)
        findings = modes.check_sensors(ordered_windows)
        for finding in findings:
            if not finding.dead and finding.sensor not in self._warned_sensors:
                self._warned_sensors.add(finding.sensor)
                warnings.warn(finding.message, UnitsWarning, stacklevel=2 + self._predict_frame_count)
        (block,) = modes.split_by_mode(Block(None, None, 1, ordered_windows, 0, self.window), [findings])
        (diagnosis,) = DiagnosisBuilder(modes).build(block)
        diagnosis.start = None
        return diagnosis

    def _parse_scales(self, scale: float | Mapping[str, float]) -> dict[str, float]:
        factors = scale if isinstance(scale, Mapping) else dict.fromkeys(self.channels, scale)
        for name, factor in factors.items():
            if not 1e-30 < abs(factor) < 1e30:
                raise InputError(f"The scale of {name} is {factor}. Give a finite number other than zero.")
            check_sensor_name(self.channels, name)
        return {name: float(factors.get(name, 1.0)) for name in self.channels}
