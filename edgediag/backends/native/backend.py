"""A bundle's ONNX file as a shared library, which also checks the sensors and scores the novelty."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from edgediag.backends.base import Backend, ModelLoader
from edgediag.backends.native.context import bind_function, copy_aligned
from edgediag.backends.native.library import open_library
from edgediag.backends.records import get_record_width
from edgediag.backends.window_runner import AuxiliaryValues, PredictConfig, PredictRoute, RunnerConfig, WindowRunner
from edgediag.spec.model import LOGITS, SAMPLES, Samples
from edgediag.storage.novelty import NoveltyModel

_BATCHED_HOP = -1  # the hop that marks the samples as (windows, channels, length)


class NativeBackend(Backend):
    def __init__(self, model: bytes) -> None:
        self.compiled, self.library = open_library(model)
        self.shapes, self.auxiliary_inputs = self.compiled.shapes, tuple(self.compiled.auxiliary_offsets)
        self.weights = copy_aligned(np.frombuffer(self.compiled.weights, np.float32))
        self._columns = self.record_columns

    @classmethod
    def create_loader(cls, threads: int) -> ModelLoader:
        return cls  # a compiler is needed only for a model that is not in the cache

    def compute_logits(self, windows: Samples, auxiliary: AuxiliaryValues | None = None) -> Samples:
        records = self._unchecked_runner.run([windows], _BATCHED_HOP, len(windows), self.fill_auxiliary(auxiliary))
        return records[:, self._columns[LOGITS]]

    def bind(self, tensors: Mapping[str, Samples]) -> Callable[[], object]:
        samples = tensors[SAMPLES].reshape(self.shapes[SAMPLES])
        auxiliary = {name: tensors[name].reshape(-1) for name in self.auxiliary_inputs}
        outputs = [(array.reshape(-1), self._columns[name]) for name, array in tensors.items() if name in self._columns]

        def run() -> None:
            (record,) = self._unchecked_runner.run([samples], _BATCHED_HOP, 1, auxiliary)
            for array, columns in outputs:
                array[:] = record[columns]

        return run

    def create_runner(self, config: RunnerConfig) -> "NativeRunner":
        return NativeRunner(self, config)

    @cached_property
    def _unchecked_runner(self) -> "NativeRunner":
        channels = self.shapes[SAMPLES][1]
        return self.create_runner(RunnerConfig({}, np.ones(channels, np.float32), np.zeros((channels, 2), np.float32)))


class NativeRunner(WindowRunner):
    """Calls the library's entry points. `run` releases the GIL."""

    PREDICT_FRAME_COUNT = 0

    def __init__(self, backend: NativeBackend, config: RunnerConfig) -> None:
        self._library, self._compiled, self._sensors = backend.library, backend.compiled, config.sensors
        self._record_width, self._idle_scratch = get_record_width(backend.record_columns), list[Samples]()
        self._context_values: dict[str, Any] = {
            "weights": backend.weights,
            "scale_factors": copy_aligned(config.scale_factors),
            "inverse_level_bounds": copy_aligned(config.inverse_level_bounds),
        }
        if config.novelty:
            class_offsets = np.searchsorted(config.novelty.classes, np.arange(backend.shapes[LOGITS][1] + 1))
            gaussians = pack_gaussians(config.novelty, backend.compiled.lanes)
            self._context_values |= {
                "class_offsets": copy_aligned(class_offsets, np.int32),
                "gaussians": copy_aligned(gaussians),
            }
        if config.healthy_limits:
            self._context_values |= {
                "healthy_index": config.healthy_limits.class_index,
                "healthy_bounds": copy_aligned(config.healthy_limits.compute_inverse_bounds()),
            }
        self._run_windows = bind_function(self._library, "run", self._context_values)

    def run(self, signals: Sequence[Samples], hop: int, count: int, auxiliary: AuxiliaryValues) -> Samples:
        records, hop = np.empty((count, self._record_width), np.float32), hop if count > 1 else min(hop, 1)
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = self._allocate_scratch()
        if auxiliary:
            self._write_auxiliary(scratch, auxiliary)
        succeeded = self._run_windows(records, scratch, hop, *signals) or self._run_windows(
            records, scratch, hop, *(np.asarray(signal).astype(np.float32) for signal in signals)
        )
        self._idle_scratch.append(scratch)
        if not succeeded:
            raise ValueError(
                f"signals have the shapes {[signal.shape for signal in signals]}, "
                f"expected {count} windows of shape {self._compiled.shapes[SAMPLES][1:]}."
            )
        return records

    @classmethod
    def create_predict(cls, routes: Sequence[PredictRoute], config: PredictConfig) -> Callable[..., Any]:
        """Return a C function for the first mode. Each mode's function passes other sensors on to the next mode's."""
        if not getattr(sys, "_is_gil_enabled", lambda: True)():  # only the GIL protects the scratch memory
            return config.fallback
        predict = None
        for route in reversed(routes):
            predict = route.runner._bind_predict(route, config, predict)
        return predict or config.fallback

    def _bind_predict(self, route: PredictRoute, config: PredictConfig, next_predict: Any) -> Any:
        scratch = self._allocate_scratch()
        self._write_auxiliary(scratch, route.auxiliary)
        values: dict[str, Any] = {
            **self._context_values,
            "sensor_count": len(self._sensors),
            "sensor_names": np.array([sys.intern(name) for name in self._sensors], object),
            "channel_offsets": copy_aligned([0, *(span.stop for span in self._sensors.values())], np.int32),
            "classes": np.array(config.classes, object),
            "novelty_limit": copy_aligned(config.novelty_limit),
            "scratch": scratch,
            "result_type": config.result_type,
            "diagnosed": config.diagnosed_status,
            "unfamiliar": config.unfamiliar_status,
            "fallback": config.fallback,
            "mode": route.mode,
            "layout": route.layout,
            "explain": route.explain,
        }
        if next_predict:
            values |= {"next_context": next_predict.__self__, "next_predict": next_predict.__self__.predict_address}
        predict: Any = bind_function(self._library, "predict", values)
        predict.__self__.predict_address = ctypes.c_void_p.in_dll(self._library, "predict_address").value
        return predict

    def _allocate_scratch(self) -> Samples:
        return copy_aligned(np.zeros(self._compiled.scratch_floats, np.float32))

    def _write_auxiliary(self, scratch: Samples, auxiliary: AuxiliaryValues) -> None:
        for name, offset in self._compiled.auxiliary_offsets.items():
            scratch[offset : offset + self._compiled.shapes[name][1]] = auxiliary[name]


def pack_gaussians(model: NoveltyModel, lanes: int) -> Samples:
    """Return one row per component of `model`, in the layout of `compiler.c.diagnosis.SQUARED_NOVELTY`."""
    component_count, feature_count = model.means.shape
    padded_count = feature_count + -feature_count % lanes
    means = np.zeros((component_count, padded_count), np.float32)
    whiteners = np.zeros((component_count, padded_count, padded_count), np.float32)
    means[:, :feature_count], whiteners[:, :feature_count, :feature_count] = model.means, model.scaled_whiteners
    bands = (whiteners[:, end - lanes : end, :end].transpose(0, 2, 1) for end in range(lanes, padded_count + 1, lanes))
    return np.hstack([means, *(band.reshape(component_count, -1) for band in bands)])
