"""The reference definition of clipping. `compiler/c/diagnosis.py` renders it in C."""

import numpy as np

from edgediag.spec.model import Samples


def is_clipped(samples: Samples) -> bool:
    """Return whether any channel of the (channels, length) `samples` saturates at its own maximum or minimum."""
    min_count = max(8, samples.shape[1] // 200)
    for channel in samples:
        for rail in (channel[channel.argmax()], channel[channel.argmin()]):
            is_on_rail = channel == rail
            rail_count = np.count_nonzero(is_on_rail)
            if min_count <= rail_count < len(channel):
                # A steady tone or a coarse converter repeats its peak too, but the next value about as often.
                distances = np.abs(channel[~is_on_rail] - rail)
                if rail_count > 3 * np.count_nonzero(distances == distances.min()):
                    return True
    return False
