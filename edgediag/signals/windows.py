"""Cuts samples into windows."""

import numpy as np

from edgediag.spec.errors import InputError
from edgediag.spec.model import Samples


def make_sliding_windows(samples: Samples, window: int, hop: int) -> Samples:
    """Return a read-only view (n, channels, window) of `samples` (channels, length), with one window every `hop`.

    n is 0 if `samples` is shorter than `window`.
    """
    if window < 1 or hop < 1:
        raise InputError(f"window and hop must each be at least 1 sample, got window={window} and hop={hop}.")
    if samples.shape[1] < window:
        return np.empty((0, len(samples), window), samples.dtype)
    return np.lib.stride_tricks.sliding_window_view(samples, window, axis=1)[:, ::hop].transpose(1, 0, 2)
