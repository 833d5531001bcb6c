"""Converts an Arrow table, as parsed from a text or Parquet file, to columns."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import types

from edgediag.readers.columns import Column
from edgediag.readers.rates import StatedRate
from edgediag.readers.time_columns import apply_time_columns

# The minutes and seconds of `10:00:00,25` or `00:00.25`, after a date in any order and language.
TIME_OF_DAY = r"(?P<hours>\d+:)?(?P<minutes>\d\d?):(?P<seconds>\d\d)(?:[.,:](?P<fraction>\d+))?"


def extract_table_columns(table: pyarrow.Table, path: Path, stated_rates: Sequence[StatedRate] = ()) -> list[Column]:
    """Return the numeric columns of `table`, with NaN for missing values. Text columns are dropped."""
    columns = []
    for name, values in zip(table.column_names, table.columns, strict=True):
        if types.is_timestamp(values.type) or types.is_duration(values.type):
            columns.append(Column("time", values.to_numpy()))
        elif types.is_decimal(values.type) or types.is_null(values.type):
            columns.append(Column(name, values.cast(pyarrow.float64()).to_numpy()))
        elif types.is_floating(values.type) or types.is_integer(values.type):
            columns.append(Column(name, values.to_numpy()))
        elif len(values) and all(_is_time_of_day(values[end].as_py()) for end in (0, -1)):
            columns.append(Column("time (s)", _parse_seconds(values)))
    return apply_time_columns(columns, path, stated_rates)


def _is_time_of_day(value: object) -> bool:
    match = re.search(TIME_OF_DAY, str(value))
    return bool(match and (match["hours"] or match["fraction"]))  # a bare 10:00 may be hours and minutes


def _parse_seconds(times: pyarrow.ChunkedArray) -> NDArray[Any]:
    """Return `times` in seconds, unwrapped at each full hour, so dates, AM/PM and daylight saving have no effect."""
    from pyarrow import compute

    fields = compute.extract_regex(times.cast(pyarrow.string()), TIME_OF_DAY)
    minutes, seconds, fraction = (compute.struct_field(fields, name) for name in ("minutes", "seconds", "fraction"))
    seconds = compute.binary_join_element_wise(seconds, fraction, ".")
    within_hour = 60 * minutes.cast(pyarrow.float64()).to_numpy() + seconds.cast(pyarrow.float64()).to_numpy()
    return np.asarray(np.unwrap(within_hour, period=3600))
