"""Export a bundle, build main.c with it, and run that on an emulated Cortex-M4: python run.py [BUILD_DIRECTORY]"""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLE_DIRECTORY = Path(__file__).resolve().parent
MONITOR_EXAMPLE, WINDOW = EXAMPLE_DIRECTORY.parent / "monitor", 1024
TOOLS = "arm-none-eabi-gcc", "qemu-system-arm", "cmake", "make"


def run_command(*command: object) -> None:
    if status := subprocess.run(
        list(map(str, command)), cwd=build_directory, stdin=subprocess.DEVNULL, check=False
    ).returncode:
        sys.exit(status)


if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
    packages = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm cmake make"
    sys.exit(f"Not found: {', '.join(missing)}. On Debian or Ubuntu, run: sudo apt install {packages}")
build_directory = Path(sys.argv[1] if sys.argv[1:] else EXAMPLE_DIRECTORY / "build").resolve()
build_directory.mkdir(parents=True, exist_ok=True)

simulate_frames = runpy.run_path(str(MONITOR_EXAMPLE / "simulate.py"))["simulate_frames"]
windows = [simulate_frames(condition, 1, 1)[:WINDOW] for condition in ("healthy", "outer_race", "dead_microphone")]
np.concatenate([*windows, np.zeros_like(windows[0])]).tofile(build_directory / "samples.raw")

edgediag = sys.executable, "-c", "from edgediag.cli.app import main; main()"
run_command(*edgediag, "export", MONITOR_EXAMPLE / "baseline", "--format", "c", "--out", "model", "--force")
run_command("cmake", EXAMPLE_DIRECTORY, "-G", "Unix Makefiles", "--log-level=WARNING")
run_command("make", "--silent")
qemu_options = "-M mps2-an386 -display none -serial none -monitor none -nic none -semihosting"
run_command("qemu-system-arm", *qemu_options.split(), "-kernel", "firmware.elf")
