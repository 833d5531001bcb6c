"""The read-only interface to a device's power, clock and temperature meters. Values that cannot be read are None."""

from typing import Protocol

from msgspec import Struct


class Conditions(Struct, frozen=True, kw_only=True):
    """The device's power mode, clocks and temperatures, which affect latency."""

    power_mode: str | None = None
    cpu_clock_mhz: float | None = None
    gpu_clock_mhz: float | None = None
    gpu_clock_pinned: bool | None = None  # for example by `jetson_clocks`
    temperatures_c: dict[str, float] = {}


class Meters(Protocol):
    power_scope: str  # what `read_watts` measures: "board" or "GPU"

    def read_conditions(self) -> Conditions: ...

    def read_watts(self) -> float | None: ...

    def read_gpu_memory_mib(self, pid: int) -> float | None: ...
