"""The implementation of `federate describe` and `federate fuse`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgediag.compression.teacher_validation import MIN_TEACHER_ACCURACY, validate_teacher
from edgediag.datasets.dataset import DatasetSource
from edgediag.federation.aggregation import Aggregation, aggregate_knowledge
from edgediag.federation.calibration import CalibrationSource, load_calibration
from edgediag.federation.global_teacher import add_rare_margin, distill_teacher
from edgediag.federation.knowledge import KNOWLEDGE, Knowledge, describe_network, read_knowledge
from edgediag.graph.run import use_seed
from edgediag.importers.checkpoint import copy_for_inference
from edgediag.importers.network import TEACHER_FORMAT, Network, capture_network, get_recorded_spec
from edgediag.importers.teacher import Preprocessor
from edgediag.progress import Reporter
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import ModelSpec
from edgediag.spec.recorded import parse_for_teacher
from edgediag.spec.settings import Effort, JobSettings, Modalities, select_settings, to_modality_strings
from edgediag.training.data import build_spec, load_labelled_dataset
from edgediag.training.initialization import build_network, resolve_start
from edgediag.training.job import check_scale, score_fit
from edgediag.training.loop import choose_device, describe_device
from edgediag.training.settings import Architecture, TrainSettings

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class FusionResult:
    """The result of `fuse`. Its field names are the keys of the JSON output."""

    path: Path
    setup: ModelSpec
    labelled: bool
    weights: dict[str, dict[str, float]]  # α per site, for each class that it holds
    windows: dict[str, int]  # calibration windows per class: by label, or else by the sites' prediction


def describe(
    model: nn.Module,
    data: DatasetSource,
    calibration: CalibrationSource,
    *,
    out: FilePath,
    calibration_modality: Modalities = (),
    window: int | None = None,
    normalize: str | None = None,
    modality: Modalities | None = None,
    classes: Sequence[str] | None = None,
    sample_rate: float | None = None,
    force: bool = False,
) -> Knowledge:
    """Write a site's knowledge file, which holds no signals and no weights, and return its content.

    Raises InputError for invalid input.

    Args:
        model: A teacher from `load_teacher`, or your own module.
        data: The labelled recordings that it was trained on: a path, or `(windows, labels)`.
        calibration: The recordings that all sites share, labelled or not.
        out: The knowledge file to write.
        calibration_modality: A sensor's columns in `calibration`, where they differ from those in `data`.
        window: The samples per input. Your own module needs it; a teacher file records it.
        normalize: The preprocessing that the model was trained with, such as "zscore". Needed whenever `window` is.
        modality: Each sensor's columns in `data`, as in {"vibration": [0, 1], "acoustic": 2}.
        classes: The class names, in the order of the model's outputs. Default: the teacher file's, or sorted by name.
        sample_rate: The sample rate in Hz, for recordings that do not state theirs.
        force: Replace a knowledge file at `out`.
    """
    arguments = select_settings(locals(), JobSettings)
    if not isinstance(model, nn.Module):
        raise InputError("The model must be a torch.nn.Module. For a teacher's file, use load_teacher(PATH).")
    teacher_spec = get_recorded_spec(model)
    settings = parse_for_teacher(arguments, JobSettings, teacher_spec)
    KNOWLEDGE.check_destination(out, settings.force)
    dataset = load_labelled_dataset(data, settings, teacher_spec)
    network = capture_network(model, teacher_spec) if teacher_spec else _capture_user_model(model, dataset, settings)
    columns = to_modality_strings(calibration_modality) or ()
    knowledge = compute_site_knowledge(network, dataset, calibration, columns, settings.sample_rate)
    KNOWLEDGE.write(out, knowledge.to_bytes(), settings.force)
    return knowledge


def _capture_user_model(model: nn.Module, dataset: Dataset, settings: JobSettings) -> Network:
    spec = build_spec(dataset, settings)
    with torch.random.fork_rng([]):
        if {recording.label for recording in dataset.recordings} != set(dataset.classes):
            return capture_network(model, spec)  # the check needs recordings of every class
        return Network(spec, validate_teacher(copy_for_inference(model), Preprocessor(spec), dataset).unfolded)


def compute_site_knowledge(
    network: Network, dataset: Dataset, source: CalibrationSource, columns: Sequence[str], sample_rate: float | None
) -> Knowledge:
    """Return the knowledge of `network` on the calibration set in `source`, read from `columns`.

    Raise InputError if the network's mean recall on its training set, `dataset`, is too low.
    """
    recalls = [
        recall for recall in next(iter(score_fit(network, dataset).values())).recall.values() if recall is not None
    ]
    if np.mean(recalls) < MIN_TEACHER_ACCURACY:
        raise InputError(
            f"The model scores only {np.mean(recalls):.0%} on {format_setting('data')}, "
            "so its knowledge would mislead. "
            f"Give the recordings that it was trained on, and check {format_setting('classes')}, "
            f"{format_setting('normalize')} and "
            f"{format_setting('modality')} against its training."
        )
    spec, calibration = load_calibration(source, network.spec, columns, sample_rate, use_labels=False)
    return describe_network(Network(spec, network.graph), dataset.recordings, calibration)


def fuse(
    files: Sequence[FilePath],
    calibration: CalibrationSource,
    *,
    out: FilePath,
    unlabelled: bool = False,
    model: nn.Module | None = None,
    start: FilePath | None = None,
    architecture: Architecture | None = None,
    width: int | None = None,
    normalize: str | None = None,
    modality: Modalities | None = None,
    classes: Sequence[str] | None = None,
    sample_rate: float | None = None,
    effort: Effort = "normal",
    steps: int | None = None,
    batch_size: int = 64,
    device: str = "auto",
    seed: int = 0,
    force: bool = False,
    progress: bool = True,
) -> FusionResult:
    """Train one teacher from the sites' knowledge, at their window and sample rate, and write it to `out`.

    Returns the teacher's setup, the site weights and the window counts. Raises InputError for invalid input.

    Args:
        files: The knowledge files that `describe` wrote.
        calibration: The recordings that all sites passed to `describe`. The teacher is trained on them.
        out: The teacher file to write.
        unlabelled: Ignore the labels of `calibration`, and use the sites' predictions instead.
        model, start, architecture, width, normalize: The network and its preprocessing, as for `train`.
        modality: A sensor's columns in `calibration`, where they differ from those that the sites read.
        classes: The teacher's classes, in order. Default: every class of any site, sorted by name.
        sample_rate: The sample rate in Hz, for recordings that do not state theirs.
        effort, steps, batch_size, device, seed: How the teacher is trained, as for `train`.
        force: Replace a teacher file at `out`.
        progress: Show progress on stderr.
    """
    start_network, settings = resolve_start(model, start, select_settings(locals(), TrainSettings))
    reporter = Reporter(progress)
    TEACHER_FORMAT.check_destination(out, settings.force)
    with reporter.show_progress("Weighing the sites"):
        sites = read_knowledge([files] if isinstance(files, str | os.PathLike) else files)
        aggregation = aggregate_knowledge(sites, calibration, not unlabelled, settings)
    spec, targets = aggregation.spec, aggregation.targets
    kind = "labelled" if targets.labelled else "unlabelled"
    reporter.print_message(
        f"Sites: {len(sites):,}. Classes: {len(spec.classes)}. Windows: {len(targets.windows):,}, {kind}."
    )
    TEACHER_FORMAT.write(
        out, train_global_teacher(aggregation, settings, reporter, model, start_network).to_bytes(), settings.force
    )
    weights = {
        site: {name: weight for name, weight in zip(spec.classes, row, strict=True) if weight}
        for site, row in zip(aggregation.sites, aggregation.weights.tolist(), strict=True)
    }
    windows = dict(zip(spec.classes, targets.labels.bincount().tolist(), strict=True))
    return FusionResult(Path(out), spec, targets.labelled, weights, windows)


def train_global_teacher(
    aggregation: Aggregation,
    settings: TrainSettings,
    reporter: Reporter,
    model: nn.Module | None = None,
    start_network: Network | None = None,
) -> Network:
    """Return a teacher trained on `aggregation`. It starts from `model` or `start_network`, if one is given."""
    spec = aggregation.spec
    targets = aggregation.targets
    device = choose_device(settings.device)
    network = build_network(spec, settings, model, start_network)
    check_scale(network, targets.windows)
    steps = settings.get_step_count(targets.window_count)
    rng = np.random.default_rng(settings.seed)
    reporter.print_message(f"Training on {describe_device(device)}.")
    with reporter.show_progress("Training the teacher", steps) as advance, use_seed(settings.seed, device):
        network = add_rare_margin(distill_teacher(network, targets, steps, settings.batch_size, rng, device, advance))
    training_set = Dataset(targets.label_windows(spec.classes), spec.classes, spec.sample_rate)
    score_fit(network, training_set)  # warns about classes with low recall
    return network
