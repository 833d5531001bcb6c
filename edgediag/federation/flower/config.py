"""Parses Flower's run config for the server, and its node config for a site. docs/flower.md lists the keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from edgediag.federation.scenario import Count, Megabytes
from edgediag.importers.network import Network
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.model import Rate
from edgediag.spec.settings import normalize_keys, normalize_settings, parse_settings_as
from edgediag.training.initialization import resolve_start
from edgediag.training.settings import Architecture, Steps, TrainSettings, Width

_TRAINING_KEYS = {
    "architecture", "width", "window", "normalize", "modality", "classes", "sample_rate", "batch_size", "seed", "force",
}  # fmt: skip


class CommonOptions(Struct, frozen=True, kw_only=True):
    out: str
    start: str | None = None
    sites: Count = 2  # the number of sites to wait for
    timeout: Annotated[float, Meta(gt=0, le=10**6)] = 1800  # seconds


class RelationOptions(CommonOptions, frozen=True, kw_only=True):
    calibration: str
    unlabelled: bool = False
    rounds: Count = 1


class BlockwiseOptions(CommonOptions, frozen=True, kw_only=True):
    # Fewer and longer rounds than the simulator's, since each costs a site the start of a process.
    sweeps: Count = 15
    local_steps: Steps = 40
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0


# Per federation: its own keys, and those that it shares with `train`.
FEDERATIONS: dict[str, tuple[type[CommonOptions], set[str]]] = {
    "relation": (RelationOptions, _TRAINING_KEYS | {"steps", "effort", "device"}),
    "blockwise": (BlockwiseOptions, _TRAINING_KEYS),
}
Options = TypeVar("Options", bound=CommonOptions)


@dataclass(frozen=True)
class RunConfig(Generic[Options]):
    federation: str  # a key of `FEDERATIONS`
    options: Options
    training: TrainSettings
    start: Network | None


class SiteConfig(Struct, frozen=True, kw_only=True):
    name: str
    data: str
    may_send: Literal["knowledge", "weights", "both"] = "knowledge"
    calibration: str | None = None
    modality: tuple[str, ...] = ()
    sample_rate: Rate | None = None
    memory_budget: Megabytes | None = None
    architecture: Architecture | None = None
    width: Width | None = None
    device: str = "auto"


def format_config_key(name: str, value: object) -> str:
    """Format the setting `name` as a Flower config key, followed by `=value` unless `value` is None."""
    key = name.replace("_", "-")
    return key if value is None else f"{key}={json.dumps(value, ensure_ascii=False)}"


def read_run_config(config: Mapping[str, Any]) -> RunConfig[Any]:
    """Return the validated settings of Flower's run `config`, or raise InputError."""
    values = _normalize_config(config)
    federation = values.pop("federation", "relation")
    if federation not in FEDERATIONS:
        raise InputError(f"There is no federation {federation!r}. Choose {' or '.join(FEDERATIONS)}.")
    options_type, training_keys = FEDERATIONS[federation]
    if unused := sorted(values.keys() - training_keys - set(options_type.__struct_fields__)):
        raise InputError(f"A {federation} federation takes no {format_config_key(unused[0], None)}. Leave it out.")
    training = {key: values.pop(key) for key in training_keys & values.keys()}
    for key in {"out", "calibration"} & set(options_type.__struct_fields__) - values.keys():
        raise InputError(f"The run config needs {key}, a path on the SuperLink's machine.")
    for key in {"out", "calibration", "start"} & values.keys():
        if not Path(str(values[key])).is_absolute():
            raise InputError(f"{key} is {values[key]}. Give an absolute path, on the SuperLink's machine.")
    options = parse_settings_as(values, options_type)
    start, settings = resolve_start(None, options.start, training)
    return RunConfig(federation, options, settings, start)


def read_site_config(config: Mapping[str, Any]) -> SiteConfig:
    """Return the validated settings of Flower's node `config`, or raise InputError."""
    values = _normalize_config(config)
    if "data" not in values:
        raise InputError("The node config needs data, the path of the site's labelled recordings.")
    return parse_settings_as(values | {"name": str(values.get("name"))}, SiteConfig)


def _normalize_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the normalized settings that `config` sets.

    Flower's configs have no lists and no None, so sensors are separated by semicolons, and "" selects the default.
    """
    values = normalize_keys({key: value for key, value in config.items() if value != ""})
    if "modality" in values:
        values["modality"] = [text.strip() for text in str(values["modality"]).split(";")]
        if any(text.count("=") > 1 for text in values["modality"]):
            raise InputError('Put a semicolon between sensors, as in modality="vibration=0;acoustic=1".')
        parse_modalities(values["modality"])
    return normalize_settings(values)
