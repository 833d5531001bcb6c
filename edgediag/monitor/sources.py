"""The sources of raw frames: a command, stdin and an MQTT topic.

Sources run outside the monitor's thread, so that a slow one blocks no other.
"""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from edgediag.monitor.events import Notify
from edgediag.monitor.sample_queue import Chunk, SampleQueue
from edgediag.monitor.setup import MachineSetup
from edgediag.runtime.sources import read_raw_blocks
from edgediag.spec.errors import InputError

_MIN_RESTART_DELAY_SECONDS = 1.0  # doubles after each run of a command that produces no samples
_MAX_RESTART_DELAY_SECONDS = 30.0
_MIN_STARTUP_TIMEOUT_SECONDS = 10.0  # for a source's first samples
_STDERR_NOTICE_SECONDS = 60  # the minimum time between notices that quote a command's stderr


class StopSignal:
    """Signals every source to stop. A source can wait on `event`, or poll `descriptor` together with a pipe."""

    def __init__(self) -> None:
        self.event, (self.descriptor, self._writer) = threading.Event(), os.pipe()

    def set(self) -> None:
        self.event.set()
        os.write(self._writer, b"\0")

    def close(self) -> None:
        os.close(self.descriptor)
        os.close(self._writer)


class StopRequested(Exception):
    """Raised in a source's thread when the monitor is stopping."""


class _StallError(Exception):
    """A command produced no data within the timeout."""


@dataclass
class Source:
    """The base class of the sources, which put one machine's samples into its `sample_queue`."""

    setup: MachineSetup
    sample_queue: SampleQueue
    notify: Notify
    stop: StopSignal

    def _put_frames(self, pipe: object) -> None:
        """Decode raw frames from `pipe`, an object with a `read1` method, and queue them until it ends."""
        config = self.setup.config
        assert config.channels and config.format and config.sample_rate
        for block in read_raw_blocks(cast(io.BufferedIOBase, pipe), self.setup.columns, config.channels, config.format):
            if (chunk := Chunk(block, config.sample_rate)).length:
                self.sample_queue.put(chunk)


class _PipeReader:
    """A reader of a file descriptor that raises StopRequested on the stop signal, and handles read timeouts."""

    def __init__(self, source: Source, descriptor: int) -> None:
        self._source, self._descriptor, self._poll = source, descriptor, select.poll()
        self._timeout_seconds = max(source.setup.no_data_after, _MIN_STARTUP_TIMEOUT_SECONDS)
        self.has_received_data = False
        self._poll.register(descriptor, select.POLLIN)
        self._poll.register(source.stop.descriptor, select.POLLIN)

    def read1(self, size: int) -> bytes:
        deadline = time.monotonic() + self._timeout_seconds
        while True:
            ready = dict(self._poll.poll(1000 * min(max(deadline - time.monotonic(), 0), 3600)))
            if self._source.stop.descriptor in ready:
                raise StopRequested
            has_samples = ready.pop(self._descriptor, 0)
            for descriptor in ready:
                self._read_stderr(descriptor)
            if has_samples:
                data = os.read(self._descriptor, min(size, 1 << 16))
                self._timeout_seconds = self._source.setup.no_data_after
                self.has_received_data = self.has_received_data or bool(data)
                return data
            if time.monotonic() >= deadline:
                self._handle_timeout()
                deadline = float("inf")

    def _read_stderr(self, descriptor: int) -> None:
        raise NotImplementedError

    def _handle_timeout(self) -> None:
        self._source.sample_queue.put(None)
        self._source.notify(f"stdin has produced no data for {self._timeout_seconds:g} s.")


class _CommandReader(_PipeReader):
    """A reader of a command's stdout that also reports its stderr, such as a recorder's overrun warning."""

    def __init__(self, source: Source, stdout_descriptor: int, stderr_descriptor: int) -> None:
        super().__init__(source, stdout_descriptor)
        self._poll.register(stderr_descriptor, select.POLLIN)
        os.set_blocking(stderr_descriptor, False)
        self._stderr_descriptor, self._stderr_tail, self._next_notice_time = stderr_descriptor, b"", 0.0

    def read_last_stderr_line(self) -> str:
        """Read the remaining stderr output without blocking, and return its last line."""
        with contextlib.suppress(BlockingIOError):
            self._stderr_tail += os.read(self._stderr_descriptor, 1 << 16)
        return self._get_last_stderr_line()

    def _get_last_stderr_line(self) -> str:
        return self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2][-300:]

    def _read_stderr(self, descriptor: int) -> None:
        if not (data := os.read(descriptor, 1 << 16)):
            self._poll.unregister(descriptor)
        self._stderr_tail = (self._stderr_tail + data)[-4096:]
        if data.endswith(b"\n") and self.has_received_data and time.monotonic() > self._next_notice_time:
            self._next_notice_time = time.monotonic() + _STDERR_NOTICE_SECONDS
            self._source.notify(f"The command printed: {self._get_last_stderr_line()}")

    def _handle_timeout(self) -> None:
        raise _StallError(f"has produced no data for {self._timeout_seconds:g} s")


class StdinSource(Source):
    def run(self) -> None:
        try:
            self._put_frames(_PipeReader(self, sys.stdin.fileno()))
            self.notify("stdin has ended.")
        except (InputError, OSError) as error:
            self.notify(f"stdin is not read any further. {error}")
        except StopRequested:
            pass
        self.sample_queue.put(None)


@dataclass
class CommandSource(Source):
    """Reads frames from a command's stdout, and restarts the command with exponential backoff."""

    working_directory: Path
    environment: Mapping[str, str]

    def run(self) -> None:
        restart_delay = _MIN_RESTART_DELAY_SECONDS
        while True:
            try:
                has_received_data, cause = self._run_once()
            except OSError as error:
                has_received_data, cause = False, f"The command cannot be run: {error}."
            except StopRequested:
                return
            self.sample_queue.put(None)
            restart_delay = _MIN_RESTART_DELAY_SECONDS if has_received_data else restart_delay
            self.notify(f"{cause} It is started again in {restart_delay:g} s.")
            if self.stop.event.wait(restart_delay):
                return
            restart_delay = min(2 * restart_delay, _MAX_RESTART_DELAY_SECONDS)

    def _run_once(self) -> tuple[bool, str]:
        """Run the command until it exits or stalls. Return whether it produced data, and why it ended."""
        with subprocess.Popen(
            self.setup.config.command or (),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.working_directory,
            env=self.environment,
            start_new_session=True,  # so that `killpg` terminates every process of a pipeline
        ) as process:
            assert process.stdout and process.stderr
            pipe = _CommandReader(self, process.stdout.fileno(), process.stderr.fileno())
            try:
                self._put_frames(pipe)
                cause = f"The command ended with status {process.wait(1)}."
            except subprocess.TimeoutExpired:
                cause = "The command closed its output."
            except _StallError as stall:
                cause = f"The command {stall}."
            except InputError as error:
                return False, str(error)
            finally:
                line = pipe.read_last_stderr_line()
                process.stdout.close()
                _terminate_process_group(process)
            return pipe.has_received_data, f'{cause} It last printed "{line}".' if line else cause


def _terminate_process_group(process: "subprocess.Popen[bytes]") -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(1)


@dataclass
class TopicSource(Source):
    """Receives frames as MQTT messages. It has no thread: the MQTT client's thread calls `receive`."""

    _last_message_time: float = 0.0

    def receive(self, payload: bytes) -> None:
        """Queue the frames in `payload`. If the queue is full or a frame is partial, drop it with a notice."""
        now = time.monotonic()
        if now - self._last_message_time > self.setup.no_data_after:
            self.sample_queue.put(None)
        self._last_message_time = now
        frame_bytes = self.setup.frame_bytes
        try:
            if self.sample_queue.is_full:  # blocking would stall the client's thread, which also publishes alarms
                raise InputError("They arrive faster than they can be diagnosed.")
            if len(payload) % frame_bytes:
                raise InputError(f"They must hold whole frames of {frame_bytes} bytes. Check `channels` and `format`.")
            self._put_frames(_MessageReader(payload))
        except InputError as error:
            self.mark_message_loss()
            self.notify(f"Messages on {self.setup.config.topic} are dropped. {error}")

    def mark_message_loss(self) -> None:
        """Make the next message start after a gap, since messages may have been lost."""
        self._last_message_time = 0.0


class _MessageReader(io.BytesIO):
    """A reader that returns a whole message at once, so that no second chunk can block on a full queue."""

    def read1(self, size: int | None = -1) -> bytes:
        return self.read()
