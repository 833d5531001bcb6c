"""A bundle's ONNX file as a few compiled launches, loaded and started through CUDA's driver."""

import ctypes
import importlib
from functools import partial

import numpy as np

from edgediag.backends.base import ModelLoader
from edgediag.backends.gpu import Gpu, GpuResources
from edgediag.backends.gpu_backend import EngineInfo, GpuBackend
from edgediag.backends.graph_runner import Enqueue, compute_tensor_offsets
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import SAMPLES

_INSTALL_HINT = (
    "In edgediag's checkout, run: pip install './device[cuda]'. "
    "With a CUDA 12 driver, as in JetPack 6, run instead: pip install './device[cuda-cu12]'"
)
_MIN_ARCHITECTURE = 80  # the first with TF32, and the oldest that Triton supports


class CudaEngineInfo(EngineInfo, frozen=True):
    triton: str
    launches: int


class CudaBackend(GpuBackend):
    def __init__(self, gpu: Gpu, architecture: int, model: bytes) -> None:
        from edgediag.backends.cuda.compiler import TRITON_VERSION, compile_launch
        from edgediag.compiler.plan import plan_model
        from edgediag.compiler.triton.schedule import CAPABILITIES, build_schedule

        plan = plan_model(model, CAPABILITIES)
        super().__init__(gpu, plan.shapes, plan.auxiliary_inputs, mapped=True)
        self._schedule = build_schedule(plan, compute_tensor_offsets(plan.sizes)[0])
        self._binaries = [compile_launch(launch, architecture) for launch in self._schedule.launches]
        self._triton_version, self._resources = TRITON_VERSION, GpuResources(gpu)

        constants = self._schedule.constants.view(np.uint8)
        self._constants = int(self._resources.create("cudaFree", "cudaMalloc", constants.size))
        to_device = gpu.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        gpu.call("cudaMemcpy", self._constants, constants.ctypes.data, constants.size, to_device)
        gpu.call("cudaStreamSynchronize", 0)  # the copy may return early, and no runner's stream waits for it
        modules = (
            self._resources.create("cuModuleUnload", "cuModuleLoadData", binary.cubin) for binary in self._binaries
        )
        self._functions = [
            gpu.call("cuModuleGetFunction", module, binary.name.encode())
            for module, binary in zip(modules, self._binaries, strict=True)
        ]

    @classmethod
    def create_loader(cls, threads: int) -> ModelLoader:
        try:
            gpu = Gpu()  # first, so that a machine without one never waits for Triton's import
            for name in ("cuda.bindings.driver", "onnx", "triton", "edgediag.backends.cuda.compiler"):
                importlib.import_module(name)
        except (ImportError, OSError, AttributeError, InputError) as error:  # an old Triton lacks attributes
            cause = str(error).rstrip(".")
            raise InputError(f"The cuda backend is not available: {cause}.\n{_INSTALL_HINT}") from error
        gpu_info = gpu.get_info()
        if (architecture := int(gpu_info.compute_capability.replace(".", ""))) < _MIN_ARCHITECTURE:
            raise InputError(
                f"The cuda backend needs compute capability 8.0 or later, and {gpu_info.name} has "
                f"{gpu_info.compute_capability}. "
                f"Use {format_setting('backend', 'cpu')} or {format_setting('backend', 'tensorrt')}."
            )
        return partial(cls, gpu, architecture)

    def get_engine_info(self) -> CudaEngineInfo:
        launches = len(self._binaries)
        return CudaEngineInfo(
            description=f"Triton {self._triton_version}, {launches} launch{'es' * (launches > 1)}",
            gpu=self._gpu.get_info(),
            cuda_graph=self.graph_runner.graph is not None,
            file_bytes=sum(len(binary.cubin) for binary in self._binaries),
            context_bytes=self._schedule.scratch_bytes,
            triton=self._triton_version,
            launches=launches,
        )

    def _create_enqueue(self, addresses: dict[str, int]) -> Enqueue:
        gpu, resources = self._gpu, GpuResources(self._gpu)
        scratch = int(resources.create("cudaFree", "cudaMalloc", self._schedule.scratch_bytes))
        memories = addresses[SAMPLES], self._constants, scratch
        kernels = list(zip(self._functions, self._schedule.launches, self._binaries, strict=True))

        def enqueue(stream: int) -> bool:
            for function, launch, binary in kernels:
                pointers = memories + (0,) * (binary.parameter_count - len(memories))
                arguments = pointers, (ctypes.c_void_p,) * len(pointers)
                launch_config = launch.block_count, 1, 1, binary.thread_count, 1, 1, binary.shared_bytes
                gpu.call("cuLaunchKernel", function, *launch_config, stream, arguments, 0)
            return True

        vars(enqueue)["keep_alive"] = resources, self._resources  # the kernels are given only addresses
        return enqueue
