"""The time and memory of `train` and the `federate` commands, up to ten times the data and 500 sites."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from commands import write_tenfold_dataset
from msgspec import structs
from tasks import MOTOR, print_table, run_cli

from edgediag.federation.knowledge import read_knowledge

SITE_COUNT = 500


def write_site_copies(file: Path) -> list[Path]:
    """Write copies of the knowledge `file` with distinct recording hashes. Fusion time does not depend on values."""
    knowledge, copies = read_knowledge([file])[str(file)], [file.with_suffix(f".{site}") for site in range(SITE_COUNT)]
    for site, copy in enumerate(copies):
        copy.write_bytes(replace(knowledge, card=structs.replace(knowledge.card, recordings=f"{site:064x}")).to_bytes())
    return copies


def main() -> None:
    modality_options, calibration_options = (
        [f"--modality={spec}" for spec in MOTOR.modalities],
        ["--calibration", MOTOR.resolve_path("calibration")],
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, runs = Path(temporary_directory), {}
        teacher, knowledge = directory / "teacher", directory / "site.knowledge"
        runs["train"] = run_cli("train", "--data", MOTOR.resolve_path("train"), *modality_options, "--out", teacher)
        for description, data in {
            "ten times motor/train": write_tenfold_dataset(MOTOR.resolve_path("train"), directory / "ten"),
            "motor/train": MOTOR.resolve_path("train"),
        }.items():
            describe_arguments = [
                "describe",
                teacher,
                "--data",
                data,
                *calibration_options,
                "--out",
                knowledge,
                "--force",
            ]
            runs[f"describe on {description}"] = run_cli("federate", *describe_arguments)
        train_arguments = [
            "train",
            "--data",
            MOTOR.resolve_path("train"),
            *modality_options,
            "--out",
            directory / "blocks",
            "--json",
        ]
        min_budget_mb = re.search(
            r"can is (\d+) MB", run_cli(*train_arguments, "--memory-budget=1", expected_status=2).stderr
        )[1]
        runs[f"train within {min_budget_mb} MB"] = run = run_cli(*train_arguments, "--memory-budget", min_budget_mb)
        print({key: json.loads(run.stdout)[key] for key in ("blocks", "peak_memory_mb")})
        modes = json.loads(
            run_cli("evaluate", directory / "blocks", "--data", MOTOR.resolve_path("test"), "--json").stdout
        )
        print({mode: round(100 * scores["accuracy"], 1) for mode, scores in modes["modes"].items()})
        files = write_site_copies(knowledge)
        fuse_arguments = ["federate", "fuse", *files, *calibration_options, "--out", teacher, "--force"]
        runs[f"fuse {SITE_COUNT} files"] = run_cli(*fuse_arguments)
        runs[f"fuse {SITE_COUNT} files, until training starts"] = run_cli(
            *fuse_arguments, "--unlabelled", "--device=none", expected_status=2
        )
    print_table(["job", "CPU s", "MiB"], [[job, run.cpu_seconds, f"{run.peak_mib:.0f}"] for job, run in runs.items()])


if __name__ == "__main__":
    main()
