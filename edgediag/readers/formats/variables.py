"""Finds the signals and sample rates among the named arrays of a NumPy or MATLAB file."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgediag.readers.columns import Column
from edgediag.readers.formats import check_column_count
from edgediag.readers.names import is_time
from edgediag.readers.rates import INTERVAL_NAME, RATE_NAME, StatedRate, convert_interval_to_rates
from edgediag.readers.time_columns import apply_time_columns
from edgediag.signals.resample import check_rate
from edgediag.spec.errors import InputError

RATE_VARIABLE = re.compile(rf"({RATE_NAME})(_?hz)?", re.IGNORECASE)
INTERVAL_VARIABLE = re.compile(INTERVAL_NAME, re.IGNORECASE)
NAME_FIELD = re.compile(r"(channel|signal)?_?name", re.IGNORECASE)
MIN_SIGNAL_LENGTH = 32  # samples; a shorter array beside longer ones is a list of settings


def extract_variable_columns(variables: Mapping[str, NDArray[Any]], path: Path) -> list[Column]:
    """Return the signal columns of `variables`, keyed by dotted path (`bearing.gs`). An array's longer axis is time."""
    numeric = {name: array.squeeze() for name, array in variables.items() if array.dtype.kind in "fiu" and array.size}
    tables = {name: _to_channels_first(array) for name, array in numeric.items() if array.ndim in (1, 2)}
    if not tables:
        contents = ", ".join(
            f"{name} {array.dtype} {array.shape}".strip() for name, array in list(variables.items())[:20]
        )
        raise InputError(
            f"{path} holds no signal, only: {contents or 'nothing'}. "
            "Save a recording as real numbers of shape (samples,) or (samples, channels)."
        )
    min_length = min(MIN_SIGNAL_LENGTH, max(table.shape[1] for table in tables.values()))
    time_arrays = {
        name: table[0] for name, table in tables.items() if len(table) == 1 and is_time(_get_field_name(name))
    }
    signals = {
        name: table for name, table in tables.items() if name not in time_arrays and table.shape[1] >= min_length
    }
    columns = []
    for name, table in signals.items():
        check_column_count(path, len(table))
        time_columns = [
            Column(_get_field_name(key), values)
            for key, values in time_arrays.items()
            if _is_in_scope(key, name) and len(values) == table.shape[1]
        ]
        column_name = _find_signal_name(name, signals, variables) or name
        signal_columns = [Column(column_name, row, variable=name) for row in table]
        columns += apply_time_columns(
            [*time_columns, *signal_columns], path, list(_find_stated_rates(name, numeric, path))
        )
    return columns


def _to_channels_first(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 1:
        return array[None]
    return array.T if len(array) > array.shape[1] else array


def _find_stated_rates(signal: str, variables: Mapping[str, NDArray[Any]], path: Path) -> Iterator[StatedRate]:
    for name, array in variables.items():
        if array.ndim == 0 and _is_in_scope(name, signal):
            if RATE_VARIABLE.fullmatch(_get_field_name(name)):
                yield StatedRate(check_rate(float(array), f"{name} in {path}"), name)
            elif INTERVAL_VARIABLE.fullmatch(_get_field_name(name)):
                yield from convert_interval_to_rates(Decimal(f"{array:.6e}"), name)


def _find_signal_name(signal: str, signals: Mapping[str, object], variables: Mapping[str, NDArray[Any]]) -> str:
    """Return the text of a field such as `Name` in the struct of `signal`, or "" unless it is the only signal there."""
    struct = _get_struct_path(signal)
    if not struct or sum(_get_struct_path(other) == struct for other in signals) > 1:
        return ""
    fields = (
        array
        for name, array in variables.items()
        if _get_struct_path(name) == struct and NAME_FIELD.fullmatch(_get_field_name(name))
    )
    return next((str(array.item()) for array in fields if array.dtype.kind == "U" and array.size == 1), "")


def _get_struct_path(name: str) -> str:
    return name.rpartition(".")[0]


def _get_field_name(name: str) -> str:
    return name.rpartition(".")[2]


def _is_in_scope(name: str, signal: str) -> bool:
    """Return whether the variable `name` is in the struct of `signal` or in an enclosing struct."""
    return signal.startswith(name.removesuffix(_get_field_name(name)))
