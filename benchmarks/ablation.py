"""Ablation of the relation losses and of the guards, over several seeds."""

import argparse
import contextlib
import statistics
from unittest import mock

import numpy as np
from tasks import DATA, OUT, TEACHERS, WINDOW, compute_speedup, measure_latencies, print_table, score_bundle_modes

import edgediag
from edgediag.importers.checkpoint import load_model
from edgediag.training import losses

VARIANTS = {
    "default": {},
    "no relation losses": {},
    "no guards": {"max_accuracy_drop": 100, "max_recall_drop": 100},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--teacher", default="wide_kernel", choices=list(TEACHERS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    teacher = TEACHERS[arguments.teacher]
    task, calibration = teacher.task, teacher.task.resolve_path("calibration")
    model = load_model(teacher.weights, teacher.source, teacher.arguments)
    baselines = sorted(DATA.glob(f"baselines/{arguments.teacher}.*.onnx"))
    settings = {"window": WINDOW, "normalize": "zscore", "modality": task.modalities, "rare": task.rare, "force": True}

    rows = []
    for variant in arguments.variants:
        without_relations = mock.patch.object(losses, "compute_relation_loss", return_value=0.0)
        with without_relations if variant == "no relation losses" else contextlib.nullcontext():
            bundles = [
                edgediag.compress(
                    model,
                    calibration,
                    out=OUT / f"ablation-{variant}-{seed}",
                    seed=seed,
                    **settings,
                    **VARIANTS[variant],
                )
                for seed in range(arguments.seeds)
            ]
        scores = np.array([next(iter(score_bundle_modes(bundle.path, task).values()))[:2] for bundle in bundles])
        median_speedup = statistics.median(
            compute_speedup(measure_latencies(bundle.path, task, baselines)) for bundle in bundles
        )
        macs = statistics.median_low(next(iter(bundle.manifest.modes.values())).size.macs for bundle in bundles)
        score_cells = [f"{rates.mean():.1f} ± {rates.std():.1f}" for rates in scores.T]
        rows.append([variant, *score_cells, float(scores[:, 1].min()), f"{macs:,}", f"{median_speedup:.2f}×"])
    print_table(["variant", "accuracy", "rare recall", "lowest rare recall", "MACs", "speed-up"], rows)


if __name__ == "__main__":
    main()
