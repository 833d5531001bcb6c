"""Settings that every job shares, and their validation. The names are the same in Python, in TOML and as options."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta

from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import Rate, Window
from edgediag.spec.names import split_names

Parsed = TypeVar("Parsed", bound=msgspec.Struct)
Effort = Literal["quick", "normal", "thorough"]
# Each sensor's columns, as {"vibration": [0, 1]} or as "vibration=0,1".
Modalities = Mapping[str, Any] | Sequence[str] | str


class JobSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    window: Window
    normalize: str
    modality: tuple[str, ...] = ()  # each as NAME=COLUMNS
    classes: tuple[str, ...] | None = None
    sample_rate: Rate | None = None
    effort: Effort = "normal"
    device: str = "auto"
    seed: Annotated[int, Meta(ge=0)] = 0
    force: bool = False

    @property
    def effort_factor(self) -> float:
        return {"quick": 0.35, "normal": 1.0, "thorough": 3.0}[self.effort]


_REQUIRED_REASONS = {
    "window": "is needed: the number of samples per input that the model was trained on.",
    "normalize": "is needed, since a checkpoint does not record it: none, zscore, minmax, fft, and so on.",
}
_LIST_KEYS = {"classes", "rare", "without", "sensors"}
_CHOICE_KEYS = {"effort", "recipe", "device", "architecture", "federation", "may_send"}


def require_model_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    if missing := [
        f"{format_setting(key)} {reason}" for key, reason in _REQUIRED_REASONS.items() if settings.get(key) is None
    ]:
        raise InputError("\n".join(missing))
    return settings


def select_settings(arguments: Mapping[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the items of `arguments`, such as a function's `locals()`, that are fields of `kind`."""
    return {key: value for key, value in arguments.items() if key in kind.__struct_fields__}


def _to_builtin(value: Any) -> Any:
    """Convert NumPy values and paths to built-in types."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def normalize_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with its keys in lower case, and with underscores for dashes."""
    values = {key.lower().replace("-", "_"): value for key, value in settings.items()}
    if len(values) < len(settings):
        raise InputError(f"One of these keys is spelled in two ways: {', '.join(settings)}. Remove one.")
    return values


def normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` in canonical form. A list may be one comma-separated string, and `modality` a mapping."""
    values = {key: _to_builtin(value) for key, value in normalize_keys(settings).items() if value is not None}
    for key in _LIST_KEYS & values.keys():
        if isinstance(values[key], str):
            values[key] = split_names(values[key])
    for key in _CHOICE_KEYS & values.keys():
        values[key] = str(values[key]).strip().lower()
    if "modality" in values:
        values["modality"] = to_modality_strings(values["modality"])
    return values


def to_modality_strings(modality: Any) -> Any:
    """Return `modality`, which is a mapping, a string or a list, as a list of NAME=COLUMNS strings."""
    if isinstance(modality, Mapping):
        return [
            f"{name}={','.join(map(str, columns)) if isinstance(columns, (list, tuple)) else columns}"
            for name, columns in modality.items()
        ]
    return [modality] if isinstance(modality, str) else modality


def read_toml(path: Path) -> dict[str, Any]:
    try:
        table: dict[str, Any] = msgspec.toml.decode(path.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}. Correct the file, or its path.") from error
    return normalize_keys(table)


def parse_settings_as(settings: Mapping[str, Any], kind: type[Parsed]) -> Parsed:
    """Convert `settings` to `kind`. Raise InputError that names an unknown or invalid setting."""
    values = normalize_settings(settings)
    if unknown := sorted(values.keys() - set(kind.__struct_fields__)):
        raise InputError(f"There is no setting {unknown[0]!r}. Choose from {', '.join(kind.__struct_fields__)}.")
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        fix, _, location = str(error).partition(" - at `$.")
        key = location.rstrip("`").split("[")[0]
        if get_origin(choices := get_type_hints(kind).get(key)) is Literal:
            *others, last = get_args(choices)
            fix = f"Choose {', '.join(others)} or {last}"
        raise InputError(f"{format_setting(key, values.get(key))} is not valid. {fix}.") from error
