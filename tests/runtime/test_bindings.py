"""Checks the calls that the backends make on the stand-in for CUDA's runtime against the real cuda-bindings."""

import gc
import sys
from enum import IntEnum
from operator import attrgetter
from unittest import mock

import pytest

from edgediag.backends.gpu import Gpu
from edgediag.backends.registry import BACKENDS
from tests.tiny_bundle import make_tone_model

CONSTANT_NAMES = "cudaHostAllocDefault cudaHostAllocMapped cudaStreamNonBlocking cudaMemcpyKind cudaStreamCaptureMode"


@pytest.mark.filterwarnings("ignore:Building TensorRT")
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_real_bindings_accept_every_call_that_backend_makes(backend, request, monkeypatch):
    """Without a driver, the bindings validate the arguments and return an error, so fake addresses are harmless."""
    real_runtime = pytest.importorskip("cuda.bindings.runtime")
    if not int(real_runtime.cudaGetDeviceCount()[0]):
        pytest.skip("there is a GPU, so tests/gpu checks the real calls")
    cuda = request.getfixturevalue("interpreting_machine" if backend == "cuda" else "gpu_machine")().cuda
    spy = mock.Mock(wraps=cuda, **{name: getattr(cuda, name) for name in CONSTANT_NAMES.split()})
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", spy)
    BACKENDS[backend].create_loader(1)(make_tone_model(1)).graph_runner.measure_gpu_milliseconds()
    gc.collect()
    assert len({name for name, *_ in spy.method_calls}) >= 20
    for name, call_arguments, _ in spy.method_calls:
        arguments = [
            attrgetter(f"{type(value).__name__}.{value.name}")(real_runtime) if isinstance(value, IntEnum) else value
            for value in call_arguments
        ]
        assert isinstance(getattr(real_runtime, name)(*arguments)[0], real_runtime.cudaError_t)
    assert all(hasattr(real_runtime, name) for name in CONSTANT_NAMES.split())
    assert not real_runtime.cudaError_t.cudaSuccess
    assert real_runtime.cudaError_t.cudaErrorInvalidValue  # as `GraphRunner.run` tests them
    spy.cudaGetDeviceProperties = lambda device: (0, real_runtime.cudaDeviceProp())
    assert Gpu().get_info().uuid == "00" * 16
