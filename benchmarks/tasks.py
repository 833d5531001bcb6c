"""The benchmark tasks, and the measurements that the benchmarks share. docs/benchmarks.md describes the data."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import edgediag
from edgediag import Diagnoser
from edgediag.backends.onnxruntime import open_session
from edgediag.datasets.dataset import load_dataset
from edgediag.profiling.latency import time_interleaved
from edgediag.profiling.plain_onnx import make_example_call
from edgediag.signals.recording import Dataset
from edgediag.spec.modalities import format_mode_name, parse_modalities

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("EDGEDIAG_DATA", ROOT.parent / "shared")) / "tasks"
OUT = ROOT / "benchmarks" / "out"
WINDOW = 2048
REUSE = "EDGEDIAG_REUSE" in os.environ  # reuse the bundles that an earlier script wrote to OUT
CLI_SCRIPT = Path(sys.executable).with_name("edgediag")
# A checkout that is only on PYTHONPATH has no such script.
COMMAND = [CLI_SCRIPT] if CLI_SCRIPT.exists() else [sys.executable, "-c", "from edgediag.cli.app import main; main()"]


@dataclass(frozen=True)
class Task:
    """A data set under DATA, optionally restricted to some classes or files."""

    name: str  # the data set's directory under DATA
    modalities: tuple[str, ...]
    rare: str | None  # the class whose recall is reported separately
    window: int = WINDOW
    classes: tuple[str, ...] = ()  # the classes to include; empty selects all
    files: str = "*"  # a glob pattern for the recordings to include

    @property
    def options(self) -> list[str]:
        return [f"--window={self.window}", *(f"--modality={spec}" for spec in self.modalities)]

    def resolve_path(self, split: str) -> Path:
        """Return the directory of `split`. If the task is restricted, copy the selected files to one under OUT."""
        if not DATA.is_dir():
            sys.exit(f"Skipped: there are no recordings at {DATA}. Set EDGEDIAG_DATA; see docs/benchmarks.md.")
        split_directory = DATA / self.name / split
        if not self.classes and self.files == "*":
            return split_directory
        subset_directory = OUT / "subsets" / "-".join((self.name, split, self.files.strip("*"), *self.classes))
        for file in split_directory.glob(f"*/{self.files}"):
            if file.parent.name in self.classes or not self.classes:
                (subset_directory / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, subset_directory / file.parent.name / file.name)
        return subset_directory

    def load(self, split: str) -> Dataset:
        return load_dataset(self.resolve_path(split), parse_modalities(self.modalities), window=self.window)


@dataclass(frozen=True)
class Teacher:
    """A checkpoint and the settings that load it. `source` is FILE:NAME of the model's class or factory."""

    task: Task
    weights: Path
    source: str | None = None
    arguments: tuple[str, ...] = ()
    normalize: str = "zscore"

    @property
    def options(self) -> list[object]:
        arguments = (f"--model-arg={argument}" for argument in self.arguments)
        source = ["--model", self.source] if self.source else []
        return [self.weights, *source, *arguments, f"--normalize={self.normalize}", *self.task.options]


MOTOR = Task("motor", ("vibration=0", "acoustic=1"), "broken_rotor_bar")
BEARING = Task("bearing", (), "OR014")
LOADS = Task("loads", (), None)
TEACHERS = {
    "two_branch": Teacher(MOTOR, DATA / "weights/two_branch.pth", f"{DATA}/teachers.py:TwoBranchNet"),
    "se_resnet": Teacher(MOTOR, DATA / "weights/se_resnet.pt", f"{DATA}/teachers.py:SEResNet", ("2", "8")),
    "wide_kernel": Teacher(BEARING, DATA / "weights/wide_kernel.ckpt", f"{DATA}/teachers.py:WideKernelNet"),
}
FOUR_LOADS = Teacher(LOADS, DATA / "weights/four_loads.pth", f"{DATA}/teachers.py:WideKernelNet")


@dataclass(frozen=True)
class CommandResult:
    stdout: str
    stderr: str
    seconds: float
    peak_mib: float
    cpu_seconds: float


def run_cli(*arguments: object, expected_status: int = 0) -> CommandResult:
    """Run `edgediag ARGUMENTS` in a subprocess. Exit if its status is not `expected_status`."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=stdout, stderr=stderr)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(wait_status)
        stdout.seek(0), stderr.seek(0)
        run = CommandResult(
            stdout.read(), stderr.read(), seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime
        )
    if process.returncode != expected_status:
        sys.exit(f"edgediag {arguments[0]} ended with status {process.returncode}:\n{run.stderr}")
    return run


def compress(teacher: Teacher, bundle: Path, *options: object, calibration: Path | None = None) -> CommandResult:
    """Run `edgediag compress` on `teacher`, writing `bundle`. With REUSE, return an earlier run's result if any."""
    data_options = ["--calibration", calibration or teacher.task.resolve_path("calibration")]
    data_options += ["--rare", teacher.task.rare] if teacher.task.rare else []
    record_path = bundle.with_name(f"{bundle.name}.json")
    if REUSE and record_path.exists():
        return CommandResult(**json.loads(record_path.read_text()))
    run = run_cli("compress", *teacher.options, *data_options, "--out", bundle, "--force", *options)
    record_path.write_text(json.dumps(vars(run)))
    print(f"{bundle.name}: {run.seconds:.0f} s\n{run.stderr}", file=sys.stderr, flush=True)
    return run


def compress_first_mode(model: object, task: Task, bundle: Path, **settings: object) -> Path:
    """Compress `model` in the mode with every sensor only, and return `bundle`. The student equals a full run's."""
    if not (REUSE and bundle.exists()):
        mode = format_mode_name(modality.name for modality in parse_modalities(task.modalities))
        edgediag.compress(model, task.resolve_path("calibration"), out=bundle, modes=[mode], force=True, **settings)
    return bundle


def score_bundle_modes(bundle: Path, task: Task, split: str = "test") -> dict[str, list[float]]:
    """Return, per mode and in percent, the student's accuracy and rare recall on `split`, then the teacher's."""
    diagnoser, dataset = Diagnoser(bundle), task.load(split)
    teacher_scores = json.loads(run_cli("evaluate", bundle, "--data", task.resolve_path(split), "--json").stdout)[
        "modes"
    ]
    scores = {}
    for name, mode in diagnoser.manifest.modes.items():
        labels, is_correct = [], []
        for recording in dataset.recordings:
            for start in range(0, recording.length - task.window + 1, task.window // 2):
                windows = {sensor: recording.signals[sensor][:, start : start + task.window] for sensor in mode.sensors}
                result = diagnoser.predict(**windows)
                labels.append(recording.label)
                is_correct.append(result.guess == recording.label and result.mode == name)
        teacher, is_rare = teacher_scores[name]["teacher"], np.array(labels) == task.rare
        rates = (
            np.mean(is_correct),
            np.mean(np.array(is_correct)[is_rare]),
            teacher["accuracy"],
            teacher["recall"][task.rare],
        )
        scores[name] = [100 * float(rate) for rate in rates]
    return scores


def measure_latencies(bundle: Path, task: Task, baselines: list[Path]) -> dict[str, float]:
    """Return the median µs of `predict` per mode and of `session.run` per baseline file, with interleaved calls."""
    diagnoser, recording = Diagnoser(bundle), task.load("calibration").recordings[0]
    calls = {
        name: partial(
            diagnoser.predict, **{sensor: recording.signals[sensor][0, : task.window].copy() for sensor in mode.sensors}
        )
        for name, mode in diagnoser.manifest.modes.items()
    }
    calls |= {path.name: make_example_call(open_session(str(path), 1), None) for path in baselines}
    return {name: 1000 * latency.p50 for name, latency in time_interleaved(calls, 200, 3000).items()}


def compute_speedup(latencies_us: dict[str, float]) -> float:
    """Return the fastest baseline file's latency divided by that of the mode with every sensor."""
    return min(latency for name, latency in latencies_us.items() if name.endswith(".onnx")) / next(
        iter(latencies_us.values())
    )


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
