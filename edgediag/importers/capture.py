"""Captures a PyTorch module as a graph with `torch.export`."""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from edgediag.graph.ir import Batch, Graph, InputDevice, Node, Ref, Shape, iter_leaves, map_leaves
from edgediag.graph.run import run_node
from edgediag.importers.function_modes import MARKED_DROPOUT, SizeRecorder
from edgediag.importers.lowering import Call, lower_call
from edgediag.importers.trainable import convert_for_inference, mark_parameters
from edgediag.spec.errors import InputError

# The module is traced at a prime batch size that divides none of the sizes that it uses. So a traced size depends on
# the batch exactly when it is a multiple of that prime. Tracing computes nothing, so a large batch has no cost.
_BATCH_PRIMES = (211, 223, 227, 229, 233, 239, 241)
_SIZE_ARGUMENTS = ("shape", "size", "sizes", "repeats", "start", "stop", "end")

WRAPPER_HINT = """\
Give edgediag a module whose forward maps windows to logits by one fixed path, for example:

class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = YourModel()

    def forward(self, windows):
        return self.model.classifier(self.model.features(windows))"""


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress logging, warnings, stdout and stderr, such as those of PyTorch's exporters and the user's model."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    sink = io.StringIO()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def capture_graph(module: nn.Module, input_shapes: Sequence[Shape]) -> Graph:
    """Return the inference graph of `module`.

    It must be in eval mode, take one (batch, *shape) tensor per entry of `input_shapes`, and return one tensor.
    """
    return convert_for_inference(capture_trainable(module, input_shapes))


def capture_trainable(module: nn.Module, input_shapes: Sequence[Shape]) -> Graph:
    """Like `capture_graph`, but keep dropout, shared tensors and computed weights, as `trainable.py` describes."""
    try:
        with suppress_output():
            with SizeRecorder() as recorder, torch.no_grad():
                module(*(torch.ones(2, *shape) for shape in input_shapes))
            batch = next(prime for prime in _BATCH_PRIMES if all(size % prime for size in recorder.sizes if size))
            program = torch.export.export(module, tuple(torch.empty(batch, *shape) for shape in input_shapes))
            program = program.run_decompositions({})  # only removes in-place operators
    except Exception as error:  # the user's forward can raise anything
        cause = "its control flow depends on the data" if "data-dependent" in str(error) else summarize_error(error)
        raise InputError(f"The model cannot be captured: {cause}.\n{WRAPPER_HINT}") from error
    return _ProgramTranslator(program, batch).build_graph(input_shapes)


def _get_traced_shape(node: Any) -> Shape:
    value = next(iter_leaves(node), None)
    example = next(iter_leaves(value.meta.get("val")), None) if isinstance(value, fx.Node) else None
    return tuple(example.shape) if isinstance(example, Tensor) else ()


class _ProgramTranslator:
    """Translates an exported program in one pass. Constants are folded here, so that lowering rules see the weights."""

    def __init__(self, program: torch.export.ExportedProgram, batch: int) -> None:
        self.program, self.batch = program, batch
        self.nodes: list[Node] = []
        self.values: dict[str, Any] = {}
        self.layer = ""
        self.parameters: dict[int, Tensor] = {}  # by id, as is `computed`, the tensors derived from them
        self.computed: dict[int, tuple[Tensor, Ref]] = {}

    def build_graph(self, input_shapes: Sequence[Shape]) -> Graph:
        signature = self.program.graph_signature
        state = {**self.program.state_dict, **self.program.constants}
        inputs = {f"input{index}": shape for index, shape in enumerate(input_shapes)}
        self.values = {
            str(name): Ref(input_name) for name, input_name in zip(signature.user_inputs, inputs, strict=True)
        }
        tensors = {spec.arg.name: state[spec.target] for spec in signature.input_specs if spec.target}
        detached = {id(tensor): tensor.detach() for tensor in tensors.values()}  # a shared tensor is detached once
        self.values |= {name: detached[id(tensor)] for name, tensor in tensors.items()}
        self.parameters = {id(self.values[name]): tensor for name, tensor in tensors.items() if tensor.requires_grad}
        for call in self.program.graph.nodes:
            if call.op == "call_function" and "_assert" not in str(call.target):
                self.values[call.name] = self._translate(call)
        output = self.values[str(signature.user_outputs[0])]
        if not isinstance(output, Ref):
            raise InputError("The model's output does not depend on its input. Check its forward method.")
        return mark_parameters(Graph(inputs, (), output.name).with_nodes(self.nodes), self.parameters)

    def _translate(self, call: fx.Node) -> Any:
        def resolve_leaf(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return InputDevice()
            return self.values.get(leaf.name) if isinstance(leaf, fx.Node) else leaf

        if call.target is operator.getitem:
            source, index = map_leaves(call.args, resolve_leaf)
            return source[index] if isinstance(source, tuple) else self._emit("getitem", input=source, index=index)
        op, shape = str(call.target), _get_traced_shape(call)
        if op == MARKED_DROPOUT:
            source, rate, op = map_leaves(call.args, resolve_leaf)
            return self._emit(op, input=source, p=rate, train=False) if rate else source
        if op == "edgediag.onnx.default":
            return self._emit("onnx", **map_leaves(_bind_arguments(call), resolve_leaf))
        if not op.startswith("aten.") or not all(isinstance(size, int) for size in shape):
            raise InputError(f"The model uses {op}, whose path or size depends on the data.\n{WRAPPER_HINT}")
        self.layer = next(reversed(call.meta.get("nn_module_stack", {}).values()), ("",))[0]
        args = map_leaves(_bind_arguments(call), resolve_leaf)
        example = call.meta.get("val")
        has_multiple_results = isinstance(example, (list, tuple))
        # Where a lowering gives only the first result, the others (indices, masks) must be unused.
        uses_first_result_only = not has_multiple_results or all(
            user.args[1] == 0 or not user.users for user in call.users
        )
        is_complex = any(isinstance(leaf, Tensor) and leaf.is_complex() for leaf in iter_leaves(example))
        op_name = op.split(".")[1]
        if not is_complex and (uses_first_result_only or op_name in ("split", "split_with_sizes", "chunk", "unbind")):
            lowered = lower_call(Call(op_name, args, _get_traced_shape(call.args[:1]), shape, self._emit))
            if lowered is not None:
                return (lowered, None, None) if has_multiple_results and not isinstance(lowered, tuple) else lowered
        return self._emit(op, **args)

    def _emit(self, op: str, **args: Any) -> Any:
        def mark_batch_size(leaf: Any) -> Any:
            return Batch(leaf // self.batch) if isinstance(leaf, int) and leaf and leaf % self.batch == 0 else leaf

        if op != "slice" or args["axis"] == 0:  # along another axis, a bound may be a sum of sizes
            args |= {key: map_leaves(args[key], mark_batch_size) for key in _SIZE_ARGUMENTS if key in args}
        node = Node(f"{op.removeprefix('aten.').split('.')[0]}_{len(self.nodes)}", op, args, self.layer)
        if any(isinstance(leaf, (Ref, Batch)) for leaf in iter_leaves(args)):
            return self._append(node)
        result = run_node(node, {}, self.batch, torch.device("cpu"))
        sources = {id(leaf) for leaf in iter_leaves(args)}
        if id(result) not in sources and sources & (self.parameters.keys() | self.computed.keys()):
            result_ref = self._append(node)
            for index, tensor in enumerate(iter_leaves(result)):
                item = Node(f"{node.name}_{index}", "getitem", {"input": result_ref, "index": index}, self.layer)
                self.computed[id(tensor)] = tensor, result_ref if tensor is result else self._append(item)
        return result

    def _append(self, node: Node) -> Ref:
        args = map_leaves(node.args, lambda leaf: self.computed.get(id(leaf), (None, leaf))[1])
        self.nodes.append(node.with_args(**args))
        return Ref(node.name)


def _bind_arguments(call: fx.Node) -> dict[str, Any]:
    """Return every argument of an ATen `call` by name, in schema order and with defaults filled in."""
    named = {}
    for index, argument in enumerate(call.target._schema.arguments):  # type: ignore[union-attr]
        name = "input" if index == 0 and "Tensor" in str(argument.type) else argument.name
        named[name] = (
            call.args[index] if index < len(call.args) else call.kwargs.get(argument.name, argument.default_value)
        )
    return named
