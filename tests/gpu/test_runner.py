"""GraphRunner with a test kernel as its model: on a GPU if there is one, and always on the stand-in for CUDA."""

import ctypes
import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

from edgediag.backends.graph_runner import GraphRunner
from edgediag.profiling.board import Board
from edgediag.profiling.nvml import open_nvml
from tests.gpu.hardware import require_gpu
from tests.stand_ins.cuda import get_float_array

SIZES = {"input": 2000, "first": 3, "second": 100}
# target[i] = 2 * source[i], for each thread of one block. The driver compiles it for whatever GPU there is.
DOUBLING_PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry doubling(.param .u64 source, .param .u64 target) {
    .reg .u32 %index;
    .reg .u64 %offset, %from, %to;
    .reg .f32 %value;
    mov.u32 %index, %tid.x;
    mul.wide.u32 %offset, %index, 4;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.f32 %value, [%from];
    add.f32 %value, %value, %value;
    st.f32 [%to], %value;
    ret;
}
\0"""


def load_real_kernel():
    gpu = require_gpu()
    from cuda.bindings import driver

    gpu.call("cudaFree", 0)  # makes the context in which the driver loads the module
    status, module = driver.cuModuleLoadData(DOUBLING_PTX)
    assert not int(status), status
    function = driver.cuModuleGetFunction(module, b"doubling")[1]

    def launch(source, target, count, stream):
        arguments = (source, target), (ctypes.c_void_p, ctypes.c_void_p)
        return not int(driver.cuLaunchKernel(function, 1, 1, 1, count, 1, 1, 0, stream, arguments, 0)[0])

    return SimpleNamespace(gpu=gpu, launch=launch)


@pytest.fixture(params=["gpu", "stand-in"])
def kernel(request, gpu_machine):
    if request.param == "gpu":
        return load_real_kernel()
    cuda = gpu_machine().cuda

    def launch(source, target, count, stream):
        def run_kernel():
            get_float_array(target, count)[:] = [2 * value for value in get_float_array(source, count)]

        return not cuda.enqueue(stream, run_kernel)[0]

    return SimpleNamespace(gpu=require_gpu(), launch=launch)


def open_runner(kernel, streams, synchronize=False, sizes=SIZES):
    """Return a runner that doubles the input's first values into one output, and its last into the other."""

    def create_enqueue(addresses):
        def enqueue(stream):
            streams.append(stream)
            if synchronize and int(kernel.gpu.api.cudaStreamSynchronize(stream)[0]):
                return False
            sources = {
                "first": addresses["input"],
                "second": addresses["input"] + 4 * (sizes["input"] - sizes["second"]),
            }
            return all(kernel.launch(source, addresses[name], sizes[name], stream) for name, source in sources.items())

        return enqueue

    return GraphRunner(kernel.gpu, sizes, create_enqueue)


def assert_doubles(runner):
    for samples in np.random.default_rng(0).standard_normal((5, SIZES["input"]), np.float32):
        runner.host["input"][:] = samples
        runner.run()
        np.testing.assert_array_equal(runner.host["first"], 2 * samples[:3])
        np.testing.assert_array_equal(runner.host["second"], 2 * samples[-100:])


def test_captured_graph_is_replayed_on_new_samples(kernel):
    runner = open_runner(kernel, streams := [])
    assert_doubles(runner)
    assert runner.graph is not None
    assert runner.measure_gpu_milliseconds() > 0
    assert len(streams) == 2
    assert all(streams)  # a first run and the capture, and not on the default stream


def test_uncapturable_work_warns_and_runs_without_graph(kernel):
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        runner = open_runner(kernel, [], synchronize=True)
    assert runner.graph is None
    assert not int(kernel.gpu.api.cudaGetLastError()[0])
    assert_doubles(runner)


def test_reported_gpu_memory_tracks_buffer_allocation():
    kernel, nvml = load_real_kernel(), open_nvml()

    def measure_gpu_memory():
        gc.collect()
        return Board().read_gpu_memory_mib(os.getpid()) or (nvml and nvml.read_gpu_memory_mib(os.getpid()))

    if not (before := measure_gpu_memory()):
        pytest.skip("the driver does not tell this process's GPU memory: that takes root on Orin, and no container")
    runner = open_runner(kernel, [], sizes=SIZES | {"input": 2**24})
    assert (during := measure_gpu_memory()) - before >= 60
    del runner
    assert during - measure_gpu_memory() >= 60
