"""The registry of backends, with the capabilities that each declares."""

from importlib import import_module
from typing import Literal, NamedTuple

from edgediag.backends.base import Backend, ModelLoader
from edgediag.spec.errors import InputError
from edgediag.spec.target import FAMILY_PRECISIONS, Precision, TargetFamily

FASTEST_CPU = "cpu"  # the name that selects the first CPU backend that can run a bundle


class BackendSpec(NamedTuple):
    """A registry entry. Reading its capabilities does not import the backend."""

    name: str
    implementation: str  # its `Backend` subclass, as "module:class"
    device: Literal["CPU", "GPU"]
    target_family: TargetFamily | None = None  # whose reduced-precision files it runs; None if it runs only FP32
    # Above this many MACs, the next backend is faster if it runs a reduced precision or uses several threads.
    large_model_macs: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device == "GPU"

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return FAMILY_PRECISIONS[self.target_family] if self.target_family else ("fp32",)

    def create_loader(self, threads: int) -> ModelLoader:
        """Import the backend, and return the result of its `Backend.create_loader`."""
        module_name, class_name = self.implementation.split(":")
        backend_class: type[Backend] = getattr(import_module(module_name), class_name)
        return backend_class.create_loader(threads)


NATIVE = BackendSpec("native", "edgediag.backends.native.backend:NativeBackend", "CPU", large_model_macs=10_000_000)
ONNXRUNTIME = BackendSpec("onnxruntime", "edgediag.backends.onnxruntime:OnnxRuntimeBackend", "CPU", "cpu")
TENSORRT = BackendSpec("tensorrt", "edgediag.backends.tensorrt.backend:TensorRtBackend", "GPU", "tensorrt")
CUDA = BackendSpec("cuda", "edgediag.backends.cuda.backend:CudaBackend", "GPU")
# The CPU backends are ordered from the fastest to the one that supports the most operators.
BACKENDS = {kind.name: kind for kind in (NATIVE, ONNXRUNTIME, TENSORRT, CUDA)}


def resolve_backend_name(name: str) -> tuple[BackendSpec, ...]:
    """Return the backends that `name` selects, in the order to try them. Raise InputError for an unknown name."""
    if name == FASTEST_CPU:
        return tuple(kind for kind in BACKENDS.values() if not kind.on_gpu)
    if name not in BACKENDS:
        raise InputError(f"There is no backend called {name!r}. Choose from {', '.join([FASTEST_CPU, *BACKENDS])}.")
    return (BACKENDS[name],)


def get_backend_for_target(family: str) -> BackendSpec:
    """Return the backend that runs every ONNX file of a target `family`. A microcontroller's only one is FP32."""
    return next((kind for kind in BACKENDS.values() if kind.target_family == family), ONNXRUNTIME)
