"""`edgediag profile` for a bundle: choose a backend, measure each mode, and check the budgets and the guards."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from edgediag.backends import sysfs
from edgediag.backends.registry import BACKENDS
from edgediag.evaluation.bundles import (
    Teacher,
    evaluate_stored_guards,
    get_teacher_backend,
    open_teachers,
    score_bundle,
)
from edgediag.profiling.board import Board
from edgediag.profiling.budgets import check_budgets, is_target_machine
from edgediag.profiling.comparison import Comparison, compare_backends
from edgediag.profiling.energy import measure_energy, measure_mean_watts
from edgediag.profiling.latency import time_interleaved
from edgediag.profiling.machine import Machine, describe_machine
from edgediag.profiling.meters import Conditions, Meters
from edgediag.profiling.nvml import open_nvml
from edgediag.profiling.profiles import Profile, TimingOptions, add_gpu_measurements, build_profile, make_bundle_calls
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.target import TargetDevice
from edgediag.storage.bundle import open_bundle


class Report(Struct, kw_only=True):
    """The result of `edgediag profile`. Its fields are the keys of `--json` and of saved profiles."""

    backend: str
    backend_reason: str | None = None
    threads: int
    warmup: int
    runs: int
    machine: Machine
    modes: dict[str, Profile]
    comparison: Comparison | None = None
    conditions: dict[str, Conditions] | None = None  # before and after the timed runs
    target: str | None = None
    on_target: bool | None = None

    @property
    def failed_guards(self) -> list[str]:
        return [
            mode for mode, profile in self.modes.items() if any(guard.passed is False for guard in profile.guards or ())
        ]

    @property
    def failed_budgets(self) -> list[str]:
        checks = ((mode, check) for mode, profile in self.modes.items() for check in profile.budgets or ())
        return [f"{check.name} in {mode}" for mode, check in checks if check.passed is False]


def profile_bundle(
    path: Path,
    *,
    backend: str | None,
    precision: str | None,
    threads: int,
    warmup: int,
    runs: int,
    scale: float | Mapping[str, float],
    target: TargetDevice | None,
    load_data: Callable[[Diagnoser], Dataset] | None,
    novelty: bool = True,
) -> Report:
    """Return the profile of the bundle at `path` on `backend`, or on the recommended backend if that is None.

    The budgets are those of `target`, which defaults to the bundle's. If `load_data` is set, the guards are checked
    again on the data set that it returns.
    """

    def open_diagnoser(name: str, precision: str | None) -> Diagnoser:
        return Diagnoser(path, name, threads, scale=scale, precision=precision, novelty=uses_novelty)

    bundle = open_bundle(path)
    uses_novelty = novelty and all(mode.novelty_path for mode in bundle.manifest.modes.values())
    if load_data and bundle.manifest.is_baseline:
        raise InputError(
            f"{format_setting('data')} checks guards, and the baseline {path} has none. Use `edgediag evaluate`."
        )
    if load_data and not all(bundle.has_file(mode.teacher_path or "") for mode in bundle.manifest.modes.values()):
        raise InputError(
            f"{format_setting('data')} needs the teacher's files, which {path} lacks. Copy the whole bundle."
        )
    comparison, diagnoser = compare_backends(bundle.manifest, open_diagnoser, backend, precision, warmup, runs)
    dataset = load_data(diagnoser) if load_data else None
    timing = TimingOptions(comparison.recommended.backend, threads, warmup, runs)
    teachers = open_teachers(diagnoser, threads)
    if dataset and not teachers:
        raise InputError(f"{format_setting('data')} needs the teacher, which cannot run here. Use `edgediag evaluate`.")
    report = _measure_modes(diagnoser, teachers, timing)
    report.comparison = comparison
    report.backend_reason = diagnoser.backend_reason if backend else _explain_recommendation(comparison)
    _check_budgets(report, target or bundle.manifest.target)
    scores, references = score_bundle(diagnoser, teachers, dataset) if dataset else ({}, {})
    for mode, mode_scores in scores.items():
        report.modes[mode].guards = evaluate_stored_guards(
            diagnoser.students[mode].file.evidence, mode_scores, references[mode]
        )
    return report


def _explain_recommendation(comparison: Comparison) -> str:
    cpu_backend_errors = (
        reason for name, reason in comparison.unavailable.items() if name in BACKENDS and not BACKENDS[name].on_gpu
    )
    return " ".join(["No other available backend is clearly faster.", *cpu_backend_errors])


def _measure_modes(diagnoser: Diagnoser, teachers: Mapping[str, Teacher], timing: TimingOptions) -> Report:
    report = Report(**vars(timing), machine=describe_machine(), modes={})
    meters = find_meters(timing.backend)
    calls = make_bundle_calls(diagnoser, teachers)
    bundle_path = diagnoser.bundle.path
    idle_watts = measure_mean_watts(meters) if meters and meters.read_watts() else None
    conditions_before = meters.read_conditions() if meters else None
    latencies = time_interleaved(calls, timing.warmup, timing.runs)
    if meters and conditions_before:
        report.conditions = {"before": conditions_before, "after": meters.read_conditions()}
    teacher_timing = replace(timing, backend=get_teacher_backend(timing.backend).name)
    for name, mode in diagnoser.manifest.modes.items():
        loaded_student = diagnoser.students[name]
        timed_teacher_backend = teachers[name].backend if (name, "teacher") in calls else None
        report.modes[name] = student = build_profile(
            mode.size, bundle_path / loaded_student.file.path, latencies[name, "student"], timing
        )
        teacher_file = bundle_path / (mode.teacher_path or "")
        teacher = build_profile(mode.teacher_size, teacher_file, latencies.get((name, "teacher")), teacher_timing)
        student.precision, student.teacher = loaded_student.file.precision, teacher if mode.teacher_path else None
        teacher.not_timed = teachers[name].unsupported_reason if name in teachers else None
        for role, profile, backend in (
            ("student", student, loaded_student.backend),
            ("teacher", teacher, timed_teacher_backend),
        ):
            add_gpu_measurements(profile, backend, timing)
            if meters and idle_watts and backend:
                profile.energy = measure_energy(calls[name, role], meters, idle_watts)
    return report


def find_meters(backend: str) -> Meters | None:
    """Return the meters that cover `backend`, or None. A desktop GPU's meters do not cover a CPU backend."""
    if sysfs.read_compatible_names() or sysfs.read_l4t_release():
        return Board()
    if not BACKENDS[backend].on_gpu:
        return None
    if (nvml := open_nvml()) is None:
        warnings.warn("NVML is not available, so the GPU's meters are not read: pip install nvidia-ml-py", stacklevel=2)
    return nvml


def _check_budgets(report: Report, target: TargetDevice) -> None:
    report.target, report.on_target = target.name, is_target_machine(target, report.backend)
    for profile in report.modes.values() if report.on_target else ():
        measured = {
            "latency_ms": profile.latency_ms.p50 if profile.latency_ms else None,
            "peak_memory_mib": profile.peak_memory_mib,
            "energy_mj": profile.energy.above_idle_mj if profile.energy else None,
        }
        profile.budgets = check_budgets(target.budgets, measured)
