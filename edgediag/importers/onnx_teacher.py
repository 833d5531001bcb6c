"""Wraps an ONNX file from any framework as a module, so it is adapted, checked and captured like a PyTorch teacher."""

import copy
import math
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_ir
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from edgediag.backends.onnxruntime import open_session
from edgediag.graph.ir import Shape
from edgediag.graph.onnx_node import run_onnx
from edgediag.importers.capture import summarize_error
from edgediag.importers.onnx_size import measure_onnx_size
from edgediag.spec.errors import InputError
from edgediag.spec.model import LOGITS, OPSET

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_POSTPROCESSING_OPS = {"Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast", "ZipMap"}
_RESULT_NAME = "edgediag.result"


class OnnxTeacher(nn.Module):
    """Its forward takes one tensor per input of the ONNX file, and returns each output that could be the logits."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        model = _set_unit_batch(_make_batch_first(_read_model(path)), path)
        self.input_names = [graph_input.name for graph_input in model.graph.input]
        self._input_shapes = [
            [dim.dim_value for dim in graph_input.type.tensor_type.shape.dim[1:]] for graph_input in model.graph.input
        ]
        outputs = sorted(model.graph.output, key=lambda output: output.name != LOGITS)
        score_outputs = [
            output
            for output in outputs
            if output.type.tensor_type.elem_type in _FLOAT_TYPES or output.type.HasField("sequence_type")
        ]
        if not score_outputs:
            raise InputError(f"{path} gives only labels. Export it with its logits or probabilities as an output.")
        self.outputs = nn.ModuleList(_OutputModule(model, output.name) for output in score_outputs)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs) != len(self.input_names):
            raise TypeError(f"it takes the inputs {', '.join(self.input_names)}")
        images = [_reshape_to_image(windows, shape) for windows, shape in zip(inputs, self._input_shapes, strict=True)]
        return [output(*images) for output in self.outputs]


def _reshape_to_image(windows: Tensor, shape: list[int]) -> Tensor:
    """Reshape single-channel `windows` row by row if `shape` is a grayscale image of the same size."""
    is_image = len(shape) == 3 and 1 in (shape[0], shape[2])
    has_same_size = windows.ndim == 3 and windows.shape[1:] == (1, math.prod(shape))
    return windows.reshape(-1, *shape) if is_image and has_same_size else windows


class _OutputModule(nn.Module):
    """One model output, without a final softmax. A final linear layer runs in PyTorch, for the relation losses."""

    model: Tensor

    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        super().__init__()
        producers = {output: node for node in model.graph.node for output in node.output}
        while name in producers and producers[name].op_type in _POSTPROCESSING_OPS:
            name = producers[name].input[0]
        name, self.head = _split_linear_head(model.graph, producers, name)
        self._serialized_model = _extract_subgraph(model, name)
        self.register_buffer("model", torch.frombuffer(bytearray(self._serialized_model), dtype=torch.uint8))
        self._sizes_by_shapes: dict[tuple[Shape, ...], tuple[int, int, int]] = {}

    def forward(self, *inputs: Tensor) -> Tensor:
        shapes = tuple(tuple(tensor.shape[1:]) for tensor in inputs)
        if shapes not in self._sizes_by_shapes:
            session = open_session(self._serialized_model, 1)
            pairs = zip(session.get_inputs(), shapes, strict=True)
            feed = {declared.name: np.ones((1, *shape), np.float32) for declared, shape in pairs}
            width = session.run(None, feed)[0].size
            size = measure_onnx_size(onnx.load_from_string(self._serialized_model), feed)
            self._sizes_by_shapes[shapes] = (width, size.parameters, size.macs) if size else (width, 0, 0)
        result: Tensor = self.head(run_onnx(list(inputs), self.model, *self._sizes_by_shapes[shapes]))
        return result


def _read_model(path: Path) -> onnx.ModelProto:
    """Load the model at `path`, upgraded to `OPSET` if older, and drop the initializers that it lists as inputs."""
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, format="protobuf"))
        if not model.graph.node:
            raise ValueError("it holds no operator")
        if any(opset.version < OPSET for opset in model.opset_import if opset.domain in ("", "ai.onnx")):
            model = onnx.version_converter.convert_version(model, OPSET)
    except Exception as error:  # protobuf and the converter share no narrower base
        raise InputError(
            f"{path} cannot be read as an ONNX model ({summarize_error(error)}). Copy it again, with any .data file "
            f"beside it, or export it again with opset {OPSET}."
        ) from error
    initializers = {tensor.name for tensor in model.graph.initializer}
    inputs = [graph_input for graph_input in model.graph.input if graph_input.name not in initializers]
    if non_float_names := [
        graph_input.name for graph_input in inputs if graph_input.type.tensor_type.elem_type not in _FLOAT_TYPES
    ]:
        raise InputError(
            f"{path} has the input {non_float_names[0]}, which is not a signal. Export it with float inputs only."
        )
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))
    return model


def _make_batch_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make each (time, batch, channels) input batch-first. Only the batch axis's name identifies that layout."""
    for graph_input in model.graph.input:
        dims = graph_input.type.tensor_type.shape.dim
        if ["batch" in dim.dim_param.lower() for dim in dims] == [False, True, False]:
            model.graph.node.insert(
                0, helper.make_node("Transpose", [f"{graph_input.name}.batched"], [graph_input.name], perm=[1, 0, 2])
            )
            graph_input.name = f"{graph_input.name}.batched"
            dims.insert(0, dims.pop(1))
    return model


def _set_unit_batch(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Set the batch size to 1, also in constant Reshape shapes, and make the inputs FP32."""
    graph = model.graph
    fixed_batch_sizes = {
        dim.dim_value for graph_input in graph.input for dim in graph_input.type.tensor_type.shape.dim[:1]
    } - {0, 1}
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    constants |= {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type == "Reshape" and node.input[1] in constants and node.input[0] not in constants:
            shape = numpy_helper.to_array(constants[node.input[1]])
            if shape.size and shape[0] in fixed_batch_sizes:
                node.input[1] = f"edgediag.shape{index}"
                graph.initializer.append(numpy_helper.from_array(np.array([1, *shape[1:]], np.int64), node.input[1]))
    for graph_input in graph.input:
        tensor_type = graph_input.type.tensor_type
        for dim in tensor_type.shape.dim[:1]:
            dim.dim_value = 1
        if tensor_type.elem_type != TensorProto.FLOAT:
            graph.node.insert(
                0, helper.make_node("Cast", [f"{graph_input.name}.fp32"], [graph_input.name], to=tensor_type.elem_type)
            )
            graph_input.name, tensor_type.elem_type = f"{graph_input.name}.fp32", TensorProto.FLOAT
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    if fixed_batch_sizes:
        _check_unit_batch_runs(model, path)
    return model


def _check_unit_batch_runs(model: onnx.ModelProto, path: Path) -> None:
    shapes = {
        graph_input.name: [dim.dim_value for dim in graph_input.type.tensor_type.shape.dim]
        for graph_input in model.graph.input
    }
    if not all(all(shape) for shape in shapes.values()):
        return  # another axis is dynamic, so this cannot be checked without recordings
    try:
        feed = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        open_session(model.SerializeToString(), 1).run(None, feed)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(
            f"{path} runs only at its fixed batch size ({summarize_error(error)}). Export it with a batch of 1."
        ) from error


def _split_linear_head(
    graph: onnx.GraphProto, producers: dict[str, onnx.NodeProto], name: str
) -> tuple[str, nn.Module]:
    """Return the input name of the linear layer that produces `name`, and that layer; or (`name`, Identity) if none."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    node, biases = producers.get(name, onnx.NodeProto()), []
    if node.op_type == "Add" and node.input[1] in initializers:
        node, biases = producers.get(node.input[0], onnx.NodeProto()), [node.input[1]]
    if node.op_type not in ("Gemm", "MatMul") or not initializers.keys() >= set(node.input[1:]):
        return name, nn.Identity()
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    options = {"alpha": 1, "beta": 1, "transA": 0} | attributes
    weight, *terms = [
        torch.tensor(numpy_helper.to_array(initializers[key])).float() for key in (*node.input[1:], *biases)
    ]
    if weight.ndim != 2 or (options["alpha"], options["beta"], options["transA"]) != (1, 1, 0):
        return name, nn.Identity()
    weight = weight if options.get("transB") else weight.T
    head = nn.Linear(weight.shape[1], len(weight), device="meta")
    head.weight = nn.Parameter(weight.contiguous())
    head.bias = nn.Parameter(sum((term.flatten() for term in terms), torch.zeros(len(weight))))
    return node.input[0], head


def _extract_subgraph(model: onnx.ModelProto, name: str) -> bytes:
    """Return the serialized subgraph that produces the tensor `name`, with that as its FP32 (1, width) output."""
    model = copy.deepcopy(model)
    model.graph.node.append(helper.make_node("Cast", [name], [f"{_RESULT_NAME}.fp32"], to=TensorProto.FLOAT))
    model.graph.node.append(helper.make_node("Flatten", [f"{_RESULT_NAME}.fp32"], [_RESULT_NAME], axis=0))
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info(_RESULT_NAME, TensorProto.FLOAT, None))
    cleanup_passes = (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
    )
    data: bytes = onnx_ir.to_proto(
        onnx_ir.passes.Sequential(*cleanup_passes)(onnx_ir.from_proto(model)).model
    ).SerializeToString()
    return data
