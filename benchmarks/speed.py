"""Compress each teacher with default settings, time it against its baseline, and then score it on `test/`."""

import argparse
import statistics
from pathlib import Path

import numpy as np
from native import measure_peak_macs_per_us
from tasks import DATA, OUT, TEACHERS, compress, compute_speedup, measure_latencies, print_table, score_bundle_modes

from edgediag.storage.bundle import open_bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teachers", nargs="*", default=list(TEACHERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--baselines", type=Path, default=DATA / "baselines", help="the output directory of baselines.py"
    )
    arguments = parser.parse_args()

    speed_rows, quality_rows, cost_rows, speedups, peak_rate = [], [], [], [], measure_peak_macs_per_us()
    for name in arguments.teachers:
        teacher, bundles = TEACHERS[name], [OUT / f"{name}-{seed}" for seed in range(arguments.seeds)]
        runs = [compress(teacher, bundle, "--seed", seed) for seed, bundle in enumerate(bundles)]
        times = [
            measure_latencies(bundle, teacher.task, sorted(arguments.baselines.glob(f"{name}.*.onnx")))
            for bundle in bundles
        ]
        scores = [score_bundle_modes(bundle, teacher.task) for bundle in bundles]
        speedups.append(statistics.median(map(compute_speedup, times)))
        median_times = {key: statistics.median(seed_times[key] for seed_times in times) for key in times[0]}
        baseline = min(time for key, time in median_times.items() if key.endswith(".onnx"))
        per_seed = ", ".join(f"{compute_speedup(seed_times):.1f}" for seed_times in times)
        speed_rows.append([name, baseline, next(iter(median_times.values())), f"{speedups[-1]:.1f}×", per_seed])
        cost_rows.append(
            [name, ", ".join(f"{run.cpu_seconds:.0f}" for run in runs), f"{max(run.peak_mib for run in runs):.0f}"]
        )
        for mode in scores[0]:
            macs = statistics.median_low(open_bundle(bundle).manifest.modes[mode].size.macs for bundle in bundles)
            table = np.array([seed_scores[mode] for seed_scores in scores])
            mean, worst = table.mean(0), table.min(0)
            rates = [f"{accuracy:.1f} / {rare:.1f}" for accuracy, rare in (mean[2:], mean[:2], worst[:2])]
            quality_rows.append([name, mode, *rates, f"{macs:,}", median_times[mode], macs / peak_rate])

    print_table(["teacher", "baseline (µs)", "edgediag (µs)", "speed-up", "per seed"], speed_rows)
    print(f"Geometric mean: {statistics.geometric_mean(speedups):.1f}×. Peak: {peak_rate:,.0f} MACs per µs.\n")
    print_table(["teacher", "mode", "teacher", "student", "worst seed", "MACs", "µs", "µs at peak"], quality_rows)
    print_table(["teacher", "compress (CPU s), per seed", "peak memory (MiB)"], cost_rows)


if __name__ == "__main__":
    main()
