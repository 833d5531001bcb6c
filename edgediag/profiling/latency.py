"""Interleaved timing, which keeps latencies comparable on a machine whose speed drifts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter_ns
from typing import TypeVar

import numpy as np
from msgspec import Struct

from edgediag.backends.base import Backend
from edgediag.backends.registry import NATIVE, ONNXRUNTIME
from edgediag.spec.errors import InputError
from edgediag.spec.model import SAMPLES, Samples

Name = TypeVar("Name", bound=Hashable)

SIGNIFICANT_LATENCY_RATIO = 0.85  # a latency ratio below this is a speedup that exceeds timing noise


class Latency(Struct, frozen=True):
    """The mean and percentiles of a call's duration, in milliseconds."""

    mean: float
    p50: float
    p95: float
    p99: float

    @classmethod
    def from_times(cls, milliseconds: Sequence[float]) -> "Latency":
        return cls(float(np.mean(milliseconds)), *np.percentile(milliseconds, [50, 95, 99]).tolist())


def time_interleaved(
    calls: Mapping[Name, Callable[[], object]], warmup: int = 100, runs: int = 1000, runs_per_batch: int = 50
) -> dict[Name, Latency]:
    """Return the latency of each of `calls`, over `runs` timed runs after `warmup` untimed ones.

    The calls alternate in batches of `runs_per_batch`. A batch of several runs starts with an untimed call, so that no
    model is charged for the cache misses that another caused.
    """
    for call in calls.values():
        for _ in range(warmup):
            call()
    nanoseconds: dict[Name, list[int]] = {name: [] for name in calls}
    for completed_runs in range(0, runs, runs_per_batch):
        for name, call in calls.items():
            if runs_per_batch > 1:
                call()
            for _ in range(min(runs_per_batch, runs - completed_runs)):
                start = perf_counter_ns()
                call()
                elapsed = perf_counter_ns() - start
                nanoseconds[name].append(elapsed)
    return {name: Latency.from_times([time / 1e6 for time in times]) for name, times in nanoseconds.items()}


def bind_model_call(backend: Backend, samples: Samples) -> Callable[[], object]:
    """Return a function that runs the model of `backend` once on `samples`, of shape (channels, window)."""
    tensors = backend.allocate_tensors()
    tensors[SAMPLES][...] = samples
    return backend.bind(tensors)


def measure_cpu_latency_ms(model: bytes, samples: Samples) -> float:
    """Return the median latency of the FP32 ONNX `model` on `samples`, with the backend that `cpu` selects."""
    try:
        backend = NATIVE.create_loader(1)(model)
    except InputError:
        backend = ONNXRUNTIME.create_loader(1)(model)
    return time_interleaved({"model": bind_model_call(backend, samples)}, warmup=20, runs=200)["model"].p50
