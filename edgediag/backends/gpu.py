"""The first GPU that CUDA sees, through cuda-bindings."""

import importlib
import weakref
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from msgspec import Struct

from edgediag.spec.errors import DeviceError, InputError


class GpuInfo(Struct, frozen=True):
    name: str
    compute_capability: str
    uuid: str
    cuda_driver: str


class Gpu:
    """Calls CUDA's APIs. Construction raises ImportError without cuda-bindings, and InputError without a GPU."""

    def __init__(self) -> None:
        self.api: Any = importlib.import_module("cuda.bindings.runtime")
        try:
            self.call("cudaGetDeviceCount")
        except DeviceError as error:
            raise InputError(str(error)) from error
        except RuntimeError as error:  # some releases raise where no driver is installed
            raise InputError(f"CUDA does not start: {error}. Install NVIDIA's driver.") from error

    @cached_property
    def driver(self) -> Any:
        """CUDA's driver API. It works in a thread only after a runtime allocation has created a context there."""
        return importlib.import_module("cuda.bindings.driver")

    def get_function(self, name: str) -> Any:
        return getattr(self.api if name.startswith("cuda") else self.driver, name)

    def call(self, function_name: str, *arguments: object) -> Any:
        """Call a CUDA runtime or driver function, and return its result if any. Raise DeviceError if it fails."""
        status, *results = self.get_function(function_name)(*arguments)
        if int(status):
            raise make_cuda_error(function_name, status)
        return results[0] if results else None

    def get_info(self) -> GpuInfo:
        device, driver = self.call("cudaGetDeviceProperties", 0), self.call("cudaDriverGetVersion")
        return GpuInfo(
            name=device.name.rstrip(b"\0").decode(errors="replace"),
            compute_capability=f"{device.major}.{device.minor}",
            uuid=bytes(device.uuid.bytes).hex(),
            cuda_driver=f"{driver // 1000}.{driver % 1000 // 10}",
        )


class GpuResources:
    """Owns CUDA handles, and releases them when it is garbage-collected."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._exit_stack = gpu, ExitStack()
        weakref.finalize(self, self._exit_stack.close).atexit = False  # at exit, CUDA may already be unloaded

    def create(self, destructor: str, constructor: str, *arguments: object) -> Any:
        """Call the CUDA function `constructor`, and return a handle that is later passed to `destructor`."""
        handle = self._gpu.call(constructor, *arguments)
        self._exit_stack.callback(self._gpu.get_function(destructor), handle)
        return handle


def make_cuda_error(function_name: str, status: Any) -> DeviceError:
    return DeviceError(
        f"{function_name} failed with {status.name}. Check that there is a GPU with free memory, "
        "and that cuda-bindings is not newer than the driver's CUDA version."
    )
