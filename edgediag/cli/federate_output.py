"""The console output of the `federate` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

from edgediag.cli.output import format_percent, make_table, print_json, stdout, to_plain_text
from edgediag.cli.train import print_teacher

if TYPE_CHECKING:
    from edgediag.federation.job import FusionResult
    from edgediag.federation.knowledge import Knowledge
    from edgediag.federation.simulation import SimulationResult

_MAX_SITES_SHOWN = 3  # per class
_TITLES = {
    "relation": "relation knowledge",
    "fedavg": "FedAvg",
    "distillation": "plain distillation",
    "calibration": "calibration set alone",
    "calibration_plain": "calibration set alone, by train",
    "no_variations": "no varied windows",
    "no_rare_weights": "no rare-aware weights",
    "no_prototypes": "no R^p",
    "no_sensitivities": "no R^s",
    "no_margin": "no rare-class margin",
    "scalefl": "block-wise (ScaleFL)",
    "allsmall": "AllSmall",
    "exclusive": "ExclusiveFL",
    "no_spare_memory": "one block at every site",
    "no_mentor": "no mentor",
    "no_harmonizer": "no harmonizer",
}


def print_knowledge(knowledge: "Knowledge", path: Path, as_json: bool) -> None:
    """Print a summary of `knowledge`, which is stored at `path`, or its whole content if `as_json` is set."""
    spec, size = knowledge.card.spec, path.stat().st_size
    if as_json:
        print_json(
            {"path": path, "bytes": size, "card": knowledge.card}
            | {key: value.tolist() for key, value in knowledge.tensors.items()}
        )
        return
    table = make_table("", "class", "windows", "reliability", "dispersion", "calibration windows predicted")
    predicted_counts = knowledge.soft_outputs.argmax(1).bincount(minlength=len(spec.classes))
    rows = zip(
        spec.classes, knowledge.counts, knowledge.reliability, knowledge.dispersion, predicted_counts, strict=True
    )
    for name, count, reliability, dispersion, windows in rows:
        table.add_row(to_plain_text(name), f"{count:,.0f}", f"{reliability:.2f}", f"{dispersion:.3f}", f"{windows:,}")
    stdout.print(
        table,
        "",
        to_plain_text(f"{path} ({size:,} bytes) holds no signal and no weight. Beside this table:"),
        f"- two {len(spec.classes)} × {len(spec.classes)} matrices of the similarity between the classes",
        f"- its outputs for the {len(knowledge.soft_outputs):,} calibration windows, "
        f"and for {len(knowledge.varied_outputs):,} variations of them",
        to_plain_text(
            f"- the window, the rate, and the sensors {', '.join(sensor.as_modality for sensor in spec.sensors)}"
        ),
        "- a checksum each of the calibration set and of the site's recordings",
        "`edgediag inspect --json` on the file shows every number.",
        sep="\n",
    )


def print_fusion_result(result: "FusionResult", as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    table = make_table("", "class", "site", "weight", "calibration windows", text_columns=2)
    for name in result.setup.classes:
        site_weights = sorted(
            ((site, class_weights[name]) for site, class_weights in result.weights.items() if name in class_weights),
            key=lambda pair: -pair[1],
        )
        if len(omitted := site_weights[_MAX_SITES_SHOWN:]) > 1:
            site_weights[_MAX_SITES_SHOWN:] = [(f"{len(omitted):,} others", sum(weight for _, weight in omitted))]
        for row, (site, weight) in enumerate(site_weights or [("(none)", 0.0)]):
            table.add_row(
                to_plain_text("" if row else name),
                to_plain_text(site),
                f"{weight:.3f}",
                "" if row else f"{result.windows[name]:,}",
            )
    stdout.print(table, "")
    if not result.labelled:
        stdout.print("The calibration set has no labels: its windows are counted by the sites' predictions.")
    print_teacher(result.path, result.setup)


def print_simulation(simulation: "SimulationResult", as_json: bool) -> None:
    if as_json:
        print_json(simulation)
        return
    table = make_table("", "method", "accuracy", "macro-F1", "rare recall", "sites", "kB sent")
    notes = []
    for name, summary in simulation.methods.items():
        rates = map(format_percent, (summary.accuracy, summary.macro_f1, summary.rare_recall))
        table.add_row(
            to_plain_text(_TITLES.get(name, name)), *rates, f"{summary.sites:.0f}", f"{summary.bytes_sent / 1000:,.0f}"
        )
        if summary.facts and not name.startswith("no_"):
            notes.append(
                f"{_TITLES[name]}: "
                + ", ".join(f"{key.replace('_', ' ')}: {value:g}" for key, value in summary.facts.items())
            )
    rare = ", ".join(simulation.rare) or "no class"
    heading = f"{simulation.sites:,} sites. Means of {simulation.seeds} seed(s) on the test set. Rare: {rare}."
    stdout.print(to_plain_text(heading), "", table, *map(to_plain_text, notes), sep="\n")
