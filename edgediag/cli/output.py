"""Terminal output that all commands share. Results go to stdout; progress, warnings and errors go to stderr."""

import json
import os

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from edgediag.spec.text import escape_control_characters

stdout = Console(highlight=False, emoji=False)
stderr = Console(highlight=False, emoji=False, stderr=True)


def to_plain_text(text: object, style: str = "") -> Text:
    """Return user-supplied `text`, such as a class or file name, as a `Text` in which rich interprets no markup."""
    return Text(escape_control_characters(text), style)


def escape_csv_cell(text: object) -> str:
    """Return user-supplied `text` as a CSV cell that a spreadsheet will not evaluate as a formula."""
    cell = escape_control_characters(text)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def format_percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def make_table(title: object, *headers: object, text_columns: int = 1) -> Table:
    """Return a table with `text_columns` left-aligned columns, then right-aligned ones. Cells wrap, never truncate."""
    columns = (
        Column(to_plain_text(header), justify="left" if index < text_columns else "right", overflow="fold")
        for index, header in enumerate(headers)
    )
    heading = to_plain_text(title, "bold") if title else None
    return Table(*columns, title=heading, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def print_json(report: object, indent: int | None = 2) -> None:
    """Print dicts, lists, dataclasses and structs as JSON, in ASCII whatever the terminal's encoding."""
    print(json.dumps(msgspec.to_builtins(report, enc_hook=os.fspath), indent=indent, allow_nan=False))


def print_error(message: object) -> None:
    _print_notice(Text("Error: ", "bold red"), message)


def print_warning(message: object) -> None:
    _print_notice(Text("Warning: ", "yellow"), message)


def _print_notice(heading: Text, message: object) -> None:
    # Not wrapped, so that a path or a command in it can be copied whole.
    lines = Text("\n").join(to_plain_text(line) for line in str(message).split("\n"))
    stderr.print(Text.assemble(heading, lines), soft_wrap=True)
