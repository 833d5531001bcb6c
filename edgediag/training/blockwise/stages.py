"""Splits a graph into blocks (ScaleFL, Wu et al.). A stage is the graph on which one block is trained."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from msgspec import Struct
from torch import Tensor

from edgediag.graph.ir import Batch, Graph, Node, Ref, Shape
from edgediag.graph.run import RECURRENT, SHAPE_BATCH, infer_shapes
from edgediag.training.relations import find_feature_name

_MODULE_FRAMES = 16  # an output module sees its block's output at this resolution


class Block(Struct, frozen=True):
    """A range of indices in the graph's list of nodes."""

    first_trained: int  # before `start` where the end of the previous block is trained too
    start: int
    stop: int


@dataclass(frozen=True)
class Stage:
    graph: Graph  # frozen nodes, then trained ones, then the output module
    summaries: tuple[str, ...]  # the names of the values that summarize the block's output


class BlockSplitter:
    """Finds the valid block boundaries of a graph, plans its blocks, and builds their output modules."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._shapes = graph, infer_shapes(graph)

    @cached_property
    def cuts(self) -> list[int]:
        """The node indices at which a block can start or stop.

        They are both ends of the trainable nodes, and each index before a layer where all live values have a batch
        axis.
        """
        larger_batch_shapes = infer_shapes(self.graph, SHAPE_BATCH + 1)

        def has_batch_axis(name: str) -> bool:
            shape = self._shapes.get(name, ())
            return shape[:1] == (SHAPE_BATCH,) and larger_batch_shapes[name] == (SHAPE_BATCH + 1, *shape[1:])

        def include_weight_nodes(index: int) -> int:
            weights = set().union(*map(self.graph.find_ancestors, nodes[index].sources[1:])) - self.graph.varying
            while index and nodes[index - 1].name in weights:
                index -= 1
            return index

        nodes = self.graph.nodes
        body = self.graph.find_ancestors(find_feature_name(self.graph))
        layers = [
            index for index, node in enumerate(nodes) if _is_compute_layer(node) and node.name in self.graph.varying
        ]
        layers = [index for index in layers if nodes[index].parameters or nodes[index].sources[1:]]  # not frozen
        # A block starts at a layer whose input has a time axis, so the head and squeeze-excite gates are not split off.
        temporal_layers = [index for index in layers[1:] if len(self._shapes.get(nodes[index].sources[0], ())) > 2]
        start_layers = [
            index for index in temporal_layers or layers[1:] if not temporal_layers or nodes[index].name in body
        ]
        first = next(index for index, node in enumerate(nodes) if node.parameters)
        candidates = sorted({include_weight_nodes(index) for index in (first, *start_layers)})
        valid_cuts = [index for index in candidates if all(map(has_batch_axis, get_live_values(self.graph, index)))]
        return [*[0] * (candidates[0] not in valid_cuts), *valid_cuts, len(nodes)]

    def build_output_module(self, block: Block) -> list[Node]:
        """Return the nodes that replace the network after `block`: a convolution on each pooled output, then a head."""
        if block.stop == len(self.graph.nodes):
            return []
        generator = torch.Generator().manual_seed(block.stop)
        nodes: list[Node] = []

        def add_node(op: str, source: str | list[str], role: str = "", /, **args: object) -> str:
            references = Ref(source) if isinstance(source, str) else [Ref(name) for name in source]
            nodes.append(Node(f"module{block.stop}.{len(nodes)}{role}", op, {"input": references, **args}))
            return nodes[-1].name

        def create_weights(*shape: int) -> dict[str, Tensor]:
            weight = torch.randn(shape, generator=generator) / math.sqrt(math.prod(shape[1:]))
            return {"weight": weight, "bias": torch.zeros(shape[0])}

        def add_time_average(source: str, width: int, role: str = "") -> str:
            return add_node("reshape", add_node("reduce", source, how="mean", axes=[2]), role, shape=[Batch(), width])

        block_nodes = [node for node in self.graph.nodes[block.start : block.stop] if node.name in self.graph.varying]
        time_first = next(node for node in reversed(block_nodes) if _is_compute_layer(node)).op != "conv"
        features, feature_count = [], 0
        for name in (node.name for node in block_nodes if node.name in get_live_values(self.graph, block.stop)):
            shape: Shape = self._shapes[name][1:]
            if time_first and len(shape) == 2:
                name = add_node("permute", name, axes=[0, 2, 1])
                shape = shape[::-1]
            channels = math.prod(shape[:1])
            frames = math.prod(shape[1:])
            if len(shape) != 2:
                name = add_node("reshape", name, shape=[Batch(), channels, frames])
            add_time_average(name, channels, ".summary")
            if (step := frames // _MODULE_FRAMES) > 1:
                name = add_node("max_pool", name, kernel=[step], stride=[step], padding=[0], ceil_mode=False)
            width = min(max(channels, 32), 64)
            name = add_node(
                "conv", name, **create_weights(width, channels, 3), stride=[1], padding=[1], dilation=[1], groups=1
            )
            norm_tensors = {key: torch.full((width,), fill) for key, fill in _BATCH_NORM_INITIAL_VALUES.items()}
            name = add_node("aten.relu.default", add_node("batch_norm", name, **norm_tensors, eps=1e-5))
            features.append(add_time_average(name, width))
            feature_count += width
        add_node(
            "linear",
            add_node("cat", features, axis=1),
            **create_weights(self._shapes[self.graph.output][1], feature_count),
        )
        return nodes

    def plan(self, fits: Callable[[Block], bool]) -> list[Block] | None:
        """Return the fewest blocks that `fits` accepts, found greedily, or None if there are none.

        Each block also trains the previous block's last layer, if that fits.
        """
        cuts, blocks, cut_index = self.cuts, list[Block](), 0
        if fits(full_block := Block(0, 0, cuts[-1])):
            return [full_block]
        while cut_index < len(cuts) - 1:
            candidates = (
                Block(cuts[first], cuts[cut_index], cuts[cut_index + 1]) for first in (max(cut_index - 1, 0), cut_index)
            )
            if (block := next(filter(fits, candidates), None)) is None:
                return None
            cut_index += 1
            while cut_index < len(cuts) - 1 and fits(
                longer := Block(block.first_trained, block.start, cuts[cut_index + 1])
            ):
                block, cut_index = longer, cut_index + 1
            blocks.append(block)
        return blocks

    def iter_smallest_blocks(self) -> Iterator[Block]:
        return (Block(start, start, stop) for start, stop in pairwise(self.cuts))


_BATCH_NORM_INITIAL_VALUES = {"weight": 1.0, "bias": 0.0, "mean": 0.0, "variance": 1.0}


def _is_compute_layer(node: Node) -> bool:
    return node.is_layer or node.op in RECURRENT


def get_live_values(graph: Graph, index: int) -> list[str]:
    """Return the names of the values that are defined before the node `index`, and are read at or after it."""
    read = {source for node in graph.nodes[index:] for source in node.sources}
    return [name for name in (*graph.inputs, *(node.name for node in graph.nodes[:index])) if name in read]


def build_stage(graph: Graph, block: Block, module: Sequence[Node]) -> Stage:
    """Return the stage that trains `block` of `graph`, followed by the output `module`."""
    frozen = [replace(node, frozen=True) for node in graph.nodes[: block.first_trained]]
    nodes = (*frozen, *graph.nodes[block.first_trained : block.stop], *module)
    summaries = tuple(node.name for node in module if node.name.endswith(".summary")) or (find_feature_name(graph),)
    stage_graph = Graph(graph.inputs, nodes, module[-1].name if module else graph.output)
    needed = set().union(*map(stage_graph.find_ancestors, (*summaries, stage_graph.output)))
    return Stage(replace(stage_graph, nodes=tuple(node for node in nodes if node.name in needed)), summaries)
