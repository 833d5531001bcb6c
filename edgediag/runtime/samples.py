"""Validates the samples that a caller gives for a sensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgediag.signals.samples import to_samples
from edgediag.spec.errors import InputError
from edgediag.spec.model import Samples


def check_sensor_name(channel_counts: Mapping[str, int], name: str) -> None:
    """Raise InputError unless `name` is a key of `channel_counts`."""
    if name not in channel_counts:
        raise InputError(f"The bundle has no sensor called {name!r}. Use {' or '.join(channel_counts)}.")


def parse_samples(channel_counts: Mapping[str, int], name: str, values: Any, length: int | None = None) -> Samples:
    """Return the `values` of the sensor `name` as float32 (channels, length). Raise InputError if they are invalid.

    With `length=None`, any length is valid.
    """
    check_sensor_name(channel_counts, name)
    channel_count = channel_counts[name]
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of samples: {error}") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} holds {array.dtype} values. Give real numbers.")
    samples = array[None] if array.ndim == 1 else array
    if not array.ndim or samples.shape != (channel_count, length or samples.shape[-1]):
        size = length or "length"
        expected = f"({size},) or (1, {size})" if channel_count == 1 else f"({channel_count}, {size})"
        hint = " For a whole recording, call `diagnose`." if length and array.size > channel_count * length else ""
        raise InputError(f"{name} has shape {array.shape}, expected {expected}, channels first.{hint}")
    return samples if samples.dtype == np.float32 else to_samples(samples)
