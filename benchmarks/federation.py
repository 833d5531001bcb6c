"""Relation federation: the example scenarios against their baselines. `federate simulate` runs the other methods."""

import argparse

from tasks import BEARING, LOADS, MOTOR, ROOT, Task, print_table

import edgediag

CALIBRATION_BASELINES = ("calibration", "calibration_plain")
# Per scenario: the task, the split, the seed count, and the baselines other than the sites' local models.
SCENARIOS = {
    "loads": (LOADS, "train", 5, CALIBRATION_BASELINES),
    "speeds": (Task("speeds", (), None), "", 5, CALIBRATION_BASELINES),
    "motor-load": (MOTOR, "train", 5, ("calibration_plain",)),
    "cwru": (BEARING, "clean", 1, (*CALIBRATION_BASELINES, "fedavg", "distillation")),
}


def format_percentages(*rates: float | None) -> str:
    return " / ".join(f"{100 * rate:.1f}" for rate in rates if rate is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    for name in parser.parse_args().scenarios:
        task, split, seeds, baselines = SCENARIOS[name]
        path, methods = ROOT / "examples/scenarios" / f"{name}.toml", ("relation", "sites", *baselines)
        rows = [
            [
                method,
                format_percentages(result.accuracy, result.macro_f1, result.rare_recall),
                format_percentages(*(seed["accuracy"] for seed in result.per_seed)),
                result.bytes_sent / 1000,
            ]
            for method, result in edgediag.simulate(
                path, data=task.resolve_path(split), seeds=seeds, methods=methods
            ).methods.items()
        ]
        print_table([name, "accuracy / macro-F1 / rare recall", "accuracy per seed", "kB sent"], rows)


if __name__ == "__main__":
    main()
