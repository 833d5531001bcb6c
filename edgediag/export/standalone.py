"""`edgediag export` to a standalone ONNX file or to TensorRT engines. It needs no torch."""

from pathlib import Path
from typing import cast

import msgspec

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.backends.registry import TENSORRT, get_backend_for_target
from edgediag.backends.tensorrt.backend import TensorRtBackend
from edgediag.runtime.models import choose_files, get_mode_sensors, load_verified_model
from edgediag.spec.errors import InputError, format_setting
from edgediag.storage.bundle import Bundle
from edgediag.storage.outputs import check_output, write_output


class ExportedFile(msgspec.Struct, frozen=True):
    mode: str
    precision: str
    path: str
    file_bytes: int


def export_onnx(bundle: Bundle, mode: str | None, precision: str | None, out: Path | None, force: bool) -> ExportedFile:
    """Write one mode's student to `out`, in FP32 by default, with the metadata needed to interpret its logits."""
    from edgediag.storage.portable import to_standalone

    manifest, mode = bundle.manifest, bundle.resolve_mode(mode)
    target_backend = get_backend_for_target(manifest.target.backend)
    (file,) = choose_files(manifest, mode, target_backend, precision or "fp32")
    out = out or Path(f"{bundle.path.resolve().name}.{Path(file.path).name}")
    check_output(out, force, bundle)
    model_properties = {key: getattr(manifest, key) for key in ("classes", "rare", "healthy", "sample_rate", "window")}
    model_properties |= {"sensors": get_mode_sensors(manifest, mode), "precision": file.precision}
    metadata = {key: msgspec.json.encode(value).decode() for key, value in model_properties.items()}
    model = to_standalone(bundle.read(file.path), metadata)
    backend = OnnxRuntimeBackend(model, simulate_int8=target_backend.on_gpu)
    load_verified_model(bundle, mode, [file], lambda _: backend)  # verify the probe logits after the conversion
    write_output(out, model)
    return ExportedFile(mode, file.precision, str(out), len(model))


def export_engines(
    bundle: Bundle, mode: str | None, precision: str | None, out: Path | None, force: bool
) -> list[ExportedFile]:
    """Build, verify and cache the TensorRT engine of `mode`, or of every mode. With `out`, copy one engine there."""
    load_model, exported = TENSORRT.create_loader(1), []
    modes = [bundle.resolve_mode(mode)] if mode or out else bundle.manifest.modes
    files_by_mode = {name: choose_files(bundle.manifest, name, TENSORRT, precision) for name in modes}
    if out:
        check_output(out, force, bundle)
    for name, files in files_by_mode.items():
        file, backend = load_verified_model(bundle, name, files, load_model)
        engine = cast(TensorRtBackend, backend)
        if out:
            write_output(out, engine.serialized_engine)
        elif engine.cache_entry.read() is None:
            raise InputError(
                f"The engine could not be kept in the cache. Set EDGEDIAG_CACHE, or give {format_setting('out')}."
            )
        exported.append(
            ExportedFile(name, file.precision, str(out or engine.cache_entry.path), len(engine.serialized_engine))
        )
    return exported
