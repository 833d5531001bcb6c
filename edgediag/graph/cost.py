"""What a graph costs per window: parameters and multiply-accumulates."""

from torch import Tensor

from edgediag.graph.ir import Graph, Node, Ref, Shape, iter_leaves
from edgediag.graph.run import RECURRENT, SHAPE_BATCH, infer_shapes
from edgediag.spec.macs import LayerKind, count_macs
from edgediag.storage.manifest import Size

# The operators that cost MACs, each with the argument that its input is multiplied with.
_LAYERS: dict[str, tuple[LayerKind, str]] = {
    **dict.fromkeys(("conv", "conv1d", "conv2d"), ("conv", "weight")),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), ("conv_transpose", "weight")),
    **dict.fromkeys(("mm", "bmm"), ("matmul", "mat2")),
    **dict.fromkeys(RECURRENT, ("recurrent", "params")),
    "matmul": ("matmul", "other"),
    "linear": ("linear", "weight"),
    "scaled_dot_product_attention": ("attention", "key"),
}


def count_node_macs(node: Node, shapes_by_name: dict[str, Shape]) -> int:
    """Return the multiply-accumulates of `node` per window. `shapes_by_name` is at `SHAPE_BATCH`."""
    if node.op == "onnx":
        return int(node["macs"])
    if (layer := _LAYERS.get(node.op) or _LAYERS.get(node.kind)) is None:
        return 0
    values = iter_leaves([node["input"], node[layer[1]]])
    source, *operands = (
        shapes_by_name[value.name] if isinstance(value, Ref) else tuple(value.shape) for value in values
    )
    return count_macs(layer[0], source, operands, shapes_by_name.get(node.name, ())) // SHAPE_BATCH


def count_node_parameters(node: Node) -> int:
    """Return the number of weights in `node`, without batch-norm statistics and preprocessing constants."""
    if node.op == "onnx":
        return int(node["parameters"])
    weights = [value for key, value in node.args.items() if key not in ("mean", "variance")]
    return 0 if node.frozen else sum(leaf.numel() for leaf in iter_leaves(weights) if isinstance(leaf, Tensor))


def list_runtime_nodes(graph: Graph) -> list[Node]:
    """Return the nodes that depend on an input, and so run for each window."""
    return [node for node in graph.nodes if node.name in graph.varying]


def compute_size(graph: Graph) -> Size:
    """Return the parameter count and the MACs per window of `graph`."""
    shapes_by_name, nodes = infer_shapes(graph), list_runtime_nodes(graph)
    return Size(sum(map(count_node_parameters, nodes)), sum(count_node_macs(node, shapes_by_name) for node in nodes))
