"""Completes a job's settings from the `ModelSpec` in a teacher file, so that the user need not repeat them."""

from collections.abc import Mapping, Sequence
from typing import Any

from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.model import ModelSpec
from edgediag.spec.names import join_names, rejoin_split_names
from edgediag.spec.normalization import canonicalize
from edgediag.spec.settings import Parsed, normalize_settings, parse_settings_as, require_model_settings


def parse_for_teacher(settings: Mapping[str, Any], kind: type[Parsed], recorded: ModelSpec | None) -> Parsed:
    """Parse `settings` as `kind`, completed from `recorded`. If that is None, `window` and `normalize` are required."""
    return parse_settings_as(
        require_model_settings(complete_settings(recorded, settings) if recorded else settings), kind
    )


def complete_settings(recorded: ModelSpec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with the values of `recorded` added. Only a sensor's columns may differ from those."""
    values = normalize_settings(settings)
    if isinstance(values.get("classes"), list):
        values["classes"] = rejoin_split_names(list(map(str, values["classes"])), recorded.classes)
    fixed = {"window": recorded.window, "normalize": recorded.normalize, "classes": list(recorded.classes)}
    for key, recorded_value in fixed.items():
        if _format_value(values.get(key, recorded_value)) != _format_value(recorded_value):
            raise InputError(
                f"The teacher's file records {format_setting(key, _format_value(recorded_value))}. "
                f"Leave out {format_setting(key)}."
            )
    return values | fixed | {"modality": merge_modalities(recorded, values.get("modality", ()))}


def complete_training_settings(recorded: ModelSpec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` completed for further training: the classes may change, and `modality` may omit sensors."""
    values = normalize_settings(settings)
    classes, modality_setting = values.pop("classes", None), values.get("modality")
    values = complete_settings(recorded, values) | {"classes": classes}
    if modality_setting:
        names = {modality.name for modality in parse_modalities(modality_setting)}
        texts = dict(zip(recorded.channels, values["modality"], strict=True))
        selected_spec = recorded.select_sensors([name for name in texts if name in names])
        values |= {"modality": [texts[name] for name in selected_spec.channels], "normalize": selected_spec.normalize}
    return values


def merge_modalities(recorded: ModelSpec, overrides: Sequence[str]) -> list[str]:
    """Return NAME=COLUMNS for each sensor in the network's order, with any columns that `overrides` gives."""
    texts = {sensor.name: sensor.as_modality for sensor in recorded.sensors}
    for text, modality in zip(overrides, parse_modalities(overrides), strict=False):
        if modality.name not in texts:
            raise InputError(f"The teacher has no sensor {modality.name}. Choose from {', '.join(texts)}.")
        texts[modality.name] = text
    return list(texts.values())


def _format_value(value: Any) -> str:
    return join_names(value) if isinstance(value, (list, tuple)) else canonicalize(str(value))
