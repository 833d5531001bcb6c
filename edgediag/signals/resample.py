"""Resolves the common sample rate of several signals, and resamples them with a band-limited filter."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import soxr

from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import Samples

RATE_TOLERANCE = 1e-3  # below the speed drift of any motor, above the error of a rounded time column
MAX_RESAMPLING_RATIO = 100


def is_same_rate(first: float, second: float) -> bool:
    """Return whether two rates are equal within `RATE_TOLERANCE`."""
    return math.isclose(first, second, rel_tol=RATE_TOLERANCE)


def check_rate(rate: float, origin: str) -> float:
    """Return `rate`, or raise InputError naming `origin` if it is not positive and finite."""
    if not 0 < rate < math.inf:
        raise InputError(f"{origin} gives a sample rate of {rate:g}. It must be a positive number of hertz.")
    return rate


def resolve_rate(
    sources: Mapping[float | None, str], sample_rate: float | None, model_rate: float | None
) -> float | None:
    """Return the rate at which to use a set of signals, or None if no rate is known.

    `sources` maps each recorded rate (None if unrecorded) to the name of a signal that has it. `sample_rate` is the
    rate that the user states, and `model_rate` the rate to resample to. Raise InputError if the rates conflict.
    """
    known_rates = dict(sorted((rate, source) for rate, source in sources.items() if rate is not None))
    is_mixed = bool(known_rates) and not is_same_rate(min(known_rates), max(known_rates))
    rate_listing = ", ".join(f"{rate:g} Hz ({source})" for rate, source in list(known_rates.items())[:8])
    option = format_setting("sample_rate")
    if sample_rate is not None:
        check_rate(sample_rate, option)
        if known_rates and None not in sources and not is_mixed and not is_same_rate(min(known_rates), sample_rate):
            raise InputError(
                f"{option} says {sample_rate:g} Hz, but the recorded rate is {rate_listing}. "
                "Leave it out: it is for files that do not record their rate."
            )
        return model_rate or sample_rate
    if not known_rates:
        return None
    if None in sources:
        raise InputError(
            f"{sources[None]} does not record its sample rate, while others do: {rate_listing}. "
            f"State it with {option}, or per file in a table with a rate column."
        )
    if is_mixed and model_rate is None:
        raise InputError(
            f"The recordings have mixed sample rates: {rate_listing}. "
            f"Give the rate that the model works at with {option}, and all are resampled to it."
        )
    return model_rate or min(known_rates)


def resample(samples: Samples, from_rate: float, to_rate: float) -> Samples:
    """Return `samples` (channels, length) resampled from `from_rate` to `to_rate`, with the same duration."""
    return np.concatenate(list(resample_blocks([samples], from_rate, to_rate)), axis=1)


def resample_blocks(blocks: Iterable[Samples], from_rate: float, to_rate: float) -> Iterator[Samples]:
    """Resample consecutive (channels, n) `blocks` as one signal. A NaN propagates only to nearby samples."""
    if from_rate == to_rate:
        yield from blocks
        return
    if not 1 / MAX_RESAMPLING_RATIO <= from_rate / to_rate <= MAX_RESAMPLING_RATIO:
        raise InputError(
            f"{from_rate:g} Hz is too far from {to_rate:g} Hz to resample (the limit is {MAX_RESAMPLING_RATIO} times). "
            "Check that both rates are in hertz."
        )
    stream = None
    for block in blocks:
        block = np.where(np.isfinite(block), block, np.float32("nan"))  # so that no arithmetic below warns
        if stream is None:
            stream = soxr.ResampleStream(from_rate, to_rate, len(block), dtype="float32")
            # The filter pads with zeros, so a DC offset would ring at both ends.
            offset = np.median(block, axis=1) if block.size else np.zeros(len(block))
            offset = np.where(np.isfinite(offset), offset, 0).astype(np.float32)
        yield (stream.resample_chunk(np.ascontiguousarray(block.T - offset, np.float32)) + offset).T
    if stream is not None:
        yield (stream.resample_chunk(np.empty((0, len(offset)), np.float32), last=True) + offset).T
