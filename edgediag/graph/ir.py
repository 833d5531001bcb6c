"""The graph that every model becomes: a list of nodes in execution order, each holding its own tensors.

An operator is one of ours (`run.py` lists them), or any ATen overload by name, such as `aten.relu.default`.
Graphs are never changed in place; an edit returns a new one that shares the untouched nodes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from edgediag.spec.preprocessing import Operator

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Ref:
    """The value of an earlier node, or of an input."""

    name: str


@dataclass(frozen=True)
class Batch:
    """A size that is a multiple of the batch size."""

    times: int = 1


@dataclass(frozen=True)
class InputDevice:
    """The device that the inputs are on."""


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """One use of a preprocessing operator. The consecutive nodes that compute it share this object."""

    operator: Operator


def map_leaves(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of the nested dicts and lists in `value`, with `transform` applied to each leaf."""
    if isinstance(value, dict):
        return {key: map_leaves(item, transform) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [map_leaves(item, transform) for item in value]
    return transform(value)


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of the nested dicts, lists and tuples in `value`."""
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(item)
    else:
        yield value


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    args: dict[str, Any]  # the first is called `input`, except in ATen operators that take no tensor first
    layer: str = ""  # the user's name for it, for messages
    frozen: bool = False  # preprocessing: never trained, pruned or quantized
    learned: tuple[str, ...] = ("weight", "bias", "params")  # the arguments that training changes
    origin: OperatorCall | None = None  # lets the export write the operator by name; it is not stored in files

    def __getitem__(self, key: str) -> Any:
        return self.args[key]

    @cached_property
    def sources(self) -> list[str]:
        return [leaf.name for leaf in iter_leaves(self.args) if isinstance(leaf, Ref)]

    @property
    def parameters(self) -> list[Tensor]:
        arguments = [] if self.frozen else [self.args.get(key) for key in self.learned]
        return [leaf for leaf in iter_leaves(arguments) if isinstance(leaf, Tensor)]

    @property
    def kind(self) -> str:
        """The operator without namespace and overload: `relu` for `aten.relu.default`."""
        return self.op.split(".")[1] if self.op.startswith("aten.") else self.op

    @property
    def title(self) -> str:
        return self.layer or self.name

    @property
    def is_layer(self) -> bool:
        """A convolution or linear layer that may be trained and pruned."""
        return self.op in ("conv", "linear") and not self.frozen

    def with_args(self, **changes: Any) -> "Node":
        return replace(self, args={**self.args, **changes})

    def with_batch_size(self, size: int) -> "Node":
        """Return this node with each `Batch` argument resolved for the batch size `size`."""
        return replace(
            self, args=map_leaves(self.args, lambda leaf: leaf.times * size if isinstance(leaf, Batch) else leaf)
        )

    def with_sources(self, names: Mapping[str, str]) -> "Node":
        """Return this node, reading `names[source]` instead of each source listed there."""
        if not any(source in names for source in self.sources):
            return self

        def rename(leaf: Any) -> Any:
            return Ref(names.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

        return replace(self, args=map_leaves(self.args, rename))


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: dict[str, Shape]  # without the batch axis
    nodes: tuple[Node, ...]
    output: str

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def users(self) -> dict[str, list[Node]]:
        users: dict[str, list[Node]] = {name: [] for name in (*self.inputs, *self.by_name)}
        for node in self.nodes:
            for source in dict.fromkeys(node.sources):
                users[source].append(node)
        return users

    @cached_property
    def varying(self) -> set[str]:
        """The names of the values that depend on an input. The others are constant, and cost nothing at run time."""
        names = set(self.inputs)
        for node in self.nodes:
            if names.intersection(node.sources):
                names.add(node.name)
        return names

    @cached_property
    def titles(self) -> dict[str, str]:
        """Each layer's name for messages, numbered where one module contains several layers."""
        layers = [node for node in self.nodes if node.is_layer]
        counts, seen = Counter(node.title for node in layers), Counter[str]()
        titles = {}
        for node in layers:
            seen[node.title] += 1
            titles[node.name] = node.title + f" #{seen[node.title]}" * (counts[node.title] > 1)
        return titles

    @property
    def is_opaque(self) -> bool:
        """Whether the graph holds an ONNX model, which can be run but not edited."""
        return any(node.op == "onnx" for node in self.nodes)

    def get_sole_user(self, name: str) -> Node | None:
        """Return the only node that reads `name`, or None if there are others or `name` is the output."""
        users = self.users[name]
        return users[0] if len(users) == 1 and name != self.output else None

    def find_ancestors(self, name: str) -> set[str]:
        """Return `name` and the name of every value that it is computed from."""
        names = {name}
        for node in reversed(self.nodes):
            if node.name in names:
                names.update(node.sources)
        return names

    def with_nodes(self, nodes: Iterable[Node], output: str | None = None) -> "Graph":
        """Return a graph of `nodes`, without those that the output does not depend on."""
        graph = Graph(self.inputs, tuple(nodes), output or self.output)
        required = graph.find_ancestors(graph.output)
        return replace(graph, nodes=tuple(node for node in graph.nodes if node.name in required))

    def replace_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """Return this graph with each of `nodes` replacing the node of the same name."""
        replacements = {node.name: node for node in nodes}
        return replace(self, nodes=tuple(replacements.get(node.name, node) for node in self.nodes))

    def bypass_node(self, name: str, source: str) -> "Graph":
        """Return this graph with every reader of `name` reading `source` instead."""
        nodes = (node.with_sources({name: source}) for node in self.nodes)
        return self.with_nodes(nodes, source if name == self.output else None)

    def map_tensors(self, transform: Callable[[Tensor], Any]) -> "Graph":
        """Return this graph with `transform` applied to each stored tensor."""

        def visit(leaf: Any) -> Any:
            return transform(leaf) if isinstance(leaf, Tensor) else leaf

        return self.replace_nodes(replace(node, args=map_leaves(node.args, visit)) for node in self.nodes)
