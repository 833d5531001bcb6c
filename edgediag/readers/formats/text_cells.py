"""Splits a line of text into cells, and classifies their contents."""

import csv
import re
from collections.abc import Sequence
from enum import Enum

SPACES = " "  # as a separator: any run of whitespace
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,' \xa0\u202f]\d{3})+([.,]\d+)?")
# Classified as a number, so that the row is reported and its column is not skipped as text.
MALFORMED_NUMBER = re.compile(r"[−(-]?\d+[.,]\d+(\)|-| ?[a-zµ%°][^\s,;|]{0,5})?", re.IGNORECASE)
DATE = r"\d+[-/.](\d+|[^\W\d]{3,9})[-/.]\d+"
TIMESTAMP = re.compile(
    rf"{DATE}|({DATE},?[ T_]*|[^:]{{0,20}}\d{{4}},? )?\d+:\d\d[\d:.,+Z -]*([AP]M|UTC|GMT)?", re.IGNORECASE
)
# Does not match a spreadsheet's #N/A or #DIV/0!, nor a row whose first cell is empty.
COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|NV\b)|%|//|\*\*|;(?![\s;]*[-+\"]?[\d.,]))")


class CellKind(Enum):
    EMPTY, NUMBER, TIMESTAMP, TEXT = range(4)


def split_cells(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def classify_cell(cell: str) -> CellKind:
    if not cell:
        return CellKind.EMPTY
    if NUMBER.fullmatch(cell) or GROUPED_NUMBER.fullmatch(cell) or MALFORMED_NUMBER.fullmatch(cell):
        return CellKind.NUMBER
    return CellKind.TIMESTAMP if TIMESTAMP.fullmatch(cell) else CellKind.TEXT


def is_data_row(row: Sequence[str], kinds: Sequence[CellKind]) -> bool:
    """Return whether each cell of `row` matches its column's entry in `kinds`. Trailing text cells are allowed."""
    cell_kinds = [classify_cell(cell) for cell in row]
    return (
        len(row) >= len(kinds)
        and CellKind.NUMBER in cell_kinds[: len(kinds)]
        and CellKind.NUMBER not in cell_kinds[len(kinds) :]
        and (kinds[0], cell_kinds[0]) != (CellKind.EMPTY, CellKind.TEXT)  # a setting, above a column that is left empty
        and all(
            cell in (column_kind, CellKind.EMPTY) or column_kind in (CellKind.TEXT, CellKind.EMPTY)
            for cell, column_kind in zip(cell_kinds, kinds, strict=False)
        )
    )
