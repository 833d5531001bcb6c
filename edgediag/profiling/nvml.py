"""The meters of a desktop GPU, through NVML."""

import importlib
from collections.abc import Callable
from typing import Any

from edgediag.backends.gpu import Gpu
from edgediag.profiling.meters import Conditions
from edgediag.spec.errors import DeviceError, InputError


class Nvml:
    power_scope = "GPU"

    def __init__(self, module: Any) -> None:
        self._nvml = module
        module.nvmlInit()
        if module.nvmlDeviceGetCount() == 1:
            self._device = module.nvmlDeviceGetHandleByIndex(0)
        else:  # CUDA and NVML order the GPUs differently
            pci_bus_id = Gpu().call("cudaDeviceGetPCIBusId", 32, 0).partition(b"\0")[0].strip()
            self._device = module.nvmlDeviceGetHandleByPciBusId(pci_bus_id)

    def read_conditions(self) -> Conditions:
        nvml = self._nvml
        power_limit = self._query(nvml.nvmlDeviceGetEnforcedPowerLimit)
        temperature = self._query(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        return Conditions(
            power_mode=f"{power_limit / 1000:g} W limit" if power_limit else None,
            gpu_clock_mhz=self._query(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            temperatures_c={} if temperature is None else {"gpu": temperature},
        )

    def read_watts(self) -> float | None:
        milliwatts = self._query(self._nvml.nvmlDeviceGetPowerUsage)
        return milliwatts / 1000 if milliwatts else None

    def read_gpu_memory_mib(self, pid: int) -> float | None:
        processes = self._query(self._nvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return next(
            (process.usedGpuMemory / 2**20 for process in processes if process.pid == pid and process.usedGpuMemory),
            None,
        )

    def _query(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(self._device, *arguments)
        except self._nvml.NVMLError:  # each GPU supports only some queries
            return None


def open_nvml() -> Nvml | None:
    """Return the meters of the GPU that CUDA uses, or None if NVML is unavailable."""
    try:
        module = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        return Nvml(module)
    except (module.NVMLError, ImportError, InputError, DeviceError):
        return None
