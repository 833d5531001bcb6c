"""`edgediag monitor`"""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgediag.cli.output import stderr, stdout, to_plain_text
from edgediag.spec.errors import InputError, use_setting_formatter

if TYPE_CHECKING:
    from edgediag.monitor.service import Monitor


def monitor(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The machines, their sources and the outputs.")],
    check: Annotated[
        bool, typer.Option("--check", help="Check the config and its bundles, and start nothing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines in a terminal too.")] = False,
) -> None:
    """Watch machines, and report their states, alarms and trends.

    In a terminal it shows a live table, and elsewhere it prints JSON lines. SIGHUP loads the bundles again.

    \b
    Example:
      edgediag monitor examples/monitor/monitor.toml
    """
    if os.name != "posix":
        raise InputError("monitor runs on Linux and macOS. On Windows, run it in WSL.")
    if not all(map(find_spec, ("paho", "prometheus_client"))):
        raise InputError("This needs the extra `monitor`. In edgediag's checkout, run: pip install './device[monitor]'")
    early_reloads: list[int] = []  # a SIGHUP while the bundles are being opened must not terminate the process
    with (
        _handle_signal(signal.SIGHUP, lambda: early_reloads.append(1)),
        _handle_signal(signal.SIGTERM, lambda: sys.exit(0)),
    ):
        from edgediag.monitor.config import format_config_setting, read_config
        from edgediag.monitor.service import Monitor

        with use_setting_formatter(format_config_setting):
            monitor_config = read_config(config)
            service = Monitor(monitor_config, config.absolute().parent)
            if check:
                stdout.print(
                    to_plain_text(f"The config is valid. Machines: {', '.join(monitor_config.machines)}"),
                    soft_wrap=True,
                )
                return
            with (
                _handle_signal(signal.SIGHUP, service.reload),
                _handle_signal(signal.SIGTERM, service.stop),
                _handle_signal(signal.SIGINT, service.stop),
            ):
                if early_reloads:
                    service.reload()
                shows_table = sys.stdout.isatty() and not as_json
                _run_service(service, shows_table, as_json or not (shows_table or monitor_config.json_lines))


def _run_service(service: "Monitor", shows_table: bool, to_stdout: bool) -> None:
    import resource

    from edgediag.cli.monitor_output import LiveTable, format_notice

    with contextlib.suppress(ValueError, OSError):  # each command takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    warnings.simplefilter("always", UserWarning, append=True)  # else the warning registry grows with every file
    warnings.showwarning = lambda message, *_, **__: service.notify(None, message)
    if shows_table:
        with LiveTable() as table:
            service.run(False, table.print_notice, table.show)
    elif to_stdout:
        service.run(True, lambda _: None, lambda _: None)
    else:
        service.run(False, lambda notice: stderr.print(format_notice(notice), soft_wrap=True), lambda _: None)


@contextlib.contextmanager
def _handle_signal(signal_number: int, action: Callable[[], object]) -> Iterator[None]:
    previous_handler = signal.signal(signal_number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
