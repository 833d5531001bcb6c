"""The time of every command and of the Python API, on the calibration set and on ten times as much data."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from tasks import OUT, TEACHERS, compress, print_table, run_cli

from edgediag import Diagnoser


def write_tenfold_dataset(source: Path, destination: Path) -> Path:
    """Write each recording of `source` tiled ten times to `destination`, with noise so that no segment repeats."""
    rng = np.random.default_rng(0)
    for path in source.rglob("*.wav"):
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        tiled = np.tile(samples, (10, 1))
        tiled += 0.02 * samples.std(0) * rng.standard_normal(tiled.shape, np.float32)
        (target := destination / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(target, tiled, rate, subtype="FLOAT")
    return destination


def measure_diagnose_seconds(bundle: Path, directory: Path) -> float:
    recordings = [soundfile.read(path, dtype="float32", always_2d=True)[0].T for path in directory.rglob("*.wav")]
    start = time.perf_counter()
    diagnoser = Diagnoser(bundle)
    for samples in recordings:
        diagnoser.diagnose(**dict(zip(diagnoser.channels, samples, strict=True)))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="two_branch", choices=list(TEACHERS))
    name = parser.parse_args().teacher
    teacher, bundle = TEACHERS[name], OUT / "commands"
    calibration, rows = teacher.task.resolve_path("calibration"), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directories = write_tenfold_dataset(calibration, Path(temporary_directory) / "tenfold"), calibration
        runs = [compress(teacher, bundle, calibration=directory) for directory in data_directories]
        rows.append([f"compress {name}", *(f"{run.seconds:.0f} s, {run.peak_mib:.0f} MiB" for run in runs[::-1])])
        jobs = {
            "evaluate BUNDLE": lambda directory: run_cli("evaluate", bundle, "--data", directory).seconds,
            "evaluate WEIGHTS": lambda directory: run_cli("evaluate", *teacher.options, "--data", directory).seconds,
            "infer": lambda directory: run_cli("infer", bundle, directory).seconds,
            "Diagnoser.diagnose": lambda directory: measure_diagnose_seconds(bundle, directory),
        }
        rows += [
            [job, *(f"{time_job(directory):.2f} s" for directory in data_directories[::-1])]
            for job, time_job in jobs.items()
        ]
    print_table(["job", "calibration set", "ten times as much"], rows)

    compress_arguments = ["compress", *teacher.options, "--calibration", calibration, "--out", OUT / "refused"]
    reversed_classes = ",".join(sorted((path.name for path in calibration.iterdir()), reverse=True))
    runs = {
        "--help": run_cli("--help"),
        "inspect WEIGHTS": run_cli("inspect", *teacher.options),
        "profile": run_cli("profile", bundle),
        "naming a wrong class order": run_cli(*compress_arguments, "--classes", reversed_classes, expected_status=2),
        "naming a wrong normalisation": run_cli(*compress_arguments, "--normalize=minmax", expected_status=2),
        **{
            f"compress {teacher_name} --effort quick": compress(other_teacher, bundle, "--effort=quick")
            for teacher_name, other_teacher in TEACHERS.items()
        },
        "demo": run_cli("demo"),
    }
    print_table(["job", "seconds"], [[job, run.seconds] for job, run in runs.items()])


if __name__ == "__main__":
    main()
