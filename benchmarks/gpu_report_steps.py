"""The steps of gpu_report.py that need Python code of their own. It runs each in a child process, with a timeout."""

import argparse
import contextlib
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

TEACHER_FILE = "teacher.safetensors"


def describe_gpu() -> None:
    """Print the GPU as each library sees it. Exit with status 1 if neither cuda-bindings nor PyTorch finds one."""
    from edgediag.backends import sysfs
    from edgediag.backends.gpu import Gpu
    from edgediag.spec.errors import DeviceError, InputError

    if board := sysfs.read_text("proc/device-tree/model"):
        print(f"Board: {board}, L4T {sysfs.read_l4t_release()}")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = "nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"
        print(subprocess.check_output(query, text=True, timeout=10).strip())
    has_gpu = False
    try:
        facts = Gpu().get_info()
        print(f"cuda-bindings: {facts.name}, compute capability {facts.compute_capability}, CUDA {facts.cuda_driver}")
        has_gpu = True
    except (ImportError, InputError, DeviceError) as error:
        print(f"cuda-bindings: {error}")
    if find_spec("torch"):
        try:
            import torch

            name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
            print(f"PyTorch {torch.__version__} for CUDA {torch.version.cuda}: {name or 'no GPU'}")
            has_gpu |= name is not None
        except (ImportError, OSError, RuntimeError) as error:
            print(f"PyTorch: {error}")
    if not has_gpu:
        sys.exit("No GPU was found. docs/install.md gives the packages for each GPU and driver.")


def train_teacher(work_directory: Path) -> None:
    """Write a teacher and its calibration set as `edgediag demo` does, but for one sensor: one mode, not three."""
    from edgediag.signals import simulator
    from edgediag.training.job import train

    for seed, name in enumerate(("train", "calibration")):
        simulator.write_wav_folders(simulator.simulate(seed), work_directory / name)
    sensor, teacher_path = simulator.MODALITIES[0], work_directory / TEACHER_FILE
    modality = {sensor.name: sensor.columns}
    train(work_directory / "train", out=teacher_path, modality=modality, effort="quick", device="cpu")


def compress_teacher(work_directory: Path, device: str) -> None:
    """Run `edgediag compress` on the files that `train_teacher` wrote to `work_directory`."""
    import torch

    from edgediag.cli import app

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"Skipped: PyTorch {torch.__version__} sees no GPU.")
    paths = f"--calibration={work_directory / 'calibration'}", f"--out={work_directory / device}"
    app.main(["compress", str(work_directory / TEACHER_FILE), *paths, "--effort=quick", f"--device={device}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("describe-gpu")
    commands.add_parser("train-teacher").add_argument("work_directory", type=Path)
    compress = commands.add_parser("compress")
    compress.add_argument("work_directory", type=Path)
    compress.add_argument("--device", choices=("cpu", "cuda"), required=True)
    arguments = parser.parse_args()
    if arguments.command == "describe-gpu":
        describe_gpu()
    elif arguments.command == "train-teacher":
        train_teacher(arguments.work_directory)
    else:
        compress_teacher(arguments.work_directory, arguments.device)


if __name__ == "__main__":
    main()
