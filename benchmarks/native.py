"""Compare the native backend with other engines: python benchmarks/native.py [--bundles DIRECTORY]

It times the bundles that speed.py writes, in the mode with every sensor. All calls are interleaved in this process, on
one thread. The other engines are optional: pip install emx-onnx-cgen openvino
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tasks import DATA, OUT, TEACHERS, WINDOW, print_table

from edgediag import Diagnoser
from edgediag.backends.native.library import detect_vector_unit
from edgediag.backends.native.toolchain import build_library, find_compiler
from edgediag.backends.onnxruntime import open_session
from edgediag.compiler.c.helpers import prepend_helpers
from edgediag.compiler.c.machine import VECTOR_UNITS
from edgediag.profiling.latency import time_interleaved
from edgediag.profiling.plain_onnx import make_example_call
from edgediag.storage.portable import to_standalone

Call = Callable[[], object]
REPEATS = 20  # windows per call when timing only the C, to amortize Python's overhead
EMX_FLAGS = ("-O3 -march=native -ffast-math", "-Ofast -march=native -funroll-loops -mprefer-vector-width=128")
PEAK_SOURCE = """
void multiply(const float *input, float *output) {
    vec sums[SUMS], x = load(input), y = load(input + LANES);
    UNROLL(32) for (int i = 0; i < SUMS; i++) sums[i] = load(output + i * LANES);
    for (int step = 0; step < 10000; step++) { UNROLL(32) for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * x + y; }
    UNROLL(32) for (int i = 0; i < SUMS; i++) store(output + i * LANES, sums[i]);
}
"""
EMX_LOOP_SOURCE = """
void repeat(void *samples, void *logits, void *levels, void *features) {
    for (int i = 0; i < %d; i++) {
        model(samples, logits, levels, features);
        __asm__ volatile("" ::: "memory");
    }
}
"""


def to_pointers(*arrays: np.ndarray) -> list[ctypes.c_void_p]:
    return [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]


def measure_median_us(calls: dict[str, Call], runs: int = 1500) -> dict[str, float]:
    """Return the median latency of each of `calls` in µs, over `runs` interleaved runs."""
    return {name: 1000 * latency.p50 for name, latency in time_interleaved(calls, runs // 15, runs).items()}


def measure_peak_macs_per_us() -> float:
    """Return this CPU's peak MACs per µs, measured with a loop of independent multiply-adds on registers."""
    unit = VECTOR_UNITS[detect_vector_unit()]
    accumulator_count = unit.register_count - 4
    with tempfile.TemporaryDirectory() as directory:
        source = prepend_helpers(PEAK_SOURCE.replace("SUMS", str(accumulator_count)), unit)
        (file := Path(directory, "peak.so")).write_bytes(build_library(source, unit.flags))
        call = partial(ctypes.CDLL(file).multiply, *to_pointers(*np.zeros((2, 512), np.float32)))
    return 10000 * accumulator_count * unit.lanes / measure_median_us({"peak": call}, 300)["peak"]


def make_predict_call(diagnoser: Diagnoser, windows: dict[str, np.ndarray]) -> Call:
    """Return a call of `predict` with literal keywords, as a user would write it. `**windows` is slower."""
    keywords = ", ".join(f"{name}={name}" for name in windows)
    return eval(f"lambda: _diagnoser.predict({keywords})", {"_diagnoser": diagnoser, **windows})


def make_emx_calls(model: bytes, samples: np.ndarray, logits: np.ndarray, directory: Path) -> dict[str, Call]:
    """Build `model` with emx-onnx-cgen for each of EMX_FLAGS, check it against `logits`, and return the calls."""
    (directory / "model.onnx").write_bytes(model)
    options = "--model-name=model", "--large-temp-threshold=0", "--large-weight-threshold=0"
    generate_command = [sys.executable, "-m", "emx_onnx_cgen", "compile", *options, "model.onnx", "model.c"]
    subprocess.run(generate_command, cwd=directory, check=True, capture_output=True)
    (directory / "loop.c").write_text((directory / "model.c").read_text() + EMX_LOOP_SOURCE % REPEATS)
    calls = {}
    for index, flags in enumerate(EMX_FLAGS):
        compile_arguments = [*flags.split(), "-fPIC", "-fno-semantic-interposition", "-w", "-c", "loop.c"]
        subprocess.run([*find_compiler(), *compile_arguments], cwd=directory, check=True)
        # Link in a separate step: with -ffast-math, the library would change this process's floating-point mode.
        subprocess.run([*find_compiler(), "-shared", "loop.o", "-o", f"{index}.so", "-lm"], cwd=directory, check=True)
        outputs = np.zeros((3, 1024), np.float32)
        calls[f"emx {flags}"] = call = partial(
            ctypes.CDLL(directory / f"{index}.so").repeat, *to_pointers(samples, *outputs)
        )
        call()
        np.testing.assert_allclose(outputs[0, : len(logits)], logits, atol=1e-2)
    return calls


def make_openvino_call(model: bytes, samples: np.ndarray) -> Call:
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # these send telemetry on import
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = samples
    return request.infer


def measure_teacher(name: str, bundle: Path, build_directory: Path) -> dict[str, float]:
    native, reference = Diagnoser(bundle, "native"), Diagnoser(bundle, "onnxruntime")
    student, recording = next(iter(native.students.values())), TEACHERS[name].task.load("calibration").recordings[0]
    windows = {sensor: recording.signals[sensor][0, :WINDOW].copy() for sensor in student.sensors}
    samples, model = np.stack(list(windows.values())), to_standalone(native.bundle.read(student.file.path))
    calls = {"native": make_predict_call(native, windows), "onnxruntime": make_predict_call(reference, windows)}
    calls |= {
        path.name: make_example_call(open_session(str(path), 1), None) for path in DATA.glob(f"baselines/{name}.*.onnx")
    }
    if find_spec("openvino"):
        calls["OpenVINO"] = make_openvino_call(model, samples)
    times = measure_median_us(calls)
    c_only_calls = {
        "C": partial(student.run, dict(zip(windows, samples[:, None].repeat(2, 2), strict=True)), 1, REPEATS)
    }
    if find_spec("emx_onnx_cgen"):
        c_only_calls |= make_emx_calls(
            model, samples, student.backend.compute_logits(samples[None])[0], build_directory
        )
    times |= {key: time / REPEATS for key, time in measure_median_us(c_only_calls, 150).items()}
    times["baseline"] = min(time for key, time in times.items() if key.endswith(".onnx"))
    if emx_times := [time for key, time in times.items() if key.startswith("emx")]:
        times["emx-onnx-cgen"] = min(emx_times)
    return times | {"MACs": native.manifest.modes[student.mode].size.macs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=OUT, help="a directory with NAME or NAME-0 for each teacher")
    bundles, peak_rate, results = parser.parse_args().bundles, measure_peak_macs_per_us(), {}
    for name in TEACHERS:
        if bundle := next((path for path in (bundles / name, bundles / f"{name}-0") if path.is_dir()), None):
            with tempfile.TemporaryDirectory() as build_directory:
                results[name] = measure_teacher(name, bundle, Path(build_directory))
    if not results:
        sys.exit(f"There are no bundles in {bundles}. Run benchmarks/speed.py first.")
    rows = [
        [name, f"{times['MACs']:,}", times["MACs"] / peak_rate, times["C"], times["native"]]
        for name, times in results.items()
    ]
    print_table(["teacher", "MACs", "at the limit (µs)", "C alone (µs)", "`predict` (µs)"], rows)
    edgediag_counterparts = {"onnxruntime": "native", "baseline": "native", "OpenVINO": "native", "emx-onnx-cgen": "C"}
    rows = []
    for competitor, counterpart in edgediag_counterparts.items():
        if comparisons := [
            (times[competitor], times[competitor] / times[counterpart])
            for times in results.values()
            if competitor in times
        ]:
            mean = statistics.geometric_mean(ratio for _, ratio in comparisons)
            rows.append([competitor, *(f"{time:.1f} ({ratio:.1f}×)" for time, ratio in comparisons), f"{mean:.1f}×"])
    print_table(["rival: µs (our speed-up)", *results, "geometric mean"], rows)
    print(f"{detect_vector_unit()}; the limit is {peak_rate:,.0f} MACs per µs.")


if __name__ == "__main__":
    main()
