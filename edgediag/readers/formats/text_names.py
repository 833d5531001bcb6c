"""Finds the column names in the header block of a text export."""

import re
from collections.abc import Iterator, Sequence

from edgediag.readers.formats.text_cells import COMMENT, SPACES, CellKind, classify_cell, split_cells
from edgediag.readers.names import infer_quantity, is_time
from edgediag.readers.rates import RATE_STATEMENT

UNIT = re.compile(
    r"[(\[].*[)\]]|([kmµμun]?([sgvam]|pa|n|nm|hz)|sec|seconds?|volts?|\S{1,4}/\S{1,4}|.?c|deg ?c|rpm|db|counts?|[-%])?",
    re.IGNORECASE,
)
REMARK_NAME = re.compile(r"comments?|notes?|remarks?", re.IGNORECASE)
LEGEND = re.compile(r"(legend|headers?|columns|((channel|column) )?names?):?", re.IGNORECASE)


def find_column_names(header: Sequence[str], separator: str, kinds: Sequence[CellKind]) -> tuple[str, ...]:
    """Return the names from a `Legend` line, or else from the last full row of `header`, with any units below it."""
    rows: list[tuple[str, ...]] = []
    for line in (line for line in header if not RATE_STATEMENT.search(line)):
        for cells in _generate_splits(line, separator):
            is_legend = len(cells) > 1 and kinds[0] is not CellKind.TEXT and LEGEND.fullmatch(cells[0])
            if is_legend:  # the keyword precedes the names, or replaces the first
                cells = cells[1:] if any(cells[len(kinds) :]) else ["", *cells[1:]]
            elif (
                separator == SPACES
                and len(cells) < len(kinds)
                and kinds[:2] == (CellKind.TIMESTAMP, CellKind.TIMESTAMP)
            ):
                cells = ["", *cells]  # a date and a time under one name
            if not (names := _parse_names(cells, kinds)):
                continue
            if is_legend:
                return names
            if rows and all(map(UNIT.fullmatch, names)):
                rows.append(tuple(map(_append_unit, rows[-1], names)))
            elif not (
                rows and COMMENT.match(line) and _has_descriptive_name(rows[-1]) and not _has_descriptive_name(names)
            ):
                rows.append(names)
            break
    return rows[-1] if rows else ("",) * len(kinds)


def _append_unit(name: str, cell: str) -> str:
    unit = cell.strip("()[]")
    return f"{name} ({unit})" if unit and not name.endswith((f"({unit})", f"[{unit}]")) else name


def _generate_splits(line: str, separator: str) -> Iterator[list[str]]:
    """Yield each way to split `line` into names, without its comment mark. Space-separated names may contain spaces."""
    line = line.lstrip("#%/!; ".replace(separator.strip(), ""))
    if separator == SPACES:
        yield [cell.strip('"') for cell in re.findall(r"\"[^\"]*\"|\S+(?: [(\[]\S*[)\]])?", line)]
        yield re.split(r"\s{2,}", line.strip())
    else:
        yield split_cells(line, separator)


def _parse_names(cells: Sequence[str], kinds: Sequence[CellKind]) -> tuple[str, ...]:
    """Return `cells` if they name every column, or else (). The first may be empty, and a remark column may follow."""
    names = (*cells, *[""] * len(kinds))[: len(kinds)]
    required_names = [name for name, kind in zip(names, kinds, strict=True) if kind is not CellKind.EMPTY]
    is_setting = any(classify_cell(name) is not CellKind.TEXT and len(name) > 2 for name in names)  # as in `Speed,900`
    has_extra_cells = any(cell and not REMARK_NAME.fullmatch(cell) for cell in cells[len(kinds) :])
    return names if any(required_names) and all(required_names[1:]) and not is_setting and not has_extra_cells else ()


def _has_descriptive_name(names: Sequence[str]) -> bool:
    return any(is_time(name) or infer_quantity(name) for name in names)
