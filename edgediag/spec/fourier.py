"""The constant matrices that express Fourier transforms as real matrix products, which every inference engine runs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]


class Phasors(NamedTuple):
    """The real and imaginary parts of a matrix of roots of unity."""

    cos: Float32Array
    sin: Float32Array


class FftTables(NamedTuple):
    """One Cooley-Tukey split of an FFT whose input is reshaped to (row_count, column_count)."""

    first_stage: Phasors  # (row_count, row_count), for the transform along each column
    twiddles: Phasors  # (column_count, row_count)
    second_stage: Phasors  # (ceil(column_count / 2), column_count), for the first half of the frequencies


def compute_phasors(row_count: int, column_count: int, period: int) -> Phasors:
    """Return exp(−2πi · row · column / `period`)."""
    angles = np.outer(np.arange(row_count), np.arange(column_count)) * (-2 * math.pi / period)
    return Phasors(np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32))


def factorize_length(length: int) -> tuple[int, int]:
    """Return the two factors of `length` that are closest to each other, the smaller first."""
    row_count = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    return row_count, length // row_count


def compute_fft_tables(row_count: int, column_count: int, divisor: int = 1) -> FftTables:
    """Return the tables of an FFT of `row_count * column_count` samples whose result is divided by `divisor`."""
    cos, sin = compute_phasors(row_count, row_count, row_count)
    return FftTables(
        Phasors(cos / np.float32(divisor), sin / np.float32(divisor)),
        compute_phasors(column_count, row_count, row_count * column_count),
        compute_phasors((column_count + 1) // 2, column_count, column_count),
    )


def compute_stft_kernels(taper: Float32Array) -> Float32Array:
    """Return (2 * bins, frame length) convolution kernels: the real parts of a tapered DFT, then the imaginary parts.

    The first kernel equals `taper`.
    """
    frame_length = len(taper)
    return np.asarray(np.vstack(compute_phasors(frame_length // 2 + 1, frame_length, frame_length)) * taper)
