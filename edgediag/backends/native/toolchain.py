"""Building C into a shared library, with the system's compiler or the one in the `ziglang` package."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from edgediag.spec.errors import InputError, UnsupportedError, format_setting

# The generated code is already vectorised and unrolled. -ffast-math would remove the checks for NaN.
FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-stack-protector")


def find_compiler() -> list[str]:
    """Return the command of a compiler that takes GCC's options. If `CC` is set, no other is tried."""
    if cc_command := shlex.split(os.environ.get("CC", ""), posix=os.name == "posix"):
        if executable := shutil.which(cc_command[0]):
            return [str(Path(executable).absolute()), *cc_command[1:]]
        problem = f"CC names {cc_command[0]}, which was not found. Correct it"
    elif executable := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [executable]
    elif find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    else:
        problem = "none was found. Install GCC or Clang, or run `pip install ziglang`"
    raise UnsupportedError(
        f"The native backend needs a C compiler, and {problem}, or use {format_setting('backend', 'onnxruntime')}."
    )


def build_library(source: str, flags: Sequence[str]) -> bytes:
    """Compile the C `source` with `FLAGS` and `flags`, and return the shared library. Raise InputError on failure."""
    compiler = find_compiler()
    try:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "model.c").write_text(source, "ascii")
            command = [*compiler, *FLAGS, *flags, "-fPIC", "-shared", "-s", "-o", "model.so", "model.c", "-lm"]
            process = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if not process.returncode:
                return Path(directory, "model.so").read_bytes()
            cause = process.stderr.decode(errors="replace").strip()[:500] or f"status {process.returncode}"
    except OSError as error:
        cause = str(error)
    raise InputError(
        f"{shlex.join(compiler)} cannot build the model: {cause}\n"
        f"Set CC to GCC 9 or Clang 10 or later, or use {format_setting('backend', 'onnxruntime')}."
    )
