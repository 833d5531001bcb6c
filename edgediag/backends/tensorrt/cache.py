"""The cache key of a TensorRT engine."""

import platform

from edgediag.backends import sysfs
from edgediag.backends.gpu import GpuInfo
from edgediag.storage.cache import CacheEntry
from edgediag.storage.checksum import compute_checksum

_BUILD_RULES_VERSION = 1  # increment it when `TensorRt.build` changes the engine that it builds from a file


def get_engine_entry(model: bytes, tensorrt_version: str, gpu: GpuInfo) -> CacheEntry:
    """Return the entry of `model`. An upgrade invalidates it, and machines that share a cache each have their own."""
    key = {
        "onnx": compute_checksum(model),
        "machine": sysfs.read_text("etc/machine-id") or platform.node(),
        "gpu": gpu.uuid,
    }
    versions = {
        "gpu": gpu,
        "tensorrt": tensorrt_version,
        "l4t": sysfs.read_l4t_release(),
        "build_rules": _BUILD_RULES_VERSION,
    }
    return CacheEntry("engines", ".engine", key, versions)
