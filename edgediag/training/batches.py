"""Endless training batches: labelled windows for a teacher, and windows with the teacher's logits for a student."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgediag.augmentation.conditions import ConditionSampler
from edgediag.augmentation.sampler import Indices, WindowSampler, crop
from edgediag.evaluation.guards import find_healthy_class
from edgediag.importers.teacher import Preprocessor
from edgediag.signals.recording import Recording
from edgediag.spec.model import ModelSpec, Samples
from edgediag.training.losses import Minibatch
from edgediag.training.relations import Relations
from edgediag.training.transfer import transfer_tensors

BATCH_SIZE = 64
SENSOR_DROPOUT = 0.3  # the fraction of a teacher's windows that lack some of their sensors
_NOISE_REPLACEMENT_RATE = 0.15  # the fraction of a student's windows in which noise replaces one sensor


def iter_supervised_batches(
    recordings: Sequence[Recording],
    sampling_weights: NDArray[np.float64],
    labels: Tensor,
    preprocessor: Preprocessor,
    batch_size: int,
    rng: np.random.Generator,
    teacher_logits: Tensor | None = None,
    augment: bool = True,
) -> Iterator[Minibatch]:
    """Yield endless batches of `batch_size` preprocessed windows, augmented if `augment` is set.

    `sampling_weights`, `labels` and `teacher_logits` have one entry per recording. The recordings may lack some of the
    preprocessor's sensors.
    """
    spec = preprocessor.spec
    sensors = [name for name in spec.channels if name in recordings[0].signals]
    sensor_indices = [list(spec.channels).index(name) for name in sensors]
    if augment:
        draw = partial(
            ConditionSampler(recordings, sampling_weights, sensors, spec.window, find_healthy_class(spec.classes)).draw,
            batch_size,
        )
    else:
        draw = partial(WindowSampler(recordings, sampling_weights, sensors, wrap=False).draw, batch_size, spec.window)

    def draw_batch() -> Minibatch:
        windows = np.zeros((batch_size, spec.total_channels, spec.window), np.float32)
        windows[:, spec.get_channel_indices(sensors)], recording_indices = draw(rng)
        present = np.zeros((batch_size, len(spec.sensors)), bool)
        present[:, sensor_indices] = _draw_sensor_mask(batch_size, len(sensors), rng)
        inputs = preprocessor(torch.from_numpy(windows), torch.from_numpy(present))
        return Minibatch(
            inputs, labels[recording_indices], None if teacher_logits is None else teacher_logits[recording_indices]
        )

    while True:
        yield draw_batch()


def _draw_sensor_mask(batch_size: int, sensor_count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return a (batch_size, sensor_count) mask for modality dropout, with at least one sensor present in each row."""
    all_present_bits = 2**sensor_count - 1
    modes = np.where(
        rng.random(batch_size) < SENSOR_DROPOUT, rng.integers(1, max(all_present_bits, 2), batch_size), all_present_bits
    )
    present: NDArray[np.bool_] = (modes[:, None] >> np.arange(sensor_count) & 1).astype(bool)
    return present


@dataclass(frozen=True)
class DistillationSet:
    """Snippets slightly longer than a window, with the teacher's logits for the center crop of each.

    Their number does not grow with the data set, and so neither does the time to train on them.
    """

    spec: ModelSpec
    samples: Tensor  # contiguous (snippets, channels, length); a shorter snippet is padded at its end
    snippets: Sequence[Recording]  # views of `samples` as it is in host memory
    snippet_rows: Indices  # per snippet, its row in `samples`
    sampling_weights: NDArray[np.float64]  # per snippet, its relative probability of being drawn
    labels: Tensor  # `NO_LABEL` where only the teacher's logits are a target
    teacher_logits: Tensor | None = None  # with every sensor present
    teacher_relations: Relations | None = None

    def sample_windows(self, sensors: Sequence[str], count: int) -> Tensor:
        """Return `count` raw windows of `sensors`. The seed is fixed, so every call returns the same ones."""
        return torch.from_numpy(
            self._create_sampler(sensors).draw(count, self.spec.window, np.random.default_rng(0))[0]
        )

    def to(self, device: torch.device) -> "DistillationSet":
        """Return the set with its tensors on `device`. On the CPU, nothing is copied."""
        logits = self.teacher_logits
        relations = self.teacher_relations
        return replace(
            self,
            samples=self.samples.to(device),
            labels=self.labels.to(device),
            teacher_logits=None if logits is None else logits.to(device),
            teacher_relations=None if relations is None else relations.to(device),
        )

    def iter_batches(self, sensors: Sequence[str], rng: np.random.Generator) -> Iterator[Minibatch]:
        """Yield endless batches of raw windows of `sensors`, randomly cropped on the device that holds the set."""
        sampler = self._create_sampler(sensors)
        window = self.spec.window
        logits = self.teacher_logits
        snippet_offsets = self.snippet_rows * self.samples.stride(0)
        channel_offsets = np.array(self.spec.get_channel_indices(sensors)) * self.samples.stride(1)
        frames = self.samples.view(-1).unfold(0, window, 1)  # a view, whose row i is the window at offset i
        while True:
            snippet_indices = sampler.draw_recording_indices(BATCH_SIZE, rng)
            starts = sampler.draw_starts(snippet_indices, window, rng)
            offsets = ((snippet_offsets[snippet_indices] + starts)[:, None] + channel_offsets).ravel()
            arrays = snippet_indices, offsets, *self._draw_noise(sensors, snippet_indices, starts, rng)
            indices, frame_indices, noise_rows, noise = transfer_tensors(
                [torch.from_numpy(array) for array in arrays], self.samples.device
            )
            windows = frames.index_select(0, frame_indices).index_copy_(0, noise_rows, noise)
            yield Minibatch(
                [windows.view(BATCH_SIZE, -1, window)],
                self.labels.index_select(0, indices),
                None if logits is None else logits.index_select(0, indices),
            )

    def _create_sampler(self, sensors: Sequence[str]) -> WindowSampler:
        return WindowSampler(self.snippets, self.sampling_weights, sensors, wrap=False)

    def _draw_noise(
        self, sensors: Sequence[str], snippet_indices: Indices, starts: Indices, rng: np.random.Generator
    ) -> tuple[Indices, Samples]:
        """Draw noise to replace one of several sensors in some windows, so that the student learns to use each sensor.

        Returns the rows that it replaces in the batch as (windows × channels, window), and the noise of each row,
        which has that row's mean and standard deviation.
        """
        spans, window = self.spec.get_channel_slices(sensors), self.spec.window
        channel_count = sum(span.stop - span.start for span in spans.values())
        rows: list[int] = []
        noise = [np.empty((0, window), np.float32)]
        window_indices: list[int] = []
        if len(spans) > 1:
            window_indices = np.flatnonzero(rng.random(len(snippet_indices)) < _NOISE_REPLACEMENT_RATE).tolist()
        for index in window_indices:
            name, span = list(spans.items())[int(rng.integers(len(spans)))]
            signal = crop(self.snippets[snippet_indices[index]].signals[name], starts[index], window)
            normal = rng.standard_normal(signal.shape, np.float32)
            noise.append(signal.mean(1, keepdims=True) + signal.std(1, keepdims=True) * normal)
            rows += range(index * channel_count + span.start, index * channel_count + span.stop)
        return np.array(rows, np.int64), np.concatenate(noise)
