"""`baseline.json`: the statistics of a `baseline` run, for `inspect` and the report."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from edgediag.storage.bundle import Bundle
from edgediag.storage.details import NoveltyDetails

BASELINE = "baseline.json"
OutlierKind = Literal["standstill", "transient"]


class ExcludedSpan(Struct, frozen=True):
    """A part of a recording that was left out of the fit."""

    recording: str
    start: int  # in samples at the bundle's rate
    stop: int
    kind: OutlierKind

    def describe(self, sample_rate: float | None) -> str:
        """Return the kind, the recording and the position: in seconds, or in samples if `sample_rate` is None."""
        if sample_rate is None:
            return f"a {self.kind} in {self.recording}, from sample {self.start:,} to {self.stop:,}"
        return (
            f"a {self.kind} in {self.recording}, from {self.start / sample_rate:.3f} to {self.stop / sample_rate:.3f} s"
        )


def describe_spans(spans: Sequence[ExcludedSpan], sample_rate: float | None, max_count: int = 3) -> str:
    """Return the descriptions of the first `max_count` of `spans`, and the number of the others."""
    descriptions = [span.describe(sample_rate) for span in spans[:max_count]]
    return "; ".join(descriptions) + (f"; and {len(spans) - max_count:,} more" if len(spans) > max_count else "")


class BaselineDetails(Struct, frozen=True):
    recordings: int
    windows: int  # non-overlapping
    modes: dict[str, NoveltyDetails]
    excluded: list[ExcludedSpan] = []


def read_baseline(bundle: Bundle) -> BaselineDetails:
    return msgspec.json.decode(bundle.read(BASELINE), type=BaselineDetails)
