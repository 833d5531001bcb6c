"""Where `infer` gets its samples: files, folders, and raw frames from a pipe."""

import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgediag.datasets.calibration import build_bundle_modalities
from edgediag.readers.formats import read_columns
from edgediag.readers.reading import (
    RecordingStream,
    apply_stated_rate,
    check_band,
    check_bands,
    get_recorded_rates,
    stream_selection,
)
from edgediag.readers.selection import ColumnsError, select_columns
from edgediag.signals.folders import find_recordings
from edgediag.signals.resample import check_rate, is_same_rate, resolve_rate
from edgediag.signals.samples import to_samples
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import Modality, parse_modalities
from edgediag.spec.model import Samples
from edgediag.storage.manifest import Manifest

RAW_FORMATS = {"float32": "<f4", "float64": "<f8", "int16": "<i2", "int32": "<i4"}
_READ_BYTES = 1 << 20


def choose_modalities(manifest: Manifest, specs: Sequence[str], only: Sequence[str] = ()) -> tuple[Modality, ...]:
    """Return the sensors to read, in the bundle's order: those of `specs` or else the bundle's, filtered by `only`.

    The columns in `specs` are used as given. The bundle's columns are matched as in its calibration files.
    """
    bundled = build_bundle_modalities(manifest.sensors, manifest.sample_rate)
    requested = {modality.name: modality for modality in parse_modalities(specs)} if specs else bundled
    for name in (*requested, *only):
        if name not in bundled:
            raise InputError(f"The bundle has no sensor called {name!r}. Use {' or '.join(bundled)}.")
        if name not in requested:
            raise InputError(
                f"{format_setting('only')} names {name}, but no {format_setting('modality')} does. "
                f"Add {format_setting('modality', f'{name}=COLUMNS')}."
            )
    names = [name for name in bundled if name in requested and (not only or name in only)]
    return tuple(replace(requested[name], min_sample_rate=bundled[name].min_sample_rate) for name in names)


def list_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, or the recordings in a directory. Raise InputError if it has none."""
    files = find_recordings(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no recordings. Give another folder.")
    return files


def open_file_streams(
    path: Path, modalities: Sequence[Modality], sample_rate: float | None, model_rate: float | None
) -> Iterator[RecordingStream]:
    """Return the recordings in `path`, at their recorded rate if possible, since resampling hides clipping."""
    source = str(path)
    try:
        selection = apply_stated_rate(
            select_columns(read_columns(path), modalities, source, require_all=False), sample_rate
        )
    except ColumnsError as error:
        if len(modalities) == 1:
            raise
        raise ColumnsError(f"{error} If a sensor is absent, name the other with {format_setting('only')}.") from error
    rates = get_recorded_rates(selection, source)
    if None in rates and model_rate:
        raise InputError(f"{source} does not record its sample rate. State it with {format_setting('sample_rate')}.")
    known_rates = [rate for rate in rates if rate]
    is_mixed = bool(known_rates) and not is_same_rate(
        min(known_rates), max(known_rates)
    )  # if so, a common rate is needed
    rate = resolve_rate(rates, sample_rate, model_rate if is_mixed else None)
    check_bands(selection, modalities, source)
    if absent := [modality.name for modality in modalities if modality.name not in selection]:
        warnings.warn(f"{source} has no column for {' or '.join(absent)}, and is diagnosed without.", stacklevel=1)
    return stream_selection(selection, source, rate)


def open_raw_stream(
    pipe: io.BufferedIOBase,
    manifest: Manifest,
    modalities: Sequence[Modality],
    sample_rate: float | None,
    channels: int | None,
    sample_format: str,
) -> tuple[RecordingStream, str]:
    """Return the raw frames of `pipe` as a stream, and a notice of the settings, which the data cannot verify."""
    if sample_format not in RAW_FORMATS:
        raise InputError(f"There is no sample format called {sample_format!r}. Use {', '.join(RAW_FORMATS)}.")
    rate = manifest.sample_rate if sample_rate is None else check_rate(sample_rate, format_setting("sample_rate"))
    for modality in modalities:
        check_band(rate, modality, "stdin")
    columns, channels = resolve_frame_columns(manifest, modalities, channels)
    channel_text = "; ".join(f"{name} is channel {', '.join(map(str, indices))}" for name, indices in columns.items())
    rate_text = f" at {rate:g} Hz" if rate else ""
    if rate and sample_rate is None:
        rate_text += f", the bundle's rate (give any other with {format_setting('sample_rate')})"
    notice = f"Reading {sample_format} samples in frames of {channels}{rate_text}: {channel_text}."
    blocks = read_raw_blocks(pipe, columns, channels, sample_format)
    return RecordingStream("stdin", rate, blocks, {name: list(indices) for name, indices in columns.items()}), notice


def resolve_frame_columns(
    manifest: Manifest, modalities: Sequence[Modality], channels: int | None
) -> tuple[dict[str, list[int]], int]:
    """Return each sensor's columns in a raw frame, and the frame's width. Named columns follow the bundle's order."""
    counts = {sensor.name: len(sensor.levels) for sensor in manifest.sensors}
    if channels is None and len(modalities) < len(counts):
        raise InputError(
            f"With a sensor left out, the width of the stream's frames is not known. Give {format_setting('channels')}."
        )
    names = [modality.name for modality in modalities]
    if all(modality.columns and all(map(str.isdecimal, modality.columns)) for modality in modalities):
        columns = {modality.name: [int(column) for column in modality.columns] for modality in modalities}
    else:
        order = names if channels == sum(counts[name] for name in names) else list(counts)
        column_sensors = [name for name in order for _ in range(counts[name])]
        columns = {name: [index for index, sensor in enumerate(column_sensors) if sensor == name] for name in names}
    min_channels = 1 + max(index for indices in columns.values() for index in indices)
    if channels is not None and channels < min_channels:
        raise InputError(
            f"{format_setting('channels')} is {channels}, but the sensors take the columns {columns}. "
            f"Say where each is with {format_setting('modality', 'NAME=COLUMNS')}, counting from 0."
        )
    return columns, channels or min_channels


def read_raw_blocks(
    pipe: io.BufferedIOBase, columns: dict[str, list[int]], channels: int, sample_format: str
) -> Iterator[dict[str, Samples]]:
    """Yield the interleaved frames of `pipe` as they arrive, as (channels, length) samples per sensor."""
    dtype = RAW_FORMATS[sample_format]
    frame_bytes = channels * np.dtype(dtype).itemsize
    pending, has_started = b"", False
    while data := pipe.read1(_READ_BYTES):
        pending += data
        if not has_started and pending.startswith((b"RIFF", b"fLaC", b"\x93NUMPY")):
            raise InputError("The stream starts with a file header. Give the file by name, or send raw samples.")
        has_started = True
        frames = np.frombuffer(pending, dtype, len(pending) // frame_bytes * channels).reshape(-1, channels)
        pending = pending[frames.nbytes :]
        yield {name: to_samples(frames.T[indices]) for name, indices in columns.items()}
    if pending:
        raise InputError(
            f"The stream ended inside a frame of {frame_bytes} bytes. "
            f"Check {format_setting('channels')} and {format_setting('format')}."
        )
