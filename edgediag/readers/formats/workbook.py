"""Spreadsheets, which are parsed like text exports."""

from pathlib import Path

from edgediag.readers.columns import Column
from edgediag.readers.formats.lines import read_sheets
from edgediag.readers.formats.text import read_lines
from edgediag.spec.errors import InputError

MAX_NOTE_LINES = 64  # a sheet this short, beside a longer one, holds notes or settings


def read(path: Path) -> list[Column]:
    sheets = read_sheets(path)
    if len(data_sheets := [title for title, lines in sheets.items() if len(lines) > MAX_NOTE_LINES]) > 1:
        raise InputError(
            f"{path} has samples in several sheets ({', '.join(data_sheets)}). Save each as a file of its own."
        )
    return read_lines(max(sheets.values(), key=len), path)
