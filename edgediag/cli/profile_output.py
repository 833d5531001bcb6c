"""Terminal output of `edgediag profile`."""

from operator import attrgetter

from edgediag.backends.registry import BACKENDS
from edgediag.cli.output import format_percent, make_table, stdout, to_plain_text
from edgediag.profiling.comparison import Comparison
from edgediag.profiling.job import Report
from edgediag.profiling.meters import Conditions
from edgediag.profiling.profiles import Profile

# Each row is (label, attribute path in `Profile`, divisor, decimal places).
_COMMON_ROWS = (
    *((name, name.lower(), 1, 0) for name in ("parameters", "MACs", "FLOPs")),
    ("file (KiB)", "file_bytes", 1024, 1),
    *((f"latency {name} (ms)", f"latency_ms.{name}", 1, 4) for name in ("mean", "p50", "p95", "p99")),
    ("peak memory (MiB)", "peak_memory_mib", 1, 1),
)
_GPU_ROWS = (
    ("GPU memory (MiB)", "gpu_memory_mib", 1, 1),
    ("drop in free memory (MiB)", "system_memory_drop_mib", 1, 1),
)
_OPTIONAL_ROWS = (
    ("engine scratch memory (KiB)", "engine.context_bytes", 1024, 1),
    ("engine file (KiB)", "engine.file_bytes", 1024, 1),
    *((f"GPU time {name} (ms)", f"gpu_time_ms.{name}", 1, 4) for name in ("p50", "p99")),
    ("power (W)", "energy.busy_watts", 1, 2),
    ("energy (mJ)", "energy.total_mj", 1, 4),
    ("energy above idle (mJ)", "energy.above_idle_mj", 1, 4),
)
_RESULT_LABELS = {True: "passed", False: "[bold red]failed"}


def print_report(report: Report) -> None:
    for mode, profile in report.modes.items():
        _print_measurements(mode, profile, report.backend)
        _print_checks(profile)
    machine, first_profile = report.machine, next(iter(report.modes.values()))
    lines = [
        f"{machine.board or machine.processor}, {machine.cores} cores, {machine.memory_mib:,} MiB",
        f"{machine.system}{f', L4T {machine.l4t}' if machine.l4t else ''}, Python {machine.python}, "
        f"ONNX Runtime {machine.onnxruntime}",
        f"Backend {report.backend}, threads {report.threads}, batch 1, "
        f"{report.warmup:,} warm-ups, {report.runs:,} runs",
    ]
    if report.backend_reason:
        lines.append(f"Why {report.backend}: {report.backend_reason}")
    if engine := first_profile.engine:
        lines.append(
            f"{engine.gpu.name}, {engine.description}, {'with' if engine.cuda_graph else 'without'} a CUDA graph"
        )
    lines += [
        f"{phase.title()}: {_format_conditions(conditions)}" for phase, conditions in (report.conditions or {}).items()
    ]
    if energy := first_profile.energy:
        lines.append(f"Power is that of the whole {energy.scope}; idle, it is {energy.idle_watts:.2f} W.")
    if report.on_target is False:
        lines.append(f"These are not figures of the target, {report.target}, so its budgets are not checked.")
    stdout.print(*map(to_plain_text, lines), sep="\n")
    if report.comparison:
        _print_comparison(report.comparison)


def _print_measurements(mode: str, profile: Profile, backend: str) -> None:
    models = [profile, profile.teacher] if profile.teacher else [profile]
    table = make_table(
        mode, "", *([f"student ({profile.precision})", "teacher", "gain"] if profile.teacher else ["model"])
    )
    optional_rows = [row for row in _OPTIONAL_ROWS if _get_measurement(profile, row[1]) is not None]
    for name, field, divisor, digits in (
        *_COMMON_ROWS,
        *(_GPU_ROWS if BACKENDS[backend].on_gpu else ()),
        *optional_rows,
    ):
        values = [_get_measurement(model, field) for model in models]
        cells = ["n/a" if value is None else f"{value / divisor:,.{digits}f}" for value in values]
        if profile.teacher:
            cells.append(f"{values[1] / values[0]:,.1f}×" if values[0] and values[1] else "")
        table.add_row(name, *cells)
    stdout.print(table, "")


def _get_measurement(profile: Profile, field: str) -> float | None:
    return None if getattr(profile, field.partition(".")[0]) is None else float(attrgetter(field)(profile))


def _print_checks(profile: Profile) -> None:
    budgets = make_table("", "budget", "limit", "measured", "result")
    for check in profile.budgets or ():
        measured = "n/a" if check.measured is None else f"{check.measured:,.4g}"
        result = "no sensor" if check.passed is None else _RESULT_LABELS[check.passed]
        budgets.add_row(check.name, f"{check.limit:,g}", measured, result)
    guards = make_table("", "guard", "reference", "student", "allowed drop", "result")
    for guard in profile.guards or ():
        name = "accuracy" if guard.label is None else f"{guard.label} recall"
        result = "no windows" if guard.passed is None else _RESULT_LABELS[guard.passed]
        guards.add_row(
            to_plain_text(name), *map(format_percent, (guard.reference, guard.student, guard.allowed_drop)), result
        )
    for table in (budgets, guards):
        if table.row_count:
            stdout.print(table, "")


def _format_conditions(conditions: Conditions) -> str:
    pinned = {True: " (pinned)", False: " (not pinned)", None: ""}[conditions.gpu_clock_pinned]
    parts = (
        conditions.power_mode and f"power mode {conditions.power_mode}",
        conditions.cpu_clock_mhz and f"CPU {conditions.cpu_clock_mhz:,.0f} MHz",
        conditions.gpu_clock_mhz and f"GPU {conditions.gpu_clock_mhz:,.0f} MHz{pinned}",
        conditions.temperatures_c and f"at most {max(conditions.temperatures_c.values()):.0f} °C",
    )
    return ", ".join(str(part) for part in parts if part) or "no sensor can be read"


def _print_comparison(comparison: Comparison) -> None:
    stdout.line()
    if len(comparison.choices) > 1:
        table = make_table(comparison.mode, "backend", "precision", "p50 (ms)", "p99 (ms)", text_columns=2)
        for choice in comparison.choices:
            table.add_row(
                choice.backend, choice.precision, f"{choice.latency_ms.p50:.4f}", f"{choice.latency_ms.p99:.4f}"
            )
        stdout.print(table, "")
    best = comparison.recommended
    stdout.print(
        to_plain_text(
            f"Use --backend {best.backend}{'' if best.is_default else f' --precision {best.precision}'}", "bold"
        )
    )
    if comparison.unavailable:
        stdout.print(f"Not available: {', '.join(comparison.unavailable)}. Ask for one by name to see why.")
