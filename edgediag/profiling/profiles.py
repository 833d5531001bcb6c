"""A model's cost on this machine: size, latency at batch size 1, memory and energy."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import Struct

from edgediag.backends.base import Backend
from edgediag.backends.gpu_backend import EngineInfo, GpuBackend
from edgediag.evaluation.bundles import Recheck, Teacher
from edgediag.profiling.budgets import BudgetCheck
from edgediag.profiling.energy import Energy
from edgediag.profiling.latency import Latency, bind_model_call, time_interleaved
from edgediag.profiling.memory import measure_memory
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.models import get_mode_sensors
from edgediag.storage.manifest import Size
from edgediag.storage.probes import make_probe_windows

Calls = dict[tuple[str, str], Callable[[], object]]  # by mode, then "student" or "teacher"


@dataclass(frozen=True)
class TimingOptions:
    backend: str
    threads: int
    warmup: int
    runs: int


class Profile(Struct, kw_only=True):
    """One model's measurements; see docs/measuring.md. A teacher whose file is missing has only the size fields."""

    parameters: int | None
    macs: int | None
    flops: int | None
    file_bytes: int | None = None
    latency_ms: Latency | None = None
    not_timed: str | None = None  # why the backend could not run this teacher
    gpu_time_ms: Latency | None = None
    peak_memory_mib: float | None = None
    gpu_memory_mib: float | None = None
    system_memory_drop_mib: float | None = None
    engine: EngineInfo | None = None
    energy: Energy | None = None
    precision: str | None = None
    teacher: "Profile | None" = None
    guards: list[Recheck] | None = None
    budgets: list[BudgetCheck] | None = None


def build_profile(
    size: Size | None, file: Path, latency: Latency | None, timing: TimingOptions, window: int | None = None
) -> Profile:
    """Return a profile with `size` and `latency`. If `latency` is set, also measure the memory use of `file`."""
    parameters, macs, flops = (size.parameters, size.macs, 2 * size.macs) if size else (None, None, None)
    profile = Profile(parameters=parameters, macs=macs, flops=flops, latency_ms=latency)
    if latency is not None:
        memory = measure_memory(file, timing.backend, timing.threads, window)
        profile.file_bytes, profile.peak_memory_mib = file.stat().st_size, memory.process_peak
        profile.gpu_memory_mib, profile.system_memory_drop_mib = memory.gpu, memory.system_drop
    return profile


def add_gpu_measurements(profile: Profile, backend: Backend | None, timing: TimingOptions) -> None:
    """Set the GPU time and the engine details of `profile`, if `backend` is a GPU backend."""
    if isinstance(backend, GpuBackend):
        times = [backend.graph_runner.measure_gpu_milliseconds() for _ in range(timing.warmup + timing.runs)]
        profile.gpu_time_ms, profile.engine = Latency.from_times(times[timing.warmup :]), backend.get_engine_info()


def make_predict_call(diagnoser: Diagnoser, mode: str) -> Callable[[], object]:
    """Return a function that calls `diagnoser.predict` on a probe window with the sensors of `mode`."""
    sensors = get_mode_sensors(diagnoser.manifest, mode)
    return partial(
        diagnoser.predict,
        **{sys.intern(sensor.name): make_probe_windows([sensor], diagnoser.window)[0] for sensor in sensors},
    )


def make_bundle_calls(diagnoser: Diagnoser, teachers: Mapping[str, Teacher]) -> Calls:
    """Return the calls to time for each mode: `Diagnoser.predict` for the student, the backend for the teacher."""
    calls: Calls = {}
    for name in diagnoser.manifest.modes:
        calls[name, "student"] = make_predict_call(diagnoser, name)
        if name in teachers and not teachers[name].unsupported_reason:
            samples = make_probe_windows(get_mode_sensors(diagnoser.manifest, name), diagnoser.window)[0]
            calls[name, "teacher"] = bind_model_call(teachers[name].backend, samples)
    return calls


def measure_bundle_latencies(
    diagnoser: Diagnoser, teachers: Mapping[str, Teacher], warmup: int, runs: int
) -> dict[str, tuple[Latency, Latency | None]]:
    """Return (student latency, teacher latency or None) for each mode, from interleaved runs."""
    latencies = time_interleaved(make_bundle_calls(diagnoser, teachers), warmup, runs)
    return {name: (latencies[name, "student"], latencies.get((name, "teacher"))) for name in diagnoser.manifest.modes}
