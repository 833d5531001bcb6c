"""The `folder` source, which polls a directory for the recordings that a data logger writes."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from edgediag.monitor.journal import FileSignature, Journal
from edgediag.monitor.sample_queue import Chunk
from edgediag.monitor.setup import check_source_rate
from edgediag.monitor.sources import Source, StopRequested
from edgediag.runtime.sources import open_file_streams
from edgediag.signals.folders import find_recordings
from edgediag.spec.errors import InputError

_TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial", ".crdownload", ".filepart")


@dataclass
class FolderSource(Source):
    journal: Journal

    def __post_init__(self) -> None:
        self._processed = self.journal.get_processed_files(self.setup.name)
        self._unsettled: dict[str, tuple[FileSignature, float]] = {}  # with the time of the last change

    def run(self) -> None:
        while True:
            start_time = time.monotonic()
            try:
                settled = self._find_settled_files()
            except InputError as error:
                settled = []
                self.notify(str(error))
            # Spend at most 10% of the time on listing the directory, however large it is.
            poll_seconds = max(min(self.setup.config.settle / 2, 1), 9 * (time.monotonic() - start_time))
            try:
                for signature, path in settled:
                    self._process_file(path, signature)
            except StopRequested:
                return
            if self.stop.event.wait(poll_seconds):
                return

    def _find_settled_files(self) -> list[tuple[FileSignature, str]]:
        """Return the new or modified files that have been unchanged for `settle` seconds, oldest first."""
        config, signatures = self.setup.config, {}
        for file in find_recordings(str(config.folder)):
            if fnmatch(file.name.lower(), config.pattern.lower()) and file.suffix.lower() not in _TEMPORARY_SUFFIXES:
                with contextlib.suppress(OSError):  # the file was removed after the listing
                    file_stat = file.stat()
                    signatures[str(file)] = file_stat.st_size, file_stat.st_mtime_ns
        # An empty directory may be an unmounted network share, so its files stay in the journal.
        if signatures and (removed_paths := self._processed.keys() - signatures.keys()):
            self._processed = {path: signature for path, signature in self._processed.items() if path in signatures}
            self.sample_queue.put(partial(self.journal.remove_processed_files, self.setup.name, removed_paths))
        now, previous = time.monotonic(), self._unsettled
        self._unsettled = {
            path: previous[path] if path in previous and previous[path][0] == signature else (signature, now)
            for path, signature in signatures.items()
            if self._processed.get(path) != signature
        }
        settled = (
            (signature, path) for path, (signature, since) in self._unsettled.items() if now - since >= config.settle
        )
        return sorted(settled, key=lambda file: (file[0][1], file[1]))

    def _process_file(self, path: str, signature: FileSignature) -> None:
        """Queue the samples of the file at `path`.

        A file that yields nothing is not recorded in the journal. It is retried after a restart, by which time the
        cause may have been corrected.
        """
        self._processed[path], has_queued_items = signature, False
        try:
            for chunk in self._read_chunks(Path(path)):
                self.sample_queue.put(chunk)
                has_queued_items = True
        except (InputError, MemoryError) as error:
            self.sample_queue.put(None)
            self.notify(str(error) if path in str(error) else f"{path}: {error}")
        if has_queued_items:
            self.sample_queue.put(partial(self.journal.mark_processed, self.setup.name, path, signature))

    def _read_chunks(self, file: Path) -> Iterator[Chunk | None]:
        """Yield the chunks of each recording in `file`, followed by None to mark the gap after it."""
        setup, spec = self.setup, self.setup.diagnoser.manifest.spec
        for recording in open_file_streams(file, setup.modalities, setup.config.sample_rate, spec.sample_rate):
            if not recording.rate:
                raise InputError(f"{file} does not record its sample rate. State it with `sample_rate`.")
            check_source_rate(recording.rate, setup.diagnoser, (), recording.source)
            seconds = 0.0
            for block in recording.blocks:
                if self.stop.event.is_set():
                    raise StopRequested
                spec.check_channels({name: len(samples) for name, samples in block.items()})
                length = Chunk(block, recording.rate).length
                signals = {  # a sensor that is missing from the file is reported as dead
                    name: block[name] if name in block else np.full((count, length), np.nan, np.float32)
                    for name, count in setup.channels.items()
                }
                yield Chunk(signals, recording.rate)
                seconds += length / recording.rate
            yield None
            if seconds * (spec.sample_rate or recording.rate) < spec.window:
                self.notify(f"{recording.source} is shorter than a window of {spec.window:,} samples.")
