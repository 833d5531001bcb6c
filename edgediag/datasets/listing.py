"""Lists the files of a data set with their labels, and selects each file's columns."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgediag.readers.columns import filter_signal_columns
from edgediag.readers.formats import READERS, TABLE_READERS, read_columns
from edgediag.readers.reading import apply_stated_rate
from edgediag.readers.selection import Selection, is_positional, select_columns
from edgediag.signals.folders import find_recordings, list_directory
from edgediag.signals.resample import is_same_rate
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import ExpectedColumns, Modality


@dataclass(frozen=True)
class EntryFile:
    """A file, and the modalities that are read from it."""

    path: Path
    modalities: tuple[Modality, ...]
    rate: float | None = None
    exclusive: bool = False  # the file belongs to one sensor

    def read_selection(self, modalities: Sequence[Modality]) -> Selection:
        """Return the file's columns for `modalities`. Raise InputError if its rate contradicts `self.rate`."""
        columns = read_columns(self.path)
        modality = modalities[0]
        if self.exclusive and is_positional(modality) and len(filter_signal_columns(columns)) == len(modality.columns):
            # Indices count across all sensors, as in acoustic=1, so in a single-sensor file they select all columns.
            modalities = [
                replace(modality, columns=(), expected=modality.expected and replace(modality.expected, counts=None))
            ]
        selection = apply_stated_rate(select_columns(columns, modalities, str(self.path)), self.rate)
        for column in (column for choice in selection.values() for column in choice.columns):
            if self.rate and column.rate and not is_same_rate(self.rate, column.rate):
                raise InputError(
                    f"The table gives {self.rate:g} Hz for {self.path}, which was recorded at {column.rate:g} Hz. "
                    "Correct the rate, or leave its cell empty."
                )
        return selection


@dataclass(frozen=True)
class Entry:
    """One labelled acquisition: a single file, or one file per modality."""

    files: tuple[EntryFile, ...]
    label: str
    machine: str | None = None
    condition: str | None = None
    group: str | None = None  # normalized

    @property
    def source(self) -> str:
        return " + ".join(str(file.path) for file in self.files)


def select_entries(entries: Sequence[Entry]) -> Iterator[Selection]:
    """Yield each entry's columns. Indices are resolved in the first file with names, and later files match by name."""
    resolved: dict[Modality, Modality] = {}
    for entry in entries:
        selection: Selection = {}
        for file in entry.files:
            selection |= file.read_selection([resolved.get(modality, modality) for modality in file.modalities])
            for modality in file.modalities:
                columns_read = selection[modality.name].read
                if columns_read.names and is_positional(modality) and not modality.expected:
                    expected = ExpectedColumns(len(columns_read.names), columns_read.names, columns_read.other_names)
                    resolved.setdefault(modality, replace(modality, expected=expected))
        yield selection


def list_class_directories(directory: Path, modalities: Sequence[Modality]) -> list[Entry]:
    """Return an entry for each recording under `directory`, labelled with the name of its top-level subdirectory."""
    entries = []
    for child in list_directory(directory):
        if child.is_dir():
            if not (files := find_recordings(child)):
                raise InputError(f"{child} holds no recordings. Add some, or remove the folder.")
            entries += [Entry((EntryFile(file, tuple(modalities)),), child.name) for file in files]
        elif not child.exists():
            raise InputError(f"{child} is a broken symbolic link. Correct or remove it.")
        elif READERS.get(child.suffix.lower(), "text") not in TABLE_READERS:  # a table here is usually a note
            raise InputError(
                f"{child} has no label. Put each recording in a folder named after its class, "
                "or give a table of file and label in place of the folder."
            )
    if not entries:
        raise InputError(
            f"{directory} has no folder per class. Put each recording in a folder named after its class, "
            "or give a table of file and label in place of the folder."
        )
    return entries


def normalize_name(name: str) -> str:
    """Return `name` in a form that ignores letter case, whitespace, underscores and trailing periods."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")
