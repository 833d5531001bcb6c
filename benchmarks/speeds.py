"""Default `train` at an unseen shaft speed: train on two speeds of the `speeds` data set, and test on the third."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tasks import OUT, Task, print_table

import edgediag
from edgediag.evaluation.bundles import score_bundle
from edgediag.evaluation.modes import score_modes
from edgediag.importers.network import read_network
from edgediag.signals.recording import Dataset

SPEEDS = ("600", "900", "1200")
TEST_START = 0.75  # where the test segment starts, as a fraction of each recording's length


def select_segments(dataset: Dataset, speeds: set[str], start: float, stop: float) -> Dataset:
    """Return the recordings at `speeds`, each cut from the fraction `start` to the fraction `stop` of its length."""
    selected = (recording for recording in dataset.recordings if Path(recording.source).stem in speeds)
    return replace(
        dataset,
        recordings=tuple(
            recording.slice_samples(int(start * recording.length), int(stop * recording.length))
            for recording in selected
        ),
    )


def measure_accuracies(dataset: Dataset, held_out_speed: str, seed: int, with_student: bool) -> dict[str, float]:
    training_set, test_set = (
        select_segments(dataset, set(SPEEDS) - {held_out_speed}, 0, TEST_START),
        select_segments(dataset, {held_out_speed}, TEST_START, 1),
    )
    options = {"seed": seed, "force": True, "progress": False}
    path = edgediag.train(training_set, out=OUT / f"speeds-{held_out_speed}-{seed}.safetensors", **options).path
    network = read_network(path)
    scores = {
        "teacher": score_modes({"vibration": network.make_classifier(["vibration"])}, test_set, network.spec.window)
    }
    if with_student:
        bundle = edgediag.compress(edgediag.load_teacher(path), training_set, out=path.with_suffix(""), **options)
        scores["student"] = score_bundle(edgediag.Diagnoser(bundle.path), {}, test_set)[0]
    return {name: 100 * modes["vibration"].accuracy for name, modes in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--students", action="store_true", help="also compress each teacher, which takes minutes")
    arguments, dataset, rows = parser.parse_args(), Task("speeds", (), None).load(""), []
    OUT.mkdir(exist_ok=True)
    for seed in arguments.seeds:
        runs = [measure_accuracies(dataset, held_out_speed, seed, arguments.students) for held_out_speed in SPEEDS]
        rows += [[name, seed, *(accuracies := [run[name] for run in runs]), fmean(accuracies)] for name in runs[0]]
    print_table(["model", "seed", *(f"{speed} rpm" for speed in SPEEDS), "mean"], rows)


if __name__ == "__main__":
    main()
