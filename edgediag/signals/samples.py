"""Converts numeric arrays to float32 samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.spec.model import Samples


def to_samples(values: NDArray[Any]) -> Samples:
    """Return `values` as float32. Integers of 8 to 32 bits are scaled to ±1, as in a WAV file.

    int64, the dtype of an array built from a list, is not scaled.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # float32 overflow gives inf, which callers check for
        samples = values.astype(np.float32, copy=False)
    if values.dtype.kind in "iu" and values.itemsize <= 4:
        samples *= 2.0 ** (1 - 8 * values.itemsize)
        if values.dtype.kind == "u":
            samples -= 1
    return samples
