"""The onnxruntime backend, which runs any ONNX file on the CPU."""

import ctypes
import math
import os
import platform
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from edgediag.backends import sysfs
from edgediag.backends.base import Backend, ModelLoader
from edgediag.backends.window_runner import AuxiliaryValues
from edgediag.spec.errors import InputError, UnsupportedError, format_setting
from edgediag.spec.model import LOGITS, SAMPLES, Samples

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_WINDOWS_PER_WORKER = 16
_multithreaded_sessions = weakref.WeakSet["InferenceSession"]()


def _skip_session_cleanup() -> None:
    """Keep a forked child from destroying the sessions: it can run them, but would crash on their missing threads."""
    for session in _multithreaded_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_skip_session_cleanup)


def require_all_cores_online() -> None:
    """Raise UnsupportedError if a core is offline on 64-bit Arm, where importing onnxruntime would then abort."""
    if platform.machine() != "aarch64":
        return
    online, present = (sysfs.read_text(f"sys/devices/system/cpu/{name}") for name in ("online", "present"))
    if online and present and online != present:
        raise UnsupportedError(
            f"ONNX Runtime cannot start here, since only the cores {online} of {present} are online. Choose a power "
            f"mode with every core (on a Jetson, with `sudo nvpmodel`), or use {format_setting('backend', 'native')}."
        )


def get_onnxruntime_version() -> str:
    """Return the installed version of ONNX Runtime, without importing it."""
    from importlib.metadata import distributions

    installed = (package for name in ("onnxruntime", "onnxruntime-gpu") for package in distributions(name=name))
    return next((package.version for package in installed), "unknown")


def open_session(model: bytes | str, threads: int, simulate_int8: bool = False) -> "InferenceSession":
    """Return a CPU session for the bytes or the path of any ONNX file.

    `simulate_int8` rounds as the file says but computes in floats. It is for TensorRT's files, whose 8-bit weights
    overflow the integer kernels of some CPUs.
    """
    require_all_cores_online()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # fatal only, since errors are raised as exceptions
    if simulate_int8:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {model if isinstance(model, str) else 'the model'}: "
            f"{error}\nCheck that it is an ONNX file, or upgrade onnxruntime."
        ) from error
    if threads != 1:
        _multithreaded_sessions.add(session)
    return session


class OnnxRuntimeBackend(Backend):
    """Runs an ONNX file that has the inputs and outputs of docs/bundle.md."""

    def __init__(self, model: bytes, threads: int = 1, simulate_int8: bool = False) -> None:
        self._session, self._threads = open_session(model, threads, simulate_int8), threads
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self.shapes = {tensor.name: tuple(tensor.shape) for tensor in (*inputs, *outputs)}
        self.auxiliary_inputs = tuple(tensor.name for tensor in inputs if tensor.name != SAMPLES)

    @classmethod
    def create_loader(cls, threads: int) -> ModelLoader:
        require_all_cores_online()
        return partial(cls, threads=threads)

    def compute_logits(self, windows: Samples, auxiliary: AuxiliaryValues | None = None) -> Samples:
        """Return the logits as `Backend.logits` does. A large batch is split over all cores."""
        if not len(windows):
            return np.empty((0, self.shapes[LOGITS][-1]), np.float32)
        auxiliary_feed = {name: values[None] for name, values in self.fill_auxiliary(auxiliary).items()}

        def run_sequentially(batch: Samples) -> Samples:
            feeds = ({SAMPLES: np.ascontiguousarray(window[None], np.float32), **auxiliary_feed} for window in batch)
            return np.concatenate([self._session.run([LOGITS], feed)[0] for feed in feeds])

        worker_count = min((os.cpu_count() or 1) // self._threads, len(windows) // _WINDOWS_PER_WORKER)
        if worker_count < 2:
            return run_sequentially(windows)
        from concurrent.futures import ThreadPoolExecutor  # imported lazily, since `predict` does not need it

        with ThreadPoolExecutor(worker_count) as pool:
            return np.concatenate(list(pool.map(run_sequentially, np.array_split(windows, worker_count))))

    def bind(self, tensors: Mapping[str, Samples]) -> Callable[[], object]:
        import onnxruntime

        buffers = dict(tensors)
        binding = self._session.io_binding()
        for name, buffer in buffers.items():
            if (
                buffer.dtype != np.float32
                or not buffer.flags.c_contiguous
                or buffer.size != math.prod(self.shapes[name])
            ):
                raise ValueError(f"tensors[{name!r}] must be contiguous float32 with the size of {self.shapes[name]}.")
            bind = binding.bind_input if name in (SAMPLES, *self.auxiliary_inputs) else binding.bind_output
            bind(name, "cpu", 0, np.float32, self.shapes[name], buffer.ctypes.data)
        # The Python wrapper only adds checks for GPU graphs, which cost a tenth of a small student's time.
        session = getattr(self._session, "_sess", None)
        if hasattr(session, "run_with_iobinding") and hasattr(binding, "_iobinding"):
            run = partial(self._session._sess.run_with_iobinding, binding._iobinding, onnxruntime.RunOptions())
        else:
            run = partial(self._session.run_with_iobinding, binding)
        vars(run)["keep_alive"] = buffers, binding, self._session  # the binding holds only addresses
        return run
