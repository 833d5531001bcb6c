import os
import re
import subprocess
import sys
from pathlib import Path

from edgediag.firmware.runs import render_c_files
from tests.firmware.models import build_firmware, needs, needs_emulator

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/microcontroller"


@needs_emulator
@needs("cmake", "make")
def test_example_script_builds_and_runs_in_emulator(tmp_path):
    command, environment = [sys.executable, EXAMPLE / "run.py", tmp_path], os.environ | {"PYTHONPATH": str(ROOT)}
    stdout = subprocess.check_output(command, env=environment, text=True)
    assert re.sub(r", novelty .*", "", stdout).splitlines()[-5:] == [
        "self-test: passed",
        "healthy (vibration+acoustic",
        "unfamiliar (vibration+acoustic",
        "healthy (vibration",
        "no signal",
    ]


@needs("g++")
def test_arduino_sketch_compiles_against_header(tmp_path):
    (tmp_path / "model.h").write_text(render_c_files(build_firmware(0, "fp32"))["model.h"])
    arduino_stubs = "int A0, analogRead(int); struct { void begin(int) {} void println(const char *) {} } Serial;\n"
    (tmp_path / "sketch.cpp").write_text(arduino_stubs + (EXAMPLE / "arduino/Diagnose/Diagnose.ino").read_text())
    subprocess.run(["g++", "-std=c++11", "-fsyntax-only", "-Wall", "-Werror", "sketch.cpp"], cwd=tmp_path, check=True)
