"""Parses a label table, which lists a data set's files and their labels."""

import csv
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from edgediag.datasets.listing import Entry, EntryFile, normalize_name
from edgediag.readers.formats import READERS, SEPARATORS, translate_read_errors
from edgediag.readers.formats.lines import read_sheets
from edgediag.readers.names import normalize_column_name
from edgediag.readers.rates import parse_rate
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import Modality

COLUMN_SYNONYMS = {
    **dict.fromkeys(("path", "filename", "file name", "filepath", "file path", "recording"), "file"),
    **dict.fromkeys(("class", "fault"), "label"),
    **dict.fromkeys(("sample rate", "samplerate", "sampling rate", "rate hz", "fs"), "rate"),
    **dict.fromkeys(("machine id", "machine name"), "machine"),
    "operating condition": "condition",
}
_UNIQUE_COLUMNS = ("file", "label", "rate", "machine", "group", "condition")
MAX_TITLE_LINES = 100


def list_table_entries(table: Path, modalities: Sequence[Modality]) -> list[Entry]:
    """Return one entry per row of the label table at `table`. Its paths are relative to the table's directory."""
    entries: list[Entry] = []
    locations_by_files: dict[object, str] = {}
    spellings: dict[str, str] = {}
    conditions: dict[str, str] = {}  # from the normalized name to its first spelling
    machines: dict[str, str] = {}  # likewise
    with translate_read_errors(table):
        for location, row in _read_rows(table, modalities):
            origin = f"{table}, {location}"
            label, condition = _normalize_whitespace(row["label"]), _normalize_whitespace(row.get("condition", ""))
            if not label or not label.isprintable():
                raise InputError(f"{origin} has no readable label ({label!r}). Fill it in, or remove the row.")
            if (first_spelling := spellings.setdefault(normalize_name(label), label)) != label:
                raise InputError(
                    f"{origin}: is {label!r} the same class as {first_spelling!r}? Spell each class one way."
                )
            files = _parse_entry_files(row, modalities, table.parent, origin)
            if (
                first_location := locations_by_files.setdefault(
                    tuple((file.path, file.modalities) for file in files), location
                )
            ) != location:
                raise InputError(f"{origin} lists the same recording as {first_location}. Remove one of them.")
            condition = conditions.setdefault(normalize_name(condition), condition)
            machine = _normalize_whitespace(row.get("machine", ""))
            machine = machines.setdefault(normalize_name(machine), machine) if normalize_name(machine) else ""
            group = normalize_name(row.get("group") or machine)
            entries.append(Entry(files, label, machine or None, condition or None, group or None))
    return entries


def _normalize_whitespace(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _read_rows(table: Path, modalities: Sequence[Modality]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location and its cells by column name. In a workbook, every sheet with a header is read."""
    sheets = [(title, lines, _find_header(lines, modalities, table)) for title, lines in read_sheets(table).items()]
    if not any(layout for _, _, layout in sheets):
        raise InputError(
            f"{table} is not a table of recordings: it needs a header with the columns label and file (or, in place of "
            f"file, {' and '.join(modality.name for modality in modalities)}). "
            "Add it, or give a folder with a folder per class."
        )
    for title, lines, layout in sheets:
        if not layout:
            continue
        start, separator, header = layout
        rows = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
        for row in rows:
            cells, location = [cell.strip() for cell in row], f"line {start + rows.line_num}{title and f' of {title}'}"
            if not any(cells) or _is_comment(cells, table.parent) or _parse_header_names(cells) == header:
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{table}, {location} has more cells than the header. "
                    f"Put quotes around values that contain {separator!r}."
                )
            yield location, dict(zip(header, cells + [""] * len(header), strict=False))


def _is_comment(cells: Sequence[str], directory: Path) -> bool:
    """Return whether a row is a comment. A file or label may start with # too, so a row that names a file is data."""
    if not cells[0].startswith("#"):
        return False
    is_file_name = (Path(cell).suffix.lower() in READERS or os.path.isfile(directory / cell) for cell in cells)  # noqa: PTH113
    return sum(map(bool, cells)) == 1 or not any(is_file_name)


def _parse_header_names(cells: Sequence[str]) -> list[str]:
    names = [normalize_column_name(cell.lstrip("#")) for cell in cells]
    # A synonym applies only if the canonical name is absent: `fault` may be a note beside `label`.
    names = [
        COLUMN_SYNONYMS[name] if name in COLUMN_SYNONYMS and COLUMN_SYNONYMS[name] not in names else name
        for name in names
    ]
    return [name.removesuffix(" file") for name in names]


def _find_header(
    lines: Sequence[str], modalities: Sequence[Modality], table: Path
) -> tuple[int, str, list[str]] | None:
    """Return the header's 1-based line number, the separator and the column names, or None if there is no header."""
    sensors = {normalize_column_name(modality.name) for modality in modalities}
    for line_number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        for separator in SEPARATORS:
            header = _parse_header_names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            if "label" in header and ("file" in header or sensors <= set(header)):
                if duplicates := [name for name in (*_UNIQUE_COLUMNS, *sensors) if header.count(name) > 1]:
                    raise InputError(f"{table} has two columns that could be the {duplicates[0]}. Rename one of them.")
                return line_number, separator, header
    return None


def _parse_entry_files(
    row: Mapping[str, str], modalities: Sequence[Modality], directory: Path, origin: str
) -> tuple[EntryFile, ...]:
    """Return the files that `row` names: one for all modalities, or one per modality."""

    def make_entry_file(name: str, file_modalities: Sequence[Modality], rate: str | None, exclusive: bool) -> EntryFile:
        if not name:
            raise InputError(f"{origin} names no file for {file_modalities[0].name}. Fill it in, or remove the row.")
        path = directory / name.replace("\\", "/")
        if not path.is_file():
            raise InputError(f"{origin}: {path} does not exist. Give paths relative to the table's folder.")
        return EntryFile(path, tuple(file_modalities), parse_rate(rate, origin) if rate else None, exclusive)

    row_modalities = {}
    for modality in modalities:
        key = normalize_column_name(modality.name)
        columns = row.get(f"{key} columns") or (row.get("columns") if len(modalities) == 1 else None)
        selectors = tuple(map(str.strip, columns.split(","))) if columns else ()
        row_modalities[key] = replace(modality, columns=selectors, expected=None) if selectors else modality
    if "file" in row and not row_modalities.keys() <= row.keys():
        return (make_entry_file(row["file"], list(row_modalities.values()), row.get("rate"), False),)
    return tuple(
        make_entry_file(row[key], [row_modalities[key]], row.get(f"{key} rate") or row.get("rate"), True)
        for key in row_modalities
    )
