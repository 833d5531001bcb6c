"""`cuda.bindings.driver` without a GPU. A "binary" is a pickled launch, which Triton's interpreter runs.

Triton chooses between compiling and interpreting when it is first imported, so the interpreter has its own process.
"""

import atexit
import ctypes
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import numpy as np

from tests.stand_ins.cuda import OK

THREADS, SHARED_BYTES, PARAMETERS = 64, 1024, 5


def serialize_launch(launch, architecture):
    from edgediag.backends.cuda.compiler import Binary

    assert architecture == 87
    return Binary(pickle.dumps(launch), "run_launch", THREADS, SHARED_BYTES, PARAMETERS)


class Driver:
    def __init__(self, cuda):
        self._cuda, self.cuModuleUnload = cuda, cuda.cudaFree

    def cuModuleLoadData(self, image):
        return self._cuda.create_handle(pickle.loads(image))

    def cuModuleGetFunction(self, module, name):
        assert name == b"run_launch"
        return OK, module

    def cuLaunchKernel(self, function, *arguments):
        *sizes, stream, (pointers, types), extra = arguments
        assert (sizes[1:], types, extra) == ([1, 1, THREADS, 1, 1, SHARED_BYTES], (ctypes.c_void_p,) * PARAMETERS, 0)
        assert not any(pointer % 16 for pointer in pointers)  # the kernels are compiled for this alignment

        def run_kernel():
            memories = [np.ctypeslib.as_array(self._cuda.get_accessible_floats(pointer)) for pointer in pointers[:3]]
            results = (
                _get_interpreter_pool()
                .submit(_run_in_interpreter, self._cuda.allocations[function], sizes[0], memories)
                .result()
            )
            for memory, before, after in zip(
                memories, [original.copy() for original in memories], results, strict=True
            ):
                written = before.view(np.int32) != after.view(np.int32)  # the pinned memories overlap
                memory[written] = after[written]

        return self._cuda.enqueue(stream, run_kernel)


@cache
def _get_interpreter_pool():
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    atexit.register(pool.shutdown)
    return pool


def _run_in_interpreter(*arguments):
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.stand_ins.interpreter import run_in_interpreter

    return run_in_interpreter(*arguments)
