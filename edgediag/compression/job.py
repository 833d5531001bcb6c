"""`compress`: builds a bundle from a teacher and a calibration set."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import torch
from torch import nn

from edgediag.backends.onnxruntime import get_onnxruntime_version
from edgediag.compression.calibration_scores import add_calibration_scores
from edgediag.compression.data import list_held_out_names, load_compression_data
from edgediag.compression.details import compute_held_out_relations
from edgediag.compression.microcontroller import require_host_compiler
from edgediag.compression.mode_export import ExportedMode, export_mode
from edgediag.compression.mode_job import ModeJobs
from edgediag.compression.mode_selection import NOT_REQUESTED, select_modes
from edgediag.compression.settings import Settings, parse_settings
from edgediag.compression.teacher_validation import validate_teacher
from edgediag.datasets.calibration import widen_healthy_levels
from edgediag.datasets.dataset import DatasetSource
from edgediag.datasets.machines import describe_machine_split
from edgediag.datasets.ready import Windows
from edgediag.importers.checkpoint import copy_for_inference, load_model
from edgediag.importers.network import get_recorded_spec
from edgediag.importers.teacher import Preprocessor
from edgediag.profiling.machine import describe_machine
from edgediag.progress import Reporter
from edgediag.report.page import render_page
from edgediag.spec.errors import GuardError, InputError, format_setting
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.settings import Effort, Modalities, select_settings
from edgediag.spec.target import load_target
from edgediag.spec.versions import get_package_version
from edgediag.storage.bundle import Bundle, check_destination, write_bundle
from edgediag.storage.details import Details
from edgediag.storage.manifest import DETAILS, Manifest
from edgediag.training.data import build_spec
from edgediag.training.loop import choose_device, use_thread_count

_LIBRARIES = ("edgediag", "torch", "onnx", "numpy")


def compress(
    model: nn.Module | str | os.PathLike[str],
    calibration: DatasetSource,
    *,
    out: str | os.PathLike[str],
    window: int | None = None,
    normalize: str | None = None,
    preprocess: nn.Module | None = None,
    modality: Modalities | None = None,
    modes: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    sample_rate: float | None = None,
    validation: DatasetSource | None = None,
    unlabelled: DatasetSource | Windows | None = None,
    rare: Sequence[str] | None = None,
    healthy: str | None = None,
    max_accuracy_drop: float = 1.0,
    max_recall_drop: float = 2.0,
    target: str | os.PathLike[str] = "cpu",
    max_params: int | None = None,
    max_latency: float | None = None,
    effort: Effort = "normal",
    recipe: Literal["default", "paper"] = "default",
    device: str = "auto",
    seed: int = 0,
    force: bool = False,
    progress: bool = True,
) -> Bundle:
    """Write a bundle with a guarded student of `model` for each set of sensors, and return it.

    Raise InputError for invalid input, and GuardError if a budget cannot be met or a mode in `modes` cannot be built.

    Args:
        model: The teacher: a module, which is not modified, or the path of an ONNX file.
        calibration: Labelled recordings: a path, or `(windows, labels)`.
        out: The directory to write the bundle to.
        window: The samples per input. Required unless `model` is from `load_teacher`.
        normalize: The preprocessing that training used, such as "zscore" or "fft+log". Required as `window` is.
        preprocess: A module that runs on each sensor's (batch, channels, window) after `normalize`.
        modality: Each sensor's columns, as in {"vibration": [0, 1], "acoustic": 2}. Default: one sensor.
        modes: The modes to build, as in ["vibration+acoustic", "vibration"]. Default: every set of sensors.
        classes: The class names, in the order of the model's outputs. Default: sorted by name.
        sample_rate: The rate in Hz of recordings that do not state theirs.
        validation: Labelled recordings for the guards. Default: a quarter of the calibration set.
        unlabelled: More recordings, or bare windows, which the teacher labels.
        rare: The classes whose recall matters most. Default: those with far less data.
        healthy: The class that is no fault. Default: the class called healthy or normal.
        max_accuracy_drop: The accuracy that a student may lose, in percentage points.
        max_recall_drop: The recall of a rare class that a student may lose, in percentage points.
        target: Where the bundle will run: "cpu" for this machine, a named board, GPU or Cortex-M, or a TOML file.
        max_params: Select the most accurate student with at most this many parameters, instead of the fastest.
        max_latency: Select the most accurate student with at most this latency, in milliseconds.
        effort: "quick" takes 0.35 of the training steps, and "thorough" three times as many.
        recipe: "paper" prunes as the method was published.
        device: Where to train the students. "auto" is the CPU, and "cuda" a GPU.
        seed: The random seed. On one machine's CPU, the same seed gives the same students.
        force: Replace a bundle at `out`.
        progress: Show progress on stderr.
    """
    arguments = select_settings(locals(), Settings)
    if isinstance(model, (str, os.PathLike)) and Path(model).suffix.lower() == ".onnx":
        model = load_model(Path(model), None)
    if not isinstance(model, nn.Module) or not isinstance(preprocess, nn.Module | None):
        raise InputError(
            "The model must be a torch.nn.Module or the path of an .onnx file, and any preprocessing a module. "
            "Load a checkpoint's weights into a module, or a teacher's file with load_teacher(PATH)."
        )
    settings, reporter = parse_settings(arguments, get_recorded_spec(model)), Reporter(progress)
    selected_modes = select_modes(settings)
    target_spec, training_device = load_target(settings.target), choose_device(settings.device, prefer_gpu=False)
    if settings.max_latency is not None and not target_spec.this_machine:
        raise InputError(
            f"{format_setting('max_latency')} is measured on this machine's CPU, and the target is {target_spec.name}. "
            f"Use {format_setting('max_params')}, and check the latency with `edgediag profile` on the device."
        )
    require_host_compiler(target_spec)
    check_destination(out, settings.force)

    # The RNG is forked because a user's forward may draw random numbers. On short steps, threads mostly wait for each
    # other, especially on a busy machine, so `SearchContext.start_training` enables them only for large students.
    with torch.random.fork_rng([]), use_thread_count(1) as max_threads:
        with reporter.show_progress("Reading the recordings"):
            data = load_compression_data(calibration, validation, unlabelled, settings, get_recorded_spec(model))
        rules, spec = data.rules, build_spec(data.fit, settings)
        reporter.print_message(f"Rare: {', '.join(rules.rare) or 'no class'}. Healthy: {rules.healthy or 'no class'}.")
        with reporter.show_progress("Checking the teacher"):
            preprocessor = Preprocessor(spec, preprocess and copy_for_inference(preprocess))
            teacher = validate_teacher(copy_for_inference(model), preprocessor, data.fit)
        with reporter.show_progress("Asking the teacher"):
            jobs = ModeJobs.prepare(teacher, data, settings, target_spec, training_device, max_threads, reporter)
        results = {
            format_mode_name(mode): _compress_mode(jobs, mode) if mode in selected_modes else NOT_REQUESTED
            for mode in spec.list_modes()
        }
        all_rows = list(range(spec.total_channels))
        teacher_relations = compute_held_out_relations(jobs.full_teacher.graph, jobs.validation_set, all_rows)

    exported_modes = {name: result for name, result in results.items() if not isinstance(result, str)}
    verdicts = {file.evidence.verdict for exported in exported_modes.values() for file in exported.mode.default_files}
    sensors = data.sensors
    if unlabelled is not None:  # `jobs.data` has the teacher's labels for those recordings
        datasets = data.fit, jobs.data.unlabelled_fit, jobs.data.unlabelled_held_out
        sensors = tuple(widen_healthy_levels(sensor, datasets, settings.window, rules.healthy) for sensor in sensors)
    manifest = Manifest(
        classes=rules.classes,
        rare=rules.rare,
        healthy=rules.healthy,
        sensors=sensors,
        sample_rate=spec.sample_rate,
        window=settings.window,
        normalization=preprocessor.description,
        modes={name: exported.mode for name, exported in exported_modes.items()},
        left_out={name: reason for name, reason in results.items() if isinstance(reason, str)},
        verdict="passed" if verdicts == {"passed"} else "passed on thin evidence",
        held_out="calibration" if validation is None else "validation",
        target=target_spec.device,
        recipe=settings.recipe,
        seed=settings.seed,
        versions={name: get_package_version(name) for name in _LIBRARIES} | {"onnxruntime": get_onnxruntime_version()},
    )
    timed_on = describe_machine().processor if target_spec.this_machine else None
    details = Details(
        timed_on,
        teacher_relations,
        {name: exported.details for name, exported in exported_modes.items()},
        list_held_out_names(data),
        describe_machine_split(data.fit, data.held_out),
    )
    files = {path: content for exported in exported_modes.values() for path, content in exported.files.items()}
    files[DETAILS] = msgspec.json.encode(details)
    render_report = partial(render_page, name=Path(out).resolve().name)
    return write_bundle(out, manifest, files, force=settings.force, page=render_report)


def _compress_mode(jobs: ModeJobs, mode: tuple[str, ...]) -> ExportedMode | str:
    """Search for the student of `mode` and export it, or return the reason why the mode is left out.

    Raise GuardError instead of returning a reason if the `modes` setting names the mode.
    """
    search = jobs.create_search(mode)
    context, student = search.context, search.find_student()
    if isinstance(student, str):
        if jobs.settings.modes is not None:
            raise GuardError(
                f"The requested mode {context.mode} cannot be built, because {student}.\n"
                f"Remove it from {format_setting('modes')}, add calibration data, "
                f"or try {format_setting('effort', 'thorough')}."
            )
        return student
    if student is search.teacher:
        warnings.warn(
            f"In mode {context.mode} no faster student passed the guards, so the bundle holds the teacher itself. "
            "See what `edgediag inspect` finds locked, add calibration data, or allow a larger drop.",
            stacklevel=2,
        )
    with context.reporter.show_progress(f"{context.mode}: exporting"):
        exported = export_mode(
            search, student, [sensor for sensor in jobs.data.sensors if sensor.name in mode], jobs.novelty_data
        )
        return exported if isinstance(exported, str) else add_calibration_scores(exported, search, jobs.data)
