"""Compress motor and bearing fault classifiers for the edge, without losing the rare fault."""

import importlib
import os
from typing import TYPE_CHECKING

# ONNX Runtime reads this at import, and its official builds report usage unless it is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from edgediag.baseline.job import fit_baseline
    from edgediag.compression.job import compress
    from edgediag.federation.job import describe, fuse
    from edgediag.federation.simulation import simulate
    from edgediag.graph.storage import load_student
    from edgediag.importers.network import load_teacher
    from edgediag.runtime.diagnoser import Diagnoser
    from edgediag.spec.errors import GuardError, InputError
    from edgediag.training.job import train

__all__ = [
    "Diagnoser",
    "GuardError",
    "InputError",
    "compress",
    "describe",
    "fit_baseline",
    "fuse",
    "load_student",
    "load_teacher",
    "simulate",
    "train",
]

# Imported on first use: a device has no torch, and `edgediag --help` should start quickly.
_MODULES_BY_NAME = {
    "compress": "compression.job",
    "fit_baseline": "baseline.job",
    "train": "training.job",
    "load_teacher": "importers.network",
    "describe": "federation.job",
    "fuse": "federation.job",
    "simulate": "federation.simulation",
    "load_student": "graph.storage",
    "Diagnoser": "runtime.diagnoser",
    "GuardError": "spec.errors",
    "InputError": "spec.errors",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'edgediag' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgediag.{_MODULES_BY_NAME[name]}"), name)
