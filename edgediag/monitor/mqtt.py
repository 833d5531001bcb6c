"""The MQTT connection, which publishes events and receives the samples of `topic` sources."""

import hashlib
import os
import socket
import ssl
import sys
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edgediag.monitor.config import MqttConfig
from edgediag.monitor.events import Event, LatestEvents, Notify, StateChange, Summary
from edgediag.monitor.journal import Journal
from edgediag.monitor.names import escape_name
from edgediag.monitor.sources import TopicSource
from edgediag.spec.errors import InputError

MQTT_OUTPUT = "mqtt"  # this output's name in the journal
_KEEPALIVE_SECONDS = 15
_MAX_RECONNECT_DELAY_SECONDS = 10
_DRAIN_TIMEOUT_SECONDS = 3.0
_BATCH_SIZE = 200  # state changes


def make_client(config: MqttConfig, state_directory: str) -> Client:
    """Return an unconnected client with the credentials and TLS settings of `config`.

    The client ID is derived from the host name and `state_folder`. It is stable across restarts, so the broker drops
    the previous connection immediately.
    """
    identity = hashlib.sha256(os.fsencode(f"{socket.gethostname()}\0{state_directory}")).hexdigest()
    client = Client(CallbackAPIVersion.VERSION2, f"edgediag{identity[:15]}")  # MQTT guarantees IDs of 23 characters
    if config.username:
        client.username_pw_set(config.username, _read_password(config))
    if config.uses_tls:
        key = "ca_file"
        try:
            context = ssl.create_default_context(cafile=config.ca_file)
            if config.cert_file:
                key = "cert_file or mqtt.key_file"
                context.load_cert_chain(config.cert_file, config.key_file, password="")
        except OSError as error:
            raise InputError(f"mqtt.{key} cannot be used: {error}. Give an unencrypted PEM file.") from error
        client.tls_set_context(context)
    return client


def _read_password(config: MqttConfig) -> str | None:
    if config.password_env:
        if not (password := os.environ.get(config.password_env)):
            raise InputError(f"mqtt.password_env names {config.password_env}, which is not set. Set it.")
        return password
    try:
        return Path(config.password_file).read_text("utf-8-sig").rstrip("\r\n") if config.password_file else None
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(f"mqtt.password_file: Cannot read {config.password_file}: {cause}.") from None


class MqttConnection:
    """The MQTT output. The `_on_*` callbacks run on the client's thread, and the public methods on the monitor's."""

    def __init__(
        self, config: MqttConfig, client: Client, journal: Journal, latest: LatestEvents, notify: Notify
    ) -> None:
        self._config, self._client, self._journal, self._latest, self._notify = config, client, journal, latest, notify
        self._prefix = config.prefix.rstrip("/")
        self._sources: dict[str, list[TopicSource]] = {}
        self.is_connected = self._is_closing = False
        self._connection_count = 0
        self._announced_connection = 0  # `_connection_count` when the retained messages were last published
        self._unacknowledged, self._acknowledged = set[int](), list[int]()  # message IDs
        self._last_sent_sequence = 0
        self._last_error: str | None = None

    def start(self, sources: Sequence[TopicSource]) -> None:
        """Connect in the background, and subscribe to the topics of `sources`."""
        for source in sources:
            self._sources.setdefault(str(source.setup.config.topic), []).append(source)
        client, config = self._client, self._config
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_disconnect, client.on_subscribe = self._on_disconnect, self._on_subscribe
        client.on_message, client.on_publish = self._on_message, lambda _, __, mid, *___: self._acknowledged.append(mid)
        client.will_set(f"{self._prefix}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_SECONDS)
        client.connect_async(config.host, config.port or (8883 if config.uses_tls else 1883), _KEEPALIVE_SECONDS)
        client.loop_start()

    def send(self, event: Event) -> None:
        """Publish a summary or a notice, or drop it while disconnected. `flush` publishes the state changes."""
        if self.is_connected and not isinstance(event, StateChange):
            topic = self._format_topic(event.machine, "summary" if isinstance(event, Summary) else "notice")
            self._client.publish(topic, msgspec.json.encode(event))

    def flush(self) -> None:
        """Publish the next batch of state changes from the journal, once the previous batch is acknowledged.

        The client retransmits unacknowledged messages itself, so publishing a new batch earlier could reorder changes.
        """
        while self._acknowledged:
            self._unacknowledged.discard(self._acknowledged.pop())
        if self._unacknowledged:
            return
        if self._last_sent_sequence:
            self._journal.mark_delivered(MQTT_OUTPUT, self._last_sent_sequence)
            self._last_sent_sequence = 0
        if not self.is_connected:
            return
        changes = list(islice(pending := self._journal.pending[MQTT_OUTPUT], _BATCH_SIZE))
        self._last_sent_sequence = changes[-1].sequence if changes else 0
        if self._announced_connection != self._connection_count:  # a restart may lose retained messages
            self._announced_connection = self._connection_count
            pending_machines = {change.machine for change in pending}
            changes[:0] = (
                change for name, change in self._latest.states.items() if change and name not in pending_machines
            )
            self._publish_retained(f"{self._prefix}/status", b"online")
        for change in changes:
            self._publish_retained(self._format_topic(change.machine, "state"), msgspec.json.encode(change))

    def close(self) -> None:
        """Publish the pending state changes and the `offline` status, then disconnect.

        After a timeout, unacknowledged changes stay in the journal, and the last will publishes `offline`.
        """
        if self._drain():
            self._publish_retained(f"{self._prefix}/status", b"offline")
            if self._drain():
                self._is_closing = True
                self._client.disconnect()
                self._client.loop_stop()

    def _drain(self) -> bool:
        """Flush until every message is acknowledged, and return False on a timeout or a lost connection."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self.is_connected and time.monotonic() < deadline:
            self.flush()
            if not self._unacknowledged:
                return True
            time.sleep(0.01)
        return False

    def _publish_retained(self, topic: str, payload: bytes) -> None:
        self._unacknowledged.add(self._client.publish(topic, payload, qos=1, retain=True).mid)

    def _format_topic(self, machine: str | None, subtopic: str) -> str:
        return f"{self._prefix}/{subtopic}" if machine is None else f"{self._prefix}/{escape_name(machine)}/{subtopic}"

    def _report_error(self, description: str) -> None:
        if description != self._last_error:
            self._last_error = description
            self._notify(f"The broker at {self._config.host} {description}. State changes wait until it is back.")

    def _on_connect(self, client: Client, _: Any, __: Any, reason: ReasonCode, ___: Any) -> None:
        if reason.is_failure:
            self._report_error(f"refuses the connection ({reason})")
            return
        if self._last_error:
            self._notify(f"The broker at {self._config.host} is back.")
        if self._sources:
            client.subscribe([(topic, 1) for topic in self._sources])
        self._connection_count += 1
        self._last_error, self.is_connected = None, True

    def _on_connect_fail(self, *_: Any) -> None:
        self._report_error(f"cannot be reached ({sys.exc_info()[1]})")  # paho calls this in its `except` block

    def _on_disconnect(self, *_: Any) -> None:
        self.is_connected = False
        for source in (source for sources in self._sources.values() for source in sources):
            source.mark_message_loss()
        if not self._is_closing and not self._last_error:
            self._report_error("has closed the connection")

    def _on_subscribe(self, _: Client, __: Any, ___: int, reasons: list[ReasonCode], ____: Any) -> None:
        for topic, reason in zip(self._sources, reasons, strict=False):
            if reason.is_failure:
                self._notify(f"The broker refuses the subscription to {topic}. Check its access rules.")

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        for source in () if message.retain else self._sources.get(message.topic, ()):  # retained samples are stale
            source.receive(bytes(message.payload))
