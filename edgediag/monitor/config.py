"""Parsing and validation of the monitor's TOML file. docs/monitor.md documents each key."""

import difflib
import re
import shlex
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field, structs

from edgediag.monitor.names import MAX_NAME_BYTES, escape_name
from edgediag.spec.errors import InputError
from edgediag.spec.model import Rate
from edgediag.spec.settings import normalize_keys, read_toml, to_modality_strings
from edgediag.spec.text import escape_control_characters

Table = TypeVar("Table", bound=Struct)
Seconds = Annotated[float, Meta(gt=0, le=31 * 86_400)]
Port = Annotated[int, Meta(ge=1, le=65_535)]
Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern="^[^\0]*$")]
SOURCE_KEYS = ("command", "stdin", "folder", "topic")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PATH_KEYS = ("bundle", "folder", "state_folder", "json_lines", "password_file", "ca_file", "cert_file", "key_file")


class MachineConfig(Struct, frozen=True, kw_only=True):
    bundle: Text
    command: Annotated[tuple[Annotated[str, Meta(pattern="^[^\0]*$")], ...], Meta(min_length=1)] | None = None
    stdin: bool = False
    folder: Text | None = None
    topic: Text | None = None
    pattern: Text = "*"
    settle: Seconds = 2
    format: str | None = None
    channels: Annotated[int, Meta(ge=1, le=4096)] | None = None
    sample_rate: Rate | None = None
    modality: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    scale: float | dict[str, float] = 1.0
    units: dict[str, str] = {}
    backend: str = "cpu"
    healthy: tuple[str, ...] = ()
    on_delay: Seconds = 5
    off_delay: Seconds = 30
    least_share: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    no_data_after: Seconds | None = None
    stopped_below: dict[str, Annotated[float, Meta(ge=0, le=1e30)]] = {}
    interval: Annotated[float, Meta(ge=0.1, le=86_400)] = 60


class MqttConfig(Struct, frozen=True, kw_only=True):
    host: Text
    port: Port | None = None
    prefix: Text = field(default_factory=lambda: f"edgediag/{escape_name(socket.gethostname())}")
    tls: bool | None = None
    username: Text | None = None
    password_file: Text | None = None
    password_env: Text | None = None
    ca_file: Text | None = None
    cert_file: Text | None = None
    key_file: Text | None = None

    @property
    def uses_tls(self) -> bool:
        if self.tls is None:
            return bool(self.ca_file or self.cert_file) or self.host.lower() not in _LOOPBACK_HOSTS
        return self.tls


class PrometheusConfig(Struct, frozen=True, kw_only=True):
    address: Text = "127.0.0.1"
    port: Port = 9464


class AlarmsConfig(Struct, frozen=True, kw_only=True):
    before: Annotated[float, Meta(ge=0, le=300)] = 5
    after: Annotated[float, Meta(ge=0, le=300)] = 5
    max_megabytes: Annotated[float, Meta(ge=0, le=1e9)] = 1000


class Config(Struct, frozen=True, kw_only=True):
    """The parsed config file. Every path is absolute."""

    state_folder: Text
    json_lines: Text | None = None
    machines: dict[str, MachineConfig]
    mqtt: MqttConfig | None = None
    prometheus: PrometheusConfig | None = None
    alarms: AlarmsConfig = AlarmsConfig()


def format_config_setting(name: str, value: object) -> str:
    """Return the setting `name` with its `value` in the TOML syntax of a machine's table, for error messages."""
    if isinstance(value, Mapping):
        return f"`{name} = {{ {', '.join(f'{key} = {item}' for key, item in value.items())} }}`"
    return f"`{name}`" if value is None else f"`{name} = {msgspec.json.encode(value).decode()}`"


def format_machine_key(name: str) -> str:
    """Return the dotted TOML key of the machine called `name`, quoted where TOML requires it."""
    return "machines." + (name if re.fullmatch(r"[\w-]+", name, re.ASCII) else f'"{escape_control_characters(name)}"')


def read_config(path: Path) -> Config:
    """Return the validated config in the file at `path`, or raise InputError naming the invalid key.

    Relative paths in the file are resolved against its directory.
    """
    values, config_directory = read_toml(path), path.absolute().parent
    if "password" in _require_table(values.get("mqtt", {}), "mqtt"):
        raise InputError("mqtt.password does not belong in this file. Give mqtt.password_file or mqtt.password_env.")
    _check_known_keys(values, [*Config.__struct_fields__, "defaults"], "")
    defaults = _require_table(values.pop("defaults", {}), "defaults")
    _parse_table({"bundle": "unused"} | defaults, MachineConfig, "defaults", config_directory)
    machines = values.get("machines")
    if not isinstance(machines, dict) or not machines:
        raise InputError("machines is missing, or is not a table. Give each machine one, as in [machines.pump7].")
    values["machines"] = {
        name: _parse_table(
            defaults | _require_table(table, format_machine_key(name)),
            MachineConfig,
            format_machine_key(name),
            config_directory,
        )
        for name, table in machines.items()
    }
    for key, table_type in (("mqtt", MqttConfig), ("prometheus", PrometheusConfig), ("alarms", AlarmsConfig)):
        if key in values:
            values[key] = _parse_table(_require_table(values[key], key), table_type, key, config_directory)
    config = _parse_table({"state_folder": f"{path.stem}-state"} | values, Config, "", config_directory)
    _check_machine_names(list(config.machines))
    for name, machine in config.machines.items():
        _check_source(machine, format_machine_key(name), config)
    if len(stdin_keys := [format_machine_key(name) for name, machine in config.machines.items() if machine.stdin]) > 1:
        raise InputError(
            f"{stdin_keys[0]}.stdin and {stdin_keys[1]}.stdin are both true. Only one machine can read stdin."
        )
    if config.mqtt:
        _check_mqtt(config.mqtt)
    return config


def _require_table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{key} is not a table. Write its keys under [{key}].")
    return normalize_keys(value)


def _check_known_keys(values: Mapping[str, Any], known_keys: list[str], prefix: str) -> None:
    for key in (key for key in values if key not in known_keys):
        close_matches = difflib.get_close_matches(key, known_keys, 1)
        advice = (
            f"Did you mean {close_matches[0]}?" if close_matches else f"The keys there are {', '.join(known_keys)}."
        )
        raise InputError(f"There is no key {prefix}{escape_control_characters(key)}. {advice}")


def _parse_table(values: dict[str, Any], table_type: type[Table], table_key: str, config_directory: Path) -> Table:
    """Convert `values`, the TOML table at `table_key`, to `table_type`. The values are normalized in place."""
    prefix = table_key and f"{table_key}."
    _check_known_keys(values, list(table_type.__struct_fields__), prefix)
    if missing := [
        struct_field.name
        for struct_field in structs.fields(table_type)
        if struct_field.required and struct_field.name not in values
    ]:
        raise InputError(f"{prefix}{missing[0]} is missing. Add it.")
    for key, value in values.items():
        try:
            values[key] = _normalize_value(key, value, config_directory)
        except (ValueError, RuntimeError) as error:  # an unclosed quote, or `~user` for an unknown user
            raise InputError(f"{prefix}{key} is not valid: {error}.") from error
    try:
        return msgspec.convert(values, table_type, strict=False)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$.")
        key = re.split(r"[`\[]", location)[0]
        raise InputError(
            f"{prefix}{key} = {escape_control_characters(repr(values.get(key)))} is not valid. {problem}."
        ) from error


def _normalize_value(key: str, value: Any, config_directory: Path) -> Any:
    if key == "modality":
        return to_modality_strings(value)
    if not isinstance(value, str):
        return value
    if not value.strip():
        raise ValueError("it is empty")
    if key in _PATH_KEYS:
        return str(config_directory / Path(value).expanduser())
    if key == "command":
        return shlex.split(value.replace("\xa0", " "))  # text pasted from a web page may have non-breaking spaces
    if key in ("only", "healthy"):
        return [value]
    return value.strip().lower() if key in ("format", "backend") else value


def _check_machine_names(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not name.strip() or len(escape_name(name).encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"{format_machine_key(name[:40])} has an empty name, or one of over {MAX_NAME_BYTES} bytes. Rename it."
            )
        if (first := seen.setdefault(name.casefold(), name)) != name:  # some file systems ignore case
            raise InputError(
                f"{format_machine_key(first)} and {format_machine_key(name)} differ only in case. Rename one."
            )


def _check_source(machine: MachineConfig, key: str, config: Config) -> None:
    if len(sources := [source for source in SOURCE_KEYS if getattr(machine, source)]) != 1:
        raise InputError(f"{key} has {' and '.join(sources) or 'no source'}. Give it one of {', '.join(SOURCE_KEYS)}.")
    if machine.folder:
        for output_key in ("state_folder", "json_lines"):
            if (path := getattr(config, output_key)) and Path(path).resolve().is_relative_to(
                Path(machine.folder).resolve()
            ):
                raise InputError(
                    f"{output_key} is inside {key}.folder, so the monitor would read its own output. Move it."
                )
        return
    if missing := [name for name in ("format", "channels", "sample_rate") if getattr(machine, name) is None]:
        raise InputError(f"{key}.{missing[0]} is missing. Raw samples have no header, so it is required.")
    if machine.topic:
        _check_topic(machine.topic, f"{key}.topic")
        if not config.mqtt:
            raise InputError(f"{key}.topic needs a broker. Add an [mqtt] table with its host.")


def _check_topic(topic: str, key: str) -> None:
    if {"+", "#"} & set(topic) or escape_control_characters(topic) != topic:
        raise InputError(f"{key} holds a wildcard or a control character: {topic!r}. Give a literal topic.")


def _check_mqtt(mqtt: MqttConfig) -> None:
    _check_topic(mqtt.prefix, "mqtt.prefix")
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", mqtt.host):
        raise InputError(
            "mqtt.host is not a host name or an IP address. Leave out any mqtt://, and give the port as mqtt.port."
        )
    if mqtt.password_file and mqtt.password_env:
        raise InputError("mqtt.password_file and mqtt.password_env are both given. Keep one.")
    for required_key, dependent_key in (
        ("username", "password_file"),
        ("username", "password_env"),
        ("cert_file", "key_file"),
    ):
        if getattr(mqtt, dependent_key) and not getattr(mqtt, required_key):
            raise InputError(f"mqtt.{required_key} is missing, and mqtt.{dependent_key} needs it. Add it.")
    if not mqtt.uses_tls and (mqtt.ca_file or mqtt.cert_file):
        raise InputError("mqtt.tls is false, but mqtt.ca_file or mqtt.cert_file is set. Remove one of the two.")
