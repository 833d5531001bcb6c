"""A model with its preprocessing, and its graph in each mode."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from edgediag.graph.folding import bypass_concatenations, convert_output_to_logits, fold_batch_norms, simplify_operands
from edgediag.graph.ir import Batch, Graph, InputDevice, Node, OperatorCall, Ref, Shape
from edgediag.graph.run import run
from edgediag.graph.storage import GraphModule
from edgediag.importers.adapter import Adapter
from edgediag.importers.capture import WRAPPER_HINT, capture_graph, capture_trainable, summarize_error, suppress_output
from edgediag.importers.preprocessing import SensorPreprocessing
from edgediag.importers.trainable import convert_for_inference
from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import SAMPLES, ModelSpec, Samples
from edgediag.spec.normalization import CUSTOM_MODULE_SUFFIX, canonicalize


class Preprocessor:
    """Every sensor's preprocessing: the operators of `spec`, then the user's module if there is one."""

    def __init__(self, spec: ModelSpec, custom_module: nn.Module | None = None) -> None:
        self.spec, self.custom_module = spec, custom_module
        self.sensor_modules = {
            name: SensorPreprocessing(
                [operator.select_channels(spec.get_channel_indices([name])) for operator in spec.operators],
                custom_module,
            )
            for name in spec.channels
        }

    @property
    def description(self) -> str:
        return canonicalize(self.spec.normalize) + CUSTOM_MODULE_SUFFIX * (self.custom_module is not None)

    @torch.no_grad()
    def __call__(self, windows: Tensor, present: Tensor | None = None) -> list[Tensor]:
        """Return one (batch, channels, ...) tensor per sensor, with zeros where `present` (batch, sensors) is false."""
        try:
            with suppress_output() if self.custom_module else contextlib.nullcontext():
                prepared = [
                    self.sensor_modules[name](windows[:, span]) for name, span in self.spec.get_channel_slices().items()
                ]
        except Exception as error:  # the user's module can raise anything
            raise InputError(
                f"Preprocessing failed with {summarize_error(error)}. It gets one sensor at a time, as "
                f"(batch, channels, window). Check {format_setting('normalize')} and {format_setting('preprocess')}."
            ) from error
        if present is None or present.all():
            return prepared
        return [
            x.where(is_present.reshape(-1, *[1] * (x.ndim - 1)), 0)
            for x, is_present in zip(prepared, present.T, strict=True)
        ]

    def preprocess_sensors(self, windows: Samples, sensors: Sequence[str]) -> list[Tensor]:
        """Return one preprocessed tensor per sensor, for `windows` that hold only `sensors`. The others are zeros."""
        all_channels = torch.zeros(len(windows), self.spec.total_channels, self.spec.window)
        all_channels[:, self.spec.get_channel_indices(sensors)] = torch.from_numpy(windows)
        return self(all_channels, torch.tensor([[name in sensors for name in self.sensor_modules]]))


def make_classifier(
    logits: Callable[[list[Tensor]], Tensor], preprocessor: Preprocessor, sensors: Sequence[str]
) -> Callable[[Samples], Samples]:
    """Return a function from raw windows of `sensors` to logits, given `logits` of preprocessed windows."""
    return torch.no_grad()(lambda windows: logits(preprocessor.preprocess_sensors(windows, sensors)).numpy())


@contextlib.contextmanager
def _report_fixed_batch_size() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"The model runs only at one batch size ({summarize_error(error)}).\n{WRAPPER_HINT}"
        ) from error


@torch.no_grad()
def _check_capture(graph: Graph, inputs: Sequence[Tensor], expected: Tensor) -> None:
    with _report_fixed_batch_size():
        single_window_outputs = [
            run(graph, *(tensor[row : row + 1] for tensor in inputs)) for row in range(len(expected))
        ]
        results = [run(graph, *inputs), torch.cat(single_window_outputs)]
    tolerance = 2e-3 * max(1.0, float(expected.abs().max()))
    if not all(torch.allclose(result, expected, rtol=0, atol=tolerance) for result in results):
        raise InputError(
            "The model's answer to a window is not fixed: it is NaN, or depends on the other windows of the batch, "
            f"on stored state or on chance.\n{WRAPPER_HINT}"
        )


class TeacherModule(GraphModule):
    """The result of `load_teacher`. Its forward takes one preprocessed (batch, channels, ...) tensor per sensor."""

    def __init__(self, spec: ModelSpec, graph: Graph) -> None:
        super().__init__(graph)
        self.spec = spec

    def forward(self, *sensors: Tensor) -> Tensor:
        if len(sensors) != len(self.spec.sensors):
            raise TypeError(f"This teacher takes one tensor for each of {', '.join(self.spec.channels)}")
        return super().forward(*sensors)


def get_network_graph(adapter: Adapter, prepared: Sequence[Tensor]) -> Graph:
    """Return the model's graph for inputs like `prepared`. A teacher file holds one; any other model is captured."""
    shapes, model = [tuple(tensor.shape[1:]) for tensor in prepared], adapter.model
    if isinstance(model, TeacherModule) and list(model.graph.inputs.values()) == shapes:
        return model.graph.map_tensors(Tensor.detach)
    graph = capture_trainable(adapter, shapes)
    _check_capture(graph, prepared, adapter.compute_logits(prepared))
    return graph.replace_nodes(replace(node, layer=node.layer.partition(".")[2]) for node in graph.nodes)


def _capture_preprocessing(preprocessing: SensorPreprocessing, input_shape: Shape) -> Graph:
    """Return the graph of `preprocessing.layers`, with the `origin` of each node that an operator produced."""
    graph = capture_graph(preprocessing.layers, [input_shape])
    calls = {name: OperatorCall(operator) for name, operator in preprocessing.operators_by_layer.items()}
    return graph.replace_nodes(replace(node, origin=calls.get(node.layer)) for node in graph.nodes)


class Teacher:
    """The model as a graph, whose logits are checked against the model's on `windows` (n, channels, window)."""

    def __init__(self, adapter: Adapter, preprocessor: Preprocessor, windows: Tensor) -> None:
        self.spec = preprocessor.spec
        prepared = preprocessor(windows[:5])
        self._starts_with_zscore = all(
            preprocessing.starts_with_zscore for preprocessing in preprocessor.sensor_modules.values()
        )
        self._preprocessing = {
            name: _capture_preprocessing(preprocessing, (self.spec.channels[name], self.spec.window))
            for name, preprocessing in preprocessor.sensor_modules.items()
            if len(preprocessing.layers)
        }
        graph = convert_for_inference(get_network_graph(adapter, prepared))
        self.unfolded = convert_output_to_logits(graph, prepared)  # with its batch norms, and without the preprocessing
        with _report_fixed_batch_size():
            self._folded = bypass_concatenations(fold_batch_norms(graph))
            _check_capture(self.graph(), [windows[:5]], adapter.compute_logits(prepared))
        self._folded = convert_output_to_logits(self._folded, prepared)

    def graph(self, sensors: Sequence[str] | None = None) -> Graph:
        """Return the graph from raw samples of `sensors` (default: all) to logits. Absent sensors become zeros."""
        spans = self.spec.get_channel_slices(sensors)
        nodes = [Node("zscore", "zscore", {"input": Ref(SAMPLES)}, frozen=True)] * self._starts_with_zscore
        source = nodes[0].name if nodes else SAMPLES
        network_inputs = {}
        for name, (network_input, shape) in zip(self.spec.channels, self._folded.inputs.items(), strict=True):
            sensor_nodes = (
                self._build_sensor_nodes(name, source, spans)
                if name in spans
                else [make_absent_sensor_node(name, shape)]
            )
            network_inputs[network_input] = sensor_nodes[-1].name if sensor_nodes else source
            nodes += sensor_nodes
        nodes += [node.with_sources(network_inputs) for node in self._folded.nodes]
        channel_count = sum(self.spec.channels[name] for name in spans)
        graph = Graph({SAMPLES: (channel_count, self.spec.window)}, (), self._folded.output).with_nodes(nodes)
        # A model that takes its sensors stacked needs them neither split nor joined.
        for node in graph.nodes:
            if node.op == "cat" and node["axis"] == 1 and node.sources == [f"{name}.samples" for name in spans]:
                graph = graph.bypass_node(node.name, source)
        return simplify_operands(graph)

    def _build_sensor_nodes(self, name: str, source: str, spans: dict[str, slice]) -> list[Node]:
        nodes = []
        if len(spans) > 1:
            slice_args = {
                "input": Ref(source),
                "axis": 1,
                "start": spans[name].start,
                "stop": spans[name].stop,
                "step": 1,
            }
            nodes.append(Node(source := f"{name}.samples", "slice", slice_args, frozen=True))
        if preprocessing := self._preprocessing.get(name):
            names = dict.fromkeys(preprocessing.inputs, source) | {
                node.name: f"{name}.{node.name}" for node in preprocessing.nodes
            }
            nodes += [
                replace(node.with_sources(names), name=names[node.name], frozen=True) for node in preprocessing.nodes
            ]
        return nodes


def make_absent_sensor_node(name: str, shape: Shape) -> Node:
    """Return a node that gives zeros of (batch, *shape) in the place of the sensor `name`."""
    args = {
        "size": [Batch(), *shape],
        "dtype": torch.float32,
        "layout": None,
        "device": InputDevice(),
        "pin_memory": False,
    }
    return Node(f"{name}.absent", "aten.zeros.default", args, frozen=True)
