"""Lowers one of a bundle's ONNX files to the fused steps that compute it."""

import math
from collections import Counter
from dataclasses import dataclass

from edgediag.compiler.named_operators import read_model
from edgediag.compiler.operation import Operation, make_unsupported_operator_error
from edgediag.compiler.operators import ANY_SHAPE_OPS, LOWERINGS
from edgediag.compiler.program import LazyTensor, Program, Shape, make_pointwise_tensor, to_matrix_shape
from edgediag.compiler.reading import OnnxGraph, OnnxNode
from edgediag.compiler.steps import Buffer, Capabilities, Step, load
from edgediag.spec.errors import InputError
from edgediag.spec.model import INVERSE_LEVELS, LOGITS, SAMPLES


@dataclass(frozen=True)
class Plan:
    steps: list[Step]  # in execution order
    buffers: list[Buffer]
    shapes: dict[str, Shape]  # by tensor name: the samples, then the auxiliary inputs, then the outputs
    auxiliary_inputs: tuple[str, ...] = ()  # the names of those that the model reads, sorted

    @property
    def macs(self) -> int:
        return sum(step.macs for step in self.steps)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.shapes.items()}


def plan_model(model: bytes, capabilities: Capabilities) -> Plan:
    """Return the plan of the ONNX file `model`. Raise UnsupportedError if it needs more than `capabilities`.

    Only a z-score and one plain copy read the samples, so a renderer may keep them in separate memory.
    """
    graph = read_model(model, capabilities.supports_spectra)
    if len(graph.shapes.get(SAMPLES, ())) != 3 or not {LOGITS, INVERSE_LEVELS} <= set(graph.outputs):
        raise InputError(f"The model lacks {SAMPLES}, {LOGITS} or {INVERSE_LEVELS}, so it is not one of a bundle's.")
    nodes = graph.list_required_nodes()
    _check_support({node.op for node in nodes} - LOWERINGS.keys(), capabilities)
    reader_counts = Counter([*graph.outputs, *(name for node in nodes for name in set(node.inputs))])
    program = Program(graph.shapes, graph.arrays, reader_counts, capabilities)
    samples = program.allocate(*to_matrix_shape(graph.shapes[SAMPLES]), SAMPLES)
    program.lazy_tensors[SAMPLES] = make_pointwise_tensor(load(samples), *samples.shape)
    if any(SAMPLES in node.inputs and node.op != "LayerNormalization" for node in nodes):
        program.materialize(SAMPLES)
    auxiliary_inputs = _find_auxiliary_inputs(graph, nodes)
    for name in auxiliary_inputs:
        program.stored_views[name] = program.allocate(*to_matrix_shape(graph.shapes[name]), name)

    for node in nodes:
        _lower_node(program, node)
    for name in graph.outputs:
        if all(buffer.name != name for buffer in program.buffers):
            program.store_named(name, program.allocate(*to_matrix_shape(graph.shapes[name]), name))
    operators = {type(step) for step in program.steps}
    _check_support({operator.__name__ for operator in operators - capabilities.operators}, capabilities)
    shapes = {name: graph.shapes[name] for name in (SAMPLES, *auxiliary_inputs, *graph.outputs)}
    return Plan(program.steps, program.buffers, shapes, auxiliary_inputs)


def _check_support(unsupported_names: set[str], capabilities: Capabilities) -> None:
    if unsupported_names:
        raise make_unsupported_operator_error(capabilities, ", ".join(sorted(unsupported_names)))


def _find_auxiliary_inputs(graph: OnnxGraph, nodes: list[OnnxNode]) -> tuple[str, ...]:
    """Return the sorted names of the graph inputs that `nodes` read, other than the samples."""
    defined_names = {"", SAMPLES, *graph.arrays, *(name for node in nodes for name in node.outputs)}
    names = tuple(sorted({name for node in nodes for name in node.inputs} - defined_names))
    for name in names:
        shape = graph.shapes[name]
        if len(shape) != 2 or shape[0] != 1 or shape[1] < 1:
            raise InputError(f"The model's auxiliary input {name!r} has the shape {shape}, expected (1, size).")
    return names


def _lower_node(program: Program, node: OnnxNode) -> None:
    operation = Operation(program, node)
    output_shape = operation.output_shape
    has_batch_axis = all(len(shape) > 1 and shape[0] == 1 for shape in (output_shape, operation.input_shape))
    is_supported_shape = output_shape and all(output_shape) and (has_batch_axis or node.op in ANY_SHAPE_OPS)
    operation.require(is_supported_shape, f"with the shape {output_shape}")
    operation.require(set(node.inputs) - {"", *program.arrays}, "of constants alone")
    output = LOWERINGS[node.op](operation)
    if isinstance(output, LazyTensor):
        program.lazy_tensors[node.outputs[0]] = output
    elif output is not None:
        program.stored_views[node.outputs[0]] = output
