from dataclasses import replace

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.backends.native.entry_points import generate_library_source
from edgediag.compiler.c.cost import estimate_microseconds
from edgediag.compiler.c.network import CAPABILITIES
from edgediag.compiler.memory import assign_offsets
from edgediag.compiler.plan import plan_model
from edgediag.compiler.steps import MatMul
from edgediag.spec.errors import InputError, UnsupportedError
from tests import students
from tests.tiny_bundle import make_tone_model


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.integers(1, 4)), max_size=12))
def test_buffers_with_overlapping_lifetimes_do_not_share_memory(buffers):
    sizes = {index: size for index, (size, _, _) in enumerate(buffers)}
    lifetimes = {index: range(start, start + length) for index, (_, start, length) in enumerate(buffers)}
    offsets, total_size = assign_offsets(sizes, lifetimes, 8)
    for stage in range(13):
        live_buffers = [index for index in sizes if stage in lifetimes[index]]
        addresses = [offsets[index] + element for index in live_buffers for element in range(sizes[index])]
        assert len(addresses) == len(set(addresses))
        assert all(0 <= address < total_size for address in addresses)
    assert not any(offset % 8 for offset in offsets.values())


def test_chain_of_layers_reuses_memory():
    lifetimes = {index: range(index, index + 2) for index in range(9)}
    _, total_size = assign_offsets(dict.fromkeys(lifetimes, 64), lifetimes, 8)
    assert total_size == 128


def test_generated_source_contains_no_text_from_model_file():
    model, text = onnx.load_from_string(make_tone_model(1)), '*/ "odd" \\ naïve'
    model.doc_string = model.graph.name = text
    for node in model.graph.node:
        node.name = text + node.op_type
        for names in (node.input, node.output):
            names[:] = [text if name == "power" else name for name in names]
    assert (
        generate_library_source(model.SerializeToString(), "AVX2")[1]
        == generate_library_source(make_tone_model(1), "AVX2")[1]
    )


def test_model_with_inconsistent_shapes_is_rejected():
    model = onnx.load_from_string(make_tone_model(1))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 300
    with pytest.raises(InputError, match="no valid ONNX file"):
        generate_library_source(model.SerializeToString(), "AVX2")


def test_operator_missing_from_renderer_table_is_rejected_by_name():
    capabilities = replace(CAPABILITIES, operators=CAPABILITIES.operators - {MatMul})
    with pytest.raises(UnsupportedError, match="native backend has no kernel for MatMul"):
        plan_model(make_tone_model(1), capabilities)


def test_latency_estimate_increases_with_model_size():
    models = make_tone_model(1), students.export_student("two_branches"), students.export_student("wide_branches")
    small, medium, large = map(estimate_microseconds, models)
    assert 0 < small < medium < large
