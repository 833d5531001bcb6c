"""A model's memory use, measured in a new process because a process's peak never decreases."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec

from edgediag.backends.registry import BACKENDS, ONNXRUNTIME, BackendSpec
from edgediag.spec.errors import InputError
from edgediag.spec.model import SAMPLES

_RUN_COUNT = 20


class Memory(msgspec.Struct, frozen=True):
    """Memory use in MiB. If the CPU and the GPU share memory, the values overlap and must not be summed."""

    process_peak: float  # resident, with the interpreter and the libraries
    gpu: float | None = None  # allocated by the GPU driver for the process
    system_drop: float | None = None  # the decrease in the system's available memory


def measure_memory(model: Path, backend: str, threads: int, window: int | None = None) -> Memory:
    """Return the memory use of a new Python process that loads the ONNX file `model` and runs it on `backend`.

    The engine or kernels should already be cached, so that building them is not measured.
    """
    # With `-m`, a file in the working directory could shadow a library, so the child starts in the package's parent.
    command = [sys.executable, "-m", __name__, str(model.resolve()), backend, str(threads), str(window or 0)]
    environment = dict(os.environ)
    for variable in filter(environment.get, ("EDGEDIAG_CACHE", "TRITON_CACHE_DIR")):
        environment[variable] = str(Path(environment[variable]).resolve())
    child = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], env=environment, check=False
    )
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise InputError(f"The process that measures the memory of {model} failed: {cause}. Check the free memory.")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Memory)


def read_peak_memory_mib() -> float:
    """Return this process's peak resident memory, in MiB."""
    if sys.platform == "linux":  # `getrusage` would count the parent's peak too
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    elif sys.platform == "win32":  # noqa: RET505  mypy follows only this form
        import psutil

        return float(psutil.Process().memory_info().peak_wset) / 2**20
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _measure_in_onnxruntime(model: str, threads: int, window: int | None) -> Memory:
    """Return this process's memory use after running `model`, which may be any ONNX file."""
    from edgediag.backends.onnxruntime import open_session
    from edgediag.profiling.plain_onnx import make_example_call

    call = make_example_call(open_session(model, threads), window)
    for _ in range(_RUN_COUNT):
        call()
    return Memory(read_peak_memory_mib())


def _measure_in_backend(model: str, backend: BackendSpec) -> Memory:
    import numpy as np
    import psutil

    available = psutil.virtual_memory().available
    engine = backend.create_loader(1)(Path(model).read_bytes())
    engine.compute_logits(np.ones((_RUN_COUNT, *engine.shapes[SAMPLES][1:]), np.float32))
    peak, system_drop = read_peak_memory_mib(), max(available - psutil.virtual_memory().available, 0) / 2**20
    return Memory(peak, _read_gpu_memory_mib(), system_drop) if backend.on_gpu else Memory(peak)


def _read_gpu_memory_mib() -> float | None:
    """Return this process's GPU memory. Orin reports it only through debugfs, and Thor only through NVML."""
    from edgediag.profiling.board import Board
    from edgediag.profiling.nvml import open_nvml

    gpu = Board().read_gpu_memory_mib(os.getpid())
    return nvml.read_gpu_memory_mib(os.getpid()) if not gpu and (nvml := open_nvml()) else gpu


if __name__ == "__main__":
    file, name, threads, window = sys.argv[1:]
    kind = BACKENDS[name]
    memory = (
        _measure_in_onnxruntime(file, int(threads), int(window) or None)
        if kind is ONNXRUNTIME
        else _measure_in_backend(file, kind)
    )
    print(msgspec.json.encode(memory).decode())
