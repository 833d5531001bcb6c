"""`edgediag evaluate`"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from edgediag.cli import options
from edgediag.cli.option_sets import with_option_sets
from edgediag.cli.output import format_percent, make_table, print_json, stderr, stdout, to_plain_text
from edgediag.cli.teacher_options import TeacherOptions, collect_options, require_torch
from edgediag.spec.errors import InputError

if TYPE_CHECKING:
    from rich.text import Text

    from edgediag.evaluation.metrics import Scores


@with_option_sets
def evaluate(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="A bundle, a teacher's checkpoint, or an ONNX file.")],
    data: options.Data,
    teacher: TeacherOptions,
    healthy: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="The class whose misses are false alarms, if it has another name."),
    ] = None,
    hop: options.Hop = None,
    scale: options.Scale = None,
    backend: options.BackendName = "cpu",
    precision: options.PrecisionName = None,
    threads: options.Threads = 1,
    no_novelty: options.NoNovelty = False,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled recordings, in every mode.

    By default, windows overlap by half. A checkpoint or an ONNX file needs the same options as in `compress`.

    \b
    Examples:
      edgediag evaluate motor-edge --data motor/test
      edgediag evaluate my.onnx --data test --window 2048 --normalize zscore
    """
    from edgediag.evaluation.bundles import load_for_bundle, open_teachers, score_bundle
    from edgediag.runtime.diagnoser import Diagnoser

    values = collect_options(teacher)
    if path.is_file() or (teacher.model and not path.exists()):
        if scale:
            raise InputError(f"--scale converts to a bundle's units, and {path} is not a bundle. Leave it out.")
        options.reject_bundle_options(path, backend, precision)
        require_torch()
        from edgediag.cli.model_files import score_model_file

        with stderr.status("Scoring"):
            scores = score_model_file(path, values | ({"healthy": healthy} if healthy else {}), data, hop)
        print_scores(scores, {}, {}, as_json)
        return
    diagnoser = Diagnoser(
        path, backend, threads, scale=options.parse_scale(scale), precision=precision, novelty=not no_novelty
    )
    recorded_keys = [key for key, value in vars(teacher).items() if value and key not in ("modality", "sample_rate")]
    if recorded_keys:
        raise InputError(f"A bundle records its model's settings. Leave out --{recorded_keys[0].replace('_', '-')}.")
    with stderr.status("Scoring"):
        dataset = load_for_bundle(diagnoser, data, teacher.modality or (), teacher.sample_rate)
    if diagnoser.manifest.is_baseline:
        from edgediag.baseline.scores import score_baseline
        from edgediag.cli.baseline_output import print_baseline_scores

        baseline_scores = score_baseline(diagnoser, dataset, hop, healthy)
        if as_json:
            print_scores(baseline_scores, {}, {}, as_json)
        else:
            print_baseline_scores(baseline_scores)
            for mode, mode_scores in baseline_scores.items():
                _print_subsets("machine", mode_scores.machines, None, f"{mode}, per machine")
        return
    with stderr.status("Scoring"):
        student_scores, teacher_scores = score_bundle(
            diagnoser, open_teachers(diagnoser, threads), dataset, hop, healthy
        )
    print_scores(student_scores, teacher_scores, diagnoser.manifest.left_out, as_json)


def print_scores(
    scores: "Mapping[str, Scores]", teacher_scores: "Mapping[str, Scores]", left_out: Mapping[str, str], as_json: bool
) -> None:
    """Print each mode's `scores` beside its `teacher_scores`, if any, and the reason for each mode in `left_out`."""
    if as_json:
        modes = {
            mode: _convert_scores(mode_scores) | {"teacher": teacher_scores.get(mode)}
            for mode, mode_scores in scores.items()
        }
        print_json({"classes": list(next(iter(scores.values())).recall), "modes": modes, "left_out": dict(left_out)})
        return
    for mode, mode_scores in scores.items():
        models = (
            {"student": mode_scores, "teacher": teacher_scores[mode]}
            if mode in teacher_scores
            else {"model": mode_scores}
        )
        table = make_table("", "", "accuracy", "macro-F1", "false alarms")
        for name, model_scores in models.items():
            table.add_row(
                name, *map(format_percent, (model_scores.accuracy, model_scores.macro_f1, model_scores.false_alarms))
            )
        stdout.print(to_plain_text(f"{mode}: {mode_scores.windows:,} windows", "bold"), table, "")
        if (figures := _convert_scores(mode_scores))["unfamiliar"]:
            unfamiliar, wrong_labels = format_percent(figures["unfamiliar"]), format_percent(figures["wrong_labels"])
            stdout.print(f"Of the windows, {unfamiliar} are unfamiliar and {wrong_labels} get a wrong label.\n")
        teacher = teacher_scores.get(mode)
        _print_subsets("condition", mode_scores.conditions, teacher.conditions if teacher else None)
        _print_subsets("machine", mode_scores.machines, teacher.machines if teacher else None)
        _print_classes(mode_scores, teacher)
    for mode, reason in left_out.items():
        stdout.print(to_plain_text(f"The bundle has no {mode} mode: {reason}"))


def _convert_scores(scores: "Scores") -> dict[str, Any]:
    """Return `scores` as a dict with the novelty rates. A model outside a bundle rejects no window as unfamiliar."""
    figures = msgspec.structs.asdict(scores)
    return figures if "unfamiliar" in figures else figures | {"unfamiliar": 0.0, "wrong_labels": 1 - scores.accuracy}


def _print_subsets(
    header: str, subsets: "Mapping[str, Scores]", teacher_subsets: "Mapping[str, Scores] | None", title: str = ""
) -> None:
    """Print a row for each of `subsets`, if there are any. `header` says what they are, such as "machine"."""
    table = make_table(title, header, "windows", "accuracy", *(["teacher"] if teacher_subsets else []), "lowest recall")
    for name, scores in subsets.items():
        table.add_row(
            to_plain_text(name), *format_score_cells(scores, teacher_subsets[name] if teacher_subsets else None)
        )
    if subsets:
        stdout.print(table, "")


def format_score_cells(scores: "Scores", teacher_scores: "Scores | None" = None) -> "list[Text | str]":
    """Return the window count, the accuracy, the teacher's accuracy if given, and the lowest recall."""
    accuracies = [scores.accuracy, *([teacher_scores.accuracy] if teacher_scores else [])]
    return [f"{scores.windows:,}", *map(format_percent, accuracies), format_lowest_recall(scores)]


def format_lowest_recall(scores: "Scores") -> "Text":
    """Return the lowest recall in `scores` as a percentage, after its class name unless it is 100%."""
    name, rate = scores.lowest_recall
    return to_plain_text(f"{name} " * (rate < 1) + format_percent(rate))


def _print_classes(scores: "Scores", teacher_scores: "Scores | None") -> None:
    """Print a row per true class, then the confusions as a list, which stays readable with many classes."""
    table = make_table("", "class", "windows", "recall", *(["teacher recall"] if teacher_scores else []), "precision")
    confusions = make_table("", "true class", "taken for", "windows", text_columns=2)
    for name, row in zip(scores.recall, scores.confusion, strict=True):
        rates = [
            scores.recall[name],
            *([teacher_scores.recall[name]] if teacher_scores else []),
            scores.precision[name],
        ]
        table.add_row(to_plain_text(name), f"{sum(row):,}", *map(format_percent, rates))
        for predicted_name, count in zip(scores.recall, row, strict=True):
            if count and predicted_name != name:
                confusions.add_row(to_plain_text(name), to_plain_text(predicted_name), f"{count:,}")
    for section in (table, confusions if confusions.row_count else "No window is taken for another class."):
        stdout.print(section)
        stdout.line()
