"""The `tensorrt` module of a given version, with only the names that this version has. Its engines are ONNX Runtime."""

import math
from enum import IntEnum
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from edgediag.backends.onnxruntime import open_session
from tests.stand_ins.cuda import get_float_array

CONTEXT_BYTES = 4096


class Logger:
    ERROR = 1

    def __init__(self, severity):
        pass


class Layer:
    def __init__(self, node):
        self.name, self.precision, self.output_type = node.name, None, None
        self.num_inputs, self.num_outputs = len(node.input), len(node.output)
        self.get_input = lambda index: SimpleNamespace(name=node.input[index])
        self.get_output = lambda index: SimpleNamespace(name=node.output[index], dtype="float32")

    def set_output_type(self, index, dtype):
        self.output_type = dtype


class Parser:
    def __init__(self, network, logger):
        self._network, self.num_errors = network, 0

    def parse(self, model):
        network, nodes = self._network, onnx.load_from_string(model).graph.node
        network.model, network.layers, network.num_layers = model, [Layer(node) for node in nodes], len(nodes)
        network.get_layer = network.layers.__getitem__
        self.num_errors = sum(node.op_type == "LayerNormalization" and len(node.output) > 1 for node in nodes)
        self.num_errors += sum(node.op_type == "Det" for node in nodes)
        return not self.num_errors

    def get_error(self, index):
        return "UNSUPPORTED_NODE"


class Config:
    def __init__(self, flags):
        self.flags = {flags.TF32}
        self.set_flag, self.clear_flag = self.flags.add, self.flags.discard


class Context:
    def __init__(self, cuda, session, shapes):
        self._cuda, self._session, self._shapes, self._buffers = cuda, session, shapes, {}

    def set_tensor_address(self, name, address):
        count = math.prod(self._shapes[name])
        self._buffers[name] = np.ctypeslib.as_array(get_float_array(address, count)).reshape(self._shapes[name])
        return address % 256 == 0 and self._cuda.get_memory_kind(address, 4 * count) == "device"

    def execute_async_v3(self, stream_handle):
        session, buffers = self._session, self._buffers

        def run_inference():
            names = [output.name for output in session.get_outputs()]
            feed = {tensor.name: buffers[tensor.name] for tensor in session.get_inputs()}
            for name, values in zip(names, session.run(names, feed), strict=True):
                buffers[name][...] = values

        self._cuda.enqueue(stream_handle, run_inference)
        return buffers.keys() == self._shapes.keys()


def make_tensorrt(version, cuda):
    """Return the module. Its attribute `builds` lists each build's network and the names of its flags."""
    major_minor, version_header = tuple(map(int, version.split(".")[:2])), f"{version}\n".encode()
    trt = ModuleType("tensorrt")
    trt.__version__, trt.Logger, trt.OnnxParser, trt.float32, trt.builds = version, Logger, Parser, "float32", []
    weak_typing_flags = ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"] if major_minor < (11, 0) else []
    trt.BuilderFlag = IntEnum("BuilderFlag", ["TF32", *weak_typing_flags])
    trt.TensorIOMode = IntEnum("TensorIOMode", ["INPUT", "OUTPUT"])
    trt.NetworkDefinitionCreationFlag = IntEnum("Flag", {"STRONGLY_TYPED": 1 if weak_typing_flags else 0})

    def create_network(flags):
        strongly_typed_flag = 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        assert flags in (0, strongly_typed_flag)
        return SimpleNamespace(strongly_typed=flags == strongly_typed_flag)

    def build(network, config):
        flags = {flag.name for flag in config.flags}
        trt.builds.append((network, flags))
        return (
            None
            if network.strongly_typed and flags & set(weak_typing_flags)
            else memoryview(version_header + network.model)
        )

    def deserialize(data):
        if not data.startswith(version_header):
            return None
        session = open_session(data.removeprefix(version_header), 1, simulate_int8=True)
        shapes = {tensor.name: tuple(tensor.shape) for tensor in (*session.get_inputs(), *session.get_outputs())}
        modes = dict.fromkeys(shapes, trt.TensorIOMode.OUTPUT)
        modes |= {tensor.name: trt.TensorIOMode.INPUT for tensor in session.get_inputs()}
        return SimpleNamespace(
            get_tensor_mode=modes.__getitem__,
            num_io_tensors=len(shapes),
            get_tensor_name=list(shapes).__getitem__,
            get_tensor_shape=shapes.__getitem__,
            create_execution_context=lambda: Context(cuda, session, shapes),
            **{"device_memory_size_v2" if major_minor >= (10, 1) else "device_memory_size": CONTEXT_BYTES},
        )

    trt.Builder = lambda logger: SimpleNamespace(
        create_network=create_network,
        create_builder_config=lambda: Config(trt.BuilderFlag),
        build_serialized_network=build,
    )
    trt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialize)
    return trt
