"""The output that writes events as JSON lines to a file or to stdout."""

import os
import sys
from pathlib import Path

import msgspec

from edgediag.monitor.events import Event, Notify, StateChange
from edgediag.monitor.journal import Journal
from edgediag.spec.errors import InputError


class JsonLinesOutput:
    def __init__(self, name: str, path: Path | None, journal: Journal, notify: Notify) -> None:
        """`name` identifies this output in `journal`. If `path` is None, events are written to stdout."""
        self._name, self._path, self._journal, self._notify = name, path, journal, notify
        self._events: list[Event] = list(journal.pending[name])
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("ab").close()
        except OSError as error:
            raise InputError(f"json_lines: Cannot write {path}: {error.strerror}. Choose another file.") from error

    def send(self, event: Event) -> None:
        self._events.append(event)

    def flush(self) -> None:
        """Write the buffered events. If that fails, keep only the state changes for the next attempt."""
        if not self._events:
            return
        pending, text = self._journal.pending[self._name], msgspec.json.Encoder().encode_lines(self._events)
        if self._path is None:
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
        elif not self._append(self._path, text, fsync=any(isinstance(event, StateChange) for event in self._events)):
            self._events = list(pending)
            return
        self._events = []
        if pending:
            self._journal.mark_delivered(self._name, pending[-1].sequence)

    def _append(self, path: Path, text: bytes, fsync: bool) -> bool:
        """Append `text` to `path` and return whether that succeeded. Reopening on each call allows log rotation."""
        try:
            with path.open("a+b") as file:
                if file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    text = b"\n" + text  # a full disk or a power failure left a partial line
                file.write(text)
                file.flush()
                if fsync:
                    os.fsync(file.fileno())
        except OSError as error:
            self._notify(f"Cannot write {path}: {error.strerror}. State changes wait, and other events are dropped.")
            return False
        return True
