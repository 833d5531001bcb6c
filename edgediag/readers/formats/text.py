"""CSV, TSV and instrument text exports. The layout is detected from the first lines; Arrow parses the rows."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from edgediag.readers.columns import Column
from edgediag.readers.formats.arrow import extract_table_columns
from edgediag.readers.formats.lines import decode_lines
from edgediag.readers.formats.text_cells import SPACES, CellKind, classify_cell
from edgediag.readers.formats.text_layout import Layout, find_layout
from edgediag.readers.formats.text_names import REMARK_NAME
from edgediag.readers.formats.text_rows import filter_data_rows
from edgediag.spec.errors import InputError

HEAD_BYTES = 2**18  # the header block and some rows must fit in here
HEAD_LINES = 2**12
NULL_VALUES = ["", " "]


def read(path: Path) -> list[Column]:
    layout = find_layout(_read_head_lines(path), path)
    table = _parse_plain(path, layout)
    if table is None:
        table = _parse_lines(decode_lines(path.read_bytes(), path), layout, path)
    return _extract_columns(table, layout, path)


def read_lines(lines: Sequence[str], path: Path) -> list[Column]:
    layout = find_layout(lines[:HEAD_LINES], path)
    return _extract_columns(_parse_lines(lines, layout, path), layout, path)


def _read_head_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    lines = decode_lines(head, path)
    return lines if len(head) < HEAD_BYTES else lines[:-1]  # the last line is incomplete


def _parse_plain(path: Path, layout: Layout) -> pyarrow.Table | None:
    """Parse the file directly with Arrow, which is fast. Return None unless only data rows follow the header."""
    if layout.separator == SPACES:
        return None
    try:
        table = _parse_csv(path, layout, use_threads=True)
    except pyarrow.ArrowInvalid:
        return None
    # Arrow accepts any text in a date column, such as that of a footer `Mean,0.1,0.2`.
    ends_in_text = (
        layout.kinds[0] is not CellKind.TEXT and len(table) and classify_cell(str(table[0][-1])) is CellKind.TEXT
    )
    return None if ends_in_text else table


def _parse_lines(lines: Sequence[str], layout: Layout, path: Path) -> pyarrow.Table:
    rows = pyarrow.BufferReader("\n".join(filter_data_rows(lines, layout)).encode())
    try:
        return _parse_csv(rows, layout, use_threads=False)  # with one thread, Arrow numbers the row in its error
    except pyarrow.ArrowInvalid as error:
        raise InputError(
            f"{path} has a row that does not fit those before it ({_format_arrow_error(str(error), layout)}). "
            "If it is the last, the file may be truncated. Correct or remove that row."
        ) from error


def _parse_csv(source: Path | pyarrow.BufferReader, layout: Layout, *, use_threads: bool) -> pyarrow.Table:
    keys = [str(index) for index in range(len(layout.kinds))]
    types = {CellKind.NUMBER: pyarrow.float64(), CellKind.TEXT: pyarrow.binary()}
    return pyarrow.csv.read_csv(
        source,
        pyarrow.csv.ReadOptions(use_threads=use_threads, skip_rows=len(layout.header), column_names=keys),
        pyarrow.csv.ParseOptions(delimiter=layout.separator),
        pyarrow.csv.ConvertOptions(
            column_types={key: types[kind] for key, kind in zip(keys, layout.kinds, strict=True) if kind in types},
            null_values=NULL_VALUES,
            strings_can_be_null=True,
            decimal_point=layout.decimal,
        ),
    )


def _extract_columns(table: pyarrow.Table, layout: Layout, path: Path) -> list[Column]:
    # An empty column comes from a stray separator, unless it has a name: then it is a sensor without data.
    column_indices = [
        index for index, values in enumerate(table.columns) if layout.names[index] or values.null_count < len(values)
    ]
    column_indices = [
        index
        for index in column_indices
        if layout.kinds[index] is not CellKind.TEXT and not REMARK_NAME.fullmatch(layout.names[index])
    ]
    table = table.rename_columns(layout.names).select(column_indices)
    if table.columns and all(values.null_count for values in table.columns):
        table = table.filter(np.any([values.is_valid().to_numpy() for values in table.columns], axis=0))  # empty rows
    return extract_table_columns(table, path, layout.rates)


def _format_arrow_error(message: str, layout: Layout) -> str:
    """Return Arrow's error `message` with column names in place of indices."""

    def describe_column(match: re.Match[str]) -> str:
        return f"column {layout.names[int(match[1])] or int(match[1]) + 1}"

    message = re.sub(r"In CSV column #(\d+)", describe_column, message, count=1).replace("Row #", "row ")
    return re.sub(r"CSV (parse error: |conversion error to double: )", "", message)[:200]
