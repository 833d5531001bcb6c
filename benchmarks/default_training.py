"""Default `train` on the two tasks without impacts, scored on `test/`."""

import json

import numpy as np
from tasks import BEARING, MOTOR, OUT, print_table, run_cli

SEEDS = 3


def main() -> None:
    rows, teacher = [], OUT / "default.safetensors"
    OUT.mkdir(exist_ok=True)
    for task, split in ((MOTOR, "train"), (BEARING, "calibration")):
        modality_options, runs = [f"--modality={spec}" for spec in task.modalities], []
        for seed in range(SEEDS):
            run_cli(
                "train",
                "--data",
                task.resolve_path(split),
                *modality_options,
                "--out",
                teacher,
                "--seed",
                seed,
                "--force",
            )
            evaluate_arguments = ["evaluate", teacher, "--data", task.resolve_path("test"), "--json"]
            runs.append(json.loads(run_cli(*evaluate_arguments).stdout)["modes"])
        for mode in runs[0]:
            scores = 100 * np.array([[run[mode]["accuracy"], run[mode]["recall"][task.rare]] for run in runs])
            rows.append(
                [task.name, mode, *("{:.1f} / {:.1f}".format(*summary) for summary in (scores.mean(0), scores.min(0)))]
            )
    print_table(["task", "mode", "accuracy / rare recall", "lowest of the seeds"], rows)


if __name__ == "__main__":
    main()
