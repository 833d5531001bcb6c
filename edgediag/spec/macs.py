"""Multiply-accumulates (MACs) of one layer, from its shapes. Graphs and ONNX files share this count."""

from collections.abc import Sequence
from math import prod
from typing import Literal

Shape = tuple[int, ...]
LayerKind = Literal["conv", "conv_transpose", "linear", "matmul", "recurrent", "attention"]


def count_macs(kind: LayerKind, source: Shape, operands: Sequence[Shape], result: Shape) -> int:
    """Return a layer's MACs for a whole batch. `operands` are the shapes of its weights, or of attention's key."""
    match kind:
        case "conv" | "conv_transpose":
            return prod(result if kind == "conv" else source) * prod(operands[0][1:])
        case "linear":
            return prod(result[:-1]) * prod(operands[0])
        case "matmul":
            return prod(result) * source[-1]
        case "recurrent":
            return prod(source[:2]) * sum(prod(weight) for weight in operands if len(weight) > 1)
        case "attention":
            return (prod(source) + prod(result)) * operands[0][-2]
