"""The base class of the GPU backends, which implements `Backend` with CUDA graphs."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
from msgspec import Struct

from edgediag.backends.base import Backend
from edgediag.backends.gpu import Gpu, GpuInfo
from edgediag.backends.graph_runner import Enqueue, GraphRunner
from edgediag.backends.window_runner import AuxiliaryValues
from edgediag.spec.model import LOGITS, SAMPLES, Samples


class EngineInfo(Struct, frozen=True):
    description: str  # a summary of the fields that the backend's subclass adds
    gpu: GpuInfo
    cuda_graph: bool
    file_bytes: int
    context_bytes: int  # scratch memory on the GPU, without the weights, the buffers and CUDA's own


class GpuBackend(Backend):
    """A subclass implements `create_loader` and the two abstract methods here. `mapped` is as for `GraphRunner`."""

    def __init__(
        self, gpu: Gpu, shapes: dict[str, tuple[int, ...]], auxiliary_inputs: tuple[str, ...], mapped: bool = False
    ) -> None:
        self._gpu, self._mapped, self._lock = gpu, mapped, threading.Lock()
        self.shapes, self.auxiliary_inputs = shapes, auxiliary_inputs
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}

    @abstractmethod
    def get_engine_info(self) -> EngineInfo:
        """Return the description of the engine and the GPU that `edgediag profile` reports."""

    @abstractmethod
    def _create_enqueue(self, addresses: dict[str, int]) -> Enqueue:
        """Set up one inference, with its own scratch memory.

        Args:
            addresses: The device address of each tensor in `shapes`.

        Returns:
            A function that enqueues the inference on a stream. CUDA must be able to capture it in a graph.
        """

    @cached_property
    def graph_runner(self) -> GraphRunner:
        """The graph runner for batches of windows. Each function from `bind` has its own."""
        return self._create_graph_runner()

    def compute_logits(self, windows: Samples, auxiliary: AuxiliaryValues | None = None) -> Samples:
        logits = np.empty((len(windows), self._sizes[LOGITS]), np.float32)
        with self._lock:
            for name, values in self.fill_auxiliary(auxiliary).items():
                self.graph_runner.host[name][:] = values
            for window, row in zip(windows, logits, strict=True):
                self.graph_runner.host[SAMPLES][:] = window.ravel()
                self.graph_runner.run()
                row[:] = self.graph_runner.host[LOGITS]
        return logits

    def bind(self, tensors: Mapping[str, Samples]) -> Callable[[], object]:
        runner = self._create_graph_runner()
        # A memoryview's copy has less overhead than NumPy's.
        views = {name: (array.data.cast("B"), runner.host[name].data.cast("B")) for name, array in tensors.items()}
        samples, pinned_samples = views.pop(SAMPLES)
        auxiliary = tuple(views.pop(name) for name in self.auxiliary_inputs)
        outputs, run_graph = tuple(views.values()), runner.run

        def run() -> None:
            pinned_samples[:] = samples
            run_graph()
            for output, pinned_output in outputs:
                output[:] = pinned_output

        def run_with_auxiliary() -> None:
            for values, pinned_values in auxiliary:
                pinned_values[:] = values
            run()

        return run_with_auxiliary if auxiliary else run

    def _create_graph_runner(self) -> GraphRunner:
        return GraphRunner(self._gpu, self._sizes, self._create_enqueue, self._mapped, 1 + len(self.auxiliary_inputs))
