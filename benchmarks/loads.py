"""A student's accuracy at loads that are not in its calibration set, against Torch-Pruning and with ablations."""

import argparse
import contextlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from baselines import rebuild_baseline
from tasks import (
    FOUR_LOADS,
    LOADS,
    MOTOR,
    OUT,
    REUSE,
    TEACHERS,
    WINDOW,
    compress,
    compress_first_mode,
    measure_latencies,
    print_table,
)
from windows import Predictions, compute_accuracy_and_min_recall, load_labelled_windows

from edgediag.augmentation.variations import Variations
from edgediag.backends.onnxruntime import open_session
from edgediag.compression import distillation
from edgediag.graph.run import zscore
from edgediag.importers.checkpoint import load_model
from edgediag.storage.bundle import open_bundle
from edgediag.training import losses

UNLOADED, LOADED = (replace(MOTOR, files=f"{name}*") for name in ("unloaded", "loaded"))
LIST_SOURCES = distillation._make_sources
ABLATIONS = {
    "no relation losses": [mock.patch.object(losses, "compute_relation_loss", return_value=0.0)],
    "variations with the true label": [
        mock.patch.object(
            distillation,
            "_make_sources",
            lambda *datasets: [replace(source, is_labelled=True) for source in LIST_SOURCES(*datasets)],
        ),
        mock.patch.object(losses, "compute_output_loss", return_value=0.0),
    ],
    "no variations": [mock.patch.object(distillation, "WIDE_VARIATIONS", Variations())],
}


def build_four_loads_bundle(seed: int) -> Path:
    compress(FOUR_LOADS, OUT / f"four_loads-{seed}", "--seed", seed)
    return OUT / f"four_loads-{seed}"


def build_ablated_bundle(name: str, seed: int) -> Path:
    """Compress with the ablation `name`. The guards only report, so that the search selects the cheapest student."""
    model, disabled_guards = (
        load_model(FOUR_LOADS.weights, FOUR_LOADS.source),
        {"max_accuracy_drop": 100, "max_recall_drop": 100},
    )
    with contextlib.ExitStack() as stack:
        for patch in ABLATIONS[name]:
            stack.enter_context(patch)
        settings = {"window": WINDOW, "normalize": "zscore", "seed": seed, **disabled_guards}
        return compress_first_mode(model, LOADS, OUT / f"four_loads-{name}-{seed}", **settings)


def build_unloaded_bundle(seed: int, with_unlabelled: bool = False) -> Path:
    teacher = TEACHERS["two_branch"]
    return compress_first_mode(
        load_model(teacher.weights, teacher.source),
        UNLOADED,
        OUT / f"unloaded{'-unlabelled' * with_unlabelled}-{seed}",
        unlabelled=LOADED.resolve_path("calibration") if with_unlabelled else None,
        **{"window": WINDOW, "normalize": "zscore", "modality": MOTOR.modalities, "rare": MOTOR.rare, "seed": seed},
    )


def format_scores(scores: list[tuple[float, float]]) -> str:
    """Format per-seed (accuracy, minimum recall) pairs as "mean accuracy (minimum accuracy; minimum recall)"."""
    accuracies, recalls = np.transpose(scores)
    return f"{accuracies.mean():.1f} ({accuracies.min():.1f}; {recalls.min():.0f})"


def report_four_loads(seeds: range) -> None:
    test_sets = [
        load_labelled_windows(LOADS, *arguments) for arguments in (("test",), ("test_other_loads",), ("test", 4))
    ]
    classes, teacher = np.array(LOADS.load("test").classes), load_model(FOUR_LOADS.weights, FOUR_LOADS.source).eval()

    def format_cells(classifiers: list) -> list[str]:
        return [
            format_scores([compute_accuracy_and_min_recall(classify(windows), labels) for classify in classifiers])
            for windows, labels in test_sets
        ]

    def load_onnx_classifier(path: Path):
        session = open_session(str(path), 1)
        return lambda windows: classes[
            [
                session.run(None, {"input0": window[None]})[0].argmax()
                for window in zscore(torch.from_numpy(windows)).numpy()
            ]
        ]

    baseline_directories = [OUT / f"baselines-{seed}" for seed in seeds]
    for seed, directory in zip(seeds, baseline_directories, strict=True):
        if not (REUSE and directory.exists()):
            rebuild_baseline("four_loads", 1000, directory, seed)
    latencies_us = measure_latencies(build_four_loads_bundle(0), LOADS, sorted(baseline_directories[0].glob("*.onnx")))
    fastest = min((name for name in latencies_us if name.endswith(".onnx")), key=latencies_us.get)
    with torch.no_grad():
        teacher_cells = format_cells([lambda windows: classes[teacher(zscore(torch.from_numpy(windows))).argmax(1)]])
    baseline_cells = format_cells([load_onnx_classifier(path / fastest) for path in baseline_directories])
    rows = [["teacher", *teacher_cells, "", ""], [f"Torch-Pruning, {fastest}", *baseline_cells, "", ""]]
    variants = {"edgediag": [build_four_loads_bundle(seed) for seed in seeds]}
    variants |= {name: [build_ablated_bundle(name, seed) for seed in seeds] for name in ABLATIONS}
    for name, bundles in variants.items():
        modes = [open_bundle(bundle).manifest.modes["vibration"] for bundle in bundles]
        guard_scores = [[100 * guard.student for guard in mode.files[0].evidence.wider_guards] for mode in modes]
        classifiers = [
            lambda windows, bundle=bundle: Predictions.from_bundle(bundle, windows).guesses for bundle in bundles
        ]
        macs = f"{max(mode.size.macs for mode in modes):,}"
        rows.append(
            [
                name,
                *format_cells(classifiers),
                format_scores([(scores[0], min(scores[1:])) for scores in guard_scores]),
                macs,
            ]
        )
    print_table(["model", "test", "test_other_loads", "test at 4 dB SNR", "the varied guard", "MACs"], rows)
    print(f"Torch-Pruning takes {latencies_us[fastest]:.1f} µs, and edgediag {latencies_us['vibration']:.1f} µs.\n")


def report_motor_loads(seeds: range) -> None:
    windows, labels = load_labelled_windows(LOADED, "test")
    rows = []
    for name, with_unlabelled in (("the unloaded recordings", False), ("and the loaded ones as --unlabelled", True)):
        predictions = [Predictions.from_bundle(build_unloaded_bundle(seed, with_unlabelled), windows) for seed in seeds]
        unfamiliar_rate = 100 * np.mean([~prediction.has_label for prediction in predictions])
        wrong_label_rates = ", ".join(
            f"{100 * np.mean(prediction.has_label & (prediction.guesses != labels)):.1f}" for prediction in predictions
        )
        rows.append(
            [
                name,
                format_scores(
                    [compute_accuracy_and_min_recall(prediction.guesses, labels) for prediction in predictions]
                ),
                unfamiliar_rate,
                wrong_label_rates,
            ]
        )
    print_table(["two_branch, calibrated on", "guesses on loaded test", "unfamiliar", "wrong labels, per seed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seed_range = range(parser.parse_args().seeds)
    report_four_loads(seed_range)
    report_motor_loads(seed_range)
