"""`train`: trains a teacher on labelled recordings, and writes it to a teacher file."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec import structs
from torch import nn

from edgediag.datasets.dataset import DatasetSource, require_every_class
from edgediag.datasets.machines import describe_machine_split, split_by_machine
from edgediag.evaluation.guards import find_healthy_class
from edgediag.evaluation.metrics import Scores, pool_scores
from edgediag.evaluation.modes import score_modes
from edgediag.graph.run import use_seed
from edgediag.importers.network import (
    TEACHER_FORMAT,
    Network,
)
from edgediag.progress import Reporter
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.modalities import format_mode_name
from edgediag.spec.model import ModelSpec
from edgediag.spec.settings import (
    Effort,
    Modalities,
    select_settings,
)
from edgediag.storage.details import MachineSplit
from edgediag.training.blockwise.footprint import Footprint, get_peak_mb, plan_within_budget, release_freed_memory
from edgediag.training.blockwise.rounds import RoundState, Schedule
from edgediag.training.data import build_spec, choose_window, load_labelled_dataset, split_held_out
from edgediag.training.fitting import train_network
from edgediag.training.initialization import build_network, resolve_start
from edgediag.training.loop import CPU, choose_device, describe_device
from edgediag.training.settings import Architecture, TrainSettings

_ROUND_STEPS = 20
_SCORED_WINDOWS = 2000
_MIN_RECALL = 0.7
_MIN_INPUT_STD = 5e-5  # far below this, a batch norm's epsilon dominates the input's variance


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`. Its field names are the keys of the JSON output."""

    path: Path
    setup: ModelSpec  # the name that docs/python.md and the JSON output give it
    parameters: int
    steps: int  # per block, on average
    blocks: int
    peak_memory_mb: float  # for the whole process
    fit: dict[str, Scores]  # per mode, on the windows that it was trained on
    held_out: dict[str, Scores]  # per mode, on the held-out windows; empty if no class had enough windows
    machine_split: MachineSplit | None  # None if no machine is named
    cross_validation: dict[str, Scores]  # per mode, each machine scored by a model that never saw it; may be empty
    unlearned_classes: dict[str, list[str]]  # per cross-validated machine, the classes that no other machine has


def train(
    data: DatasetSource,
    *,
    out: str | os.PathLike[str],
    model: nn.Module | None = None,
    start: str | os.PathLike[str] | None = None,
    architecture: Architecture | None = None,
    width: int | None = None,
    window: int | None = None,
    normalize: str | None = None,
    modality: Modalities | None = None,
    classes: Sequence[str] | None = None,
    sample_rate: float | None = None,
    effort: Effort = "normal",
    steps: int | None = None,
    batch_size: int = 64,
    memory_budget: float | None = None,
    cross_validate: bool = False,
    device: str = "auto",
    seed: int = 0,
    force: bool = False,
    progress: bool = True,
) -> TrainingResult:
    """Train a teacher, and write it to `out` with the settings that `compress` needs.

    Returns the teacher's setup, size and scores. Raises InputError for invalid input.

    Args:
        data: Labelled recordings: a path, or `(windows, labels)`.
        out: The teacher file to write.
        model: Your own network, in place of a built-in one. A copy of it is trained.
        start: A teacher file to continue training. It sets the network, the window and the normalisation.
        architecture: A built-in network: "branches" (the default), "wide-kernel" or "resnet".
        width: The channels of a built-in network's first layer. Default: 32.
        window: The samples per input. Default: 2048, or up to 8192 for a built-in network on a signal with impacts.
        normalize: The preprocessing steps, such as "fft+log". Default: "zscore".
        modality: Each sensor's columns, as in {"vibration": [0, 1], "acoustic": 2}. Default: one sensor.
        classes: The order of the classes. Default: sorted by name.
        sample_rate: The sample rate in Hz, for recordings that do not state theirs.
        effort: "quick" takes 0.35 of the default steps, and "thorough" three times as many.
        steps: Training steps. Default: 600 to 3,000, by the amount of data.
        batch_size: Windows per step.
        memory_budget: The limit on this process's peak memory, in MB. If necessary, training is block-wise.
        cross_validate: Also score each `machine` of a label table with a model that is trained on all the others.
        device: Where to train. "auto" takes a CUDA GPU if there is one, unless `memory_budget` is set.
        seed: The random seed. The same seed gives the same teacher.
        force: Replace a teacher file at `out`.
        progress: Show progress on stderr.
    """
    start_network, settings = resolve_start(model, start, select_settings(locals(), TrainSettings))
    reporter = Reporter(progress)
    TEACHER_FORMAT.check_destination(out, settings.force)
    if settings.memory_budget:
        release_freed_memory()
    with reporter.show_progress("Reading the recordings"):
        dataset, spec = load_training_set(data, settings, start_network)
        if window is None and model is None and start_network is None:
            settings = structs.replace(settings, window=choose_window(dataset, settings.window))
            spec = build_spec(dataset, settings)
        folds = split_by_machine(dataset, spec.window) if cross_validate else {}
        dataset, held_out = split_held_out(dataset, spec.window)
    if folds and start_network:
        warnings.warn(
            f"Every fold starts from the teacher in {format_setting('start')}. "
            "The cross-validated score of any machine that it was trained on is too high.",
            stacklevel=2,
        )
    with reporter.show_progress("Building the network"):
        initial_network = build_network(spec, settings, model, start_network)
    network, steps, block_count = train_within_budget(initial_network, dataset, settings, reporter)
    fit_scores = score_fit(network, dataset, every_mode=True)
    held_out_scores = _score_network(network, held_out, spec.list_modes()) if held_out.recordings else {}
    TEACHER_FORMAT.write(out, network.to_bytes(), settings.force)
    fold_scores = _score_folds(initial_network, folds, settings, reporter) if folds else {}
    if settings.memory_budget and get_peak_mb() > settings.memory_budget:
        warnings.warn(
            f"The process took {get_peak_mb():.0f} MB, which is over its {format_setting('memory_budget')}.",
            stacklevel=2,
        )
    return TrainingResult(
        path=Path(out),
        setup=spec,
        parameters=network.parameter_count,
        steps=steps,
        blocks=block_count,
        peak_memory_mb=get_peak_mb(),
        fit=fit_scores,
        held_out=held_out_scores,
        machine_split=describe_machine_split(dataset, held_out),
        cross_validation=fold_scores,
        unlearned_classes={machine: _list_missing_classes(others) for machine, (others, _) in folds.items()},
    )


def _score_folds(
    initial_network: Network, folds: Mapping[str, tuple[Dataset, Dataset]], settings: TrainSettings, reporter: Reporter
) -> dict[str, Scores]:
    """Train a copy of `initial_network` per fold of `split_by_machine`, and return the pooled scores per mode."""
    spec, fold_scores = initial_network.spec, []
    # One hop for all folds weights each machine by its duration.
    hop = _choose_hop([recording for _, own in folds.values() for recording in own.recordings], spec.window)
    for number, (machine, (others, own)) in enumerate(folds.items(), 1):
        reporter.print_message(f"Cross-validation, fold {number} of {len(folds)}: without {machine}.")
        network, _, _ = train_within_budget(initial_network, others, settings, reporter)
        fold_scores.append(_score_network(network, own, spec.list_modes(), hop))
    healthy = find_healthy_class(spec.classes)
    return {mode: pool_scores([scores[mode] for scores in fold_scores], healthy) for mode in fold_scores[0]}


def _list_missing_classes(dataset: Dataset) -> list[str]:
    labels = {recording.label for recording in dataset.recordings}
    return [name for name in dataset.classes if name not in labels]


def load_training_set(
    data: DatasetSource, settings: TrainSettings, start_network: Network | None
) -> tuple[Dataset, ModelSpec]:
    """Return the recordings in `data` and the spec that they imply. Raise InputError if a class has no recording."""
    dataset = load_labelled_dataset(data, settings, start_network.spec if start_network else None)
    require_every_class(dataset, "training")
    return dataset, build_spec(dataset, settings)


def train_within_budget(
    network: Network, dataset: Dataset, settings: TrainSettings, reporter: Reporter
) -> tuple[Network, int, int]:
    """Train `network` on `dataset`, and return the trained copy, the steps per block, and the number of blocks."""
    rng = np.random.default_rng(settings.seed)
    recordings = dataset.recordings
    batch_size = settings.batch_size
    steps = settings.get_step_count(sum(recording.length // settings.window for recording in recordings))
    check_scale(network, recordings)
    blocks = []
    device = choose_device(settings.device, prefer_gpu=not settings.memory_budget)
    if settings.memory_budget:
        if device != CPU:
            raise InputError(
                f"{format_setting('memory_budget')} counts this process's memory, not a GPU's. "
                f"Leave out {format_setting('device', str(device))}."
            )
        with reporter.show_progress("Measuring the memory"):
            blocks = plan_within_budget(settings.memory_budget, Footprint(network, batch_size))
    reporter.print_message(f"Training on {describe_device(device)}.")
    if len(blocks) < 2:
        with reporter.show_progress("Training", steps) as advance, use_seed(settings.seed, device):
            return (
                train_network(network, recordings, steps, batch_size, rng, device, advance, low_memory=bool(blocks)),
                steps,
                1,
            )
    reporter.print_message(
        f"The whole network needs more than {settings.memory_budget:g} MB, so it trains in {len(blocks)} blocks."
    )
    schedule = Schedule(sweeps=-(-steps // _ROUND_STEPS), local_steps=min(steps, _ROUND_STEPS), batch_size=batch_size)
    initial_state = RoundState.create_initial(network, blocks, schedule)
    with reporter.show_progress("Training", initial_state.rounds) as advance, use_seed(settings.seed):
        return (
            initial_state.train_locally(recordings, rng, advance),
            schedule.sweeps * schedule.local_steps,
            len(blocks),
        )


def check_scale(network: Network, recordings: Sequence[Recording]) -> None:
    """Raise InputError if a sensor's preprocessed windows are too close to constant for `network` to learn from."""
    spec = network.spec
    sampled_recordings = recordings[:: -(-len(recordings) // 16)]
    center_crops = (
        recording.slice_samples(start := (recording.length - spec.window) // 2, start + spec.window)
        for recording in sampled_recordings
    )
    windows = np.stack([recording.stacked(list(spec.channels)) for recording in center_crops])
    for sensor, prepared in zip(spec.sensors, network.preprocessor(torch.from_numpy(windows)), strict=True):
        if not (max_std := float(prepared.flatten(2).std(2).max())) > _MIN_INPUT_STD:
            raise InputError(
                f"After {format_setting('normalize', spec.normalize)}, {sensor.name} varies by {max_std:.2g}, "
                "so nothing can "
                f"be learned from it. Check its columns, or start {format_setting('normalize')} with zscore."
            )


def _choose_hop(recordings: Sequence[Recording], window: int) -> int:
    return max(window, sum(recording.length for recording in recordings) // _SCORED_WINDOWS)


def _score_network(
    network: Network, dataset: Dataset, modes: Sequence[Sequence[str]], hop: int | None = None
) -> dict[str, Scores]:
    window = network.spec.window
    hop = hop or _choose_hop(dataset.recordings, window)
    models = {format_mode_name(sensors): network.make_classifier(sensors) for sensors in modes}
    return score_modes(models, dataset, window, hop, find_healthy_class(dataset.classes))


def score_fit(network: Network, dataset: Dataset, every_mode: bool = False) -> dict[str, Scores]:
    """Return the scores per mode on the training set `dataset`, and warn about classes with low recall.

    Only the mode with all sensors is scored, unless `every_mode` is set. Raise InputError if a weight is not finite.
    """
    spec = network.spec
    if not all(tensor.isfinite().all() for node in network.graph.nodes for tensor in node.parameters):
        raise InputError(
            f"Training gave NaN weights. Check {format_setting('normalize')}, and the model for a log or root of zero."
        )
    scores = _score_network(network, dataset, spec.list_modes() if every_mode else [tuple(spec.channels)])
    recalls = next(iter(scores.values())).recall
    if low_recall_classes := [name for name, recall in recalls.items() if recall is not None and recall < _MIN_RECALL]:
        warnings.warn(
            f"The teacher misses much of {', '.join(low_recall_classes)} even on its training data. "
            f"Check those labels, or try {format_setting('effort', 'thorough')} or a longer "
            f"{format_setting('window')}.",
            stacklevel=3,
        )
    return scores
