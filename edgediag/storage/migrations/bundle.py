"""Converts the files of bundle formats 1 and 2 to format 3. The layouts here are frozen copies of the released ones.

Each manifest key that a later format added has a default. Only `healthy_levels` is derived from the stored keys.
"""

import io
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from edgediag.spec.features import expand_feature_names, format_feature_name, prepend_layer_feature_names
from edgediag.spec.sensors import HEALTHY_LEVEL_FACTOR
from edgediag.storage.manifest import FORMAT_VERSION, Manifest, Mode
from edgediag.storage.migrations.onnx_operators import upgrade_onnx

# Format 2 had two sets of signal features. The first entry whose ONNX node name occurs in the student applies.
_SIGNAL_FEATURES_BY_NODE = {
    b"preprocessing/features/Reciprocal": (
        "kurtosis",
        "slope_power",
        "log_slope_power",
        "smoothness",
        "block_smoothness",
    ),
    b"preprocessing/features/Log": ("log_kurtosis", "log_slope_power", "log_lag_4_slope_power"),
}
# The healthy limit as a multiple of the loudest window of any class, which is usually a fault. It admits a gain of 1.3.
_ALL_CLASSES_LEVEL_FACTOR = 1.5


def upgrade_manifest(manifest: Manifest) -> Manifest:
    """Return `manifest` with `healthy_levels` estimated from `levels`, which are all healthy only in a baseline."""
    if manifest.format_version >= FORMAT_VERSION or manifest.healthy is None:
        return manifest
    factor = 1.0 if manifest.is_baseline else _ALL_CLASSES_LEVEL_FACTOR / HEALTHY_LEVEL_FACTOR
    sensors = tuple(
        replace(sensor, healthy_levels=tuple((min(low, high * factor), high * factor) for low, high in sensor.levels))
        for sensor in manifest.sensors
    )
    return replace(manifest, sensors=sensors)


def read_upgraded(manifest: Manifest, path: str, read_stored: Callable[[str], bytes]) -> bytes:
    """Return the bundle's file at `path` in the current format. `read_stored` returns a file as it is stored."""
    content = read_stored(path)
    if manifest.format_version >= FORMAT_VERSION:
        return content
    if path.endswith(".onnx"):
        return upgrade_onnx(manifest, content)
    for mode in manifest.modes.values():
        if path == mode.novelty_path:
            return _upgrade_novelty(content, manifest, mode, read_stored(mode.files[0].path))
    return content


def _upgrade_novelty(content: bytes, manifest: Manifest, mode: Mode, student: bytes) -> bytes:
    """Add the feature names, and limits of 1: format 2 stores the whiteners already divided by the limits."""
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        arrays = dict(stored)
    channel_count = len(manifest.spec.get_channel_indices(mode.sensors))
    if manifest.is_baseline:
        names = _list_baseline_feature_names(channel_count, manifest.window)
    else:
        signal_features = next((names for node, names in _SIGNAL_FEATURES_BY_NODE.items() if node in student), ())
        signal_names = expand_feature_names(signal_features, channel_count)
        names = prepend_layer_feature_names(signal_names, arrays["means"].shape[1])
    arrays.setdefault("limits", np.ones(len(manifest.classes)))
    arrays.setdefault("feature_names", np.array(names))
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _list_baseline_feature_names(channel_count: int, window: int) -> list[str]:
    bands_per_octave = next((count for count in (4, 2) if channel_count * (7 * count + 2) <= 128), 1)
    octave_edges = [0, *(edge for shift in range(7, 0, -1) if (edge := window >> shift) >= 4)]
    names = []
    for start, stop in pairwise(octave_edges):
        width = max((stop - start) // bands_per_octave, 4)
        names += [f"log_band_energy_{first}_{first + width}" for first in range(start, stop, width)]
    names += ["log_kurtosis", "log_level"]
    return [format_feature_name(name, channel) for channel in range(channel_count) for name in names]
