"""A site's request handlers. Only the message of a `RefusalError` reaches the server; other errors stay local."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from edgediag.datasets.dataset import load_dataset
from edgediag.federation.calibration import load_calibration
from edgediag.federation.flower import envelope, wire
from edgediag.federation.flower.config import SiteConfig, format_config_key, read_site_config
from edgediag.federation.flower.envelope import RefusalError
from edgediag.federation.job import compute_site_knowledge
from edgediag.graph.run import use_seed
from edgediag.progress import Reporter
from edgediag.signals.recording import Dataset
from edgediag.spec.errors import InputError, use_setting_formatter
from edgediag.spec.modalities import Modality, parse_modalities
from edgediag.spec.normalization import select_channels
from edgediag.training.blockwise.footprint import (
    BudgetError,
    Footprint,
    get_peak_mb,
    measure_idle_mb,
    release_freed_memory,
)
from edgediag.training.blockwise.rounds import compute_local_update
from edgediag.training.data import build_sensors, build_spec
from edgediag.training.initialization import build_network
from edgediag.training.job import train_within_budget
from edgediag.training.loop import CPU, choose_device


@use_setting_formatter(format_config_key)
def handle_request(message_type: str, request: bytes, node_config: Mapping[str, Any]) -> bytes:
    """Return the reply payload for `request`. Raise RefusalError if `node_config` does not allow `message_type`."""
    with _redact_errors("Its node config is not valid"):
        config = read_site_config(node_config)
    requested = "knowledge" if message_type == envelope.KNOWLEDGE else "weights"
    if config.may_send not in (requested, "both"):
        raise RefusalError(f'It may not send {requested}. Its node config would need may-send="{requested}" or "both".')
    if config.memory_budget:
        if config.device not in ("auto", "cpu"):
            raise RefusalError("Its memory-budget counts the process's memory, not a GPU's. Leave out its device.")
        release_freed_memory()
    handlers = {
        envelope.KNOWLEDGE: _handle_knowledge_request,
        envelope.RESOURCES: _handle_resources_request,
        envelope.UPDATE: _handle_update_request,
    }
    return handlers[message_type](config, request)


@contextlib.contextmanager
def _redact_errors(summary: str) -> Iterator[None]:
    """Replace an InputError, which may quote private paths, with a RefusalError that gives only `summary`."""
    try:
        yield
    except InputError as error:
        raise RefusalError(f"{summary}. Its own log says why.") from error


def _load_recordings(
    config: SiteConfig, sensors: Sequence[str], window: int, rate: float | None
) -> tuple[Dataset, list[Modality]]:
    """Return the site's dataset and modalities for those of `sensors` (NAME=COLUMNS) that it has, or all if empty.

    The columns come from the site's `config`, not from `sensors`.
    """
    requested_names = [modality.name for modality in parse_modalities(sensors)]
    modalities = [
        modality for modality in parse_modalities(config.modality) if not sensors or modality.name in requested_names
    ]
    if not modalities:
        raise RefusalError(f"It has none of the sensors {', '.join(requested_names)}. Check modality in both configs.")
    with _redact_errors("It cannot use its recordings"):
        dataset = load_dataset(config.data, modalities, window=window, sample_rate=config.sample_rate, model_rate=rate)
    return dataset, modalities


def _create_rng(config: SiteConfig, *seed: int) -> np.random.Generator:
    return np.random.default_rng([*seed, zlib.crc32(config.name.encode())])


def _handle_knowledge_request(config: SiteConfig, data: bytes) -> bytes:
    if config.calibration is None:
        raise RefusalError("Its node config needs calibration, the path of its copy of the calibration set.")
    request, teacher = wire.unpack_request(data)
    shared_settings = request.training
    dataset, modalities = _load_recordings(config, shared_settings.modality, shared_settings.window, request.rate)
    if len({recording.label for recording in dataset.recordings}) < 2:
        raise RefusalError("It holds one class only, so it has no knowledge to give.")
    settings = structs.replace(
        shared_settings,
        modality=tuple(sensor.as_modality for sensor in build_sensors(dataset, modalities)),
        architecture=config.architecture or shared_settings.architecture,
        width=config.width or shared_settings.width,
        memory_budget=config.memory_budget,
        device=config.device,
        seed=int(_create_rng(config, shared_settings.seed, request.round).integers(2**63)),
    )
    spec = build_spec(dataset, settings)
    rows = structs.replace(spec, sensors=request.sensors).get_channel_indices(list(spec.channels))
    spec = structs.replace(spec, normalize=select_channels(spec.normalize, rows))
    pairs = zip(shared_settings.modality, parse_modalities(shared_settings.modality), strict=True)
    columns = [modality for modality, sensor in pairs if sensor.name in dataset.channels]
    # Read before training: a wrong path then fails early, and the memory budget includes the calibration set.
    with _redact_errors("It cannot use its calibration set"):
        _, calibration = load_calibration(
            config.calibration, spec, columns, shared_settings.sample_rate, use_labels=False
        )
    try:
        network, *_ = train_within_budget(
            build_network(spec, settings, start_network=teacher), dataset, settings, Reporter(True)
        )
    except BudgetError as error:
        raise RefusalError(str(error)) from error
    with _redact_errors("Its model has not learned its own recordings"):
        return compute_site_knowledge(network, dataset, calibration.dataset, columns, None).to_bytes()


def _handle_resources_request(config: SiteConfig, data: bytes) -> bytes:
    request, trial_network = wire.unpack_request(data)
    shared_settings = request.training
    memory = None
    windows = Counter[str]()
    dataset, modalities = _load_recordings(config, shared_settings.modality, shared_settings.window, request.rate)
    for recording in dataset.recordings:
        windows[str(recording.label)] += recording.length // shared_settings.window
    if config.memory_budget and trial_network:
        # Run trial steps before measuring, since the first step loads about 150 MB of library code.
        Footprint(trial_network, shared_settings.batch_size).measure_minimum()
        memory = wire.Memory(config.memory_budget, measure_idle_mb(), get_peak_mb())
    resources = wire.SiteResources(
        windows=dict(windows), sensors=build_sensors(dataset, modalities), rate=dataset.rate, memory=memory
    )
    return wire.RESOURCES.pack(resources, {})


def _handle_update_request(config: SiteConfig, data: bytes) -> bytes:
    task, seed = wire.unpack_task(data)
    spec = task.config.spec
    dataset, _ = _load_recordings(config, list(spec.channels), spec.window, spec.sample_rate)
    recordings = [recording for recording in dataset.recordings if recording.label in spec.classes]
    device = CPU if config.memory_budget else choose_device(config.device)
    with use_seed(int(_create_rng(config, *seed).integers(2**63)), device):
        return wire.pack_update(
            compute_local_update(task, recordings, _create_rng(config, *seed), device), get_peak_mb()
        )
