"""Implements `edgediag baseline`, which makes a bundle from healthy recordings."""

import os
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace as replace_fields

from edgediag.augmentation.variations import Variations
from edgediag.backends.base import Backend
from edgediag.backends.onnxruntime import get_onnxruntime_version
from edgediag.backends.registry import NATIVE, ONNXRUNTIME
from edgediag.baseline.features import build_feature_model
from edgediag.baseline.recordings import HEALTHY, count_windows, load_healthy, require_min_windows, split_held_out
from edgediag.datasets.calibration import calibrate_sensor
from edgediag.evaluation.detection import MIN_DETECTION_RATE, compute_detection_rates
from edgediag.evaluation.guards import GuardRules
from edgediag.evaluation.novelty import NoveltyData, describe_novelty, fit_novelty, make_feature_extractor
from edgediag.evaluation.outliers import exclude_outliers, find_atypical_recordings
from edgediag.evaluation.validation_set import build_validation_set
from edgediag.report.page import render_page
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import GuardError, InputError, UnsupportedError, format_setting
from edgediag.spec.modalities import format_mode_name, parse_modalities
from edgediag.spec.model import MAX_WINDOW, ModelSpec, Rate, Samples, Sensor
from edgediag.spec.sensors import CalibratedSensor, compute_healthy_limits
from edgediag.spec.settings import Modalities, parse_settings_as, select_settings
from edgediag.spec.statistics import compute_level
from edgediag.spec.versions import get_package_version
from edgediag.storage.baseline import BASELINE, BaselineDetails, describe_spans
from edgediag.storage.bundle import Bundle, check_destination, write_bundle
from edgediag.storage.details import NoveltyDetails
from edgediag.storage.evidence import Evidence
from edgediag.storage.manifest import Manifest, Mode, StudentFile
from edgediag.storage.novelty import RUN_SPAN
from edgediag.storage.probes import make_probe_windows

# Changes in a healthy machine and its sensors that a few minutes of recordings do not show.
TOLERATED_VARIATIONS = Variations(speed=0.01, gain_db=1.5, snr_db=(15, 30))
_FIT_WINDOWS = 3000  # enough for eight conditions
_MIN_CONDITION_WINDOWS = 8  # non-overlapping, for a condition to get a Gaussian of its own
_MAX_CHANNELS = 32
_RULES = GuardRules((HEALTHY,), healthy=HEALTHY)
PathLike = str | os.PathLike[str]


class BaselineSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    window: Annotated[int, Meta(ge=64, le=MAX_WINDOW)]
    modality: tuple[str, ...] = ()
    sample_rate: Rate | None = None
    force: bool


def fit_baseline(
    recordings: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    modality: Modalities | None = None,
    window: int = 2048,
    sample_rate: float | None = None,
    force: bool = False,
) -> Bundle:
    """Write and return a bundle that answers "healthy" for signals like `recordings`, and "unfamiliar" for others.

    Args:
        recordings: Files or folders, with the healthy machine in each of its operating conditions.
        out: The bundle's folder.
        modality: Each sensor's columns, as {"vibration": 0, "acoustic": 1}. By default, all are one sensor's.
        window: Samples per answer, a power of two.
        sample_rate: The rate of files that record none.
        force: Replace the bundle at `out`.

    Standstills and transients are left out, and listed in the bundle. Raises GuardError if the recordings vary so
    much that the baseline would miss a large change.
    """
    settings = parse_settings_as(select_settings(locals(), BaselineSettings), BaselineSettings)
    if (window := settings.window) & (window - 1):
        raise InputError(f"{format_setting('window', window)} is no power of two. Use {1 << window.bit_length()}.")
    check_destination(out, settings.force)
    modalities = parse_modalities(settings.modality)
    paths = [Path(recordings)] if isinstance(recordings, str | os.PathLike) else [Path(path) for path in recordings]
    recorded = load_healthy(paths, modalities, window, settings.sample_rate)
    _check_sensors([calibrate_sensor(modality_spec, recorded, window) for modality_spec in modalities])
    feature_model = build_feature_model(sum(recorded.channels.values()), window)
    dataset, excluded = exclude_outliers(recorded, window, make_feature_extractor(_open_model(feature_model.onnx)))
    if excluded:
        require_min_windows(dataset, window, f"Without {describe_spans(excluded, dataset.rate)}, the")
        warnings.warn(f"Left out of the fit: {describe_spans(excluded, dataset.rate, 10)}.", stacklevel=2)
    sensors = tuple(calibrate_sensor(modality_spec, dataset, window) for modality_spec in modalities)
    spec = ModelSpec(
        classes=(HEALTHY,),
        sensors=tuple(Sensor(sensor.name, sensor.columns, len(sensor.levels)) for sensor in sensors),
        window=window,
        sample_rate=dataset.rate,
        normalize="zscore",
    )
    data, modes, left_out = _draw_novelty_data(dataset, window), {}, {}
    for mode in spec.list_modes():
        fitted = _fit_mode(spec, [sensor for sensor in sensors if sensor.name in mode], data)
        if not (failure := _describe_missed_changes(fitted.detection_rates)):
            modes[format_mode_name(mode)] = fitted
        elif len(mode) < len(sensors):
            left_out[format_mode_name(mode)] = f"it would {failure}"
        else:
            suspects = find_atypical_recordings(
                dataset, window, make_feature_extractor(_open_model(feature_model.onnx))
            )
            raise GuardError(
                f"The recordings vary so much that the baseline would {failure}. The least typical are "
                f"{', '.join(suspects)}. Leave out what is not steady, healthy running, record for longer in each "
                f"condition, or give a larger {format_setting('window')}."
            )
    manifest = Manifest(
        classes=spec.classes,
        rare=(),
        healthy=HEALTHY,
        sensors=sensors,
        sample_rate=spec.sample_rate,
        window=window,
        normalization=spec.normalize,
        modes={name: fitted.mode for name, fitted in modes.items()},
        left_out=left_out,
        verdict="untested on faults",
        held_out="calibration",
        recipe="baseline",
        seed=0,
        versions={name: get_package_version(name) for name in ("edgediag", "onnx", "numpy")}
        | {"onnxruntime": get_onnxruntime_version()},
    )
    details = BaselineDetails(
        len(recorded.recordings),
        count_windows(dataset, window),
        {name: fitted.details for name, fitted in modes.items()},
        [
            replace_fields(span, recording=Path(span.recording).name) for span in excluded
        ],  # a bundle stores no absolute path
    )
    files = {path: content for fitted in modes.values() for path, content in fitted.files.items()}
    page = partial(render_page, name=Path(out).resolve().name)
    return write_bundle(
        out, manifest, files | {BASELINE: msgspec.json.encode(details)}, force=settings.force, page=page
    )


def _draw_novelty_data(dataset: Dataset, window: int) -> NoveltyData:
    fit, held_out = split_held_out(dataset, window)
    # The shortest segment sets the length of every run, so the fragments between outliers are not used for runs.
    min_length = min(RUN_SPAN * window, statistics.median_low(segment.length for segment in held_out.recordings))
    run_segments = tuple(segment for segment in held_out.recordings if segment.length >= min_length)
    validation_set = build_validation_set(held_out, window)
    data = NoveltyData.draw(
        [fit], [replace(held_out, recordings=run_segments)], validation_set, TOLERATED_VARIATIONS, _FIT_WINDOWS
    )
    # A short recording is drawn many times over, and a Gaussian of one window's copies fits no held-out window.
    draws_per_condition = len(data.fit[1]) * _MIN_CONDITION_WINDOWS // count_windows(fit, window)
    return replace(data, min_cluster_size=max(data.min_cluster_size, draws_per_condition))


def _describe_missed_changes(detection_rates: Mapping[str, float]) -> str | None:
    """Return a phrase that names each change whose detection rate fails the guard, or None if none does."""
    misses = [f"{1 - rate:.0%} with {name}" for name, rate in detection_rates.items() if rate < MIN_DETECTION_RATE]
    return f"call changed windows healthy: {', '.join(misses)}" if misses else None


def _check_sensors(sensors: Sequence[CalibratedSensor]) -> None:
    advice = f"Choose the columns with {format_setting('modality', 'NAME=COLUMNS')}."
    if (channels := sum(len(sensor.levels) for sensor in sensors)) > _MAX_CHANNELS:
        raise InputError(f"The recordings have {channels} channels, and a baseline takes {_MAX_CHANNELS}. {advice}")
    if flat_sensors := [sensor.name for sensor in sensors if not any(high for _, high in sensor.levels)]:
        raise InputError(f"In every recording, {flat_sensors[0]} is a flat line. Check the sensor. {advice}")


@dataclass(frozen=True)
class _FittedMode:
    mode: Mode
    details: NoveltyDetails
    files: dict[str, bytes]
    detection_rates: dict[str, float]


def _fit_mode(spec: ModelSpec, sensors: Sequence[CalibratedSensor], data: NoveltyData) -> _FittedMode:
    names = tuple(sensor.name for sensor in sensors)
    name, rows = format_mode_name(names), spec.get_channel_indices(names)
    model = build_feature_model(len(rows), spec.window)
    backend = _open_model(model.onnx)
    extract_features = make_feature_extractor(backend)
    fitted = fit_novelty(data, lambda windows: extract_features(windows[:, rows]), _RULES, model.feature_names)
    held_out_windows = data.held_out[0][0][:, rows]
    novelty = describe_novelty(fitted, extract_features, _RULES, held_out_windows, spec, names)
    probe_logits = backend.compute_logits(make_probe_windows(sensors, spec.window))
    file = StudentFile(f"{name}.fp32.onnx", "fp32", tuple(map(tuple, probe_logits.tolist())), Evidence("none", ()))
    novelty_path = f"{name}.novelty.npz"
    mode = Mode(names, (file,), model.size, None, None, None, None, {}, novelty_path)
    files = {file.path: model.onnx, novelty_path: fitted.model.to_bytes()}
    limits = compute_healthy_limits(sensors, spec.classes, HEALTHY)
    max_levels = np.array([high for _, high in limits.levels] if limits else np.inf)

    def extract_limited_features(windows: Samples) -> tuple[Samples, Samples]:
        """Return NaN features, which are unfamiliar, for a window that the runtime rejects by its level."""
        logits, features = extract_features(windows)
        features[(compute_level(windows) > max_levels).any(axis=1)] = np.nan
        return logits, features

    detection_rates = compute_detection_rates(fitted.model, extract_limited_features, held_out_windows)
    return _FittedMode(mode, novelty, files, detection_rates)


def _open_model(model: bytes) -> Backend:
    """Open `model` in ONNX Runtime, which needs no compiler, or natively on a Jetson with cores switched off."""
    try:
        return ONNXRUNTIME.create_loader(1)(model)
    except UnsupportedError:
        return NATIVE.create_loader(1)(model)
