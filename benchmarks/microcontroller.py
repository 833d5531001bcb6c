"""The exported C on emulated cores: python benchmarks/microcontroller.py [--bundles DIRECTORY] [--teachers NAME ...]

It uses the bundles that speed.py writes. Their students are converted to int16 without retraining, and the guards are
evaluated on `test/`. It exits with status 1 if a core disagrees with the host or a guard fails.
It needs the Arm compiler and QEMU. The comparison with emx-onnx-cgen is optional: pip install emx-onnx-cgen
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tasks import OUT, TEACHERS, print_table

from edgediag import Diagnoser
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.compiler.c.layout import Layout
from edgediag.compiler.c.machine import SCALAR
from edgediag.compiler.c.operator_tables import get_implementation
from edgediag.compiler.int16 import to_int16
from edgediag.compiler.steps import MatMul, Step
from edgediag.evaluation.guards import Answers, GuardRules, evaluate_guards
from edgediag.evaluation.novelty import get_max_false_rejection_rates
from edgediag.evaluation.validation_set import build_validation_set
from edgediag.firmware.arm import ArmBuild
from edgediag.firmware.emulator import BareMetalProgram, Emulator
from edgediag.firmware.host import HostBuild
from edgediag.firmware.model import load_firmware
from edgediag.firmware.runs import render_c_files
from edgediag.storage.portable import to_standalone

STATUSES = "diagnosed", "unfamiliar", "no signal"  # indexed by the C's `status`
CORES = "m4", "m55"
RESULT_FIELDS = "status", "label", "guess", "confidence", "novelty", "logits"
# Times some calls on one window, and writes the tick count and the logits.
TIMING_MAIN = """
static float samples[%(sample_count)d], outputs[3][1024], scratch[100000];
int main(void) {
    int input = open_file("input", READ_MODE), output = open_file("output", WRITE_MODE);
    uint32_t ticks = 0;
    transfer(READ, input, samples, sizeof samples);
    %(calls)s
    return transfer(WRITE, output, &ticks, 4) || transfer(WRITE, output, outputs[0], 4096);
}
"""


@dataclass
class Results:
    """The rows of the three tables, and whether every check has passed."""

    instruction_rows: list[list] = field(default_factory=list)
    memory_rows: list[list] = field(default_factory=list)
    check_rows: list[list] = field(default_factory=list)
    passed: bool = True


def run_timed(build: ArmBuild, source: str, calls: str, window: np.ndarray, *flags: str) -> tuple[float, np.ndarray]:
    """Run the C statements `calls` on `window`. Return the instructions that they add to `ticks`, and `outputs[0]`."""
    main_function = TIMING_MAIN % {"sample_count": window.size, "calls": calls}
    program = BareMetalProgram(build, source + main_function, "timed", ["-w", *flags])
    output = program.run(window.tobytes())
    return float(program.count_instructions(np.frombuffer(output[:4], np.uint32))[0]), np.frombuffer(output[4:], "f")


def is_convolution(step: Step) -> bool:
    return isinstance(step, MatMul) and step.column_count > 1


def measure_convolutions(build: ArmBuild, window: np.ndarray) -> float:
    """Return the instructions per MAC of a single-mode build's convolutions, including bias, ReLU and pooling."""
    header, source = render_c_files(build.firmware, "timed").values()
    plan = build.firmware.modes[0].plan
    kernels = Layout(plan, SCALAR.lanes, lambda step: get_implementation(step).lane_axis).kernels
    channel_pointers = ", ".join(f"samples + {channel * window.shape[1]}" for channel in range(len(window)))
    calls = f"const float *rows[] = {{{channel_pointers}}};"
    for index, kernel in enumerate(kernels):
        call = f"kernel{index}_0(rows, network_weights_0, scratch);"
        calls += f"start_clock(); {call} ticks += read_clock();" if is_convolution(kernel.step) else call
    macs = sum(step.macs for step in plan.steps if is_convolution(step))
    return run_timed(build, source.replace('#include "timed.h"', header), calls, window)[0] / macs


def measure_emx(build: ArmBuild, model: bytes, window: np.ndarray, expected_logits: np.ndarray) -> float:
    """Return the instructions of emx-onnx-cgen's C for the network alone, with the better of two sets of flags."""
    (build.directory / "emx.onnx").write_bytes(to_standalone(model))
    options = "--model-name=emx", "--large-temp-threshold=0", "--large-weight-threshold=0"
    generate_command = [sys.executable, "-m", "emx_onnx_cgen", "compile", *options, "emx.onnx", "emx.c"]
    subprocess.run(generate_command, cwd=build.directory, check=True, capture_output=True)
    call = "start_clock(); emx((void *)samples, (void *)outputs[0], (void *)outputs[1], (void *)outputs[2]);"
    runs = [
        run_timed(build, '#include "emx.c"\n', f"{call} ticks = read_clock();", window, *flags.split())
        for flags in ("-O2", "-O3 -ffast-math")
    ]
    for _, logits in runs:
        np.testing.assert_allclose(logits[: len(expected_logits)], expected_logits, atol=1e-2)
    return min(instruction_count for instruction_count, _ in runs)


def count_matches(records: np.ndarray, diagnoses: list, classes: tuple[str, ...]) -> int:
    """Return the number of `records` from the C that have the status and label of their Python diagnosis."""
    return sum(
        (STATUSES[record["status"]], [*classes, None][record["label"]]) == (diagnosis.status, diagnosis.label)
        for record, diagnosis in zip(records, diagnoses, strict=True)
    )


def is_bit_identical(emulated_records: np.ndarray, host_records: np.ndarray) -> bool:
    return all(emulated_records[name].tobytes() == host_records[name].tobytes() for name in RESULT_FIELDS)


def measure_teacher(name: str, bundle_path: Path, window_count: int, directory: Path, results: Results) -> None:
    """Measure each mode of the teacher's bundle on `window_count` windows, and add its rows to `results`."""
    diagnoser = Diagnoser(bundle_path)
    bundle, manifest, test_set = diagnoser.bundle, diagnoser.manifest, TEACHERS[name].task.load("test")
    validation_set = build_validation_set(replace(test_set, classes=manifest.classes), manifest.window)
    rules, fp32 = GuardRules(manifest.classes, manifest.rare, manifest.healthy), load_firmware(bundle, precision="fp32")
    int16 = replace(fp32, precision="int16", modes=[replace(mode, plan=to_int16(mode.plan)) for mode in fp32.modes])
    host, builds = HostBuild(int16), {}
    for firmware in (fp32, int16):
        for core in CORES:
            (build_directory := directory / f"{firmware.precision}-{core}").mkdir()
            builds[firmware.precision, core] = ArmBuild(firmware, f"cortex-{core}", build_directory)
    emulators = {key: Emulator(build) for key, build in builds.items()}
    for index, mode in enumerate(fp32.modes):
        spans = manifest.spec.get_channel_slices(sensors := [sensor.name for sensor in mode.sensors])
        rows, stored_mode = manifest.spec.get_channel_indices(sensors), manifest.modes[mode.name]
        all_windows = np.ascontiguousarray(validation_set.windows[:, rows])
        windows = all_windows[np.linspace(0, len(all_windows) - 1, window_count).astype(int)]
        scales = np.abs(windows).max(axis=(0, 2)) / 32767
        int16_windows = np.rint(windows / scales[:, None])
        diagnoses = [
            diagnoser.predict(**{sensor: window[span] for sensor, span in spans.items()}) for window in windows
        ]

        float_runs = {key: emulator.run(index, windows) for key, emulator in emulators.items()}
        int16_runs = {core: emulators["int16", core].run(index, int16_windows, scales) for core in CORES}
        host_float_run, host_int16_run = host.run(index, windows), host.run(index, int16_windows, scales)
        bits_match = all(
            is_bit_identical(float_runs["int16", core], host_float_run)
            and is_bit_identical(int16_runs[core], host_int16_run)
            for core in CORES
        )
        fp32_matches = min(count_matches(float_runs["fp32", core], diagnoses, manifest.classes) for core in CORES)
        int16_matches = count_matches(host_float_run, diagnoses, manifest.classes)

        def collect_answers(compute_logits, rows: list = rows) -> Answers:
            return Answers.from_classifier(
                validation_set, lambda batch: compute_logits(np.ascontiguousarray(batch[:, rows]))
            )

        model = bundle.read(stored_mode.default_files[-1].path)
        int16_answers = collect_answers(lambda batch, index=index: host.run(index, batch)["logits"])
        evidence = evaluate_guards(
            validation_set, rules, int16_answers, collect_answers(OnnxRuntimeBackend(model).compute_logits)
        )
        records, labels = host.run(index, all_windows), validation_set.labels
        is_falsely_rejected = (records["guess"] == labels) & (records["label"] < 0)
        rejection_rates = np.bincount(labels, is_falsely_rejected) / np.bincount(labels)
        passes_guards = evidence.verdict != "failed" and bool(
            (rejection_rates <= get_max_false_rejection_rates(rules)).all()
        )
        novelty_error = np.abs(host_float_run["novelty"] - [diagnosis.novelty for diagnosis in diagnoses]).max()
        results.passed &= fp32_matches == window_count and bits_match and passes_guards

        title, macs = [f"`{name}`", mode.name], stored_mode.size.macs
        checks = [fp32_matches, "same" if bits_match else "DIFFER", int16_matches, f"{novelty_error:.3f}"]
        checks += [f"{100 * rejection_rates.max():.1f}%", "pass" if passes_guards else "FAIL"]
        results.check_rows.append([*title, *checks])

        runs = float_runs["fp32", "m4"], float_runs["int16", "m4"], int16_runs["m4"], int16_runs["m55"]
        per_mac = [f"{run['instructions'].mean() / macs:.2f}" for run in runs]
        single_mode_build = ArmBuild(replace(int16, modes=[int16.modes[index]]), "cortex-m55", directory)
        per_mac.append(f"{measure_convolutions(single_mode_build, windows[0]):.2f}")
        emx_per_mac = ""
        if find_spec("emx_onnx_cgen") and mode.name == "vibration":
            emx_instructions = measure_emx(builds["fp32", "m4"], model, windows[0], runs[0]["logits"][0])
            emx_per_mac = f"{emx_instructions / macs:.1f}"
        results.instruction_rows.append([*title, f"{macs:,}", *per_mac, emx_per_mac])

        m4_footprints = [builds[precision, "m4"].measure_footprint(index) for precision in ("int16", "fp32")]
        sizes_kib = (size / 1024 for footprint in m4_footprints for size in (footprint.flash, footprint.ram))
        results.memory_rows.append([*title, mode.gaussian_count, *sizes_kib])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=OUT, help="a directory with NAME or NAME-0 for each teacher")
    parser.add_argument("--teachers", nargs="+", choices=TEACHERS, default=TEACHERS)
    parser.add_argument("--windows", type=int, default=500, help="the number of windows per mode")
    options, results = parser.parse_args(), Results()
    for name in options.teachers:
        if bundle_path := next(filter(Path.is_dir, (options.bundles / name, options.bundles / f"{name}-0")), None):
            with tempfile.TemporaryDirectory() as directory:
                measure_teacher(name, bundle_path, options.windows, Path(directory), results)
    if not results.check_rows:
        sys.exit(f"There are no bundles in {options.bundles}. Run benchmarks/speed.py first.")
    headers = (
        ["MACs", "M4, FP32", "M4, int16", "M4, int16 samples", "M55, int16 samples", "M55, convolutions", "emx, M4"],
        ["Gaussians", "int16 flash", "int16 RAM", "FP32 flash", "FP32 RAM"],
        ["FP32 matches", "int16 bits", "int16 matches", "novelty error", "max false rejection", "guards"],
    )
    for header, rows in zip(headers, (results.instruction_rows, results.memory_rows, results.check_rows), strict=True):
        print_table(["teacher", "mode", *header], rows)
    sys.exit(not results.passed)


if __name__ == "__main__":
    main()
