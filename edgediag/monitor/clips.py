"""Saving the samples around each alarm as clips, in file formats that the data set readers accept."""

import io
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from edgediag.monitor.config import AlarmsConfig
from edgediag.monitor.events import Notify
from edgediag.monitor.names import MAX_NAME_BYTES, escape_name
from edgediag.monitor.sample_queue import Chunk, concatenate_chunks
from edgediag.spec.sensors import CalibratedSensor
from edgediag.storage.atomic import write_atomically

ALARMS_DIRECTORY, LEAD_UPS_DIRECTORY = "alarms", "lead-ups"
_CLIP_FILE_NAME = re.compile(r"\d{8}T\d{6}\.\d{3}Z-\d+(-\d+)?\.(wav|npz)")
_MAX_PENDING_WRITES = 32  # with this many writes pending, `ClipStore.save` blocks


class _TimedChunk(NamedTuple):
    segment_index: int  # chunks with the same index have no gap between them
    start: float  # in seconds of signal
    chunk: Chunk

    @property
    def end(self) -> float:
        return self.start + self.chunk.length / self.chunk.rate


class SampleHistory:
    """A machine's most recent samples, indexed by seconds of signal since the monitor started."""

    def __init__(self) -> None:
        self._chunks, self._segment_index = deque[_TimedChunk](), 0

    def add(self, chunk: Chunk, start_seconds: float) -> None:
        self._chunks.append(_TimedChunk(self._segment_index, start_seconds, chunk))

    def mark_gap(self) -> None:
        """Start a new segment, so that later chunks are not concatenated with earlier ones."""
        self._segment_index += 1

    def discard_before(self, seconds: float) -> None:
        """Discard the chunks that end before `seconds`."""
        while self._chunks and self._chunks[0].end < seconds:
            self._chunks.popleft()

    def get_chunks(self, start: float, end: float) -> list[Chunk]:
        """Return the samples from `start` to `end` seconds, as one chunk per contiguous segment."""
        slices = []
        for segment_index, chunk_start, chunk in self._chunks:
            edges = (round(min(max((edge - chunk_start) * chunk.rate, 0), chunk.length)) for edge in (start, end))
            if (sliced := chunk.slice(*edges)).length:
                slices.append((segment_index, sliced))
        return [
            concatenate_chunks([sliced for _, sliced in group])
            for _, group in groupby(slices, lambda sliced: sliced[0])
        ]


def encode_clip(chunk: Chunk, sensors: Sequence[CalibratedSensor]) -> tuple[str, bytes]:
    """Return the file suffix and the encoded content of `chunk`: WAV, or NPZ if columns are selected by name.

    Each of `sensors` is stored in the columns that it had in the calibration files, so the same options read both.
    """
    signals = {name: np.nan_to_num(samples, nan=0, posinf=0, neginf=0) for name, samples in chunk.signals.items()}
    present_sensors, buffer = [sensor for sensor in sensors if sensor.name in signals], io.BytesIO()
    if (len(sensors) == 1 or all(sensor.columns for sensor in sensors)) and all(
        column.isdecimal() for sensor in sensors for column in sensor.columns
    ):
        column_indices = {
            sensor.name: list(map(int, sensor.columns)) or list(range(len(sensor.levels))) for sensor in sensors
        }
        column_count = max(max([max(column_indices[sensor.name]) + 1, *sensor.column_counts[:1]]) for sensor in sensors)
        frames = np.zeros((chunk.length, column_count), np.float32)
        for sensor in present_sensors:
            frames[:, column_indices[sensor.name]] = signals[sensor.name].T
        soundfile.write(buffer, frames, round(chunk.rate), "FLOAT", format="WAV")
        return ".wav", buffer.getvalue()
    arrays = {"sample_rate": np.array(chunk.rate)}
    for sensor in present_sensors:
        patterns = [re.sub(r"[*?]", "_", column) for column in sensor.columns if not column.isdecimal()]
        names = sensor.column_names or patterns or [sensor.name]
        samples = signals[sensor.name]
        # A single pattern must match a single variable, so its channels are stored as one array.
        has_name_per_channel = len(set(names)) == len(samples) and len(patterns) != 1
        arrays |= dict(zip(names, samples, strict=True)) if has_name_per_channel else {names[0]: samples.T}
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return ".npz", buffer.getvalue()


class ClipStore:
    """Writes clips on a background thread, and keeps the total size for all machines within `max_megabytes`."""

    def __init__(self, directory: Path, config: AlarmsConfig) -> None:
        self.config, self._directory = config, directory
        self._writer, self._pending_writes = ThreadPoolExecutor(1), deque[Future[None]]()

    def save(
        self, path_components: Sequence[str], stem: str, encode: Callable[[], tuple[str, bytes]], notify: Notify
    ) -> None:
        """Queue the clip that `encode` returns for writing as `stem`, and report a failure through `notify`.

        `path_components` starts with `ALARMS_DIRECTORY` or `LEAD_UPS_DIRECTORY`, followed by the machine's name.
        """
        while self._pending_writes and (
            self._pending_writes[0].done() or len(self._pending_writes) >= _MAX_PENDING_WRITES
        ):
            self._pending_writes.popleft().result()
        names = (escape_name(name).encode()[:MAX_NAME_BYTES].decode(errors="ignore") for name in path_components)
        self._pending_writes.append(
            self._writer.submit(self._write_clip, self._directory.joinpath(*names), stem, encode, notify)
        )

    def close(self) -> None:
        """Wait for the pending writes, and re-raise any unexpected error from them."""
        self._writer.shutdown()
        for future in self._pending_writes:
            future.result()

    def _write_clip(self, directory: Path, stem: str, encode: Callable[[], tuple[str, bytes]], notify: Notify) -> None:
        try:
            suffix, content = encode()
            if (remaining_bytes := 1e6 * self.config.max_megabytes - len(content)) < 0:
                notify("An alarm's samples are not saved, since they alone exceed alarms.max_megabytes.")
                return
            self._evict_clips(remaining_bytes)
            write_atomically(directory / f"{stem}{suffix}", content)
        except (OSError, soundfile.SoundFileError) as error:
            notify(f"An alarm's samples cannot be saved in {directory}: {error}.")

    def _evict_clips(self, max_bytes: float) -> None:
        """Delete clips until their total size is at most `max_bytes`.

        Each step deletes the oldest clip of the machine that uses the most space, so none can evict all the others.
        """
        sizes_by_machine: dict[str, dict[Path, int]] = {}
        for root in (self._directory / ALARMS_DIRECTORY, self._directory / LEAD_UPS_DIRECTORY):
            for file in root.rglob("*"):
                if _CLIP_FILE_NAME.fullmatch(file.name):
                    sizes_by_machine.setdefault(file.relative_to(root).parts[0], {})[file] = file.stat().st_size
        while sum(sum(file_sizes.values()) for file_sizes in sizes_by_machine.values()) > max_bytes:
            largest_machine = max(sizes_by_machine.values(), key=lambda file_sizes: sum(file_sizes.values()))
            del largest_machine[oldest := min(largest_machine, key=lambda file: file.name)]
            oldest.unlink(missing_ok=True)
            if not any(oldest.parent.iterdir()):  # a data set must not have an empty class directory
                oldest.parent.rmdir()
