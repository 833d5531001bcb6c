"""Draws random windows from recordings, for all training and augmentation."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgediag.augmentation.variations import NO_VARIATIONS, Variations, apply_variations, stretch_samples
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.model import Samples

Indices = NDArray[np.intp]
_WINDOWS_PER_SPEED = 32


class WindowSampler:
    """Draws windows from `recordings`, each with a probability proportional to its entry in `sampling_weights`.

    Windows hold the channels of `sensors`, by default of all sensors. With `wrap`, a window may wrap around the end of
    a recording shorter than two windows, which gives more distinct windows. Without it, a window wraps only if the
    recording is shorter than the window.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        sampling_weights: ArrayLike,
        sensors: Sequence[str] | None = None,
        wrap: bool = True,
    ) -> None:
        names = sensors or list(recordings[0].signals)
        self._signals = [[recording.signals[name] for name in names] for recording in recordings]
        self._lengths = np.array([recording.length for recording in recordings])
        self._channel_count = sum(map(len, self._signals[0]))
        self._cumulative_weights = np.cumsum(sampling_weights) / np.asarray(sampling_weights).sum()
        self._wrap = wrap

    def draw(
        self,
        count: int,
        length: int,
        rng: np.random.Generator,
        variations: Variations = NO_VARIATIONS,
        out: Samples | None = None,
    ) -> tuple[Samples, Indices]:
        """Return windows (count, channels, length), written to `out` if given, and their recording indices."""
        recording_indices = self.draw_recording_indices(count, rng)
        if variations == NO_VARIATIONS:
            return self.draw_crops(recording_indices, length, rng, out), recording_indices
        windows = np.empty((count, self._channel_count, length), np.float32) if out is None else out
        for start in range(0, count, _WINDOWS_PER_SPEED):
            batch = slice(start, start + _WINDOWS_PER_SPEED)
            windows[batch] = self.draw_varied_crops(recording_indices[batch], length, rng, variations)
        return windows, recording_indices

    def draw_varied_crops(
        self, recording_indices: Indices, length: int, rng: np.random.Generator, variations: Variations
    ) -> Samples:
        """Return one window per entry of `recording_indices`, with `variations` applied. All share one random speed."""
        span = round(length * (1 + variations.speed * rng.uniform(-1, 1)))
        return apply_variations(stretch_samples(self.draw_crops(recording_indices, span, rng), length), variations, rng)

    def draw_recording_indices(self, count: int, rng: np.random.Generator) -> Indices:
        """Return `count` random recording indices.

        The draw is stratified, so a class whose recordings are adjacent is represented in proportion even in a small
        batch.
        """
        points = (rng.permutation(count) + rng.random(count)) / count
        return np.searchsorted(self._cumulative_weights[:-1], points, side="right")

    def draw_starts(self, recording_indices: Indices, length: int, rng: np.random.Generator) -> Indices:
        """Return the start index of a random window of `length` samples for each entry of `recording_indices`."""
        lengths = self._lengths[recording_indices]
        wraps = lengths < (2 * length if self._wrap else length)
        return rng.integers(np.where(wraps, lengths, lengths - length + 1))

    def draw_crops(
        self, recording_indices: Indices, length: int, rng: np.random.Generator, out: Samples | None = None
    ) -> Samples:
        """Return one unmodified window at a random position for each entry of `recording_indices`."""
        starts = self.draw_starts(recording_indices, length, rng)
        windows = np.empty((len(recording_indices), self._channel_count, length), np.float32) if out is None else out
        for window, index, start in zip(windows, recording_indices.tolist(), starts.tolist(), strict=True):
            np.concatenate([crop(signal, start, length) for signal in self._signals[index]], out=window)
        return windows


def crop(signal: Samples, start: int, length: int) -> Samples:
    """Return `length` samples of `signal` (channels, n) from index `start`, wrapping around at the end."""
    if start + length <= signal.shape[1]:
        return signal[:, start : start + length]
    return signal.take(np.arange(start, start + length), 1, mode="wrap")


def sample_balanced_windows(
    dataset: Dataset,
    count: int,
    length: int,
    rng: np.random.Generator,
    variations: Variations = NO_VARIATIONS,
    wrap: bool = False,
    out: Samples | None = None,
) -> tuple[Samples, Indices]:
    """Return `count` windows, divided equally among the classes that have recordings, and their class indices."""
    class_indices = {name: index for index, name in enumerate(dataset.classes)}
    recordings = sorted(dataset.recordings, key=lambda recording: class_indices[str(recording.label)])
    class_lengths: Counter[str | None] = Counter()
    for recording in recordings:
        class_lengths[recording.label] += recording.length
    sampling_weights = [recording.length / class_lengths[recording.label] for recording in recordings]
    windows, recording_indices = WindowSampler(recordings, sampling_weights, wrap=wrap).draw(
        count, length, rng, variations, out
    )
    return windows, np.array([class_indices[str(recording.label)] for recording in recordings])[recording_indices]
