"""Parses `modality` settings, and formats mode names."""

import keyword
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edgediag.spec.errors import InputError, format_setting


@dataclass(frozen=True)
class ExpectedColumns:
    """A sensor's columns in earlier files, such as a bundle's calibration set, which the next file should match."""

    channels: int
    names: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()  # the names of the files' other signal columns
    # Column indices are valid only in files with these numbers of signal columns. Empty if the numbers are unknown,
    # and None if the user gave the indices for this file.
    counts: tuple[int, ...] | None = None
    counts_are_inferred: bool = False  # if True, another column count is accepted if the column names fit the sensor


@dataclass(frozen=True)
class Modality:
    """A sensor, and the columns of a file that it takes: indices, header names or variable patterns."""

    name: str
    columns: tuple[str, ...] = ()  # an empty tuple selects every signal column
    expected: ExpectedColumns | None = None
    min_sample_rate: float | None = None  # in Hz; a recording at a lower rate is rejected


DEFAULT_MODALITY = Modality("vibration")
RESERVED_SENSOR_NAMES = ("rate", "hop", "scale")  # parameters that would collide with sensor keywords


def parse_modalities(specs: Sequence[str]) -> tuple[Modality, ...]:
    """Parse `NAME=COLUMNS` options. A bare `NAME` is a sensor without column selectors."""
    modalities: dict[str, Modality] = {}
    for spec in specs:
        name, equals, column_list = (text.strip() for text in spec.partition("="))
        columns = tuple(column.strip() for column in column_list.split(",")) if equals else ()
        formatted_setting = format_setting("modality", spec)
        if not name.isidentifier() or keyword.iskeyword(name) or name in RESERVED_SENSOR_NAMES:
            raise InputError(
                f"{formatted_setting}: {name!r} cannot name a sensor. Write NAME=COLUMNS, as in vibration=0, with a "
                f"name of letters, digits and underscores that is not a Python keyword or one of "
                f"{', '.join(RESERVED_SENSOR_NAMES)}."
            )
        if not all(columns):
            raise InputError(f"{formatted_setting} has an empty column. Write NAME=COLUMNS, as in {name}=0,1.")
        if name.casefold() in modalities:  # names become file names, and some file systems ignore case
            raise InputError(
                f"{format_setting('modality')} names {name} twice. List all its columns at once, as in {name}=0,1."
            )
        modalities[name.casefold()] = Modality(name, columns)
    return tuple(modalities.values()) or (DEFAULT_MODALITY,)


def format_mode_name(sensors: Iterable[str]) -> str:
    """Return the name of the mode in which these sensors are present, as in `vibration+acoustic`."""
    return "+".join(sensors)
