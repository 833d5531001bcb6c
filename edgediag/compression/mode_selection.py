"""Resolves the `modes` setting of `compress` to the sets of sensors that get a student."""

from collections.abc import Iterable

from edgediag.compression.settings import Settings
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import format_mode_name, parse_modalities
from edgediag.spec.model import ModelSpec, Sensor

NOT_REQUESTED = "it was not requested"  # the reason in `Manifest.left_out` for a mode that `modes` omits


def select_modes(settings: Settings) -> list[tuple[str, ...]]:
    """Return the sensors of each mode in `settings.modes`, or of every mode if that is None, in the manifest's order.

    A name may list its sensors in any order and letter case. Raise InputError for an unknown name or none.
    """
    # The modes depend only on the sensors' names, so they are known before any recording is read.
    sensors = tuple(Sensor(modality.name, modality.columns, 1) for modality in parse_modalities(settings.modality))
    all_modes = ModelSpec(
        classes=(), sensors=sensors, window=settings.window, sample_rate=None, normalize=""
    ).list_modes()
    if settings.modes is None:
        return all_modes
    choices = ", ".join(map(format_mode_name, all_modes))
    if not settings.modes:
        raise InputError(
            f"{format_setting('modes')} is empty. Choose from {choices}, or leave it out to build every mode."
        )
    requested = {name: _sort_sensors(name.split("+")) for name in settings.modes}
    for name, sorted_sensors in requested.items():
        if sorted_sensors not in map(_sort_sensors, all_modes):
            raise InputError(f"{format_setting('modes')} names the unknown mode {name!r}. Choose from {choices}.")
    return [mode for mode in all_modes if _sort_sensors(mode) in requested.values()]


def _sort_sensors(sensors: Iterable[str]) -> list[str]:
    return sorted(sensor.strip().casefold() for sensor in sensors)
