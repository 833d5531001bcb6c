"""The format-independent representation of a file's columns."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from edgediag.readers.names import is_signal
from edgediag.signals.resample import is_same_rate


class Values(Protocol):
    """One-dimensional samples, in memory or read from disk when sliced."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # empty if the file has no name for it
    values: Values
    rate: float | None = None
    variable: str = ""  # columns of one variable were recorded together; different variables may be unrelated
    breaks: tuple[int, ...] = ()  # row indices where the time column restarts or jumps, and a new recording begins
    rate_is_inferred: bool = False  # from the name; a rate that the user states overrides it

    def with_stated_rate(self, rate: float | None) -> "Column":
        """Return the column at the user's `rate`, unless `rate` is None or the file records a rate."""
        if rate is None or (self.rate and not self.rate_is_inferred):
            return self
        if self.rate and not is_same_rate(self.rate, rate):
            message = f"{self.name} is read at the stated {rate:g} Hz, though its name suggests {self.rate:g} Hz."
            warnings.warn(f"{message} To have it resampled, give each file's rate in a table.", stacklevel=1)
        return replace(self, rate=rate, rate_is_inferred=False)


def filter_signal_columns(columns: Sequence[Column]) -> list[Column]:
    """Return `columns` without slowly varying readings and metadata, such as a temperature or a label."""
    return [column for column in columns if is_signal(column.name)]
