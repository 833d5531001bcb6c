"""Tracks which ONNX tensors hold the values of a graph that is being exported, at batch size 1."""

from typing import Any

import numpy as np
from torch import Tensor

from edgediag.graph.ir import Ref, Shape
from edgediag.onnx_graph.builder import OnnxBuilder


class GraphExporter(OnnxBuilder):
    """Keeps each value in the shape that produced it, and adds a Reshape only when a reader needs another.

    So a chain of reshapes costs one node, and (1, channels, time) can stay (1, channels, 1, time) from one
    convolution to the next. `examples` holds each value for one input, and `varying` names those that depend on it.
    """

    def __init__(self, examples: dict[str, Any], varying: set[str], as_images: bool) -> None:
        super().__init__(as_images=as_images)
        self.examples, self.varying = examples, varying
        self._tensors_by_shape: dict[str, dict[Shape, str]] = {}

    def get_shape(self, value: Any) -> Shape:
        return tuple(np.shape(self.examples[value.name] if isinstance(value, Ref) else value))

    def is_computed(self, value: Any) -> bool:
        return isinstance(value, Ref) and value.name in self.varying

    def has_tensor(self, name: str) -> bool:
        """Return whether the value `name` has a tensor. Those inside a subgraph that `torch.onnx` exported do not."""
        return name in self._tensors_by_shape

    def get_tensor_shape(self, value: Ref) -> Shape:
        """Return the shape of the tensor that first held `value`."""
        return next(iter(self._tensors_by_shape[value.name]))

    def define(self, name: str, tensor: str, shape: Shape | None = None) -> None:
        """Record that `tensor`, of this `shape` (default: the value's), holds the value `name`."""
        self._tensors_by_shape[name] = {self.get_shape(Ref(name)) if shape is None else shape: tensor}

    def define_alias(self, name: str, source: Ref) -> None:
        self._tensors_by_shape[name] = self._tensors_by_shape[source.name]

    def read(self, value: Any, shape: Shape | None = None) -> str:
        """Return a tensor that holds `value` (a Ref, a tensor or a number) in `shape`, by default the value's."""
        shape = self.get_shape(value) if shape is None else shape
        if not self.is_computed(value):
            value = self.examples[value.name] if isinstance(value, Ref) else value
            return self.add_constant(
                (value.detach().numpy() if isinstance(value, Tensor) else np.float32(value)).reshape(shape)
            )
        tensors = self._tensors_by_shape[value.name]
        if shape not in tensors:
            tensors[shape] = self.add_reshape(next(iter(tensors.values())), shape)
        return tensors[shape]
