"""A site's relation knowledge (Zhao and Zhang, eq. 3 to 9), and its file format."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct, field, structs
from torch import Tensor
from torch.nn import functional

from edgediag.augmentation.sampler import crop
from edgediag.federation.calibration import Calibration, combine_fingerprints, cut_evenly_spaced_windows, hash_recording
from edgediag.federation.varied_windows import BATCH_SIZE, VariedWindows
from edgediag.graph.tensor_file import Format
from edgediag.importers.network import Network
from edgediag.signals.recording import Recording
from edgediag.spec.errors import InputError
from edgediag.spec.model import ModelSpec, Samples
from edgediag.storage.migrations.knowledge import migrate_knowledge_tensors
from edgediag.training.fitting import count_windows_per_class, encode_labels
from edgediag.training.losses import TEMPERATURE
from edgediag.training.relations import compute_outputs_and_sensitivities, compute_relations

_WINDOWS_PER_CLASS = 256
_CROP_COUNT = 4  # crops of each calibration window
_ROUNDING_TOLERANCE = 5e-3
_MAX_TENSOR_BYTES = 980_000  # limits the number of varied windows, so that a file stays under 1 MB
Fingerprint = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class Card(Struct, frozen=True, kw_only=True):
    spec: ModelSpec = field(name="setup")  # the site's classes, and its sensors' columns in the calibration set
    calibration: Fingerprint
    recordings: Fingerprint  # identifies the site's training recordings; detects a site that is given twice


KNOWLEDGE = Format("knowledge", 2, Card, 256 * 10**6, "edgediag federate describe")


@dataclass(frozen=True)
class Knowledge:
    """The content of a knowledge file. Each tensor's field name is its key in the file.

    C is the number of the site's classes, N of calibration windows, and V of varied windows.
    """

    card: Card
    counts: Tensor  # n (C,)
    reliability: Tensor  # ρ (C,)
    dispersion: Tensor  # d (C,)
    prototype_relations: Tensor  # R^p (C, C)
    sensitivity_relations: Tensor  # R^s (C, C)
    soft_outputs: Tensor  # q (N, C)
    strangeness: Tensor  # (N,): each window's novelty, the squared distance to the nearest prototype
    varied_outputs: Tensor  # q (V, C)
    varied_check: Tensor  # from `VariedWindows.compute_check_values`; empty if V is 0

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {tensor_field.name: getattr(self, tensor_field.name) for tensor_field in fields(self)[1:]}

    def to_bytes(self) -> bytes:
        fp16_keys = ("soft_outputs", "strangeness", "varied_outputs")
        tensors = {
            key: (value.half() if key in fp16_keys else value).contiguous() for key, value in self.tensors.items()
        }
        return KNOWLEDGE.pack(self.card, tensors)

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Knowledge":
        """Parse and validate the knowledge file in `data`. `name` identifies the file in an InputError."""
        card, stored_tensors = KNOWLEDGE.unpack(data, name)
        tensors = migrate_knowledge_tensors(stored_tensors, len(card.spec.classes))
        keys = {tensor_field.name for tensor_field in fields(cls)[1:]}
        if tensors.keys() != keys:
            raise KNOWLEDGE.make_corrupt_file_error(name, f"it holds {', '.join(sorted(tensors)) or 'no tensor'}")
        knowledge = cls(card, **{key: torch.as_tensor(tensor).float() for key, tensor in tensors.items()})
        if problem := next(knowledge._find_problems(), None):
            raise KNOWLEDGE.make_corrupt_file_error(name, problem)
        return knowledge

    def _find_problems(self) -> Iterator[str]:
        class_count = len(self.card.spec.classes)
        window_count = self.strangeness.numel()
        varied_count = self.varied_outputs.numel() // max(class_count, 1)
        constraints = {
            "counts": ((class_count,), 1, 1e9),
            "reliability": ((class_count,), 0, 1),
            "dispersion": ((class_count,), 0, 1),
            "prototype_relations": ((class_count, class_count), -1, 1),
            "sensitivity_relations": ((class_count, class_count), -1, 1),
            "soft_outputs": ((window_count, class_count), 0, 1),
            "strangeness": ((window_count,), 0, 4),
            "varied_outputs": ((varied_count, class_count), 0, 1),
            "varied_check": ((BATCH_SIZE if varied_count else 0,), -1, 1),
        }
        if len(set(self.card.spec.classes)) < max(class_count, 2):
            yield "it needs two or more classes, each named once"
        for key, tensor in self.tensors.items():
            shape, minimum, maximum = constraints[key]
            if tensor.shape != shape:
                yield f"{key} has the shape {tuple(tensor.shape)}, expected {shape}"
            if not ((tensor >= minimum - _ROUNDING_TOLERANCE) & (tensor <= maximum + _ROUNDING_TOLERANCE)).all():
                yield f"{key} holds NaN, or values outside {minimum:g} to {maximum:g}"
            if key.endswith("relations") and not torch.allclose(tensor, tensor.T, atol=_ROUNDING_TOLERANCE):
                yield f"{key} is not symmetric"
        if ((torch.cat([self.soft_outputs, self.varied_outputs]).sum(1) - 1).abs() > _ROUNDING_TOLERANCE).any():
            yield "the soft outputs of a window do not sum to 1"


def read_knowledge(files: Sequence[str | os.PathLike[str]]) -> dict[str, Knowledge]:
    """Return the knowledge in each of `files`, keyed by path. Raise InputError for an invalid or repeated file."""
    sites: dict[str, Knowledge] = {}
    for name in map(str, files):
        if name in sites:
            raise InputError(f"{name} is given twice. Give each site once.")
        sites[name] = Knowledge.from_bytes(KNOWLEDGE.read(name), name)
    if not sites:
        raise InputError("There is no knowledge file. Give those that `edgediag federate describe` wrote at the sites.")
    return sites


def describe_network(network: Network, recordings: Sequence[Recording], calibration: Calibration) -> Knowledge:
    """Return the knowledge of `network`, which was trained on `recordings`, for the classes that occur in them."""
    spec, sensors = network.spec, list(recordings[0].signals)
    counts = count_windows_per_class(recordings, encode_labels(recordings, spec.classes), spec)
    class_indices = counts.nonzero().flatten()
    if len(class_indices) < 2:
        raise InputError("The site has one class only, and class relations need two. Add recordings of another.")
    class_names = tuple(spec.classes[index] for index in class_indices)
    recordings_by_class = ([recording for recording in recordings if recording.label == name] for name in class_names)
    training_windows = [
        window
        for class_recordings in recordings_by_class
        for windows in cut_evenly_spaced_windows(class_recordings, spec.window, _WINDOWS_PER_CLASS)
        for window in windows
    ]

    def run_network(window_batches: Iterable[Samples], labels: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits over the temperature, the unit features and the gradients for `window_batches`.

        Every batch but the last has `BATCH_SIZE` windows. Without `labels`, the gradients are meaningless.
        """
        batches = (
            (
                network.preprocessor.preprocess_sensors(window_batch, sensors),
                torch.zeros(len(window_batch), dtype=torch.long)
                if labels is None
                else labels[batch_index * BATCH_SIZE :][: len(window_batch)],
            )
            for batch_index, window_batch in enumerate(window_batches)
        )
        logits, features, gradients = compute_outputs_and_sensitivities(network.graph, batches)
        return logits[:, class_indices] / TEMPERATURE, functional.normalize(features.flatten(1)), gradients

    labels = encode_labels(training_windows, spec.classes)
    logits, unit_features, gradients = run_network(_iter_crop_batches(training_windows, sensors, spec.window), labels)
    labels = torch.searchsorted(class_indices, labels)
    membership = functional.one_hot(labels, len(class_indices)).float()
    averaging_matrix = (membership / membership.sum(0)).T
    prototypes = averaging_matrix @ unit_features
    class_relations = compute_relations(unit_features, gradients, labels, len(class_indices))

    calibration_fingerprint, order = calibration.compute_fingerprint_and_order(sensors)
    calibration_windows = [calibration.windows[index] for index in order]
    crop_outputs = [
        run_network(_iter_crop_batches(calibration_windows, sensors, spec.window, crop_index))[:2]
        for crop_index in range(_CROP_COUNT)
    ]
    calibration_logits, calibration_features = (
        torch.stack(outputs).mean(0) for outputs in zip(*crop_outputs, strict=True)
    )
    varied = VariedWindows(calibration, sensors)
    max_varied_count = _compute_max_varied_count(len(class_indices), len(calibration_windows))
    snippets = islice(varied.iter_snippets(), max(max_varied_count, 1))
    varied_logits = run_network(_iter_crop_batches(snippets, sensors, spec.window))[0][:max_varied_count]
    spec_changes = {
        "classes": class_names,
        "sensors": tuple(sensor for sensor in spec.sensors if sensor.name in sensors),
        "rare": (),
    }
    return Knowledge(
        Card(
            spec=structs.replace(spec, **spec_changes),
            calibration=calibration_fingerprint,
            recordings=combine_fingerprints(hash_recording(recording, sensors) for recording in recordings),
        ),
        counts[class_indices].float(),
        1 - averaging_matrix @ torch.special.entr(logits.softmax(1)).sum(1) / math.log(len(class_indices)),
        averaging_matrix @ (unit_features - prototypes[labels]).square().sum(1),
        class_relations.prototype,
        class_relations.sensitivity,
        calibration_logits.softmax(1),
        torch.cdist(calibration_features, prototypes).square().amin(1),
        varied_logits.softmax(1),
        varied.compute_check_values() if max_varied_count else torch.zeros(0),
    )


def _compute_max_varied_count(class_count: int, window_count: int) -> int:
    """Return how many varied windows' outputs fit in `_MAX_TENSOR_BYTES` together with the other tensors."""
    return max((_MAX_TENSOR_BYTES - 8 * class_count**2 - 2 * window_count * (class_count + 1)) // (2 * class_count), 0)


def _iter_crop_batches(
    windows: Iterable[Recording], sensors: Sequence[str], window: int, crop_index: int = 0
) -> Iterator[Samples]:
    """Yield batches with one crop of each of `windows`.

    A `crop_index` of 0 gives the center crop. Higher ones start later, and may wrap around to the start of the window.
    """
    shift = crop_index * window // (2 * _CROP_COUNT)
    remaining = iter(windows)
    while batch := list(islice(remaining, BATCH_SIZE)):
        yield np.stack(
            [crop(recording.stacked(sensors), (recording.length - window) // 2 + shift, window) for recording in batch]
        )
