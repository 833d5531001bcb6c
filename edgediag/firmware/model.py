"""The input of the C export: the compiled models of a bundle's modes, in one precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edgediag.compiler.c.machine import SCALAR
from edgediag.compiler.c.network import CAPABILITIES, Network, render_network
from edgediag.compiler.int16 import to_int16
from edgediag.compiler.plan import Plan, plan_model
from edgediag.runtime.models import get_mode_sensors
from edgediag.spec.errors import InputError, UnsupportedError, format_setting
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.model import FEATURES, LOGITS, SAMPLES, AuxiliaryInput
from edgediag.spec.sensors import CalibratedSensor
from edgediag.storage.bundle import Bundle
from edgediag.storage.novelty import NoveltyModel

PRECISIONS = "fp32", "int16"


def plan_for_c(model: bytes, precision: str) -> Plan:
    """Return the plan of the FP32 ONNX file `model` in `precision`. Raise UnsupportedError if C cannot express it."""
    try:
        plan = plan_model(model, CAPABILITIES)
    except UnsupportedError as error:
        cause = str(error).partition(" Use ")[0]
        raise UnsupportedError(f"This student cannot be written as C. {cause} Compress for a cortex target.") from error
    return to_int16(plan) if precision == "int16" else plan


@dataclass(frozen=True)
class ModeModel:
    """One mode's network, with its novelty model and the expected logits of its probe windows."""

    sensors: Sequence[CalibratedSensor]
    plan: Plan
    novelty: NoveltyModel | None
    probe_logits: Sequence[Sequence[float]]

    @property
    def name(self) -> str:
        return format_mode_name(sensor.name for sensor in self.sensors)

    @property
    def channel_count(self) -> int:
        return self.plan.shapes[SAMPLES][1]

    @property
    def gaussian_count(self) -> int:
        return len(self.novelty.classes) if self.novelty else 0

    @cached_property
    def network(self) -> Network:
        return render_network(self.plan, SCALAR, int16_samples=True)


@dataclass(frozen=True)
class Firmware:
    classes: Sequence[str]
    modes: Sequence[ModeModel]  # in descending order of sensor count
    precision: str
    sample_rate: float | None = None
    auxiliary_inputs: Sequence[AuxiliaryInput] = ()  # includes every input that a mode's plan reads
    healthy: str | None = None  # the class that is subject to the sensors' `healthy_levels`
    ignores_gain: bool = True  # as `ModelSpec.ignores_gain`; it selects the limits for other units

    @property
    def window(self) -> int:
        return self.modes[0].plan.shapes[SAMPLES][2]

    @property
    def sensors(self) -> list[CalibratedSensor]:
        return list({sensor.name: sensor for mode in self.modes for sensor in mode.sensors}.values())

    @property
    def scratch_bytes(self) -> int:
        return 4 * max(mode.network.scratch_floats for mode in self.modes)


def load_firmware(bundle: Bundle, mode: str | None = None, precision: str | None = None) -> Firmware:
    """Return the firmware of `bundle` for `mode`, or for every mode if that is None.

    `precision` defaults to int16 if that passed the guards in each selected mode, and to fp32 otherwise.
    """
    manifest = bundle.manifest
    modes = [bundle.resolve_mode(mode)] if mode else sorted(manifest.modes, key=lambda name: -name.count("+"))
    files = {name: {file.precision: file for file in manifest.modes[name].files} for name in modes}
    modes_without_int16 = [name for name in modes if "int16" not in files[name]]
    precision = precision or ("fp32" if modes_without_int16 else "int16")
    if precision not in PRECISIONS:
        raise InputError(f"C has no precision called {precision!r}. Choose fp32, or int16 for the integer form.")
    if precision == "int16" and modes_without_int16:
        remedy = (
            f", or compress with {format_setting('target', 'cortex-m4')}, which checks that form against the guards"
        )
        has_no_remedy = manifest.is_baseline or manifest.target.core
        raise InputError(
            f"The bundle has no guarded int16 form of {', '.join(modes_without_int16)}. "
            f"Use {format_setting('precision', 'fp32')}{'' if has_no_remedy else remedy}."
        )
    models, auxiliary_shapes = [], {spec.name: (1, spec.size) for spec in manifest.auxiliary_inputs}
    for name in modes:
        file, novelty_path = files[name]["int16" if precision == "int16" else "fp32"], manifest.modes[name].novelty_path
        novelty = NoveltyModel.from_bytes(bundle.read(novelty_path)) if novelty_path else None
        plan, sensors = plan_for_c(bundle.read(file.path), precision), get_mode_sensors(manifest, name)
        models.append(ModeModel(sensors, plan, novelty, file.probe_logits))
        expected_shapes = {
            SAMPLES: (1, sum(len(sensor.levels) for sensor in sensors), manifest.window),
            LOGITS: (1, len(manifest.classes)),
        } | ({FEATURES: (1, novelty.means.shape[1])} if novelty else {})
        expected_shapes |= {input_name: auxiliary_shapes.get(input_name, ()) for input_name in plan.auxiliary_inputs}
        if any(plan.shapes.get(tensor_name) != shape for tensor_name, shape in expected_shapes.items()):
            raise InputError(f"{bundle.path / file.path} does not fit the bundle's manifest. Compress again.")
    return Firmware(
        manifest.classes,
        models,
        precision,
        manifest.sample_rate,
        manifest.auxiliary_inputs,
        manifest.healthy,
        manifest.spec.ignores_gain,
    )
