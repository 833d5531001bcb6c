import numpy as np
import onnx
import pytest
from onnx import helper

from edgediag.importers.onnx_size import measure_onnx_size
from edgediag.profiling import latency
from edgediag.profiling.memory import measure_memory
from tests.tiny_bundle import make_onnx_model, make_tone_model


def test_time_interleaved_alternates_calls_and_excludes_warmup(monkeypatch):
    order, clock = [], [0]

    def call(name, milliseconds):
        order.append(name)
        clock[0] += (milliseconds if len(order) > 2 else 1000) * 10**6

    monkeypatch.setattr(latency, "perf_counter_ns", lambda: clock[0])
    times = latency.time_interleaved(
        {"a": lambda: call("a", 1), "b": lambda: call("b", 3)}, warmup=1, runs=3, runs_per_batch=2
    )
    assert "".join(order) == "ab" + "aaabbb" + "aabb"
    assert times == {"a": latency.Latency(1, 1, 1, 1), "b": latency.Latency(3, 3, 3, 3)}


def test_peak_memory_excludes_parent_process(tmp_path):
    (tmp_path / "model.onnx").write_bytes(make_tone_model(1))
    parent_allocation = np.ones(200 * 2**20, np.uint8)
    assert (
        10
        < measure_memory(tmp_path / "model.onnx", "onnxruntime", threads=1).process_peak
        < parent_allocation.nbytes / 2**20
    )


@pytest.mark.parametrize(
    ("operator", "attributes", "input_shape", "weights", "macs"),
    [
        ("Conv", {"strides": [2], "group": 2}, (1, 4, 21), [(6, 2, 3), (6,)], 6 * 10 * 2 * 3),
        ("ConvTranspose", {"strides": [2]}, (1, 4, 10), [(4, 6, 3)], 4 * 10 * 6 * 3),
        ("Gemm", {"transB": 1}, (2, 7), [(5, 7), (5,)], 35),
        ("MatMul", {}, (1, 3, 7), [(7, 5)], 3 * 35),
        ("LSTM", {"hidden_size": 2}, (1, 9, 3), [(1, 8, 3), (1, 8, 2)], 9 * 8 * (3 + 2)),
    ],
)
def test_onnx_size_matches_expected_parameters_and_macs(tmp_path, operator, attributes, input_shape, weights, macs):
    arrays = {f"w{index}": np.ones(shape, np.float32) for index, shape in enumerate(weights)}
    node = helper.make_node(operator, ["x", *arrays], ["y"], **attributes)
    (tmp_path / "model.onnx").write_bytes(make_onnx_model([node], {"x": input_shape}, {"y": None}, arrays))
    size = measure_onnx_size(onnx.load(tmp_path / "model.onnx"), {"x": np.ones(input_shape, np.float32)})
    assert (size.parameters, size.macs) == (sum(array.size for array in arrays.values()), macs)
