"""A graph as a safetensors file, which PyTorch loads without the model's source and without unpickling."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from edgediag.graph.ir import Batch, Graph, InputDevice, Node, Ref, map_leaves
from edgediag.graph.run import is_computation, run
from edgediag.spec.errors import InputError
from edgediag.storage.bundle import open_bundle

_STRUCTURE = "graph.json"  # a tensor of UTF-8 bytes
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MARKERS: dict[str, type] = {"Ref": Ref, "Batch": Batch, "Device": InputDevice}  # by their names in the file


def to_bytes(graph: Graph) -> bytes:
    return safetensors.torch.save(to_tensors(graph))


def from_bytes(data: bytes) -> Graph:
    return from_tensors(safetensors.torch.load(data))


def to_tensors(graph: Graph) -> dict[str, Tensor]:
    """Return the tensors of `graph` by key, with its structure as one more tensor of JSON."""
    tensors: dict[str, Tensor] = {}

    def encode(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors[str(len(tensors))] = leaf.detach().clone(memory_format=torch.contiguous_format)
            return {"is": "Tensor", "key": str(len(tensors) - 1)}
        if isinstance(leaf, _TORCH_CONSTANTS):
            return {"is": "torch", "name": str(leaf).removeprefix("torch.")}
        if isinstance(leaf, complex):
            return {"is": "complex", "real": leaf.real, "imag": leaf.imag}
        marker = next((name for name, kind in _MARKERS.items() if isinstance(leaf, kind)), None)
        return {"is": marker, **asdict(leaf)} if marker else leaf

    nodes = [
        [node.name, node.op, map_leaves(node.args, encode), node.layer, node.frozen]
        + [node.learned] * (node.learned != Node.learned)
        for node in graph.nodes
    ]
    structure = json.dumps({"inputs": graph.inputs, "nodes": nodes, "output": graph.output})
    tensors[_STRUCTURE] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    return tensors


def from_tensors(tensors: Mapping[str, Tensor]) -> Graph:
    """Invert `to_tensors`. Raise InputError if the graph does anything but compute on tensors."""

    def decode(fields: dict[str, Any]) -> Any:
        match fields.pop("is", None):
            case None:
                return fields
            case "Tensor":
                return tensors[fields["key"]]
            case "torch":
                return _get_torch_constant(fields["name"])
            case "complex":
                return complex(**fields)
            case marker:
                return _MARKERS[marker](**fields)

    structure = json.loads(tensors[_STRUCTURE].numpy().tobytes(), object_hook=decode)
    inputs = {name: tuple(shape) for name, shape in structure["inputs"].items()}
    nodes = tuple(Node(*fields[:5], *map(tuple, fields[5:])) for fields in structure["nodes"])
    if unsafe := [node.op for node in nodes if not is_computation(node)]:
        raise InputError(f"The stored graph calls {unsafe[0]}, which is not a tensor computation. Do not use it.")
    return Graph(inputs, nodes, structure["output"])


def _get_torch_constant(name: str) -> Any:
    if not isinstance(constant := vars(torch).get(name), _TORCH_CONSTANTS):
        raise InputError(f"The stored graph names torch.{name}, which is not a tensor type or layout. Do not use it.")
    return constant


def load_student(path: str | os.PathLike[str], mode: str | None = None) -> nn.Module:
    """Return the student for `mode` (default: the most sensors) of the bundle at `path`, as a PyTorch module.

    It maps raw samples (batch, channels, window) to logits.
    """
    bundle = open_bundle(path)
    if (graph_path := bundle.manifest.modes[bundle.resolve_mode(mode)].graph_path) is None:
        raise InputError(f"{path} is a baseline, which holds no student. Run it with `Diagnoser`.")
    return GraphModule(from_bytes(bundle.read(graph_path)))


class GraphModule(nn.Module):
    """A graph as an ordinary module, for inference: its tensors are parameters and move with `.to()`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.tensors = nn.ParameterList()

        def register(tensor: Tensor) -> Tensor:
            self.tensors.append(nn.Parameter(tensor, requires_grad=False))
            return tensor

        self._graph = graph.map_tensors(register)

    @property
    def graph(self) -> Graph:
        """The graph with the module's current tensors."""
        current = iter(self.tensors)
        return self._graph.map_tensors(lambda _: next(current))

    def forward(self, *inputs: Tensor) -> Tensor:
        return run(self.graph, *inputs)
