"""The monitor's live table, for a terminal."""

import time
from collections.abc import Iterable

from rich.live import Live
from rich.table import Table
from rich.text import Text

from edgediag.cli.output import format_percent, make_table, stdout, to_plain_text
from edgediag.monitor.events import LatestEvents, Notice

# The table's rows are sorted in this order, so that a short terminal still shows the most urgent states.
_STATE_STYLES = {
    "fault": "bold red",
    "unfamiliar": "bold yellow",
    "sensor fault": "magenta",
    "no data": "magenta",
    "starting": "dim",
    "stopped": "blue",
    "healthy": "green",
}


class LiveTable(Live):
    def __init__(self) -> None:
        super().__init__(console=stdout, auto_refresh=False)
        self._next_draw_time = 0.0

    def show(self, latest: LatestEvents) -> None:
        """Redraw the table from `latest`. Redraws are rate-limited, so that a long table does not slow diagnosis."""
        if (start_time := time.monotonic()) >= self._next_draw_time:
            self.update(build_machines_table(latest), refresh=True)
            self._next_draw_time = start_time + 20 * (time.monotonic() - start_time)  # about 5% of the time

    def print_notice(self, notice: Notice) -> None:
        self.console.print(format_notice(notice), soft_wrap=True)


def format_notice(notice: Notice) -> Text:
    return to_plain_text(f"{notice.time} {notice.machine + ': ' if notice.machine else ''}{notice.message}")


def build_machines_table(latest: LatestEvents) -> Table:
    """Return a table with each machine's state and last summary. Channel statistics are maxima over the channels."""
    table = make_table(
        "", "machine", "state", "since (UTC)", "unfamiliar", "novelty", "kurtosis", "mm/s", text_columns=3
    )
    states = {name: change.state if change else "starting" for name, change in latest.states.items()}
    for name in sorted(states, key=lambda name: list(_STATE_STYLES).index(states[name])):
        change, summary, cells = latest.states[name], latest.summaries[name], []
        if summary and summary.windows:
            kurtoses, velocities = zip(
                *((channel.kurtosis, channel.velocity_rms) for channel in summary.channels), strict=True
            )
            cells = [
                format_percent(summary.unfamiliar),
                *map(_format_maximum, ([summary.novelty], kurtoses, velocities)),
            ]
        state = f"fault: {change.fault}" if change and change.fault else states[name]
        since = change.time[5:19].replace("T", " ") if change else ""
        table.add_row(to_plain_text(name), to_plain_text(state, _STATE_STYLES[states[name]]), since, *cells)
    return table


def _format_maximum(values: Iterable[float | None]) -> str:
    measured = [value for value in values if value is not None]
    return f"{max(measured):.2f}" if measured else ""
