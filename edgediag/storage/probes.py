"""The synthetic windows whose logits a bundle stores, so that a device can check its own arithmetic.

They are part of the bundle format: a change here makes every existing bundle fail its check.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgediag.spec.model import Samples
from edgediag.spec.sensors import CalibratedSensor

PROBE_COUNT = 4
PROBE_FREQUENCIES = 0.31 / 3.0 ** np.arange(PROBE_COUNT)  # the frequency of each probe's tone, in cycles per sample


def make_probe_windows(sensors: Sequence[CalibratedSensor], window: int) -> Samples:
    """Return (probes, channels, window) samples: a tone in noise, at the middle of each channel's calibrated levels."""
    levels = np.array([(low + high) / 2 for sensor in sensors for low, high in sensor.levels])
    shape = (PROBE_COUNT, len(levels), window)
    noise = _generate_uniform(np.arange(np.prod(shape))).reshape(shape)
    signal = 2 * noise + np.sin(2 * np.pi * PROBE_FREQUENCIES[:, None, None] * np.arange(window))
    probes: Samples = (signal / signal.std(axis=2, keepdims=True) * levels[:, None]).astype(np.float32)
    return probes


def _generate_uniform(counter: NDArray[np.int_]) -> NDArray[np.float64]:
    """Return SplitMix64 values in [-0.5, 0.5). They do not depend on the version of NumPy, and need no slow import."""
    state = (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(40)).astype(np.float64) / 2**24 - 0.5
