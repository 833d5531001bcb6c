"""Patches that skip work which a test does not check."""

import copy

from edgediag.importers.capture import capture_trainable
from edgediag.storage.checksum import compute_checksum

_GRAPH_CACHE = {}


def capture_with_cache(adapter, shapes):
    """Return `capture_trainable(adapter, shapes)`, cached for models whose `repr` determines their forward.

    Each caller still checks the graph against its model.
    """
    model_class = type(adapter.model)
    if model_class.__module__ != "edgediag.training.architectures" and model_class.__name__ != "ToneNet":
        return capture_trainable(adapter, shapes)
    weights_checksum = compute_checksum(tensor.numpy().tobytes() for tensor in adapter.state_dict().values())
    key = repr(adapter), adapter.stacked, adapter.layout, adapter.marks_dropout, tuple(shapes), weights_checksum
    if key not in _GRAPH_CACHE:
        _GRAPH_CACHE[key] = copy.deepcopy(capture_trainable(adapter, shapes))
    return copy.deepcopy(_GRAPH_CACHE[key])


def patch_max_varied_windows(patch):
    """Limit the variations of the calibration set that a federation's sites answer to 256, instead of thousands."""
    patch.setattr("edgediag.federation.varied_windows._MAX_WINDOWS", 256)
