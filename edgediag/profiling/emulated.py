"""`edgediag profile` for a microcontroller: the exported C's memory use, and its instruction counts in QEMU."""

import tempfile
from pathlib import Path

import numpy as np
from msgspec import Struct

from edgediag.firmware.arm import COMPILER, EMULATOR, ArmBuild, Footprint, require_tools
from edgediag.firmware.emulator import Emulator
from edgediag.firmware.model import load_firmware
from edgediag.profiling.budgets import BudgetCheck, check_budgets
from edgediag.spec.errors import DeviceError
from edgediag.spec.target import TargetDevice
from edgediag.storage.bundle import Bundle
from edgediag.storage.probes import make_probe_windows


class EmulatedMode(Struct, frozen=True):
    macs: int
    instructions: int  # per call with float samples; the maximum over the probe windows
    int16_instructions: int  # per call with int16 samples
    memory: Footprint
    budgets: list[BudgetCheck]


class EmulatedReport(Struct, frozen=True):
    target: str
    core: str
    precision: str
    modes: dict[str, EmulatedMode]

    @property
    def failed_budgets(self) -> list[str]:
        return [
            f"{check.name} in {name}" for name, mode in self.modes.items() for check in mode.budgets if not check.passed
        ]


def profile_emulated(bundle: Bundle, target: TargetDevice, precision: str | None) -> EmulatedReport:
    """Build `bundle` for the core of `target`, run it in QEMU, and return each mode's costs and budget checks."""
    assert target.core
    require_tools(COMPILER, EMULATOR)
    firmware, modes = load_firmware(bundle, precision=precision), {}
    with tempfile.TemporaryDirectory() as build_directory:
        build = ArmBuild(firmware, target.core, Path(build_directory))
        emulator = Emulator(build)
        if failed_count := emulator.count_failed_probes():
            raise DeviceError(
                f"On the emulated {target.core}, {failed_count} probe windows do not match their stored logits."
            )
        for index, mode in enumerate(firmware.modes):
            probes, memory = make_probe_windows(mode.sensors, firmware.window), build.measure_footprint(index)
            scales = np.maximum(np.abs(probes).max(axis=(0, 2)), 1e-20) / 32767
            runs = emulator.run(index, probes), emulator.run(index, np.rint(probes / scales[:, None]), scales)
            float_instructions, int16_instructions = (int(run["instructions"].max()) for run in runs)
            checks = check_budgets(target.budgets, {"flash_kib": memory.flash / 1024, "ram_kib": memory.ram / 1024})
            modes[mode.name] = EmulatedMode(
                bundle.manifest.modes[mode.name].size.macs, float_instructions, int16_instructions, memory, checks
            )
    return EmulatedReport(target.name, target.core, firmware.precision, modes)
