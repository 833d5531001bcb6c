"""One mode's student, loaded into a backend."""

import copy
import math
from collections.abc import Mapping

import numpy as np

from edgediag.backends.base import Backend
from edgediag.backends.records import CLIPPED
from edgediag.backends.window_runner import AuxiliaryValues, RunnerConfig
from edgediag.runtime.auxiliary import parse_auxiliary, require_auxiliary, select_declared_auxiliary
from edgediag.runtime.diagnosis import RecordLayout
from edgediag.runtime.health import MAX_SAMPLE_MAGNITUDE, LevelLimits
from edgediag.runtime.models import get_mode_sensors
from edgediag.spec.errors import InputError
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, SAMPLES, Samples
from edgediag.spec.sensors import compute_healthy_limits
from edgediag.storage.bundle import Bundle
from edgediag.storage.manifest import StudentFile
from edgediag.storage.novelty import NoveltyModel


class Student:
    """The model of `mode` with its checks. `limits` and `scales` are per sensor, and `auxiliary` is per input."""

    def __init__(
        self,
        bundle: Bundle,
        mode: str,
        file: StudentFile,
        backend: Backend,
        limits: Mapping[str, list[LevelLimits | None]],
        scales: Mapping[str, float],
        auxiliary: AuxiliaryValues,
    ) -> None:
        spec, mode_entry = bundle.manifest.spec, bundle.manifest.modes[mode]
        self.mode, self.file, self.backend = mode, file, backend
        self.auxiliary, self._auxiliary_inputs = auxiliary, spec.auxiliary_inputs
        self.sensors = spec.get_channel_slices([name for name in spec.channels if name in mode_entry.sensors])
        novelty_path = mode_entry.novelty_path
        self.novelty = NoveltyModel.from_bytes(bundle.read(novelty_path)) if novelty_path else None
        channels = [(scales[name], limit) for name in self.sensors for limit in limits[name]]
        if not self._has_expected_shapes(len(channels), spec.window, len(spec.classes)):
            raise InputError(f"{bundle.path / file.path} does not fit the bundle's manifest. Compress again.")

        self.columns = backend.record_columns
        self.layout = RecordLayout(self.columns[LOGITS], self.columns[CLIPPED], self.sensors)
        self.scale_factors = np.array([factor for factor, _ in channels], np.float32)
        bounds = [
            (1 / limit.loud, 1 / limit.quiet) if limit else (1 / MAX_SAMPLE_MAGNITUDE, math.inf)
            for _, limit in channels
        ]
        self._bounds = np.array(bounds, np.float32)  # bounds on 1 / level
        sensors = get_mode_sensors(bundle.manifest, mode)
        self.healthy_limits = compute_healthy_limits(sensors, spec.classes, bundle.manifest.healthy)
        config = RunnerConfig(
            self.sensors, self.scale_factors, self._bounds, self.novelty, spec.ignores_offset, self.healthy_limits
        )
        self.runner = backend.create_runner(config)

    def run(
        self, signals: Mapping[str, Samples], hop: int, count: int, recording_auxiliary: AuxiliaryValues | None = None
    ) -> Samples:
        """Return the records of the first `count` windows of `signals`, which is (channels, length) per sensor.

        `recording_auxiliary` is a `Recording.auxiliary`, whose values override those of `self.auxiliary`.
        """
        auxiliary = self.auxiliary
        if inputs := self._auxiliary_inputs:
            overrides = select_declared_auxiliary(inputs, recording_auxiliary or {})
            auxiliary = {**auxiliary, **parse_auxiliary(inputs, overrides)}
            require_auxiliary(inputs, auxiliary)
        return self.runner.run([signals[name] for name in self.sensors], hop, count, auxiliary)

    def with_auxiliary(self, auxiliary: AuxiliaryValues) -> "Student":
        """Return a copy that shares the model, and reads `auxiliary` on each run."""
        student = copy.copy(self)
        student.auxiliary = auxiliary
        return student

    def check_levels(self, records: Samples) -> dict[str, list[bool]]:
        """Return, per sensor and record, whether the levels of all its channels are certainly normal."""
        inverse_levels = records[:, self.columns[INVERSE_LEVELS]]
        is_normal = (inverse_levels > self._bounds[:, 0]) & (inverse_levels < self._bounds[:, 1])
        return {name: np.asarray(is_normal[:, rows].all(axis=1)).tolist() for name, rows in self.sensors.items()}

    def _has_expected_shapes(self, channel_count: int, window: int, class_count: int) -> bool:
        """Return whether the model matches the manifest and the novelty model. Compiled code does not check that."""
        expected: dict[str, tuple[int, ...]] = {
            SAMPLES: (1, channel_count, window),
            LOGITS: (1, class_count),
            INVERSE_LEVELS: (1, channel_count, 1),
        }
        if novelty := self.novelty:
            expected[FEATURES] = 1, novelty.means.shape[1]
            if len(novelty.classes) != len(novelty.means) or set(novelty.classes.tolist()) != set(range(class_count)):
                return False
        return all(self.backend.shapes.get(name) == shape for name, shape in expected.items())
