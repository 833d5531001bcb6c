"""A bundle's ONNX file as a TensorRT engine, built on first use."""

import importlib
import warnings
from functools import partial
from typing import Any

from edgediag.backends.base import ModelLoader
from edgediag.backends.gpu import Gpu
from edgediag.backends.gpu_backend import EngineInfo, GpuBackend
from edgediag.backends.graph_runner import Enqueue
from edgediag.backends.tensorrt.cache import get_engine_entry
from edgediag.backends.tensorrt.library import TensorRt
from edgediag.spec.errors import DeviceError, InputError
from edgediag.spec.model import SAMPLES

_INSTALL_HINT = (
    "In edgediag's checkout, run: pip install './device[tensorrt-cu13]'. "
    "With a CUDA 12 driver, as in JetPack 6, run instead: pip install './device[tensorrt-cu12]'. "
    "On a Jetson, TensorRT comes with JetPack, so make the venv with --system-site-packages."
)


class TensorRtEngineInfo(EngineInfo, frozen=True):
    tensorrt: str
    strongly_typed: bool  # if not, TensorRT may use a reduced precision but need not


class TensorRtBackend(GpuBackend):
    def __init__(self, tensorrt: TensorRt, gpu: Gpu, model: bytes) -> None:
        self._tensorrt = tensorrt
        self.cache_entry = get_engine_entry(model, tensorrt.version, gpu.get_info())
        self.serialized_engine = self.cache_entry.read() or b""
        self._engine: Any = tensorrt.load(self.serialized_engine) if self.serialized_engine else None
        if self._engine is None:
            warnings.warn("Building TensorRT engines. This may take minutes, and is done once.", stacklevel=1)
            self.serialized_engine = tensorrt.build(model)
            self._engine = tensorrt.load(self.serialized_engine)
            if self._engine is None:
                raise InputError("TensorRT cannot load the engine that it built. Check the GPU's free memory.")
            self.cache_entry.write(self.serialized_engine)
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        input_names = (
            name for name in names if self._engine.get_tensor_mode(name) == tensorrt.module.TensorIOMode.INPUT
        )
        auxiliary_inputs = tuple(name for name in input_names if name != SAMPLES)
        shapes = {name: tuple(self._engine.get_tensor_shape(name)) for name in (SAMPLES, *auxiliary_inputs, *names)}
        super().__init__(gpu, shapes, auxiliary_inputs)

    @classmethod
    def create_loader(cls, threads: int) -> ModelLoader:
        try:
            module, gpu = importlib.import_module("tensorrt"), Gpu()
            if not hasattr(module, "Builder"):
                raise ImportError("the tensorrt module has no builder")
        except (ImportError, OSError, InputError) as error:
            cause = str(error).rstrip(".")
            raise InputError(f"The tensorrt backend is not available: {cause}.\n{_INSTALL_HINT}") from error
        return partial(cls, TensorRt(module), gpu)

    def get_engine_info(self) -> TensorRtEngineInfo:
        size_attribute = (
            "device_memory_size_v2" if hasattr(self._engine, "device_memory_size_v2") else "device_memory_size"
        )
        typing = "strongly" if self._tensorrt.strongly_typed else "weakly"
        return TensorRtEngineInfo(
            description=f"TensorRT {self._tensorrt.version}, {typing} typed",
            tensorrt=self._tensorrt.version,
            gpu=self._gpu.get_info(),
            strongly_typed=self._tensorrt.strongly_typed,
            cuda_graph=self.graph_runner.graph is not None,
            file_bytes=len(self.serialized_engine),
            context_bytes=getattr(self._engine, size_attribute),
        )

    def _create_enqueue(self, addresses: dict[str, int]) -> Enqueue:
        context = self._engine.create_execution_context()
        if context is None or not all(context.set_tensor_address(*item) for item in addresses.items()):
            raise DeviceError("TensorRT cannot set the engine up to run. Check the GPU's free memory.")
        enqueue = partial(context.execute_async_v3)
        vars(enqueue)["keep_alive"] = self._engine, self._tensorrt  # they must outlive the context
        return enqueue
