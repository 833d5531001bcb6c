"""Rejection rates on good, disturbed and unknown input, against a softmax threshold with as many false alarms."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from loads import LOADED, UNLOADED, build_four_loads_bundle, build_unloaded_bundle
from tasks import LOADS, MOTOR, OUT, REUSE, TEACHERS, Task, compress, compress_first_mode, print_table
from windows import Predictions, load_labelled_windows

import edgediag
from edgediag.augmentation.disturbances import generate_disturbances
from edgediag.storage.bundle import open_bundle


def to_percent(flags: np.ndarray) -> float:
    return 100 * float(np.mean(flags))


def compute_softmax_threshold(good: Predictions) -> float:
    """Return the highest confidence threshold that rejects no more of the `good` test windows than novelty does."""
    return float(np.sort(good.confidences)[np.count_nonzero(~good.has_label)])


def format_rejection_rates(predictions: Predictions, threshold: float) -> str:
    """Format the percentage of windows that novelty rejects, and in parentheses that below the softmax `threshold`."""
    return f"{to_percent(~predictions.has_label):.1f} ({to_percent(predictions.confidences < threshold):.1f})"


def diagnose_recordings(bundle: Path, task: Task, split: str, mode: str | None = None) -> list:
    diagnoser = edgediag.Diagnoser(bundle)
    sensors = diagnoser.manifest.modes[mode].sensors if mode else diagnoser.channels
    return [
        diagnoser.diagnose(**{name: recording.signals[name] for name in sensors})
        for recording in task.load(split).recordings
    ]


def report_good_and_disturbed_input(bundles: dict[str, tuple[Path, Task]]) -> None:
    good_rows, disturbed_rows = [], []
    for name, (bundle, task) in bundles.items():
        manifest, (windows, labels) = open_bundle(bundle).manifest, load_labelled_windows(task, "test")
        disturbed_windows = dict(
            generate_disturbances(
                windows,
                list(manifest.spec.get_channel_slices().values()),
                manifest.sample_rate,
                np.random.default_rng(7),
            )
        )
        # The other rig's samples, not resampled and scaled to this task's levels, so neither rate nor level differs.
        other_rig_windows = load_labelled_windows(LOADS if task is MOTOR else MOTOR, "test")[0]
        other_rig_windows = np.stack(
            [np.roll(other_rig_windows[:, 0], shift, 0) for shift in range(windows.shape[1])], 1
        )
        disturbed_windows["another rig"] = (
            other_rig_windows / other_rig_windows.std(2, keepdims=True) * np.median(windows.std(2), 0)[:, None]
        )
        for mode in manifest.modes:
            good, noisy = (
                Predictions.from_bundle(bundle, inputs, mode)
                for inputs in (windows, load_labelled_windows(task, "test", 20)[0])
            )
            worst_class_rate = max(to_percent(~good.has_label[labels == label]) for label in manifest.classes)
            rejected_recording_count = sum(
                summary.status != "diagnosed" for summary in diagnose_recordings(bundle, task, "test", mode)
            )
            good_rows.append(
                [
                    name,
                    mode,
                    to_percent(~good.has_label),
                    worst_class_rate,
                    rejected_recording_count,
                    to_percent(~noisy.has_label),
                ]
            )
            cells = {
                kind: format_rejection_rates(
                    Predictions.from_bundle(bundle, inputs, mode), compute_softmax_threshold(good)
                )
                for kind, inputs in disturbed_windows.items()
            }
            disturbed_rows.append({"teacher": name, "mode": mode, **cells})
    print_table(["teacher", "mode", "windows", "worst class", "recordings", "windows at 20 dB SNR"], good_rows)
    header = list(disturbed_rows[0])
    print_table(header, [[row.get(key, "") for key in header] for row in disturbed_rows])


def report_other_loads(seed: int) -> None:
    rows = []
    for name, bundle, calibration_task, other_load in (
        ("loads/test_other_loads", build_four_loads_bundle(seed), LOADS, (LOADS, "test_other_loads")),
        ("the loaded motor", build_unloaded_bundle(seed), UNLOADED, (LOADED, "test")),
    ):
        threshold = compute_softmax_threshold(
            Predictions.from_bundle(bundle, load_labelled_windows(calibration_task, "test")[0])
        )
        windows, labels = load_labelled_windows(*other_load)
        predictions = Predictions.from_bundle(bundle, windows)
        is_wrong = predictions.guesses != labels
        wrong_labels = (
            to_percent(is_wrong & predictions.has_label),
            to_percent(is_wrong & (predictions.confidences >= threshold)),
        )
        rows.append([name, format_rejection_rates(predictions, threshold), "{:.1f} ({:.1f})".format(*wrong_labels)])
    print_table(["another load", "windows without a label", "wrong labels"], rows)


def build_bundle_without_fault(fault: str) -> tuple[Path, Task]:
    """Train and compress a teacher on the motor without the class `fault`. Return the bundle and that task."""
    task = replace(MOTOR, classes=tuple(name for name in MOTOR.load("test").classes if name != fault))
    teacher = OUT / f"without-{fault}.safetensors"
    if not (REUSE and teacher.exists()):
        edgediag.train(task.resolve_path("train"), out=teacher, modality=task.modalities, force=True)
    return compress_first_mode(edgediag.load_teacher(teacher), task, OUT / f"motor-without-{fault}"), task


def report_unknown_faults(seed: int) -> None:
    faults = [name for name in MOTOR.load("test").classes if name != "healthy"]
    groups = {
        "loads/unseen_faults": [(build_four_loads_bundle(seed), LOADS, LOADS, "unseen_faults")],
        "each motor fault left out": [
            (*build_bundle_without_fault(fault), replace(MOTOR, classes=(fault,)), "test") for fault in faults
        ],
    }
    rows = []
    for name, cases in groups.items():
        rejected_by_novelty, rejected_by_softmax, labelled_healthy, results = [], [], [], []
        for bundle, calibration_task, task, split in cases:
            threshold = compute_softmax_threshold(
                Predictions.from_bundle(bundle, load_labelled_windows(calibration_task, "test")[0])
            )
            predictions, healthy_class = (
                Predictions.from_bundle(bundle, load_labelled_windows(task, split)[0]),
                open_bundle(bundle).manifest.healthy,
            )
            rejected_by_novelty += list(~predictions.has_label)
            rejected_by_softmax += list(predictions.confidences < threshold)
            labelled_healthy += list(predictions.has_label & (predictions.guesses == healthy_class))
            results += [
                (summary.status == "unfamiliar", summary.label == healthy_class)
                for summary in diagnose_recordings(bundle, task, split)
            ]
        unfamiliar_count, healthy_count = np.sum(results, 0)
        window_rates = f"{to_percent(rejected_by_novelty):.1f} ({to_percent(rejected_by_softmax):.1f})"
        rows.append(
            [name, window_rates, f"{unfamiliar_count} of {len(results)}", f"{sum(labelled_healthy)}; {healthy_count}"]
        )
    print_table(["unknown faults", "windows without a label", "unfamiliar recordings", "called healthy"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    bundles = {name: (OUT / f"{name}-{seed}", teacher.task) for name, teacher in TEACHERS.items()}
    for name, teacher in TEACHERS.items():
        compress(teacher, bundles[name][0], "--seed", seed)
    report_good_and_disturbed_input(bundles | {"four_loads": (build_four_loads_bundle(seed), LOADS)})
    report_other_loads(seed)
    report_unknown_faults(seed)


if __name__ == "__main__":
    main()
