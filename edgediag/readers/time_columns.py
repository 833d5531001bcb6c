"""Detects time columns, and derives from them the sample rate and the breaks between recordings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.readers.columns import Column
from edgediag.readers.names import (
    BRACKETED_UNIT,
    UNITS_PER_SECOND,
    infer_quantity,
    is_signal,
    is_slow_reading,
    is_time,
    split_words,
)
from edgediag.readers.rates import RATE_NAME, StatedRate, reconcile_rates, round_rate
from edgediag.signals.resample import check_rate, is_same_rate
from edgediag.spec.errors import InputError, format_setting

MIN_PLAUSIBLE_RATE = 100  # Hz; a unitless time column that gives less is not in seconds, or counts rows
MIN_RUN_LENGTH = 16  # rows; a time column with more frequent breaks is irregular
EPOCH_SECONDS_RANGE = (5e8, 5e9)  # the years 1985 to 2128


def apply_time_columns(
    columns: Sequence[Column], source: object, stated_rates: Sequence[StatedRate] = ()
) -> list[Column]:
    """Return the `columns` of one table without time columns and row counters, with the rate and breaks they give.

    Raise InputError unless all rates agree: those of each time column, a column of rates, a column's own metadata, and
    `stated_rates`. `source` names the file in errors.
    """
    signals: list[Column] = []
    time_columns: list[Column] = []
    counters: list[Column] = []
    stated_rates = list(stated_rates)
    for column in columns:
        precedes_signals = not any(is_signal(signal.name) for signal in signals) and column is not columns[-1]
        if is_time(column.name):
            time_columns.append(column)
        elif _is_rate_column(column):
            stated_rates.append(
                StatedRate(check_rate(float(column.values[:1][0]), str(source)), f"column {column.name}")
            )
        elif precedes_signals and _can_be_time(column.name) and _is_evenly_rising(column.values[:1024]):
            counters.append(column)
        else:
            signals.append(column)
    breaks: set[int] = set()
    for time_column in time_columns or counters[-1:]:
        rate, column_breaks = parse_time_column(time_column, source)
        stated_rates += [StatedRate(rate, "its time column")] if rate else []
        breaks.update(column_breaks)

    def resolve_column_rate(column: Column) -> float | None:
        return reconcile_rates(
            [StatedRate(column.rate, "its properties"), *stated_rates] if column.rate else stated_rates, source
        )

    return [replace(column, rate=resolve_column_rate(column), breaks=tuple(sorted(breaks))) for column in signals]


def parse_time_column(time_column: Column, source: object) -> tuple[float | None, tuple[int, ...]]:
    """Return the sample rate of `time_column` (None if it is too coarse), and the rows where it restarts or jumps."""
    times, units_per_second = time_column.values[:], _parse_time_unit(time_column.name)
    if times.dtype.kind in "Mm":
        times, units_per_second = (times - times[:1]) / np.timedelta64(1, "s"), 1.0
    if not (is_finite := np.isfinite(times)).any():  # LabVIEW writes an empty time column if it has no times
        return None, ()
    if not is_finite.all():
        raise InputError(f"{source} has no time in data row {is_finite.argmin() + 1:,}. Fill in or remove it.")
    breaks = _find_breaks(times)
    if len(breaks) > max(len(times) // MIN_RUN_LENGTH, 1):
        raise InputError(
            f"{source}: the time column is not evenly spaced, first at data row {breaks[0] + 1:,}. Sort and resample "
            "the rows, or, if only the time stamps are off, "
            f"remove the column and give {format_setting('sample_rate')}."
        )
    unit = units_per_second or _infer_epoch_unit(float(times[0]))
    run_rates = (_estimate_rate(times[start:stop], unit) for start, stop in pairwise([0, *breaks, len(times)]))
    rates = [rate for rate in run_rates if rate and (units_per_second or rate >= MIN_PLAUSIBLE_RATE)]
    if rates and not is_same_rate(min(rates), max(rates)):
        raise InputError(f"{source} changes its rate, between {min(rates):g} and {max(rates):g} Hz. Split the file.")
    return (rates[0] if rates else None), breaks


def _parse_time_unit(name: str) -> float | None:
    """Return the units per second of the unit in `name`, or None. `hh:mm:ss` and `h:min:s` are formats, not units."""
    units = [UNITS_PER_SECOND[word] for word in split_words(name.lower()) if word in UNITS_PER_SECOND]
    return units[-1] if units and ":" not in name else None


def _infer_epoch_unit(first_time: float) -> float:
    """Return the units per second that make `first_time` a plausible Unix time, or 1 if none does."""
    return next(
        (unit for unit in (1e3, 1e6, 1e9) if EPOCH_SECONDS_RANGE[0] < first_time / unit < EPOCH_SECONDS_RANGE[1]), 1.0
    )


def _can_be_time(name: str) -> bool:
    """Return whether `name` allows a time column. A speed or a load may rise evenly too."""
    return not (
        is_slow_reading(name) or infer_quantity(name) or (BRACKETED_UNIT.search(name) and not _parse_time_unit(name))
    )


def _is_rate_column(column: Column) -> bool:
    if not re.fullmatch(rf"({RATE_NAME})[ _(\[]*(hz)?[)\]]?", column.name, re.IGNORECASE):
        return False
    values = column.values[:]
    return bool(len(values) and ((values == values[0]) | np.isnan(values))[1:].all())


def _find_breaks(times: NDArray[Any]) -> tuple[int, ...]:
    steps = np.diff(times.astype(np.float64, copy=False))
    positive_steps = steps[:100_000][steps[:100_000] > 0]
    is_jump = steps > 2.5 * (np.median(positive_steps) if positive_steps.size else np.inf)
    # Coarsely rounded times repeat a value and then jump, which is not a gap.
    is_jump[1:] &= steps[:-1] != 0
    is_jump[:-1] &= steps[1:] != 0
    return tuple((np.flatnonzero(is_jump | (steps < 0)) + 1).tolist())


def _is_evenly_rising(values: NDArray[Any]) -> bool:
    if len(values) < 3 or not np.isfinite(values).all():
        return False
    run = values[: (*_find_breaks(values), len(values))[0]].astype(np.float64)
    tick_count = np.count_nonzero(np.diff(run))
    if tick_count < min(MIN_RUN_LENGTH, len(values) - 1):
        return False
    is_linear = np.abs(run - np.linspace(run[0], run[-1], len(run))).max() <= (run[-1] - run[0]) / tick_count
    return bool(is_linear and np.count_nonzero(values[1:] < values[:-1]) <= len(values) // MIN_RUN_LENGTH)


def _estimate_rate(times: NDArray[Any], units_per_second: float) -> float | None:
    """Return the rate with the fewest digits that fits `times` within their rounding error, or None if none does."""
    if len(times) < 3 or times[-1] <= times[0]:
        return None
    stride = len(times) // 50_000 + 1
    seconds = (times[::stride] - times[0]).astype(np.float64) / units_per_second
    rows = np.arange(len(seconds)) * stride
    step, start = np.polyfit(rows, seconds, 1)
    relative_error = np.abs(seconds - start - step * rows).max() / (seconds[-1] or np.nan)
    if not relative_error < 0.01:
        return None
    return round_rate(1 / step, relative_error) if step > 0 else None
