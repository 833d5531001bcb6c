"""The monitor's persistent state, in SQLite: machine states, undelivered state changes and processed files."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from edgediag.monitor.events import Notify, StateChange
from edgediag.spec.errors import InputError

FileSignature = tuple[int, int]  # size in bytes, modification time in ns
MAX_PENDING_CHANGES = 100_000  # per output
_SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS states (machine TEXT PRIMARY KEY, event BLOB);
CREATE TABLE IF NOT EXISTS outbox (output TEXT, sequence INTEGER, event BLOB, PRIMARY KEY (output, sequence));
CREATE TABLE IF NOT EXISTS files (machine TEXT, path BLOB, size INTEGER, changed INTEGER, PRIMARY KEY (machine, path));
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""
_decode_change = msgspec.json.Decoder(StateChange).decode


class Journal:
    """The journal database, mirrored in memory so that a full disk does not block alarms. Not thread-safe."""

    def __init__(self, directory: Path, outputs: Iterable[str], notify: Notify) -> None:
        self._path, self._notify = directory / "journal.sqlite", notify
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._path, timeout=0.2)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # released when the process exits, even by a crash
            if self._db.execute("PRAGMA user_version").fetchone()[0] > _SCHEMA_VERSION:
                raise InputError(f"A later release wrote {self._path}. Upgrade edgediag, or change state_folder.")
            self._db.executescript(_SCHEMA)
            self.states = {name: _decode_change(event) for name, event in self._db.execute("SELECT * FROM states")}
            query = "SELECT event FROM outbox WHERE output = ? ORDER BY sequence"
            self.pending = {
                output: deque(_decode_change(row[0]) for row in self._db.execute(query, [output])) for output in outputs
            }
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            cause = "another monitor is using it" if "is locked" in str(error) else error
            raise InputError(f"Cannot use {self._path}: {cause}. Fix that, or change state_folder.") from error
        self._sequence = max((change.sequence for change in self.states.values()), default=0)

    def append(self, change: StateChange) -> None:
        """Assign `change` the next sequence number and store it. Call this before sending it to any output."""
        self._sequence = change.sequence = self._sequence + 1
        self.states[change.machine], event = change, msgspec.json.encode(change)
        for output, pending in self.pending.items():
            if len(pending) >= MAX_PENDING_CHANGES:
                self._notify(f"{MAX_PENDING_CHANGES:,} state changes wait for {output}, so the oldest are dropped.")
                self.mark_delivered(output, pending[0].sequence)
            pending.append(change)
        self._execute(
            ("REPLACE INTO states VALUES (?, ?)", change.machine, event),
            *(("REPLACE INTO outbox VALUES (?, ?, ?)", output, change.sequence, event) for output in self.pending),
        )

    def mark_delivered(self, output: str, sequence: int) -> None:
        """Remove the changes up to and including `sequence` from those pending for `output`."""
        pending = self.pending[output]
        while pending and pending[0].sequence <= sequence:
            pending.popleft()
        self._execute(("DELETE FROM outbox WHERE output = ? AND sequence <= ?", output, sequence))

    def get_processed_files(self, machine: str) -> dict[str, FileSignature]:
        """Return the signature of each file that the source of `machine` has read, by path."""
        rows = self._db.execute("SELECT path, size, changed FROM files WHERE machine = ?", [machine])
        return {os.fsdecode(path): (size, changed) for path, size, changed in rows}

    def mark_processed(self, machine: str, path: str, signature: FileSignature) -> None:
        self._execute(("REPLACE INTO files VALUES (?, ?, ?, ?)", machine, os.fsencode(path), *signature))

    def remove_processed_files(self, machine: str, paths: Iterable[str]) -> None:
        self._execute(
            *(("DELETE FROM files WHERE machine = ? AND path = ?", machine, os.fsencode(path)) for path in paths)
        )

    def close(self) -> None:
        self._db.close()

    def _execute(self, *statements: tuple[Any, ...]) -> None:
        """Execute the (SQL, *parameters) `statements` in one transaction. A failure only emits a notice."""
        try:
            with self._db:
                for statement, *values in statements:
                    self._db.execute(statement, values)
        except sqlite3.Error as error:
            self._notify(f"Cannot write {self._path}: {error}. Until that is fixed, a restart may lose state changes.")
