"""Reads the recordings of a file, into memory or as streams of blocks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from edgediag.readers.columns import Column
from edgediag.readers.formats import read_columns
from edgediag.readers.selection import Selection, select_columns
from edgediag.signals.recording import Recording
from edgediag.signals.resample import check_rate, is_same_rate, resample, resample_blocks, resolve_rate
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import Modality
from edgediag.spec.model import Samples

BLOCK_SAMPLES = 2**17
DURATION_TOLERANCE = 0.02  # relative; recorders that start and stop together still differ slightly


@dataclass(frozen=True)
class RecordingStream:
    """A recording whose blocks are read lazily."""

    source: str
    rate: float | None  # the blocks' sample rate; None if neither the file nor the caller states one
    blocks: Iterator[dict[str, Samples]]  # per modality, (channels, n)
    columns: dict[str, list[str | int]] = field(default_factory=dict)  # per modality: names, or else indices
    auxiliary: Mapping[str, Samples] = field(default_factory=dict)  # as `Recording.auxiliary`

    def read_all(self) -> Recording:
        """Consume the remaining blocks and return them as one recording."""
        if not (blocks := list(self.blocks)):
            raise InputError(f"{self.source} is too short to resample. Remove it, or check its time column.")
        signals = {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
        return Recording(signals, self.rate, self.source, auxiliary=self.auxiliary)


def describe_columns(columns: Mapping[str, Sequence[str | int]]) -> str:
    """Format each sensor's `columns` in the syntax of the `modality` setting."""
    return "; ".join(f"{name}={','.join(map(str, selectors))}" for name, selectors in columns.items())


def describe_reading(rate: float | None, columns: Mapping[str, Sequence[str | int]]) -> str:
    return (f"{rate:g} Hz; " if rate else "") + describe_columns(columns)


def read_recordings(
    path: Path | str,
    modalities: Sequence[Modality],
    *,
    sample_rate: float | None = None,
    model_rate: float | None = None,
) -> list[Recording]:
    """Return the recordings in the file at `path`: one, or several if its time column restarts or jumps.

    The arguments are those of `stream_recordings`.
    """
    streams = stream_recordings(path, modalities, sample_rate=sample_rate, model_rate=model_rate)
    return [stream.read_all() for stream in streams]


def stream_recordings(
    path: Path | str,
    modalities: Sequence[Modality],
    *,
    sample_rate: float | None = None,
    model_rate: float | None = None,
) -> Iterator[RecordingStream]:
    """Return a stream for each recording in the file at `path`, with the columns of `modalities`. NaN is kept.

    `sample_rate` is the rate of a file that records none, and `model_rate` the rate to resample to.
    """
    selection = apply_stated_rate(select_columns(read_columns(Path(path)), modalities, str(path)), sample_rate)
    rate = resolve_rate(get_recorded_rates(selection, str(path)), sample_rate, model_rate)
    return stream_selection(selection, str(path), rate)


def apply_stated_rate(selection: Selection, rate: float | None) -> Selection:
    """Return `selection` with the user's `rate` set on each column whose file records none."""
    if rate is not None:
        check_rate(rate, format_setting("sample_rate"))
    return {
        name: replace(choice, columns=[column.with_stated_rate(rate) for column in choice.columns])
        for name, choice in selection.items()
    }


def get_recorded_rates(selection: Selection, source: str) -> dict[float | None, str]:
    """Return a mapping from each column's rate to `source`, as `resolve_rate` takes it."""
    return {column.rate: source for choice in selection.values() for column in choice.columns}


def check_band(rate: float | None, modality: Modality, source: str) -> None:
    """Raise InputError if `rate` is too low to cover the band in which `modality` was calibrated."""
    if (
        rate
        and modality.min_sample_rate
        and rate < modality.min_sample_rate
        and not is_same_rate(rate, modality.min_sample_rate)
    ):
        raise InputError(
            f"{source} is sampled at {rate:g} Hz, so it lacks much of the band in which {modality.name} was "
            f"calibrated. Record at {modality.min_sample_rate:.0f} Hz or more, or calibrate a bundle at this rate."
        )


def check_bands(selection: Selection, modalities: Sequence[Modality], source: str) -> None:
    """Apply `check_band` to the selected columns of each of `modalities`."""
    for modality in modalities:
        for column in selection[modality.name].columns if modality.name in selection else ():
            check_band(column.rate, modality, source)


def stream_selection(selection: Selection, source: str, rate: float | None) -> Iterator[RecordingStream]:
    """Yield a stream at `rate` for each span between the time breaks of the columns in `selection`."""
    columns = [column for choice in selection.values() for column in choice.columns]
    _check_alignment(columns, source)
    if len({column.rate for column in columns}) > 1:
        columns = [_resample_column(column, rate) for column in columns]
    length = min(len(column.values) for column in columns)
    spans = list(pairwise([0, *columns[0].breaks, length]))
    edges = np.cumsum([len(choice.columns) for choice in selection.values()])[:-1]
    for number, (start, stop) in enumerate(spans, 1):
        blocks = _read_blocks(columns, start, stop, rate)
        yield RecordingStream(
            f"{source}#{number}" if len(spans) > 1 else source,
            rate,
            (dict(zip(selection, np.split(block, edges), strict=True)) for block in blocks if block.size),
            {name: list(choice.read.selected) for name, choice in selection.items()},
        )


def _check_alignment(columns: Sequence[Column], source: str) -> None:
    """Raise InputError if `columns` differ in duration or in their time breaks."""
    durations = [len(column.values) / (column.rate or 1) for column in columns]
    if min(durations) <= max(durations) * (1 - DURATION_TOLERANCE):
        unit = "s" if columns[0].rate else "samples"
        raise InputError(
            f"{source}: the signals last from {min(durations):g} to {max(durations):g} {unit}, so they cannot be "
            "aligned. Check the sample rates, or cut the signals to the span that was recorded together."
        )
    if any(column.breaks for column in columns) and len({(column.breaks, column.rate) for column in columns}) > 1:
        raise InputError(f"{source}: the sensors' times restart at different rows. Save one recording per file.")


def _resample_column(column: Column, rate: float | None) -> Column:
    assert column.rate, "a column that is resampled must have a rate"
    assert rate, "columns with different rates require a common target rate"
    return replace(column, values=resample(_stack_columns([column], slice(None)), column.rate, rate)[0], rate=rate)


def _read_blocks(columns: Sequence[Column], start: int, stop: int, rate: float | None) -> Iterator[Samples]:
    blocks = (
        _stack_columns(columns, slice(offset, min(offset + BLOCK_SAMPLES, stop)))
        for offset in range(start, stop, BLOCK_SAMPLES)
    )
    source_rate = columns[0].rate
    return (
        resample_blocks(blocks, source_rate, rate)
        if source_rate and rate and not is_same_rate(source_rate, rate)
        else blocks
    )


def _stack_columns(columns: Sequence[Column], span: slice) -> Samples:
    with np.errstate(over="ignore", invalid="ignore"):  # float32 overflow gives inf, which callers check for
        return np.array([column.values[span] for column in columns], dtype=np.float32)
