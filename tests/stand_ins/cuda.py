"""`cuda.bindings.runtime` without a GPU, as strict as its documentation.

Work on a stream is deferred until the stream is synchronised, and a captured stream runs nothing.
"""

import ctypes
import itertools
from enum import IntEnum
from types import SimpleNamespace

Status = IntEnum("cudaError_t", {"cudaSuccess": 0, "cudaErrorInsufficientDriver": 35, "cudaErrorCaptureFailed": 901})
OK = Status.cudaSuccess


class Cuda:
    cudaHostAllocDefault, cudaHostAllocMapped, cudaStreamNonBlocking = 0, 2, 1
    cudaMemcpyKind = IntEnum("cudaMemcpyKind", {"cudaMemcpyHostToDevice": 1, "cudaMemcpyDeviceToHost": 2})
    cudaStreamCaptureMode = IntEnum("cudaStreamCaptureMode", {"cudaStreamCaptureModeThreadLocal": 1})

    def __init__(self):
        self.status, self.uuid, self.driver, self.major, self.minor = OK, b"1" * 16, 12060, 8, 7
        self.allocations, self.captures, self.last_error = {}, {}, OK  # by handle or address
        self._handles, self._clock, self._default_stream = itertools.count(1), 0.0, []

    def _find_allocation(self, address, size):
        allocations = [
            (start, resource) for start, resource in list(self.allocations.items()) if isinstance(resource, tuple)
        ]
        return next(
            (kind, base + length) for base, (kind, length, _) in allocations if base <= address <= base + length - size
        )

    def get_memory_kind(self, address, size):
        return self._find_allocation(address, size)[0]

    def get_accessible_floats(self, address):
        """Return the floats from `address` to the end of its allocation, which a kernel must be able to access."""
        kind, end = self._find_allocation(address, 4)
        assert kind in ("device", "mapped")
        return get_float_array(address, (end - address) // 4)

    def enqueue(self, stream, work):
        self.captures.get(stream, self.allocations[stream]).append(work)
        return (OK,)

    def invalidate_capture(self, stream):
        """Make the capture on `stream` fail, as a non-capturable call does. Return whether there was one."""
        if stream in self.captures:
            self.captures[stream].append(None)
        return stream in self.captures

    def create_handle(self, resource):
        self.allocations[handle := next(self._handles)] = resource
        return OK, handle

    def _allocate(self, kind, size):
        memory = ctypes.create_string_buffer(b"\xff" * (size + 256))  # NaN, until it is written
        self.allocations[address := ctypes.addressof(memory) // 256 * 256 + 256] = kind, size, memory
        return OK, address

    def _release(self, handle):
        del self.allocations[handle]
        return (OK,)

    cudaFree = cudaFreeHost = cudaStreamDestroy = cudaEventDestroy = cudaGraphDestroy = cudaGraphExecDestroy = _release

    def cudaGetDeviceCount(self):
        return self.status, None if self.status else 1

    def cudaGetDeviceProperties(self, device):
        return OK, SimpleNamespace(
            name=b"Orin", major=self.major, minor=self.minor, uuid=SimpleNamespace(bytes=self.uuid)
        )

    def cudaDeviceGetPCIBusId(self, length, device):
        return OK, b"0000:02:00.0".ljust(length, b"\0")

    def cudaDriverGetVersion(self):
        return OK, self.driver

    def cudaGetLastError(self):
        error, self.last_error = self.last_error, OK
        return (error,)

    def cudaHostAlloc(self, size, flags):
        return self._allocate("mapped" if flags & self.cudaHostAllocMapped else "pinned", size)

    def cudaHostGetDevicePointer(self, host, flags):
        assert (self.get_memory_kind(host, 1), flags) == ("mapped", 0)
        return OK, host

    def cudaMalloc(self, size):
        return self._allocate("device", size)

    def cudaStreamCreateWithFlags(self, flags):
        return self.create_handle([])

    def cudaMemcpy(self, target, source, count, kind):
        """Copy from pageable memory. As in CUDA, it returns once the data is staged, before it has arrived."""
        assert (self.get_memory_kind(target, count), kind) == ("device", 1)
        staged = ctypes.string_at(source, count)
        self._default_stream.append(lambda: ctypes.memmove(target, staged, count))
        return (OK,)

    def cudaMemcpyAsync(self, target, source, count, kind, stream):
        ends = self.get_memory_kind(source, count), self.get_memory_kind(target, count)
        assert ends == {1: ("pinned", "device"), 2: ("device", "pinned")}[kind]
        return self.enqueue(stream, lambda: ctypes.memmove(target, source, count))

    def cudaStreamSynchronize(self, stream):
        if self.invalidate_capture(stream):
            return (Status.cudaErrorCaptureFailed,)
        queue = self.allocations[stream] if stream else self._default_stream
        while queue:
            queue.pop(0)()
            self._clock += 0.25
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        if None in (work := self.captures.pop(stream)):
            self.last_error = Status.cudaErrorCaptureFailed
            return self.last_error, None
        return self.create_handle(work)

    def cudaGraphInstantiate(self, graph, flags):
        return self.create_handle(list(self.allocations[graph]))

    def cudaGraphLaunch(self, graph, stream):
        self.allocations[stream] += self.allocations[graph]
        return (OK,)

    def cudaEventCreate(self):
        return self.create_handle({})

    def cudaEventRecord(self, event, stream):
        return self.enqueue(stream, lambda: self.allocations[event].update(time=self._clock))

    def cudaEventElapsedTime(self, start, end):
        return OK, self.allocations[end].pop("time") - self.allocations[start].pop("time")


def get_float_array(address, count):
    return (ctypes.c_float * count).from_address(address)
