"""Prints a baseline bundle and its scores to the terminal."""

from collections.abc import Mapping

from edgediag.baseline.scores import BaselineScores
from edgediag.cli.output import format_percent, make_table, stdout, to_plain_text
from edgediag.storage.baseline import read_baseline
from edgediag.storage.bundle import Bundle


def print_baseline(bundle: Bundle) -> None:
    details, manifest = read_baseline(bundle), bundle.manifest
    modes = details.modes.values()
    table = make_table("", "share that is unfamiliar", *details.modes)
    table.add_row("held-out healthy windows", *(format_percent(max(mode.turned_away.values())) for mode in modes))
    for name in next(iter(modes)).disturbed:
        table.add_row(name, *(format_percent(mode.disturbed.get(name)) for mode in modes))
    duration = f" ({details.windows * manifest.window / manifest.sample_rate:,.1f} s)" if manifest.sample_rate else ""
    heading = f"A baseline from {details.windows:,} healthy windows{duration}"
    stdout.print(to_plain_text(heading, "bold"), table, "", sep="\n")
    if details.excluded:
        stdout.print(
            to_plain_text(
                f"Standstills and transients left out of the fit: {len(details.excluded):,}. The report lists them."
            )
        )
    stdout.print("It has seen no fault. A speed or load that the recordings lack will be unfamiliar too.")


def print_baseline_scores(scores: Mapping[str, BaselineScores]) -> None:
    for mode, mode_scores in scores.items():
        auroc_text = "" if mode_scores.auroc is None else f", AUROC {mode_scores.auroc:.4f}"
        table = make_table("", "class", "windows", "unfamiliar", "unfamiliar recordings")
        for name, class_scores in mode_scores.by_class.items():
            recordings = f"{class_scores.unfamiliar_recordings:,} of {class_scores.recordings:,}"
            table.add_row(
                to_plain_text(name), f"{class_scores.windows:,}", format_percent(class_scores.unfamiliar), recordings
            )
        stdout.print(to_plain_text(f"{mode}: {mode_scores.windows:,} windows{auroc_text}", "bold"), table, "")
