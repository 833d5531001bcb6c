"""Finding the fastest backend and precision on this machine. For a small student, that is often a CPU backend."""

from collections.abc import Callable

from msgspec import Struct

from edgediag.backends.registry import BACKENDS, ONNXRUNTIME
from edgediag.profiling.latency import SIGNIFICANT_LATENCY_RATIO, Latency, time_interleaved
from edgediag.profiling.profiles import make_predict_call
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.models import get_compatible_files
from edgediag.spec.errors import DeviceError, InputError, UnsupportedError
from edgediag.storage.manifest import Manifest


class TimedConfiguration(Struct, frozen=True):
    backend: str
    precision: str
    is_default: bool  # whether this is the backend's default precision
    latency_ms: Latency


class Comparison(Struct, frozen=True):
    mode: str
    choices: list[TimedConfiguration]
    recommended: TimedConfiguration
    unavailable: dict[str, str]  # the reason for each backend or precision that was not timed


def compare_backends(
    manifest: Manifest,
    open_diagnoser: Callable[[str, str | None], Diagnoser],
    backend: str | None,
    precision: str | None,
    warmup: int,
    runs: int,
) -> tuple[Comparison, Diagnoser]:
    """Time the all-sensor mode with each backend and precision, or only with `backend` and `precision` if they are set.

    Return the comparison, and the diagnoser that `infer` would open for the recommended backend and `precision`.
    """
    mode = next(iter(manifest.modes))
    diagnosers: dict[tuple[str, str], Diagnoser] = {}
    default_diagnosers: dict[str, Diagnoser] = {}
    unavailable: dict[str, str] = {}
    # A requested backend is resolved as in `infer`, so `cpu` becomes `native` or `onnxruntime`.
    for requested_backend in [backend] if backend else BACKENDS:
        try:
            diagnoser = open_diagnoser(requested_backend, precision)
        except (InputError, DeviceError) as error:
            # If a usable ONNX Runtime fails at the default precision, the bundle or the options are invalid.
            if backend or (
                requested_backend == ONNXRUNTIME.name and not precision and not isinstance(error, UnsupportedError)
            ):
                raise
            unavailable[requested_backend] = str(error)
            continue
        default_diagnosers[name := diagnoser.backend] = diagnoser
        diagnosers[name, diagnoser.students[mode].file.precision] = diagnoser
        for other_precision in () if precision else get_compatible_files(manifest, mode, BACKENDS[name]):
            try:
                diagnosers[name, other_precision] = diagnosers.get((name, other_precision)) or open_diagnoser(
                    name, other_precision
                )
            except InputError as error:
                unavailable[f"{name} {other_precision}"] = str(error)
    if not default_diagnosers:
        raise InputError("\n".join(f"{name}: {reason}" for name, reason in unavailable.items()))

    calls = {key: make_predict_call(candidate, mode) for key, candidate in diagnosers.items()}
    latencies = time_interleaved(calls, warmup, runs)
    choices = [
        TimedConfiguration(*key, not precision and candidate is default_diagnosers[key[0]], latencies[key])
        for key, candidate in diagnosers.items()
    ]
    # Earlier choices need less setup, so a later one must be faster by more than timing noise.
    best = choices[0]
    for choice in choices:
        if choice.latency_ms.p50 < SIGNIFICANT_LATENCY_RATIO * best.latency_ms.p50:
            best = choice
    return Comparison(mode, choices, best, unavailable), default_diagnosers[best.backend]
