"""Validation of a machine's config against its bundle, and the settings that are derived from both."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgediag.backends.registry import resolve_backend_name
from edgediag.monitor.config import MachineConfig, format_machine_key
from edgediag.monitor.states import HEALTHY, Condition
from edgediag.monitor.statistics import Unit
from edgediag.readers.reading import check_band
from edgediag.runtime.diagnoser import Diagnoser
from edgediag.runtime.sources import RAW_FORMATS, choose_modalities, resolve_frame_columns
from edgediag.signals.resample import MAX_RESAMPLING_RATIO
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import Modality
from edgediag.storage.bundle import open_bundle

_STREAM_TIMEOUT_SECONDS, _FILE_TIMEOUT_SECONDS = 5.0, 3600.0  # defaults of `no_data_after`
STOPPED_LEVEL_DIVISOR = 10  # the default `stopped_below` is the lowest calibration level divided by this


@dataclass(frozen=True)
class MachineSetup:
    """A machine's validated config, its opened bundle and the derived settings."""

    name: str
    config: MachineConfig
    diagnoser: Diagnoser
    modalities: tuple[Modality, ...]
    channels: dict[str, int]  # the channel count of each sensor that this machine has
    columns: dict[str, list[int]]  # each sensor's column indices in a raw frame; empty for a `folder` source
    units: dict[str, Unit]  # the units of the source's samples, before `scale`
    conditions: list[Condition]  # by class index
    stopped_below: dict[str, list[float]]  # RMS limit per sensor and channel, in the source's units
    no_data_after: float

    @property
    def frame_bytes(self) -> int:
        return (self.config.channels or 0) * np.dtype(RAW_FORMATS[str(self.config.format)]).itemsize


class SetupFactory:
    """Creates machine setups. Machines with the same bundle, backend and scale share one `Diagnoser`."""

    def __init__(self) -> None:
        self._diagnosers: dict[tuple[str, str, str], Diagnoser] = {}

    def create_setup(self, name: str, config: MachineConfig) -> MachineSetup:
        """Return the setup of the machine called `name`, or raise InputError naming the invalid key of `config`."""
        try:
            return _build_setup(name, config, self._open_diagnoser(config))
        except _ConfigKeyError as error:
            raise InputError(f"{format_machine_key(name)}.{error.args[0]}: {error.args[1]}") from error
        except InputError as error:
            raise InputError(f"{format_machine_key(name)}: {error}") from error

    def _open_diagnoser(self, config: MachineConfig) -> Diagnoser:
        if (key := (config.bundle, config.backend, repr(config.scale))) not in self._diagnosers:
            with _attribute_errors_to_key("backend"):
                resolve_backend_name(config.backend)
            with _attribute_errors_to_key("bundle"):
                sensors = open_bundle(config.bundle).manifest.spec.channels
            _check_known_names("scale", config.scale if isinstance(config.scale, dict) else (), sensors)
            self._diagnosers[key] = Diagnoser(config.bundle, config.backend, scale=config.scale)
        return self._diagnosers[key]


@contextmanager
def _attribute_errors_to_key(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _ConfigKeyError(key, error) from error


class _ConfigKeyError(Exception):
    """An invalid value in a machine's table. The arguments are the key and the error message."""


def _build_setup(name: str, config: MachineConfig, diagnoser: Diagnoser) -> MachineSetup:
    manifest = diagnoser.manifest
    _check_known_names("only", config.only, diagnoser.channels)
    with _attribute_errors_to_key("modality" if config.modality else "only"):
        modalities = choose_modalities(manifest, config.modality, config.only)
        diagnoser.require_mode([modality.name for modality in modalities])
    channels = {modality.name: diagnoser.channels[modality.name] for modality in modalities}
    _check_known_names("units", config.units, channels)
    _check_known_names("stopped_below", config.stopped_below, channels)
    _check_known_names("healthy", config.healthy, manifest.classes)
    if not (healthy := config.healthy or ([manifest.healthy] if manifest.healthy else ())):
        raise _ConfigKeyError(
            "healthy", f"The bundle has no healthy class. Name it among {', '.join(manifest.classes)}."
        )
    if config.folder and not Path(config.folder).is_dir():
        raise _ConfigKeyError("folder", f"{config.folder} is not a directory. Create it, or correct the path.")
    units = {sensor: _resolve_unit(config, sensor, diagnoser.scales[sensor]) for sensor in channels}
    window_seconds = manifest.window / (manifest.sample_rate or config.sample_rate or float("inf"))
    if config.no_data_after and config.no_data_after < 2 * window_seconds:
        raise _ConfigKeyError(
            "no_data_after",
            f"Give at least two windows, which is {2 * window_seconds:.3g} s; got {config.no_data_after:g} s.",
        )
    return MachineSetup(
        name,
        config,
        diagnoser,
        modalities,
        channels,
        {} if config.folder else _resolve_raw_columns(config, diagnoser, modalities),
        units,
        [HEALTHY if label in healthy else Condition("fault", label) for label in manifest.classes],
        _compute_stopped_limits(config, diagnoser, units),
        config.no_data_after
        or max(_FILE_TIMEOUT_SECONDS if config.folder else _STREAM_TIMEOUT_SECONDS, 3 * window_seconds),
    )


def _check_known_names(key: str, names: Iterable[str], known_names: Iterable[str]) -> None:
    for name in (name for name in names if name not in known_names):
        raise _ConfigKeyError(key, f"{name!r} is not one of {', '.join(known_names)}.")


def _resolve_unit(config: MachineConfig, sensor: str, scale: float) -> Unit:
    """Return the unit of the samples of `sensor` before `scale`. The default is the calibration set's unit."""
    with _attribute_errors_to_key("units"):
        return Unit.parse(config.units[sensor]) if sensor in config.units else Unit(abs(scale))


def _compute_stopped_limits(
    config: MachineConfig, diagnoser: Diagnoser, units: Mapping[str, Unit]
) -> dict[str, list[float]]:
    if configured := config.stopped_below:
        return {name: [rms / units[name].factor] * diagnoser.channels[name] for name, rms in configured.items()}
    sensors = (sensor for sensor in diagnoser.manifest.sensors if sensor.name in units)
    return {  # a channel that was constant in the calibration set gets no limit
        sensor.name: [
            (min_level or float("inf")) / STOPPED_LEVEL_DIVISOR / abs(diagnoser.scales[sensor.name])
            for min_level, _ in sensor.levels
        ]
        for sensor in sensors
    }


def _resolve_raw_columns(
    config: MachineConfig, diagnoser: Diagnoser, modalities: tuple[Modality, ...]
) -> dict[str, list[int]]:
    if config.format not in RAW_FORMATS:
        raise _ConfigKeyError("format", f"{config.format!r} is not one of {', '.join(RAW_FORMATS)}.")
    with _attribute_errors_to_key("sample_rate"):
        check_source_rate(config.sample_rate or 0, diagnoser, modalities, "The source")
    columns, _ = resolve_frame_columns(diagnoser.manifest, modalities, config.channels)
    diagnoser.manifest.spec.check_channels({name: len(indices) for name, indices in columns.items()})
    return columns


def check_source_rate(rate: float, diagnoser: Diagnoser, modalities: Iterable[Modality], source: str) -> None:
    """Raise InputError, naming `source`, if its `rate` is too low for `modalities` or too far from the bundle's."""
    for modality in modalities:
        check_band(rate, modality, source)
    if (
        bundle_rate := diagnoser.sample_rate
    ) and not 1 / MAX_RESAMPLING_RATIO <= rate / bundle_rate <= MAX_RESAMPLING_RATIO:
        raise InputError(
            f"{source} is sampled at {rate:g} Hz, too far from the bundle's {bundle_rate:g} Hz. Check the rate."
        )
