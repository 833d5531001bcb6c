"""Builds the exported C with the Arm compiler, and measures its flash and RAM."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from edgediag.firmware.header import list_predict_functions
from edgediag.firmware.model import Firmware
from edgediag.firmware.runs import NAME, render_c_files
from edgediag.spec.errors import DeviceError, UnsupportedError

COMPILER, EMULATOR = "arm-none-eabi-gcc", "qemu-system-arm"
_PACKAGES = {COMPILER: "gcc-arm-none-eabi libnewlib-arm-none-eabi", EMULATOR: "qemu-system-arm"}
_FLAGS = "-mthumb", "-O2", "-ffunction-sections", "-fdata-sections"
_TOOL_TIMEOUT_SECONDS = 600


class Core(NamedTuple):
    flags: tuple[str, ...]  # GCC's options for this core
    board: str  # the QEMU machine that has this core
    systick_mhz: int
    ram_address: int  # the start of the board's largest RAM region


CORES = {
    "cortex-m3": Core(("-mcpu=cortex-m3", "-mfloat-abi=soft"), "mps2-an385", 25, 0x21000000),
    "cortex-m4": Core(("-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"), "mps2-an386", 25, 0x21000000),
    "cortex-m7": Core(("-mcpu=cortex-m7", "-mfloat-abi=hard", "-mfpu=fpv5-sp-d16"), "mps2-an500", 25, 0x60000000),
    "cortex-m55": Core(("-mcpu=cortex-m55", "-mfloat-abi=hard"), "mps3-an547", 32, 0x60000000),
}


class Footprint(Struct, frozen=True):
    """Memory use in bytes. The model has no static variables, so its RAM is the caller's buffers plus its stack."""

    flash: int
    samples: int  # one window of float32 samples
    scratch: int
    stack: int

    @property
    def ram(self) -> int:
        return self.samples + self.scratch + self.stack


def require_tools(*tools: str) -> None:
    """Raise UnsupportedError, with the install command, if any of `tools` is not on the PATH."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise UnsupportedError(
            f"This needs {' and '.join(missing)} on the PATH. On Debian or Ubuntu, run: "
            f"sudo apt install {' '.join(_PACKAGES[tool] for tool in missing)}"
        )


def run_tool(command: Sequence[str], directory: Path) -> str:
    """Run `command` in `directory` and return its stdout. Raise DeviceError if it fails or times out."""
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            timeout=_TOOL_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(f"{command[0]} failed: {error}") from error
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip()[:500] or f"status {process.returncode}"
        raise DeviceError(
            f"{command[0]} failed: {cause}\nThis needs GCC 10 or later with newlib, and QEMU 6 or later. "
            f"On Debian or Ubuntu, run: sudo apt install {' '.join(_PACKAGES.values())}"
        )
    return process.stdout.decode(errors="replace")


class ArmBuild:
    """Compiles `firmware` for `core` to `model.o` in `directory`, which the caller creates and deletes."""

    def __init__(self, firmware: Firmware, core: str, directory: Path) -> None:
        require_tools(COMPILER)
        self.firmware, self.core, self.directory = firmware, CORES[core], directory
        for name, text in render_c_files(firmware).items():
            (directory / name).write_text(text, "ascii")
        self.compile("-fcallgraph-info=su", "-c", f"{NAME}.c")

    def compile(self, *arguments: str) -> None:
        run_tool([COMPILER, *self.core.flags, *_FLAGS, *arguments], self.directory)

    def link(self, program: str, *arguments: str) -> None:
        self.compile("-nostartfiles", "-Wl,--gc-sections", *arguments, f"{NAME}.o", "-lm", "-o", program)

    def measure_footprint(self, mode_index: int | None = None) -> Footprint:
        """Return the footprint of a program that calls one mode's predict functions, or by default every function."""
        firmware, entry_points = self.firmware, list_predict_functions(self.firmware, NAME)
        suffixes = "predict", "int16_predict", "is_clipped", "int16_is_clipped", "self_test", "modes"
        shared_functions = (f"{NAME}_{suffix}" for suffix in suffixes)
        symbols = (
            [*chain.from_iterable(entry_points), *shared_functions] if mode_index is None else entry_points[mode_index]
        )
        self.link(
            "sized.elf", f"-Wl,--entry={symbols[0]}", *(f"-u{symbol}" for symbol in (*symbols, f"{NAME}_classes"))
        )
        text_bytes, data_bytes, _ = map(int, run_tool(["arm-none-eabi-size", "sized.elf"], self.directory).split()[6:9])
        modes = firmware.modes if mode_index is None else [firmware.modes[mode_index]]
        return Footprint(
            flash=text_bytes + data_bytes,
            samples=4 * firmware.window * max(mode.channel_count for mode in modes),
            scratch=4 * max(mode.network.scratch_floats for mode in modes),
            stack=compute_max_stack_bytes((self.directory / f"{NAME}.ci").read_text(errors="replace"), symbols),
        )


def compute_max_stack_bytes(call_graph: str, functions: Sequence[str]) -> int:
    """Return the stack size of the deepest call chain that starts at one of `functions`.

    `call_graph` is the output of GCC's -fcallgraph-info=su. It omits the few words that soft-float routines use.
    """
    frame_bytes = {
        name: int(size) for name, size in re.findall(r'title: "([^"]+)" label: "[^"]*?(\d+) bytes', call_graph)
    }
    calls = re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', call_graph)

    @cache
    def compute_depth(name: str) -> int:
        return frame_bytes.get(name, 0) + max(
            (compute_depth(callee) for caller, callee in calls if caller == name), default=0
        )

    return max(map(compute_depth, functions))
