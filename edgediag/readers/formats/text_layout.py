"""Detects the layout of a text export from its first lines: separator, decimal mark, header block and names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from edgediag.readers.formats import SEPARATORS, check_column_count
from edgediag.readers.formats.text_cells import (
    COMMENT,
    GROUPED_NUMBER,
    NUMBER,
    SPACES,
    CellKind,
    classify_cell,
    is_data_row,
    split_cells,
)
from edgediag.readers.formats.text_names import find_column_names
from edgediag.readers.rates import RATE_STATEMENT, StatedRate, parse_header_rates
from edgediag.spec.errors import InputError

# The first cell of a metadata line, such as `Gain`, `dt:` or `x0`.
HEADER_KEY_PATTERN = re.compile(r"(?!null|none|error)[a-z]{4}\D*|[a-z]+\d?:|x0", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    header: Sequence[str]  # the lines above the first row
    names: tuple[str, ...]
    kinds: tuple[CellKind, ...]
    rates: Sequence[StatedRate]  # stated in the header


def find_layout(lines: Sequence[str], source: object) -> Layout:
    """Return the layout of a file from its first `lines`, which must extend past any header block."""
    tail = [line for line in lines if re.search(r"\d", line) and not COMMENT.match(line)][-200:]
    separator = _detect_separator(tail)
    kinds = _infer_column_kinds([split_cells(line, separator) for line in tail])
    check_column_count(source, len(kinds))
    candidates = (
        index for index, line in enumerate(lines) if not COMMENT.match(line) and not RATE_STATEMENT.search(line)
    )
    start = next((index for index in candidates if is_data_row(split_cells(lines[index], separator), kinds)), None)
    if start is None or CellKind.NUMBER not in kinds:
        raise InputError(
            f"{source} has no rows of numbers at its start. "
            "Export it with one row per sample, in plain numbers such as -0.25."
        )
    while start and _is_malformed_data_row(lines[start - 1], separator, kinds):
        start -= 1
    rows = [split_cells(line, separator) for line in lines[start : start + 200] if not COMMENT.match(line)]
    if _has_index_header(rows):
        start += 1
    numbers = [cell for row in rows for cell, kind in zip(row, kinds, strict=False) if kind is CellKind.NUMBER]
    header = lines[:start]
    rates = [rate for line in header for rate in parse_header_rates(line, source)]
    return Layout(
        separator,
        _detect_decimal_mark(numbers, source),
        header,
        find_column_names(header, separator, kinds),
        kinds,
        rates,
    )


def _detect_separator(lines: Sequence[str]) -> str:
    """Return the separator that gives the largest fraction of non-text cells."""

    def score_separator(separator: str) -> float:
        rows = [split_cells(line, separator) for line in lines]
        kinds = [classify_cell(cell) for row in rows if len(row) > 1 for cell in row if cell]
        splits_majority = 2 * sum(len(row) > 1 for row in rows) > len(rows)
        return 1 - kinds.count(CellKind.TEXT) / len(kinds) if splits_majority and CellKind.NUMBER in kinds else 0

    scores = {separator: score_separator(separator) for separator in SEPARATORS}
    if not scores["\t"]:  # a tab is whitespace too, and cells between tabs may hold spaces
        scores[SPACES] = score_separator(SPACES)
    best = max(scores, key=scores.__getitem__)  # a single-column file gets the first separator
    # A single column with decimal commas looks like two columns of integers. `-0` before the comma, or a leading zero
    # after it as in `1,05`, implies a decimal comma.
    pairs = [match for line in lines if (match := re.fullmatch(r"\s*([+-]?\d+),(\d+)([eE][+-]?\d+)?\s*", line))]
    if best == "," and any(pair[1] == "-0" or re.match(r"0\d", pair[2]) for pair in pairs):
        return SEPARATORS[0]
    return best


def _infer_column_kinds(rows: Sequence[Sequence[str]]) -> tuple[CellKind, ...]:
    """Return the kind of each column. A single number makes a column numeric, so that its bad cells are reported."""
    rows = [row for row in rows if CellKind.NUMBER in map(classify_cell, row)]
    data_rows = [row for row in rows if classify_cell(row[0]) is not CellKind.TEXT]
    if 2 * len(data_rows) > len(rows):  # rows that start with text are then metadata or totals
        rows = data_rows
    if not rows:
        return ()
    column_count = Counter(map(len, rows)).most_common(1)[0][0]
    kinds_by_column = [
        {classify_cell(cell) for cell in column}
        for column in zip(*(row for row in rows if len(row) == column_count), strict=True)
    ]
    order = (CellKind.NUMBER, CellKind.TIMESTAMP, CellKind.TEXT, CellKind.EMPTY)
    return tuple(next(kind for kind in order if kind in kinds) for kinds in kinds_by_column)


def _is_malformed_data_row(line: str, separator: str, kinds: Sequence[CellKind]) -> bool:
    """Return whether `line` is a data row with an invalid cell, and not a header line such as `Gain 1.0 1.0`."""
    if COMMENT.match(line) or RATE_STATEMENT.search(line):
        return False
    row = split_cells(line, separator)
    has_fraction = any(NUMBER.fullmatch(cell) and re.search("[.,]", cell) for cell in row)
    return len(row) == len(kinds) and has_fraction and not HEADER_KEY_PATTERN.fullmatch(row[0])


def _has_index_header(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `rows` start with the header `0,1,2` that pandas writes for unnamed columns."""
    cells = [cell for cell in rows[0] if cell]
    is_index_sequence = len(rows[0]) > 1 and cells == [str(index) for index in range(len(cells))]
    return is_index_sequence and len(rows) > 1 and all("." in cell for cell in rows[1][-len(cells) :])


def _detect_decimal_mark(numbers: Sequence[str], source: object) -> str:
    punctuated = [cell for cell in numbers if "," in cell or "." in cell]
    # Next to integers such as 875, the comma in 1,234 may be a thousands separator.
    if (
        punctuated
        and all(map(GROUPED_NUMBER.fullmatch, punctuated))
        and any(re.fullmatch(r"-?\d{3}", cell) for cell in numbers)
    ):
        raise InputError(
            f"{source}: {punctuated[0]} may have a decimal mark or a thousands separator. "
            "Export the numbers without thousands separators."
        )
    return "," if 2 * sum("," in cell for cell in punctuated) > len(punctuated) else "."
