"""The cuda backend against PyTorch on the same GPU, from host window to host logits.

It needs no network. It needs a GPU, a CUDA build of torch, a C compiler (for torch.compile), and edgediag's
dependencies with the cuda extra.

With --simulated it needs no data: it times one bundle on simulated windows, beside that bundle's own student under
torch.compile. Otherwise it needs EDGEDIAG_DATA, a directory with these under tasks/: teachers.py, weights/, and each
task's test/. A bundle that is missing is made first, from the task's calibration/, which takes a few minutes.
"""

import argparse
import json
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIRED_MODULES = "torch", "triton", "onnx", "onnxruntime", "msgspec", "soundfile", "soxr"


def require_gpu() -> None:
    """Exit unless the cuda backend and PyTorch have a GPU. Put the checkout on this and child processes' paths."""
    sys.path.insert(1, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    if missing := [name for name in REQUIRED_MODULES if not find_spec(name)]:
        sys.exit(f"Skipped: this needs {', '.join(missing)}. See docs/install.md.")
    import torch

    from edgediag import InputError
    from edgediag.backends.registry import CUDA

    if not torch.cuda.is_available():
        sys.exit(f"Skipped: this needs a GPU, and PyTorch {torch.__version__} sees none.")
    try:
        CUDA.create_loader(1)
    except InputError as error:
        sys.exit(f"Skipped. {error}")


def measure_teachers(names: list[str], bundle_directory: Path | None, runs: int) -> dict[str, dict]:
    from gpu_timing import measure
    from tasks import OUT, TEACHERS, compress

    bundles = {name: (bundle_directory or OUT) / f"{name}-0" for name in names}
    missing = [name for name, bundle in bundles.items() if not bundle.exists()]
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # for each compress: they run side by side, before any timing
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        list(pool.map(lambda name: compress(TEACHERS[name], bundles[name], "--seed", 0), missing))
    return {name: measure(name, bundle, runs) for name, bundle in bundles.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teachers", nargs="*", help="default: all three")
    parser.add_argument("--bundles", type=Path, help="holds TEACHER-0, as speed.py leaves it (default: benchmarks/out)")
    parser.add_argument("--simulated", type=Path, metavar="BUNDLE", help="such as models/ottawa-motor")
    parser.add_argument("--runs", type=int, default=3000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.simulated and (arguments.teachers or arguments.bundles):
        parser.error("--simulated takes neither teachers nor --bundles")
    require_gpu()
    from gpu_timing import measure_simulated
    from tasks import TEACHERS, print_table

    if unknown := set(arguments.teachers) - TEACHERS.keys():
        parser.error(f"there is no teacher {unknown.pop()}; choose from {', '.join(TEACHERS)}")
    if arguments.simulated:
        results = {arguments.simulated.name: measure_simulated(arguments.simulated, arguments.runs)}
    else:
        results = measure_teachers(arguments.teachers or list(TEACHERS), arguments.bundles, arguments.runs)
    speedup = statistics.geometric_mean(result["speedup"] for result in results.values())
    same_labels = not any(result["other_labels"] for result in results.values())
    if arguments.json:
        results_key = "bundles" if arguments.simulated else "teachers"
        print(json.dumps({"speedup": speedup, "same_labels": same_labels, results_key: results}, indent=2))
    else:
        rows = [[name, *result["latency_us"].values(), f"{result['speedup']:.1f}×"] for name, result in results.items()]
        first = next(iter(results.values()))
        print_table(["bundle", *(f"{key} (µs)" for key in first["latency_us"]), "speed-up"], rows)
        print(f"Geometric mean: {speedup:.1f}×, on {first['engine']['gpu']['name']}.")
    if not same_labels:
        sys.exit("Some labels differ from the CPU's: see other_labels with --json.")


if __name__ == "__main__":
    main()
