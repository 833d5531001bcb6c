"""The events that the monitor sends to its outputs. Each is one JSON object, with its type in the `event` key."""

from collections.abc import Callable
from datetime import datetime, timezone

from msgspec import Struct, field

from edgediag.monitor.states import State


def format_utc_now() -> str:
    """Return the current UTC time in ISO 8601 format, with milliseconds."""
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class StateChange(Struct, kw_only=True, tag_field="event", tag="state"):
    time: str = field(default_factory=format_utc_now)
    machine: str
    state: State
    fault: str | None
    previous: State | None
    reason: str | None
    signal_seconds: float  # the duration of this machine's signal since the monitor started
    sequence: int = 0  # set by the journal


class ChannelStatistics(Struct):
    """One channel's statistics over a summary interval. A value is None if it cannot be measured."""

    sensor: str
    channel: int
    unit: str | None
    rms: float | None
    peak: float | None
    kurtosis: float | None
    velocity_rms: float | None  # mm/s


class Summary(Struct, kw_only=True, tag_field="event", tag="summary"):
    """One machine's statistics over an interval. `shares` and the other ratios are fractions of all its `windows`."""

    time: str = field(default_factory=format_utc_now)
    machine: str
    state: State | None
    fault: str | None
    seconds: float  # the signal duration
    windows: int
    shares: dict[str, float]
    unfamiliar: float
    stopped: float
    no_signal: float
    dead: dict[str, float]
    clipped: dict[str, float]
    novelty: float | None  # the median
    peak_novelty: float | None
    channels: list[ChannelStatistics]


class Notice(Struct, kw_only=True, tag_field="event", tag="notice"):
    time: str = field(default_factory=format_utc_now)
    machine: str | None
    message: str


Event = StateChange | Summary | Notice
Notify = Callable[[str], None]  # emits a notice with the message; thread-safe


class LatestEvents:
    """Each machine's last state change, last summary and running totals. Other threads may read them."""

    def __init__(self, machines: list[str], states: dict[str, StateChange]) -> None:
        self.states = {name: states.get(name) for name in machines}
        self.summaries: dict[str, Summary | None] = dict.fromkeys(machines)
        self.change_counts, self.window_counts = dict.fromkeys(machines, 0), dict.fromkeys(machines, 0)

    def send(self, event: Event) -> None:
        if isinstance(event, StateChange):
            self.states[event.machine] = event
            self.change_counts[event.machine] += 1
        elif isinstance(event, Summary):
            if event.windows or event.state == "no data":  # a logger may send nothing for many intervals
                self.summaries[event.machine] = event
            self.window_counts[event.machine] += event.windows
