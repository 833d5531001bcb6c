"""Reads the lines of a text file, or of a workbook's sheets as if each were saved as CSV."""

import csv
import io
import sys
from collections.abc import Iterable
from pathlib import Path

from edgediag.readers.formats import READERS, check_archive_size
from edgediag.spec.errors import InputError

# Limiting detection to these keeps a single µ or ü from being decoded as a letter of another script.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# The python-calamine releases that have this option need Python 3.11.
_SHEET_OPTIONS = {"load_merged_cells": False} if sys.version_info >= (3, 11) else {}


def decode_lines(content: bytes, path: Path) -> list[str]:
    """Decode `content` in one of `ENCODINGS` and return its lines. `path` names the file in errors."""
    import chardet

    encoding = chardet.detect(content, include_encodings=ENCODINGS, max_bytes=len(content))["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is a recording, save it as one of "
            f"{', '.join(READERS)}. If not, move it away from the recordings."
        )
    return io.StringIO(content.decode(encoding, errors="replace"), newline=None).read().split("\n")


def read_sheets(path: Path) -> dict[str, list[str]]:
    """Return the lines of each sheet by title. A text file is one sheet with an empty title."""
    if READERS.get(path.suffix.lower()) != "workbook":
        return {"": decode_lines(path.read_bytes(), path)}
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    check_archive_size(path)
    with CalamineWorkbook.from_path(path) as workbook:
        titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        return {
            title: _format_rows(workbook.get_sheet_by_name(title, **_SHEET_OPTIONS).to_python()) for title in titles
        }


def _format_rows(rows: Iterable[Iterable[object]]) -> list[str]:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
    return text.getvalue().split("\n")


def _format_cell(cell: object) -> str:
    """Return `cell` as one line of text, without the `.0` that a workbook adds to an integer label."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else " ".join(str(cell).splitlines())
