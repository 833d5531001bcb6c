"""Test harness: synthetic signals, a monitor subprocess, and a Mosquitto broker on loopback."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.tiny_bundle import CLASSES, RATE, make_sensor_tones

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ.get('PATH')}:/usr/sbin")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from edgediag.cli.app import main; main()"
RAW_SETTINGS = f'format = "float32"\nchannels = 2\nsample_rate = {RATE}\n'


def make_frames(condition: str, seconds: float, rate: int = RATE) -> np.ndarray:
    """Return (length, 2) frames for `condition`: a class name, "noise", "stopped" or "dead microphone"."""
    length = round(seconds * rate)
    tones = np.stack(
        list(make_sensor_tones(condition if condition in CLASSES else "healthy", length, rate).values()), 1
    )
    if condition == "noise":
        return np.random.default_rng(0).standard_normal((length, 2), np.float32) * tones.std(0)
    return tones * np.float32({"stopped": 0.01, "dead microphone": [1, 0]}.get(condition, 1))


def wait_until(condition, timeout_seconds: float = 30):
    """Poll `condition` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition is still false after {timeout_seconds} s."
        time.sleep(0.02)
    return result


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get_state_name(change: dict) -> str:
    """Return the fault class of the state change `change`, or its state if it has none."""
    return change["fault"] or change["state"]


class MonitorProcess:
    """An `edgediag monitor` subprocess for `directory/monitor.toml`, which must set `json_lines = "events.jsonl"`."""

    def __init__(self, directory: Path, **options) -> None:
        self.directory = directory
        command = [sys.executable, "-c", WITHOUT_TORCH, "monitor", directory / "monitor.toml"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, **options)

    def __enter__(self) -> "MonitorProcess":
        return self

    def __exit__(self, *_) -> None:
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self.process.stdin.close()

    def read_events(self, event_type: str, machine: str | None = None) -> list[dict]:
        file = self.directory / "events.jsonl"
        lines = file.read_text("utf-8").split("\n")[:-1] if file.exists() else []
        return [
            event
            for event in map(json.loads, lines)
            if event["event"] == event_type and machine in (None, event["machine"])
        ]

    def read_states(self, machine: str | None = None) -> list[str]:
        return [get_state_name(change) for change in self.read_events("state", machine)]

    def has_notice(self, text: str) -> bool:
        return any(text in notice["message"] for notice in self.read_events("notice"))


class FrameWriter(threading.Thread):
    """Writes frames of `condition` to `pipe` in real time, until `condition` is set to None."""

    def __init__(self, pipe, condition: str) -> None:
        super().__init__(daemon=True)
        self.pipe, self.condition = pipe, condition
        self.onsets: dict[str, float] = {}  # in seconds of signal
        self.start()

    def run(self) -> None:
        period, position = 0.064, 0.0  # two windows
        with contextlib.suppress(BrokenPipeError, ValueError):
            while condition := self.condition:
                self.onsets.setdefault(condition, position)
                self.pipe.write(make_frames(condition, period).tobytes())
                position += period
                time.sleep(period)


class Mosquitto:
    """A broker subprocess that persists every change immediately, so that subscribers' sessions survive `kill`."""

    def __init__(self, directory: Path, settings: str = "allow_anonymous true") -> None:
        self.port, self._config = find_free_port(), directory / "mosquitto.conf"
        self._config.write_text(
            f"user {getpass.getuser()}\npersistence true\npersistence_location {directory}/\nautosave_on_changes true\n"
            f"autosave_interval 1\nlistener {self.port} 127.0.0.1\n{settings}\n"
        )
        self._clients: list[Client] = []
        self.start()

    def __enter__(self) -> "Mosquitto":
        return self

    def __exit__(self, *_) -> None:
        for client in self._clients:
            client.disconnect()
        self.kill()

    def start(self) -> None:
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)

        def is_listening() -> bool:
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        wait_until(is_listening)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def subscribe(self, topic: str, prepare=lambda client: None) -> tuple[Client, list]:
        """Return a new client that is subscribed to `topic`, and the list that collects its messages."""
        client = Client(CallbackAPIVersion.VERSION2, f"reader{len(self._clients)}", clean_session=False)
        messages, subscribed = [], threading.Event()
        client.on_message = lambda _, __, message: messages.append(message)
        client.on_connect = lambda *_: client.subscribe(topic, 1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(0.1, 0.1)
        prepare(client)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        self._clients.append(client)
        assert subscribed.wait(30)
        return client, messages


def parse_state_changes(messages: list) -> list[dict]:
    """Return the state changes in `messages` in arrival order, without the duplicates that QoS 1 allows."""
    changes = (json.loads(message.payload) for message in list(messages) if message.topic.endswith("/state"))
    return list({change["sequence"]: change for change in changes}.values())
