"""A trainable, serializable network (a graph with its `ModelSpec`), and the teacher file that stores it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from edgediag.graph.folding import convert_output_to_logits
from edgediag.graph.ir import Graph, Node, Ref, Shape
from edgediag.graph.run import make_example_inputs, run, use_seed
from edgediag.graph.storage import from_tensors, to_tensors
from edgediag.graph.tensor_file import Format
from edgediag.importers.adapter import adapt_model
from edgediag.importers.capture import summarize_error
from edgediag.importers.checkpoint import copy_for_inference
from edgediag.importers.teacher import (
    Preprocessor,
    TeacherModule,
    get_network_graph,
    make_absent_sensor_node,
    make_classifier,
)
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import ModelSpec, Samples

TEACHER_FORMAT = Format("teacher", 1, ModelSpec, 2**31, "edgediag train")


@dataclass(frozen=True)
class Network:
    spec: ModelSpec
    graph: Graph  # takes one preprocessed tensor per sensor; an absent sensor is zeros

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.spec)

    @property
    def parameter_count(self) -> int:
        return sum(tensor.numel() for node in self.graph.nodes for tensor in node.parameters)

    def make_classifier(self, sensors: Sequence[str]) -> Callable[[Samples], Samples]:
        """Return a function from raw windows (n, channels, window) of `sensors` to logits (n, classes)."""
        classify_batch = make_classifier(lambda prepared: run(self.graph, *prepared), self.preprocessor, sensors)
        return lambda windows: np.concatenate(
            [classify_batch(windows[start : start + 16]) for start in range(0, len(windows), 16)]
        )

    def to_bytes(self) -> bytes:
        return TEACHER_FORMAT.pack(self.spec, to_tensors(self.graph))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Network":
        """Deserialize the teacher file `data`, and check that its graph runs. `name` identifies it in errors."""
        spec, tensors = TEACHER_FORMAT.unpack(data, name)
        try:
            network = cls(spec, from_tensors(tensors))
            with torch.no_grad():
                logits = run(network.graph, *_make_example_inputs(spec))
        except Exception as error:  # an invalid graph can raise any exception
            raise TEACHER_FORMAT.make_corrupt_file_error(name, f"it does not run ({summarize_error(error)})") from error
        if logits.shape[1:] != (len(spec.classes),) or not logits.isfinite().all():
            raise TEACHER_FORMAT.make_corrupt_file_error(
                name, "it does not give a finite logit for each of its classes"
            )
        return network


def read_network(path: str | os.PathLike[str]) -> Network:
    return Network.from_bytes(TEACHER_FORMAT.read(path), str(path))


def load_teacher(path: str | os.PathLike[str]) -> TeacherModule:
    """Return the teacher file at `path`, written by `train` or `federate fuse`, as a module.

    The module carries its settings, so `compress` needs none.
    """
    network = read_network(path)
    return TeacherModule(network.spec, network.graph)


def get_recorded_spec(model: nn.Module) -> ModelSpec | None:
    """Return the spec of a `model` loaded from a teacher file, or None for any other module."""
    return model.spec if isinstance(model, TeacherModule) else None


def _make_example_inputs(spec: ModelSpec) -> list[Tensor]:
    return Preprocessor(spec)(make_example_inputs(Graph({"": (spec.total_channels, spec.window)}, (), ""))[0])


def compute_input_shapes(spec: ModelSpec) -> list[Shape]:
    """Return each sensor's input shape after preprocessing, without the batch axis."""
    return [tuple(example.shape[1:]) for example in _make_example_inputs(spec)]


def capture_network(model: nn.Module, spec: ModelSpec) -> Network:
    """Return `model` as a network with the same weights. Batch norms are not folded, since training needs them."""
    examples = _make_example_inputs(spec)
    if not all(example.isfinite().all() for example in examples):
        raise InputError(
            f"{format_setting('normalize', spec.normalize)} gives NaN on a signal. "
            "Put fft or another magnitude before log."
        )
    adapter = adapt_model(copy_for_inference(model), examples, None, len(spec.classes))
    adapter.marks_dropout = True
    return Network(spec, convert_output_to_logits(get_network_graph(adapter, examples), examples))


@torch.no_grad()
def has_training_only_behavior(model: nn.Module, spec: ModelSpec) -> bool:
    """Return whether `model` does something in training mode that its graph lacks, such as stochastic depth."""
    examples = [example.repeat_interleave(8, 0) for example in _make_example_inputs(spec)]
    adapter = adapt_model(copy_for_inference(model), examples, None, len(spec.classes))
    expected = adapter.compute_logits(examples)
    for submodule in adapter.modules():
        submodule.training = not isinstance(submodule, nn.RNNBase) and not hasattr(submodule, "running_mean")
    try:
        with use_seed(0):
            return not torch.allclose(
                adapter.compute_logits(examples), expected, 1e-4, 1e-5 * float(expected.abs().max())
            )
    except Exception:  # the user's forward can raise anything
        return True


def _find_linear_head(network: Network) -> Node | None:
    """Return the final linear layer, if it holds its weights directly and has one output per class."""
    graph = network.graph
    head = graph.by_name[graph.output]
    while head.op == "reshape" and head.sources[0] in graph.by_name:
        head = graph.by_name[head.sources[0]]
    is_plain = head.op == "linear" and len(head.sources) == 1  # its weights are neither shared nor computed
    return head if is_plain and len(head["weight"]) == len(network.spec.classes) else None


def add_logit_offsets(network: Network, offsets: Tensor) -> Network:
    """Return `network` with `offsets`, of shape (classes,), added to its logits."""
    graph = network.graph
    if head := _find_linear_head(network):
        return replace(network, graph=graph.replace_nodes([head.with_args(bias=head["bias"] + offsets)]))
    offset_node = Node(
        f"{graph.output}.offset", "aten.add.Tensor", {"input": Ref(graph.output), "other": offsets, "alpha": 1}
    )
    return replace(network, graph=graph.with_nodes([*graph.nodes, offset_node], offset_node.name))


def adapt_network_to_spec(network: Network, spec: ModelSpec) -> Network:
    """Return `network` adapted to `spec`, which may have other classes or fewer sensors.

    Retained classes and sensors keep their weights, and a new class starts from the mean of the head's rows.
    """
    graph, old_spec = network.graph, network.spec
    has_same_windows = (spec.window, spec.sample_rate) == (old_spec.window, old_spec.sample_rate)
    if not has_same_windows or not spec.channels.items() <= old_spec.channels.items():
        raise InputError(
            f"The starting teacher takes {old_spec.channels} in windows of {old_spec.window:,} at "
            f"{old_spec.sample_rate} Hz, but the data has {spec.channels} in windows of {spec.window:,} at "
            f"{spec.sample_rate} Hz. Leave out {format_setting('start')}."
        )
    input_names = {sensor.name: name for sensor, name in zip(old_spec.sensors, graph.inputs, strict=True)}
    retained_inputs = {input_names[sensor.name]: graph.inputs[input_names[sensor.name]] for sensor in spec.sensors}
    zero_nodes = [
        replace(make_absent_sensor_node(name, shape), name=name)
        for name, shape in graph.inputs.items()
        if name not in retained_inputs
    ]
    graph = Graph(retained_inputs, (*zero_nodes, *graph.nodes), graph.output)
    if spec.classes == old_spec.classes:
        return Network(spec, graph)
    if (head := _find_linear_head(network)) is None:
        raise InputError(
            "This teacher does not end in a plain linear layer, so its classes cannot change. "
            f"Give recordings of each of {', '.join(old_spec.classes)}, and of no other class."
        )
    rows = [old_spec.classes.index(name) if name in old_spec.classes else -1 for name in spec.classes]
    weight, bias = (torch.cat([head[key], head[key].mean(0, keepdim=True)])[rows] for key in ("weight", "bias"))
    graph = graph.replace_nodes([head.with_args(weight=weight, bias=bias)])
    return Network(spec, graph.with_nodes(graph.nodes, head.name))
