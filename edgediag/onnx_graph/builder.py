"""The builder of every ONNX file that edgediag writes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from edgediag.spec.macs import Shape
from edgediag.spec.model import OPSET

IR_VERSION = 10
DOMAIN, DOMAIN_VERSION = "edgediag", 1  # the operator set of the model-local functions


class OnnxBuilder:
    """Collects nodes, constants and functions. Each method that adds a tensor returns its name.

    With `as_images`, 1-D convolutions are written as 2-D ones of height 1: ONNX Runtime's fast kernels are 2-D only.
    """

    def __init__(self, scope: str = "", as_images: bool = True, constant_prefix: str = "constant") -> None:
        self.scope = scope  # the prefix of the name of each node added
        self.as_images = as_images
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.opsets = {"": OPSET}  # by domain; an ONNX teacher may need later ones
        self._constant_prefix = constant_prefix

    def add(self, op: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node and return its first output. Without `outputs`, it has one, named like the node."""
        name = f"{self.scope}/{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, outputs or [name], name, **attributes))
        return outputs[0] if outputs else name

    def add_constant(self, array: ArrayLike) -> str:
        """Add a constant with the dtype of `array`."""
        name = f"{self._constant_prefix}{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def add_floats(self, values: ArrayLike) -> str:
        return self.add_constant(np.asarray(values, np.float32))

    def add_integers(self, values: Sequence[int]) -> str:
        return self.add_constant(np.array(values, np.int64))

    def add_reshape(self, tensor: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", tensor, self.add_integers(shape))

    def add_slice(self, tensor: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.add("Slice", tensor, *(self.add_integers([value]) for value in (start, stop, axis, step)))

    def call_function(
        self,
        name: str,
        emit_body: Callable[..., Sequence[str]],
        inputs: Sequence[str],
        outputs: Sequence[str] = (),
        **attributes: Any,
    ) -> str:
        """Add a call of the model-local function `name` in `DOMAIN`, and return its first output.

        `emit_body(builder, *parameters)` adds the function's nodes and returns its results. The constants that it adds
        become further inputs, after `inputs`, so one definition serves calls of any size.
        """
        body = OnnxBuilder(f"{self.scope.partition('/')[0]}/{name}", self.as_images)
        parameters = [f"input{index}" for index in range(len(inputs))]
        results = emit_body(body, *parameters)
        parameters += [constant.name for constant in body.constants]
        opsets = [helper.make_opsetid("", OPSET)]
        function = helper.make_function(DOMAIN, name, parameters, results, body.nodes, opsets, sorted(attributes))
        if self.functions.setdefault(name, function) != function:
            raise ValueError(f"The calls of {DOMAIN}.{name} in one model must have the same body.")
        self.opsets[DOMAIN] = DOMAIN_VERSION
        constants = [self.add_constant(numpy_helper.to_array(constant)) for constant in body.constants]
        return self.add(name, *inputs, *constants, outputs=outputs, domain=DOMAIN, **attributes)

    def serialize_model(self, inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> bytes:
        """Return the ONNX file. `inputs` and `outputs` give the shapes of its float32 tensors by name."""
        input_infos, output_infos = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
            for shapes in (inputs, outputs)
        )
        # A function's body is valid in every later opset, but ONNX requires it to declare the model's.
        for function in self.functions.values():
            function.opset_import[0].version = self.opsets[""]
        model = helper.make_model(
            helper.make_graph(self.nodes, "edgediag", input_infos, output_infos, self.constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in self.opsets.items()],
            functions=list(self.functions.values()),
            ir_version=IR_VERSION,
            producer_name="edgediag",
        )
        data: bytes = model.SerializeToString()
        return data

    def replace_nodes(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
        """Set the nodes of the existing `model` to `nodes`, and add this builder's constants and functions to it."""
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(self.constants)
        versions = {opset.domain: opset.version for opset in model.opset_import}
        for function in self.functions.values():
            function.opset_import[0].version = versions[""]
            model.functions.append(function)
        if self.functions and DOMAIN not in versions:
            model.opset_import.append(helper.make_opsetid(DOMAIN, DOMAIN_VERSION))
