"""Variations of the calibration windows. Each party draws the same ones from a fixed seed, so none is transmitted."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edgediag.augmentation.sampler import Indices, WindowSampler
from edgediag.augmentation.variations import Variations
from edgediag.federation.calibration import Calibration
from edgediag.signals.recording import Recording
from edgediag.spec.model import Samples

# Knowledge format 2 is defined by these values.
_VARIATIONS = Variations(speed=0.06, filter_db=6, gain_db=3, snr_db=(0, 20), noise_color_db=9, mixing=1.0)
_MAX_WINDOWS, _MAX_SAMPLES = 4096, 21_000_000
_CROP_MARGIN_DIVISOR = 4  # a snippet is longer than a window by window / this, to allow random crops
BATCH_SIZE = 32


class VariedWindows:
    """The variations that every party with `sensors` draws. `sources` are their indices in `calibration.windows`."""

    def __init__(self, calibration: Calibration, sensors: Sequence[str]) -> None:
        self._channels = {name: calibration.dataset.channels[name] for name in sorted(sensors)}
        self._length = calibration.window + calibration.window // _CROP_MARGIN_DIVISOR
        order = calibration.compute_fingerprint_and_order(sensors)[1]
        self._sampler = WindowSampler(
            [calibration.windows[index] for index in order], np.ones(len(order)), sorted(sensors)
        )
        samples_per_snippet = sum(self._channels.values()) * self._length
        count = max(min(_MAX_WINDOWS, _MAX_SAMPLES // samples_per_snippet) // BATCH_SIZE, 1) * BATCH_SIZE
        self._sampler_indices = self._sampler.draw_recording_indices(count, np.random.default_rng(0))
        self.sources: Indices = np.take(order, self._sampler_indices)

    def iter_snippets(self) -> Iterator[Recording]:
        """Yield the varied snippets. They are generated lazily, since a site may have little memory."""
        edges = np.cumsum(list(self._channels.values()))[:-1]
        for batch in self._iter_batches():
            for signals in zip(*np.split(batch, edges, 1), strict=True):
                yield Recording(dict(zip(self._channels, signals, strict=True)), None, "varied window")

    def _iter_batches(self) -> Iterator[Samples]:
        rng = np.random.default_rng(1)
        for indices in self._sampler_indices.reshape(-1, BATCH_SIZE):
            yield self._sampler.draw_varied_crops(indices, self._length, rng, _VARIATIONS)

    def compute_check_values(self) -> Tensor:
        """Return the lag-1 autocorrelation of the first batch's snippets, to verify that parties drew the same ones."""
        first_batch = torch.from_numpy(next(self._iter_batches())).double()
        first_batch = (first_batch - first_batch.mean(2, keepdim=True)).flatten(1)
        return ((first_batch[:, 1:] * first_batch[:, :-1]).sum(1) / first_batch.square().sum(1)).nan_to_num().float()
