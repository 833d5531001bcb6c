"""One inference as one CUDA graph: copy in from pinned memory, run, copy out."""

import ctypes
import warnings
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from edgediag.backends.gpu import Gpu, GpuResources, make_cuda_error
from edgediag.spec.errors import DeviceError
from edgediag.spec.model import Samples

_ALIGNMENT = 64  # tensor addresses are multiples of this many floats, as TensorRT requires

# Enqueues the model's work on the stream with the given handle, and returns whether that succeeded.
Enqueue = Callable[[int], bool]
CreateEnqueue = Callable[[dict[str, int]], Enqueue]  # takes each tensor's device address


def compute_tensor_offsets(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Return each tensor's offset in a runner's memory, and that memory's size. All are counted in floats."""
    *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes.values()), initial=0)
    return dict(zip(sizes, starts, strict=True)), end


class GraphRunner:
    """Runs a model on one CUDA stream. One thread uses it at a time.

    Args:
        gpu: The device.
        sizes: The number of floats in each tensor, with the inputs first.
        create_enqueue: Creates the model's work for the tensors' device addresses.
        mapped: Let the device access the pinned memory without copies. That suits work that reads its input once.
        input_count: How many of `sizes` are inputs.

    Attributes:
        host: Each tensor as a flat array in pinned memory, valid for the lifetime of the runner.
    """

    def __init__(
        self,
        gpu: Gpu,
        sizes: Mapping[str, int],
        create_enqueue: CreateEnqueue,
        mapped: bool = False,
        input_count: int = 1,
    ) -> None:
        self._gpu, self._mapped = gpu, mapped
        self._create_resource = create = GpuResources(gpu).create
        # Host and device have the same layout, so one copy takes all inputs, and one brings back all outputs.
        offsets, length = compute_tensor_offsets(sizes)
        total_bytes, input_bytes = 4 * length, 4 * sorted(offsets.values())[input_count]
        flags = gpu.api.cudaHostAllocMapped if mapped else gpu.api.cudaHostAllocDefault
        host = int(create("cudaFreeHost", "cudaHostAlloc", total_bytes, flags))
        device = int(
            gpu.call("cudaHostGetDevicePointer", host, 0) if mapped else create("cudaFree", "cudaMalloc", total_bytes)
        )
        # The default stream cannot be captured, and would block other streams.
        self._stream = create("cudaStreamDestroy", "cudaStreamCreateWithFlags", gpu.api.cudaStreamNonBlocking)
        self._events = [create("cudaEventDestroy", "cudaEventCreate") for _ in range(2)]
        self._launch_graph, self._synchronize = gpu.api.cudaGraphLaunch, gpu.api.cudaStreamSynchronize

        floats = np.ctypeslib.as_array((ctypes.c_float * length).from_address(host))
        floats[:] = 0
        self.host: dict[str, Samples] = {name: floats[offset:][: sizes[name]] for name, offset in offsets.items()}
        to_device, to_host = (
            gpu.api.cudaMemcpyKind.cudaMemcpyHostToDevice,
            gpu.api.cudaMemcpyKind.cudaMemcpyDeviceToHost,
        )
        self._copy_in = device, host, input_bytes, to_device, self._stream
        self._copy_out = host + input_bytes, device + input_bytes, total_bytes - input_bytes, to_host, self._stream
        self._enqueue = create_enqueue({name: device + 4 * offset for name, offset in offsets.items()})

        self.graph: Any = None
        self.run()  # a first run may allocate, which a capture forbids
        try:
            self.graph = self._capture()
        except DeviceError as error:
            gpu.api.cudaGetLastError()  # clears it
            warnings.warn(f"This engine runs without a CUDA graph, which is slower. {error}", stacklevel=2)

    def run(self) -> None:
        """Run the model on `host` and wait for the outputs. It bypasses `Gpu.call`, which would add latency."""
        if self.graph is None:
            self._launch()
        elif status := self._launch_graph(self.graph, self._stream)[0]:
            raise make_cuda_error("cudaGraphLaunch", status)
        if status := self._synchronize(self._stream)[0]:
            raise make_cuda_error("cudaStreamSynchronize", status)

    def measure_gpu_milliseconds(self) -> float:
        """Run once, and return the duration of the whole graph in milliseconds, measured with CUDA events."""
        start, end = self._events
        self._gpu.call("cudaEventRecord", start, self._stream)
        self._launch()
        self._gpu.call("cudaEventRecord", end, self._stream)
        self._gpu.call("cudaStreamSynchronize", self._stream)
        return float(self._gpu.call("cudaEventElapsedTime", start, end))

    def _launch(self) -> None:
        if self.graph is not None:
            self._gpu.call("cudaGraphLaunch", self.graph, self._stream)
            return
        if not self._mapped:
            self._gpu.call("cudaMemcpyAsync", *self._copy_in)
        if not self._enqueue(int(self._stream)):
            raise DeviceError("The engine could not be started. Check the GPU's free memory.")
        if not self._mapped:
            self._gpu.call("cudaMemcpyAsync", *self._copy_out)

    def _capture(self) -> Any:
        capture_mode = self._gpu.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._gpu.call("cudaStreamBeginCapture", self._stream, capture_mode)
        try:
            self._launch()
        finally:
            graph = self._create_resource("cudaGraphDestroy", "cudaStreamEndCapture", self._stream)
        return self._create_resource("cudaGraphExecDestroy", "cudaGraphInstantiate", graph, 0)
