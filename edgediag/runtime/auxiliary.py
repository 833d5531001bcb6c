"""Validates the values that a caller gives for a bundle's auxiliary inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from edgediag.backends.window_runner import AuxiliaryValues
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import AuxiliaryInput, Samples

_KEYWORD = "auxiliary"


def get_default_auxiliary(inputs: Sequence[AuxiliaryInput]) -> dict[str, Samples]:
    """Return the default values of the `inputs` that have one."""
    return parse_auxiliary(inputs, {spec.name: spec.default for spec in inputs if spec.default is not None})


def parse_auxiliary(inputs: Sequence[AuxiliaryInput], values: Mapping[str, Any] | None) -> dict[str, Samples]:
    """Return `values` as new float32 (size,) arrays. Raise InputError for an unknown name or an invalid value."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise InputError(
            f"{format_setting(_KEYWORD)} must be a mapping from names to values, got {type(values).__name__}."
        )
    sizes = {spec.name: spec.size for spec in inputs}
    for name in values:
        if name not in sizes:
            raise InputError(f"The bundle has no auxiliary input called {name!r}. It has {', '.join(sizes) or 'none'}.")
    return {name: _parse_value(name, value, sizes[name]) for name, value in values.items()}


def select_declared_auxiliary(inputs: Sequence[AuxiliaryInput], values: AuxiliaryValues) -> dict[str, Samples]:
    """Return the `values` that are among `inputs`. A recording may carry others, for other models."""
    return {spec.name: values[spec.name] for spec in inputs if spec.name in values}


def require_auxiliary(inputs: Sequence[AuxiliaryInput], values: AuxiliaryValues) -> None:
    """Raise InputError if `values` lacks one of `inputs`."""
    for spec in inputs:
        if spec.name not in values:
            raise InputError(
                f"The auxiliary input {spec.name!r} has no value, and the bundle has no default for it. "
                f"Give {format_setting(_KEYWORD, {spec.name: 'VALUE'})}."
            )


def split_auxiliary(arguments: Mapping[str, Any], sensor_names: Collection[str]) -> tuple[Mapping[str, Any], Any]:
    """Return `arguments` without the key `auxiliary`, and its value or None. A sensor of that name is left in."""
    if _KEYWORD not in arguments or (_KEYWORD in sensor_names and not isinstance(arguments[_KEYWORD], Mapping)):
        return arguments, None
    return {name: value for name, value in arguments.items() if name != _KEYWORD}, arguments[_KEYWORD]


def _parse_value(name: str, value: Any, size: int) -> Samples:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The auxiliary input {name!r} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"The auxiliary input {name!r} must be real numbers, got {value!r}.")
    if np.atleast_1d(array).shape not in ((size,), (1, size)):
        raise InputError(f"The auxiliary input {name!r} has shape {array.shape}, expected ({size},).")
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32).reshape(size)
    if not np.isfinite(converted).all():
        raise InputError(f"The auxiliary input {name!r} must be finite in float32, got {value!r}.")
    return converted
