"""The `edgediag` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from edgediag.cli.baseline import baseline
from edgediag.cli.compress import compress
from edgediag.cli.demo import demo
from edgediag.cli.evaluate import evaluate
from edgediag.cli.export import export
from edgediag.cli.federate import federate
from edgediag.cli.help import PlainHelpCommand
from edgediag.cli.infer import infer
from edgediag.cli.inspect import inspect
from edgediag.cli.monitor import monitor
from edgediag.cli.options import format_option
from edgediag.cli.output import print_error, print_warning
from edgediag.cli.profile import profile
from edgediag.cli.report import report
from edgediag.cli.train import train
from edgediag.spec.errors import DeviceError, GuardError, InputError, use_setting_formatter

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, train, inspect, compress, baseline, evaluate, profile, infer, monitor, export, report):
    app.command(cls=PlainHelpCommand)(command)
app.add_typer(federate, name="federate")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"edgediag {version('edgediag')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compress motor and bearing fault classifiers for the edge, without losing the rare fault.

    Exit status: 0 done, 1 the machine failed, 2 the input is wrong, 3 a guard or budget cannot be met.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, and raise `SystemExit`. Only here do errors become messages and exit statuses."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a character of a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), use_setting_formatter(format_option):
        warnings.showwarning = lambda message, *_, **__: print_warning(message)
        try:
            try:
                app(arguments, prog_name="edgediag")
            finally:
                sys.stdout.flush()  # here, where a failure can still be reported
        except (InputError, GuardError, DeviceError) as error:
            print_error(error)
            sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, GuardError) else 1)
        except MemoryError as error:
            print_error(f"Out of memory. {error}".strip())
            sys.exit(1)
        except OSError as error:
            _drop_unwritable_output()
            print_error(f"{error.strerror}: {error.filename}" if error.filename else f"Input or output failed: {error}")
            sys.exit(1)


def _drop_unwritable_output() -> None:
    """Redirect stdout to the null device if it cannot be flushed. Otherwise Python would report that again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
