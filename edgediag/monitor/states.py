"""Debouncing of per-window conditions into a stable machine state. All durations are in seconds of signal."""

from typing import Literal, NamedTuple, get_args

State = Literal["healthy", "fault", "unfamiliar", "stopped", "sensor fault", "no data"]
STATES: tuple[State, ...] = get_args(State)
_TOLERANCE_SECONDS = 1e-9
_TAKEOVER_RATIO = 2  # a condition replaces the current alarm's if it is over this many times as frequent


class Condition(NamedTuple):
    state: State
    fault: str | None = None  # the class name, if `state` is "fault"

    @property
    def is_alarm(self) -> bool:
        return self.state in ("fault", "unfamiliar")


HEALTHY, UNFAMILIAR, STOPPED = Condition("healthy"), Condition("unfamiliar"), Condition("stopped")
SENSOR_FAULT, NO_DATA = Condition("sensor fault"), Condition("no data")


class Debouncer:
    """A flag with on and off delays. An input present for over `min_fraction` of the time raises and holds it."""

    def __init__(self, on_delay: float, off_delay: float, min_fraction: float) -> None:
        self._on_delay, self._off_delay, self._absence_weight = on_delay, off_delay, min_fraction / (1 - min_fraction)
        self.is_raised = False
        self.progress = 0.0  # seconds accumulated toward the next toggle

    def update(self, is_present: bool, seconds: float) -> None:
        """Advance by `seconds`, during which the input was present or absent."""
        if self.is_raised:
            change, delay = -seconds / self._absence_weight if is_present else seconds, self._off_delay
        else:
            change, delay = seconds if is_present else -seconds * self._absence_weight, self._on_delay
        self.progress = max(self.progress + change, 0)
        if self.progress >= delay - _TOLERANCE_SECONDS:
            self.set(not self.is_raised)

    def set(self, is_raised: bool) -> None:
        self.is_raised, self.progress = is_raised, 0.0


class StateTracker:
    """Tracks one machine's `state`, which is None until the first state is established."""

    def __init__(self, on_delay: float, off_delay: float, min_fraction: float, state: Condition | None = None) -> None:
        """`state` is the state that was restored from the journal, if any."""
        self._on_delay = on_delay
        # All alarm conditions share one debouncer, so a fault is raised on time even if its windows differ in class.
        self._alarm, self._sensor_fault = (Debouncer(on_delay, off_delay, min_fraction) for _ in range(2))
        self._stopped = Debouncer(on_delay, on_delay, 0.5)
        self.state: Condition | None
        self._alarm_condition: Condition | None  # None unless an alarm is raised
        self._healthy_seconds: float  # the healthy duration since the last state change, capped at `on_delay`
        self._reset(state)

    def update(self, window_condition: Condition, has_dead_sensor: bool, seconds: float) -> bool:
        """Process one window of `seconds`, and return whether any internal state changed.

        If nothing changed, further identical windows change nothing either, and the caller may skip them.
        """
        previous_snapshot = self._get_snapshot()
        self._stopped.update(window_condition == STOPPED, seconds)
        self._sensor_fault.update(has_dead_sensor, seconds)
        self._update_alarm(window_condition, seconds)
        is_healthy = window_condition == HEALTHY and not has_dead_sensor
        self._healthy_seconds = min(self._healthy_seconds + seconds * is_healthy, self._on_delay)

        if self._stopped.is_raised:
            if self.state != STOPPED:
                self._reset(STOPPED)
        elif raised_condition := self._alarm_condition or (SENSOR_FAULT if self._sensor_fault.is_raised else None):
            if raised_condition != self.state:
                self.state, self._healthy_seconds = raised_condition, 0.0
        elif is_healthy and self._healthy_seconds >= self._on_delay - _TOLERANCE_SECONDS:
            self.state = HEALTHY
        return self._get_snapshot() != previous_snapshot

    def mark_no_data(self) -> None:
        """Enter the `no data` state, which resets all delays."""
        if self.state != NO_DATA:
            self._reset(NO_DATA)

    def _reset(self, state: Condition | None) -> None:
        self.state, self._alarm_condition = state, state if state and state.is_alarm else None
        self._alarm.set(self._alarm_condition is not None)
        self._sensor_fault.set(state == SENSOR_FAULT)
        self._stopped.set(state == STOPPED)
        self._healthy_seconds = 0.0
        self._leads: dict[Condition, float] = {}  # each condition's lead over `_alarm_condition`, in seconds

    def _update_alarm(self, window_condition: Condition, seconds: float) -> None:
        self._alarm.update(window_condition.is_alarm, seconds)
        if window_condition == self._alarm_condition:
            leads = ((condition, lead - _TAKEOVER_RATIO * seconds) for condition, lead in self._leads.items())
            self._leads = {condition: lead for condition, lead in leads if lead > 0}
        elif window_condition.is_alarm:
            self._leads[window_condition] = self._leads.get(window_condition, 0) + seconds
        if not self._alarm.is_raised:
            if not self._alarm.progress:
                self._alarm_condition, self._leads = None, {}
        elif (
            self._alarm_condition is None or self._leads.get(window_condition, 0) >= self._on_delay - _TOLERANCE_SECONDS
        ):
            self._alarm_condition, self._leads = max(self._leads, key=self._leads.__getitem__), {}

    def _get_snapshot(self) -> tuple[object, ...]:
        alarm, sensor, stopped = self._alarm, self._sensor_fault, self._stopped
        progress = alarm.progress, sensor.progress, stopped.progress, self._healthy_seconds, sum(self._leads.values())
        return self.state, self._alarm_condition, sensor.is_raised, stopped.is_raised, progress
