"""Prints a bundle's summary: the size and speed gains, each guard's margin, and the verdict."""

import msgspec
from rich.text import Text

from edgediag.cli.output import format_percent, make_table, print_json, stdout, to_plain_text
from edgediag.compression.mode_selection import NOT_REQUESTED
from edgediag.profiling.latency import Latency
from edgediag.report.guard_text import (
    format_metric_name,
    format_needed_data,
    format_signed_points,
    list_subsets,
    sort_guards_by_importance,
)
from edgediag.report.machines import format_held_out_machines, format_machine_caveat, format_machine_role
from edgediag.storage.bundle import Bundle
from edgediag.storage.details import Details, read_details
from edgediag.storage.manifest import Manifest
from edgediag.storage.page import PAGE

_MAX_LISTED = 6  # the number of held-out recordings that are listed by name
_Latencies = dict[str, tuple[Latency, Latency | None]]  # per mode: of the student, and of the teacher


def print_bundle(bundle: Bundle, as_json: bool, timed: bool = False, temporary: bool = False) -> None:
    """Print the summary of `bundle`, or with `as_json` its manifest.

    With `timed`, the students and teachers are timed first, if this machine is the target. The paths of a `temporary`
    bundle are omitted, since it is about to be deleted.
    """
    manifest = bundle.manifest
    latencies = _measure_latencies(bundle) if timed and manifest.target.this_machine else {}
    report_path = str(bundle.path / PAGE) if (bundle.path / PAGE).is_file() else None
    if as_json:
        report = msgspec.to_builtins(manifest)
        for name, (student_latency, teacher_latency) in latencies.items():
            report["modes"][name] |= {"latency_ms": student_latency, "teacher_latency_ms": teacher_latency}
        print_json({"bundle": str(bundle.path), "report": report_path, **report})
        return
    if manifest.is_baseline:
        from edgediag.cli.baseline_output import print_baseline

        print_baseline(bundle)
    else:
        _print_students(bundle, latencies)
    if temporary:
        return
    stdout.print(to_plain_text(f"Bundle: {bundle.path}"), soft_wrap=True)
    if report_path:
        stdout.print(to_plain_text(f"Report: {report_path}"), soft_wrap=True)


def _print_students(bundle: Bundle, latencies: _Latencies) -> None:
    manifest, details = bundle.manifest, read_details(bundle)
    for name in manifest.modes:
        _print_mode(name, manifest, *latencies.get(name, (None, None)))
        if details:
            _print_calibration_scores(name, details)
    for name, reason in manifest.left_out.items():
        if reason != NOT_REQUESTED:
            stdout.print(to_plain_text(f"Left out: {name}, because {reason}.", "yellow"), "")
    if not_requested := [name for name, reason in manifest.left_out.items() if reason == NOT_REQUESTED]:
        stdout.print(to_plain_text(f"Modes not requested: {', '.join(not_requested)}."), "")
    _print_verdict(manifest)
    if details:
        _print_held_out(details)
    if manifest.target.core:
        stdout.print(to_plain_text(f"Target: {manifest.target.name}. `edgediag export --format c` writes its C."))
    elif not manifest.target.this_machine:
        stdout.print(to_plain_text(f"Target: {manifest.target.name}. For its latency, run `edgediag profile` there."))


def _measure_latencies(bundle: Bundle) -> _Latencies:
    from edgediag.evaluation.bundles import open_teachers
    from edgediag.profiling.profiles import measure_bundle_latencies
    from edgediag.runtime.diagnoser import Diagnoser

    diagnoser = Diagnoser(bundle.path)
    return measure_bundle_latencies(diagnoser, open_teachers(diagnoser), warmup=20, runs=200)


def _print_mode(name: str, manifest: Manifest, latency: Latency | None, teacher_latency: Latency | None) -> None:
    mode = manifest.modes[name]
    assert mode.teacher_size
    file = mode.files[0]
    other_precisions = ", ".join(other_file.precision for other_file in mode.files[1:])
    kind = "teacher" if mode.size == mode.teacher_size else "standard student" if mode.standard else "pruned student"
    gains = make_table(
        f"{name} ({file.precision}{other_precisions and f'; also {other_precisions}'})", "", "teacher", kind, "gain"
    )
    rows: list[tuple[str, float, float, int]] = [
        ("parameters", mode.teacher_size.parameters, mode.size.parameters, 0),
        ("MACs", mode.teacher_size.macs, mode.size.macs, 0),
    ]
    if latency and teacher_latency:
        rows.insert(0, ("latency (µs)", 1000 * teacher_latency.p50, 1000 * latency.p50, 1))
    for figure, teacher_value, student_value, decimals in rows:
        gain = Text(f"{teacher_value / student_value:,.1f}×" if student_value else "", "bold green")
        gains.add_row(figure, f"{teacher_value:,.{decimals}f}", f"{student_value:,.{decimals}f}", gain)
    stdout.print(gains, "", sep="\n")
    for subset in list_subsets(file.evidence):
        title = "guard" if subset == "labelled" else f"guard on {subset} windows"
        guards = make_table("", title, file.evidence.reference, "student", "may drop", "margin")
        for guard in sort_guards_by_importance(file.evidence, subset):
            figures = format_percent(guard.reference), format_percent(guard.student), f"{100 * guard.allowed_drop:.1f}"
            guards.add_row(
                to_plain_text(format_metric_name(guard) + " (rare)" * (guard.kind == "rare")),
                *figures,
                format_signed_points(guard.margin),
            )
        stdout.print(guards, "", sep="\n")


def _print_calibration_scores(mode: str, details: Details) -> None:
    mode_details, split = details.modes.get(mode), details.machine_split
    if not mode_details or not mode_details.calibration:
        return
    rows = [("whole calibration set", "", mode_details.calibration)]
    if split:
        rows += [(name, format_machine_role(split, name), scores) for name, scores in mode_details.machines.items()]
    table = make_table(
        "", "accuracy on", "held out" if split else "", "teacher", "student", "lowest recall", text_columns=2
    )
    for name, role, scores in rows:
        label, recall = scores.lowest_recall
        accuracies = map(format_percent, (scores.teacher_accuracy, scores.accuracy))
        table.add_row(
            to_plain_text(name), role, *accuracies, to_plain_text(f"{label} " * (recall < 1) + format_percent(recall))
        )
    stdout.print(table, "", sep="\n")


def _print_held_out(details: Details) -> None:
    if names := details.held_out:
        suffix = f"; and {len(names) - _MAX_LISTED:,} more, which the report lists" if len(names) > _MAX_LISTED else ""
        stdout.print(to_plain_text(f"Held out: {'; '.join(names[:_MAX_LISTED])}{suffix}."))
    if split := details.machine_split:
        for text, style in ((format_held_out_machines(split), ""), (format_machine_caveat(split), "yellow")):
            if text:
                stdout.print(to_plain_text(text, style))


def _print_verdict(manifest: Manifest) -> None:
    stdout.print(
        to_plain_text(f"Verdict: {manifest.verdict}", "bold green" if manifest.verdict == "passed" else "bold yellow")
    )
    if needed_data := format_needed_data(manifest):
        text = f"A larger drop is not ruled out. More held-out data would settle it: {', '.join(needed_data)}."
        stdout.print(to_plain_text(text))
    if manifest.held_out == "calibration":
        stdout.print(
            "The guards ran on a held-out part of the calibration set, which the teacher may have been trained on. "
            "--validation gives them recordings of their own."
        )
