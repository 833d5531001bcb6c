"""Rewrites the ONNX files of bundle formats 1 and 2, which spell out their preprocessing, with named operators."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from edgediag.storage.cache import CacheEntry
from edgediag.storage.checksum import compute_checksum
from edgediag.storage.manifest import Manifest

_ZSCORE_TENSOR = b"preprocessing/zscore/centred"  # a name in every spelled-out z-score


def upgrade_onnx(manifest: Manifest, model: bytes) -> bytes:
    """Return the ONNX file `model`, of the bundle that `manifest` describes, in the current form. It is idempotent.

    Without the onnx package the compiler cannot run, and every other backend takes the file as it is.
    """
    has_spectrum = manifest.is_baseline or "fft" in manifest.normalization or "mel" in manifest.normalization
    if not (has_spectrum or _ZSCORE_TENSOR in model) or find_spec("onnx") is None:
        return model
    # Importing onnx would double the start-up time and the memory of a device, so the result is cached.
    entry = CacheEntry("migrated", ".onnx", {"onnx": compute_checksum(model)}, {"sources": _compute_source_checksum()})
    if (upgraded := entry.read()) is None:
        from edgediag.storage.migrations.onnx_patterns import replace_patterns

        entry.write(upgraded := replace_patterns(model))
    return upgraded


@cache
def _compute_source_checksum() -> str:
    """Return the checksum of the modules that determine the result of `replace_patterns`."""
    migrations = Path(__file__).parent
    paths = [migrations / "onnx_patterns.py", *sorted(migrations.parents[1].glob("onnx_graph/*.py"))]
    return compute_checksum(path.read_bytes() for path in paths)
