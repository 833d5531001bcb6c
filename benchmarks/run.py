"""Measure every figure of docs/benchmarks.md. Leave the machine idle meanwhile; it takes several hours on 2 cores."""

import os
import subprocess
import sys
from pathlib import Path

from tasks import MOTOR, OUT

for script, *arguments in (
    ["speed.py"],
    ["loads.py"],
    ["unfamiliar.py"],
    ["native.py"],
    ["native_shapes.py"],
    ["microcontroller.py"],
    ["runtime.py", OUT / "two_branch-0", "--data", MOTOR.resolve_path("test")],
    ["healthy_only.py"],
    *(["monitoring.py", OUT / "two_branch-0", benchmark] for benchmark in ("states", "day", "machines")),
    ["reading.py"],
    ["commands.py"],
    ["architectures.py"],
    ["paper_recipe.py"],
    ["sites.py"],
    ["speeds.py", "--seeds", "0", "1", "2", "--students"],
    ["default_training.py"],
    ["federation.py"],
    ["blockwise.py"],
):
    print(f"## {script}\n", flush=True)
    # With one thread, the models that these scripts train do not depend on the number of cores.
    single_threaded_scripts = ("architectures", "paper_recipe", "speeds", "default_training", "federation", "blockwise")
    thread_variables = {"OMP_NUM_THREADS": "1"} if Path(script).stem in single_threaded_scripts else {}
    subprocess.run(
        [sys.executable, Path(__file__).with_name(script), *arguments], check=True, env=os.environ | thread_variables
    )
