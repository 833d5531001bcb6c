"""Assertions that the gated, the sliced, the exported and the compiled forms of a model agree."""

import numpy as np
import onnx
import torch

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.compression.channels import analyze_channels
from edgediag.compression.surgery import apply_gates, remove_channels
from edgediag.export.onnx_model import to_onnx
from edgediag.graph.run import predict


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4 * max(np.abs(expected).max(), 1e-2))


def compute_outputs(backend, windows):
    """Run `backend` on each of `windows` through one bound call. Return each output by name, as (windows, size)."""
    tensors = {name: np.empty(shape, np.float32) for name, shape in backend.shapes.items()}
    run_bound, results = backend.bind(tensors), {name: [] for name in tensors if name != "samples"}
    for tensors["samples"][...] in windows:
        run_bound()
        for name, rows in results.items():
            rows.append(tensors[name].flatten())
    return {name: np.array(rows) for name, rows in results.items()}


def assert_same_outputs(actual, expected, tolerance):
    """Assert that each output is within `tolerance` times its largest expected magnitude."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance * np.abs(values).max(), err_msg=name)


def make_random_keep_mask(channels, rng):
    """Return a mask that drops some, but never all, of the channels in each group."""
    keep_mask = channels.make_keep_mask()
    for group in channels.groups:
        if group.layers and len(group.units) > 1:
            keep_mask[rng.choice(group.units, rng.integers(1, len(group.units)), replace=False)] = False
    return keep_mask


def assert_removal_is_exact(graph, windows, rng):
    """Close random gates, assert that slicing those channels out changes no prediction, and return the sliced graph."""
    channels = analyze_channels(graph)
    keep_mask = make_random_keep_mask(channels, rng)
    gates = torch.from_numpy(keep_mask * np.r_[1, rng.uniform(0.5, 1.5, len(keep_mask) - 1)]).float()
    gated_graph = apply_gates(graph, channels, gates)
    sliced = remove_channels(gated_graph, channels, keep_mask)
    assert_close(predict(sliced, windows), predict(gated_graph, windows))
    return sliced


def assert_export_matches(graph, windows, as_images=True):
    model = to_onnx(graph, as_images)
    assert_close(OnnxRuntimeBackend(model).compute_logits(windows.numpy()), predict(graph, windows))
    return onnx.load_from_string(model)
