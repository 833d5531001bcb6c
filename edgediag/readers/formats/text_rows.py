"""Separates the data rows of a text export from comments, repeated headers and the footer."""

import re
from collections.abc import Iterator, Sequence

from edgediag.readers.formats.text_cells import COMMENT, SPACES, CellKind, classify_cell, is_data_row, split_cells
from edgediag.readers.formats.text_layout import Layout
from edgediag.readers.rates import RATE_STATEMENT

MAX_FOOTER_LINES = 50
BLANK_CHARACTERS = ' \t,;|"\x1a\0'


def filter_data_rows(lines: Sequence[str], layout: Layout) -> Iterator[str]:
    """Yield `lines` in a form that Arrow can parse. Non-data lines are blanked, which preserves the line numbers.

    A line that may be a malformed row is kept, for Arrow to report.
    """
    separator, column_count, start = layout.separator, len(layout.kinds), len(layout.header)
    # A logger writes its header again with each segment. Dates may differ then, but names and rates may not.
    header_lines = {line.strip() for line in layout.header}
    header_keys = {_get_first_word(line) for line in layout.header if not RATE_STATEMENT.search(line)} - {
        _get_first_word(" ".join(layout.names)),
        "",
    }
    yield from [""] * start
    for line in lines[start : _find_footer_start(lines, layout)]:
        if not line[:1].isdigit():
            is_comment = COMMENT.match(line) and not RATE_STATEMENT.search(line)
            is_repeated_header = line.strip() in header_lines or (
                _get_first_word(line) in header_keys and layout.kinds[0] is not CellKind.TEXT
            )
            if is_comment or is_repeated_header or not line.strip(BLANK_CHARACTERS):
                yield ""
                continue
        if separator == SPACES:  # Arrow has no separator of varying width
            line = " ".join(line.split())
        if line.count(separator) >= column_count and is_data_row(cells := split_cells(line, separator), layout.kinds):
            line = separator.join(f'"{cell}"' for cell in cells[:column_count])
        yield line


def _get_first_word(line: str) -> str:
    """Return the first word of `line`, such as `Date` in `Date,2024/05/01`."""
    match = re.match(r"\s*[^\W\d]+", line)
    return match[0].strip() if match else ""


def _find_footer_start(lines: Sequence[str], layout: Layout) -> int:
    """Return the index of the first footer line. Footer lines start with text and are not data rows."""
    end = len(lines)
    remaining = MAX_FOOTER_LINES
    while remaining and end > len(layout.header):
        cells = split_cells(lines[end - 1], layout.separator)
        if first_cell := next(filter(None, cells), ""):
            if (
                classify_cell(first_cell) is not CellKind.TEXT
                or is_data_row(cells, layout.kinds)
                or first_cell[0].isdigit()
            ):
                return end
            remaining -= 1
        end -= 1
    return len(lines)
