"""Runs a plan's generated C, or its Triton kernels in the interpreter, on one set of named inputs."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from edgediag.backends.graph_runner import compute_tensor_offsets
from edgediag.compiler.c.helpers import prepend_helpers
from edgediag.compiler.c.network import render_network
from edgediag.compiler.triton.schedule import build_schedule
from edgediag.spec.model import SAMPLES

_ENTRY_POINT = """
void run(const float *const *samples, const float *weights, float *scratch) { network(samples, weights, scratch); }
"""
_INT16_ENTRY_POINT = """
void run_int16(const int16_t *const *samples, const float *scales, const float *weights, float *scratch) {
    network_of_int16(samples, scales, weights, scratch);
}
"""
_INTERPRETER_SCRIPT = """
import pickle, sys
from tests.stand_ins.interpreter import run_in_interpreter
launches, memories = pickle.load(sys.stdin.buffer)
for launch in launches:
    memories = run_in_interpreter(launch, launch.block_count, memories)
pickle.dump(memories[0], sys.stdout.buffer)
"""


def run_c(plan, unit, inputs, directory, scales=None):
    """Return each output, flattened, by name. With `scales`, one per channel, the samples are int16."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    network = render_network(plan, unit, int16_samples=scales is not None)
    source = prepend_helpers(network.code + _ENTRY_POINT + _INT16_ENTRY_POINT * (scales is not None), unit)
    (directory / "model.c").write_text(source)
    command = ["gcc", "-shared", "-fPIC", "-Dalways_inline=unused", *unit.flags, "model.c", "-o", "model.so", "-lm"]
    subprocess.run(command, cwd=directory, check=True)
    library = ctypes.CDLL(str(directory / "model.so"))

    scratch = np.full(network.scratch_floats, np.nan, np.float32)
    for name, start in network.auxiliary_inputs.items():
        scratch[start : start + plan.sizes[name]] = inputs[name].ravel()
    channels = np.array([channel.ctypes.data for channel in inputs[SAMPLES][0]], np.uintp)
    if scales is None:
        library.run(channels.ctypes, network.weights.ctypes, scratch.ctypes)
    else:
        library.run_int16(channels.ctypes, scales.ctypes, network.weights.ctypes, scratch.ctypes)
    return {name: scratch[start : start + plan.sizes[name]] for name, start in network.outputs.items()}


def run_triton(plan, inputs):
    """Return each output, flattened, by name. The interpreter needs a separate process."""
    offsets, total_size = compute_tensor_offsets(plan.sizes)
    scheduled, tensors = build_schedule(plan, offsets), np.full(total_size, np.nan, np.float32)
    for name, values in inputs.items():
        tensors[offsets[name] : offsets[name] + values.size] = values.ravel()
    memories = [tensors, scheduled.constants, np.full(scheduled.scratch_bytes // 4, np.nan, np.float32)]
    stdout = subprocess.check_output(
        [sys.executable, "-c", _INTERPRETER_SCRIPT],
        input=pickle.dumps((scheduled.launches, memories)),
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    tensors = pickle.loads(stdout)
    return {name: tensors[start : start + plan.sizes[name]] for name, start in offsets.items() if name not in inputs}
