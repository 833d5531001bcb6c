"""Converts a federation's files from earlier releases to the current form: knowledge files and saved rounds."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

StoredTensor = TypeVar("StoredTensor")

_FORMAT_1_KEYS = {
    "counts",
    "reliability",
    "dispersion",
    "prototype_relations",
    "sensitivity_relations",
    "soft_outputs",
    "strangeness",
}


def migrate_knowledge_tensors(
    tensors: Mapping[str, StoredTensor], class_count: int
) -> dict[str, StoredTensor | NDArray[np.float32]]:
    """Return a knowledge file's `tensors` with the keys of the current format. Added values are NumPy arrays.

    A file of format 1 becomes one with zero varied windows. Any other set of keys is left for the caller to validate.
    """
    migrated: dict[str, StoredTensor | NDArray[np.float32]] = dict(tensors)
    if tensors.keys() == _FORMAT_1_KEYS:
        migrated["varied_outputs"] = np.zeros((0, class_count), np.float32)
        migrated["varied_check"] = np.zeros(0, np.float32)
    return migrated


def migrate_round_settings(saved_settings: Mapping[str, Any], run_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved round's settings, with the value from `run_settings` for each key that its release lacked.

    A setting that was added after the round was saved therefore does not prevent the run from resuming.
    """
    return {**run_settings, **saved_settings}
