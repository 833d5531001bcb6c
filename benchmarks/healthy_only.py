"""Baselines fitted on healthy recordings only, compared with a threshold on the RMS. It takes half a minute."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from tasks import DATA, MOTOR, WINDOW

from edgediag import Diagnoser, fit_baseline
from edgediag.baseline.scores import compute_auroc, score_baseline
from edgediag.evaluation.bundles import load_for_bundle
from edgediag.evaluation.guards import HEALTHY_NAMES
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.windows import make_sliding_windows


def split_speeds(output_directory: Path) -> tuple[Path, Path]:
    """Split each recording 3:1 in time. Return the directories of the healthy training set and of the test set."""
    for file in DATA.glob("speeds/*/*.wav"):
        samples, rate = soundfile.read(file, dtype="int16")
        for split, segment in zip(("train", "test"), np.split(samples, [len(samples) * 3 // 4]), strict=True):
            (output_directory / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            soundfile.write(output_directory / split / file.parent.name / file.name, segment, rate)
    return output_directory / "train/Normal", output_directory / "test"


def scale_to_healthy_rms(dataset: Dataset) -> Dataset:
    """Scale each recording to the RMS of the healthy one at its load or speed, so that the RMS is uninformative."""
    healthy = {
        Path(recording.source).name: recording
        for recording in dataset.recordings
        if recording.label.casefold() in HEALTHY_NAMES
    }

    def scale_recording(recording: Recording) -> Recording:
        healthy_signals = healthy[Path(recording.source).name].signals
        return replace(
            recording,
            signals={
                name: samples * (healthy_signals[name].std() / samples.std())
                for name, samples in recording.signals.items()
            },
        )

    return replace(dataset, recordings=tuple(map(scale_recording, dataset.recordings)))


def print_task_rows(
    task: str, healthy_directory: Path, test_directory: Path, modality: tuple[str, ...], bundle_path: Path
) -> None:
    diagnoser = Diagnoser(fit_baseline(healthy_directory, out=bundle_path, modality=modality).path)
    dataset = load_for_bundle(diagnoser, test_directory, (), None)
    calibrated_log_levels = {sensor.name: np.log(sensor.levels).mean(1) for sensor in diagnoser.manifest.sensors}
    equal_rms_scores = score_baseline(diagnoser, scale_to_healthy_rms(dataset))
    for mode, scores in score_baseline(diagnoser, dataset).items():
        levels: dict[bool, list[np.ndarray]] = {True: [], False: []}
        for recording in dataset.recordings:
            windows = make_sliding_windows(recording.stacked(mode.split("+")), WINDOW, WINDOW // 2)
            levels[recording.label.casefold() in HEALTHY_NAMES].append(
                np.log(windows.std(2)) - np.hstack([calibrated_log_levels[name] for name in mode.split("+")])
            )
        healthy_levels, faulty_levels = np.concatenate(levels[True]), np.concatenate(levels[False])
        # For a one-sided and a two-sided threshold, each on its best channel.
        rms_aurocs = [
            max(map(compute_auroc, transform(healthy_levels.T), transform(faulty_levels.T)))
            for transform in (np.positive, np.abs)
        ]
        cells = []
        for is_healthy in (False, True):
            class_scores = [
                score for name, score in scores.by_class.items() if (name.casefold() in HEALTHY_NAMES) == is_healthy
            ]
            unfamiliar_count = sum(score.unfamiliar_recordings for score in class_scores)
            cells.append(f"{unfamiliar_count} of {sum(score.recordings for score in class_scores)}")
        cells += [
            f"{scores.recall['fault']:.1%}",
            f"{scores.false_alarms:.1%}",
            f"{scores.auroc:.4f}",
            *(f"{rms_auroc:.4f}" for rms_auroc in rms_aurocs),
        ]
        print(f"| `{task}` | {mode} | {' | '.join(cells)} | {equal_rms_scores[mode].auroc:.4f} |")


warnings.simplefilter("ignore")  # some faulty recordings are so quiet that they trigger the units warning
print(
    "| task | mode | faulty recordings | healthy | faulty windows | healthy | AUROC | high RMS | high or low RMS |",
    end="",
)
print(" AUROC at equal RMS |")
print("| --- " * 10 + "|")
with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    print_task_rows(
        "motor",
        MOTOR.resolve_path("train") / "healthy",
        MOTOR.resolve_path("test"),
        MOTOR.modalities,
        directory / "motor",
    )
    print_task_rows("speeds", *split_speeds(directory), (), directory / "speeds")
