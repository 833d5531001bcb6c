"""Energy per inference. Power meters are much slower than one inference, so power is averaged over a loop of calls."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from msgspec import Struct

from edgediag.profiling.meters import Meters

SETTLING_SECONDS, SAMPLING_SECONDS = 1.0, 2.0  # meters average over up to a second
_READING_COUNT = 20


class Energy(Struct, frozen=True):
    scope: str  # what the meter covers: the board, or the GPU
    idle_watts: float
    busy_watts: float
    total_mj: float  # per inference, back to back
    above_idle_mj: float


def measure_mean_watts(meters: Meters) -> float | None:
    """Wait for `meters` to settle, then return their mean power, or None if no reading succeeds."""
    time.sleep(SETTLING_SECONDS)
    readings = []
    for _ in range(_READING_COUNT):
        time.sleep(SAMPLING_SECONDS / _READING_COUNT)
        if (watts := meters.read_watts()) is not None:
            readings.append(watts)
    return fmean(readings) if readings else None


def measure_energy(call: Callable[[], object], meters: Meters, idle_watts: float) -> Energy | None:
    """Run `call` in a loop while sampling `meters`, and return its energy, or None if no reading succeeds."""
    with ThreadPoolExecutor(1) as pool:
        watts_future, start, call_count = pool.submit(measure_mean_watts, meters), time.perf_counter(), 0
        while not (call_count and watts_future.done()):
            call()
            call_count += 1
        milliseconds = 1000 * (time.perf_counter() - start) / call_count
    if (watts := watts_future.result()) is None:
        return None
    return Energy(
        meters.power_scope, idle_watts, watts, watts * milliseconds, max(watts - idle_watts, 0) * milliseconds
    )
