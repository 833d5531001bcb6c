"""Loads a model's library and weights from the cache, and builds them first if they are not there."""

import ctypes
import platform
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

import msgspec

from edgediag.backends.native.compiled import CompiledModel
from edgediag.spec.errors import InputError, UnsupportedError, format_setting
from edgediag.storage.cache import CacheEntry
from edgediag.storage.checksum import compute_checksum


def detect_vector_unit() -> str:
    """Return this processor's key in `compiler.c.machine.VECTOR_UNITS`. NumPy checks both CPU and OS support."""
    cpu_features = import_module("numpy._core._multiarray_umath").__cpu_features__
    required = {"AVX-512": ("AVX512F", "FMA3"), "AVX2": ("AVX2", "FMA3"), "NEON": ("ASIMD",), "SSE2": ("SSE2",)}
    if sys.maxsize < 2**32:  # the inline assembly is for 64-bit systems
        return "none"
    return next((unit for unit, features in required.items() if all(map(cpu_features.get, features))), "none")


def open_library(model: bytes) -> tuple[CompiledModel, ctypes.CDLL]:
    """Return the weights and the loaded library of the ONNX file `model`. Raise InputError if it cannot be built."""
    unit = detect_vector_unit()
    # The size of an object's header differs between builds of Python, and the code depends on it.
    machine = {"system": [sys.platform, platform.machine(), object.__basicsize__], "vector_unit": unit}
    versions = {"generator": _compute_generator_checksum()}
    weights_entry = CacheEntry("native", ".weights", machine | {"onnx": compute_checksum(model)}, versions)

    def get_library_entry(compiled: CompiledModel) -> CacheEntry:
        return CacheEntry("native", ".so", machine | {"source": compiled.source_checksum})

    if encoded := weights_entry.read():
        compiled = msgspec.msgpack.decode(encoded, type=CompiledModel)
        if (library_entry := get_library_entry(compiled)).read():
            return compiled, _load_library(library_entry.path)

    try:
        from edgediag.backends.native.entry_points import generate_library_source
    except ImportError as error:
        raise UnsupportedError(f"The native backend needs the onnx package ({error}). Run: pip install onnx") from error
    from edgediag.backends.native.toolchain import build_library

    try:
        compiled, source, flags = generate_library_source(model, unit)
    except InputError:
        raise
    except Exception as error:  # after a bug in the generator, `cpu` must still fall back on the next backend
        raise InputError(
            f"The C cannot be generated: {error!r}. Use {format_setting('backend', 'onnxruntime')}."
        ) from error
    library_entry = get_library_entry(compiled)
    if not library_entry.read() and not library_entry.write(binary := build_library(source, flags)):
        return compiled, load_library_from_bytes(binary)
    weights_entry.write(msgspec.msgpack.encode(compiled))
    return compiled, _load_library(library_entry.path)


def load_library_from_bytes(binary: bytes) -> ctypes.CDLL:
    """Load the shared library `binary` through a temporary file."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        (path := Path(directory, "model.so")).write_bytes(binary)
        return _load_library(path)


def _load_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(
            f"The model's library cannot be loaded: {error}. Set EDGEDIAG_CACHE to a new folder from which programs "
            f"may run, or use {format_setting('backend', 'onnxruntime')}."
        ) from error


@cache
def _compute_generator_checksum() -> str:
    """Return the checksum of the code generator's sources, so that an upgrade invalidates the cached libraries."""
    backends = Path(__file__).parents[1]
    paths = *backends.parent.glob("compiler/**/*.*"), *backends.glob("native/*.*"), backends / "records.py"
    return compute_checksum(b"".join(path.read_bytes() for path in sorted(paths) if path.suffix in (".py", ".c", ".h")))
