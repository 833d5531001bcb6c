"""`manifest.json`, and the contract that every ONNX file in a bundle keeps.

A file takes the raw samples of its mode's sensors, stacked in the manifest's order, as `samples`
(1, channels, window). It returns `logits` (1, classes) and `inverse_levels` (1, channels, 1): one over each
channel's standard deviation, which the z-score computes anyway and which tells a dead sensor from a live one.
A student's file also returns `features` (1, n), on which the mode's `NoveltyModel` scores a window.
"""

from typing import Literal

from msgspec import Struct

from edgediag.spec.model import AuxiliaryInput, ModelSpec, Sensor
from edgediag.spec.sensors import CalibratedSensor
from edgediag.spec.target import Precision, TargetDevice
from edgediag.storage.evidence import Evidence, Verdict

FORMAT_VERSION = 3
DETAILS = "details.json"


class StudentFile(Struct, frozen=True):
    path: str
    precision: Precision
    probe_logits: tuple[tuple[float, ...], ...]  # its logits for the windows of `storage/probes.py`
    evidence: Evidence


class Size(Struct, frozen=True):
    parameters: int
    macs: int


class Mode(Struct, frozen=True):
    sensors: tuple[str, ...]
    files: tuple[StudentFile, ...]  # in order of preference; one is FP32, and those after it run only on request
    size: Size
    # A baseline has None for the next four.
    graph_path: str | None  # the student for PyTorch
    teacher_path: str | None  # a device may omit this file
    teacher_size: Size | None
    teacher_accuracy: float | None  # on the guards' windows
    channels: dict[str, tuple[int, int]]  # per layer of the teacher: kept, and original
    novelty_path: str | None = None  # a `NoveltyModel`; without one, every window gets a label
    standard: bool = False  # whether the student has a built-in architecture instead of the pruned teacher's

    @property
    def default_files(self) -> tuple[StudentFile, ...]:
        """The files that may run without an explicit `precision`. The verdict covers these."""
        end = next((index + 1 for index, file in enumerate(self.files) if file.precision == "fp32"), None)
        return self.files[:end]


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION  # as stored; `Bundle.read` returns files in the current format
    classes: tuple[str, ...]
    rare: tuple[str, ...]
    healthy: str | None
    sensors: tuple[CalibratedSensor, ...]
    sample_rate: float | None
    window: int
    normalization: str
    auxiliary_inputs: tuple[AuxiliaryInput, ...] = ()
    modes: dict[str, Mode]  # named like `vibration+acoustic`; the mode with the most sensors comes first
    left_out: dict[str, str]  # modes that the bundle lacks, each with the reason
    verdict: Verdict
    held_out: Literal["validation", "calibration"]  # where the guards' windows came from
    target: TargetDevice = TargetDevice()
    recipe: str
    seed: int
    versions: dict[str, str]
    checksums: dict[str, str] = {}  # SHA-256 per file

    @property
    def is_baseline(self) -> bool:
        """Whether the bundle was made from healthy recordings alone, with no teacher."""
        return self.recipe == "baseline"

    @property
    def undiagnosable_modes(self) -> list[str]:
        """The modes in `left_out` for whose sensors the bundle has no smaller mode either."""
        built = [set(mode.sensors) for mode in self.modes.values()]
        return [name for name in self.left_out if not any(sensors <= set(name.split("+")) for sensors in built)]

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(
            classes=self.classes,
            sensors=tuple(Sensor(sensor.name, sensor.columns, len(sensor.levels)) for sensor in self.sensors),
            window=self.window,
            sample_rate=self.sample_rate,
            normalize=self.normalization,
            rare=self.rare,
            auxiliary_inputs=self.auxiliary_inputs,
        )
