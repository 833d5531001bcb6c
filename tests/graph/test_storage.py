import pytest
import torch

from edgediag.graph.ir import Graph, Node, Ref
from edgediag.graph.storage import from_bytes, to_bytes
from edgediag.spec.errors import InputError


def serialize_node(op, **args):
    return to_bytes(Graph({"x": (1, 8)}, (Node("y", op, {"input": Ref("x"), **args}),), "y"))


def test_torch_dtypes_and_layouts_round_trip():
    args = {"dtype": torch.float64, "layout": torch.strided, "memory_format": torch.channels_last}
    assert from_bytes(serialize_node("aten.zeros_like.default", **args)).nodes[0].args == {"input": Ref("x"), **args}


@pytest.mark.parametrize("name", ["version", "float99"])
def test_loading_rejects_other_torch_attributes(name):
    data = serialize_node("aten.zeros_like.default", dtype=torch.float64).replace(b"float64", name.encode())
    with pytest.raises(InputError, match=f"torch.{name}"):
        from_bytes(data)


def test_loading_rejects_unknown_reduction_method():
    assert from_bytes(serialize_node("reduce", how="amin", axes=[2])).nodes[0]["how"] == "amin"
    with pytest.raises(InputError, match="calls reduce"):
        from_bytes(serialize_node("reduce", how="tolist", axes=[2]))
