"""Chooses a backend, and for each mode the preferred file that reproduces its stored probe logits on this machine."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgediag.backends.base import Backend, ModelLoader
from edgediag.backends.registry import BackendSpec
from edgediag.runtime.auxiliary import get_default_auxiliary
from edgediag.spec.errors import InputError, UnsupportedError, format_setting
from edgediag.spec.sensors import CalibratedSensor
from edgediag.storage.bundle import Bundle
from edgediag.storage.manifest import Manifest, StudentFile
from edgediag.storage.probes import make_probe_windows

# The error allowed in a probe's logits, relative to the largest. It covers one INT8 step of different rounding.
PROBE_TOLERANCE = {"fp32": 0.005, "int16": 0.01, "fp16": 0.02, "int8": 0.03}


class VerifiedModel(NamedTuple):
    file: StudentFile
    backend: Backend


def get_mode_sensors(manifest: Manifest, mode: str) -> list[CalibratedSensor]:
    """Return the sensors of `mode`, in the order of its files' channels."""
    return [sensor for sensor in manifest.sensors if sensor.name in manifest.modes[mode].sensors]


def get_compatible_files(manifest: Manifest, mode: str, backend: BackendSpec) -> dict[str, StudentFile]:
    """Return the files of `mode` that `backend` can run, by precision and in order of preference.

    Every backend runs FP32. The other precisions need a backend of the target's family.
    """
    return {
        file.precision: file
        for file in manifest.modes[mode].files
        if backend.target_family == manifest.target.backend or file.precision == "fp32"
    }


def choose_files(manifest: Manifest, mode: str, backend: BackendSpec, precision: str | None) -> list[StudentFile]:
    """Return the files to try in order: the one of `precision`, or else the bundle's preferred ones down to FP32."""
    files = get_compatible_files(manifest, mode, backend)
    if precision is None:
        return [file for file in manifest.modes[mode].default_files if file.precision in files]
    if precision not in files:
        raise InputError(
            f"In mode {mode}, the bundle has no guarded {precision} file for the {backend.name} backend. "
            f"Use {' or '.join(format_setting('precision', name) for name in files)}, "
            f"or compress for a {format_setting('target')} "
            "that has this backend and precision."
        )
    return [files[precision]]


def load_verified_model(
    bundle: Bundle, mode: str, files: Sequence[StudentFile], load_model: ModelLoader
) -> VerifiedModel:
    """Load the first of `files` that reproduces its stored logits. Warn of each skipped file; raise if all fail."""
    probes = make_probe_windows(get_mode_sensors(bundle.manifest, mode), bundle.manifest.window)
    auxiliary = get_default_auxiliary(bundle.manifest.auxiliary_inputs)
    declared_shapes = {spec.name: (1, spec.size) for spec in bundle.manifest.auxiliary_inputs}
    *preferred_files, last_file = files

    def load_and_verify(file: StudentFile, model: bytes) -> VerifiedModel:
        backend = load_model(model)
        for name in backend.auxiliary_inputs:
            if backend.shapes[name] != declared_shapes.get(name):
                raise InputError(
                    f"Its input {name!r} of shape {backend.shapes[name]} is not in the manifest. Compress again."
                )
        expected = np.array(file.probe_logits)
        max_error = np.abs(backend.compute_logits(probes, auxiliary) - expected).max()
        if not max_error <= PROBE_TOLERANCE[file.precision] * max(1.0, np.abs(expected).max()):
            raise InputError(
                f"Its logits on this device are off the stored ones by {max_error:.2g}. Try another "
                f"{format_setting('backend')} or {format_setting('precision')}, "
                "or the onnxruntime release that the manifest names."
            )
        return VerifiedModel(file, backend)

    for file in preferred_files:
        model = bundle.read(file.path)
        try:
            return load_and_verify(file, model)
        except InputError as error:
            warnings.warn(f"{file.path} is not used, and the next precision runs in its place. {error}", stacklevel=2)
    model = bundle.read(last_file.path)
    try:
        return load_and_verify(last_file, model)
    except InputError as error:
        error_class = UnsupportedError if isinstance(error, UnsupportedError) else InputError
        raise error_class(f"{bundle.path / last_file.path} cannot be used. {error}") from error


def open_models(
    bundle: Bundle, choices: Sequence[BackendSpec], threads: int, precision: str | None
) -> tuple[BackendSpec, str, dict[str, VerifiedModel]]:
    """Return the first of `choices` that runs every mode, the reason for choosing it, and each mode's model."""
    manifest, (*preferred_backends, last_backend) = bundle.manifest, choices

    def open_every_mode(backend: BackendSpec) -> dict[str, VerifiedModel]:
        load_model = backend.create_loader(threads)
        files_by_mode = {mode: choose_files(manifest, mode, backend, precision) for mode in manifest.modes}
        return {mode: load_verified_model(bundle, mode, files, load_model) for mode, files in files_by_mode.items()}

    reason, failed_backend = "It was asked for.", None
    for backend in preferred_backends:
        if precision and precision not in backend.precisions:
            reason = f"The {backend.name} backend does not run {precision} files."
        elif _is_slower_than(backend, last_backend, manifest, threads, precision):
            reason = "It is faster for a student this large, in INT8 or on several threads."
        else:
            try:
                return backend, "It is the fastest on this CPU.", open_every_mode(backend)
            except InputError as error:
                reason, failed_backend = str(error), None if isinstance(error, UnsupportedError) else backend
    models = open_every_mode(last_backend)
    if failed_backend:  # the bundle has loaded, so the failure was the backend's
        warnings.warn(
            f"The {failed_backend.name} backend failed, and {last_backend.name} runs in its place. {reason}",
            stacklevel=3,
        )
    return last_backend, reason, models


def _is_slower_than(
    backend: BackendSpec, other: BackendSpec, manifest: Manifest, threads: int, precision: str | None
) -> bool:
    """Return whether the largest student is so large that `other` gains more from INT8 or threads than it loses."""
    if backend.large_model_macs is None:
        return False
    mode = next(iter(manifest.modes))
    is_reduced_precision = choose_files(manifest, mode, other, precision)[0].precision != "fp32"
    return manifest.modes[mode].size.macs > backend.large_model_macs and (is_reduced_precision or threads > 1)
