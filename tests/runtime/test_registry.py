"""A backend that is added with one class and one registry entry."""

import pytest

from edgediag import Diagnoser
from edgediag.backends.base import Backend
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.backends.registry import BACKENDS, BackendSpec
from edgediag.runtime.diagnoser import UnitsWarning
from tests.tiny_bundle import VIBRATION, WINDOW, make_tone, write_tiny_bundle


class MinimalBackend(Backend):
    """Implements only the abstract methods."""

    def __init__(self, model):
        self._engine = OnnxRuntimeBackend(model)
        self.shapes, self.auxiliary_inputs = self._engine.shapes, self._engine.auxiliary_inputs

    @classmethod
    def create_loader(cls, threads):
        return cls

    def compute_logits(self, windows, auxiliary=None):
        return self._engine.compute_logits(windows, auxiliary)

    def bind(self, tensors):
        return self._engine.bind(tensors)


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "minimal", BackendSpec("minimal", f"{__name__}:MinimalBackend", "CPU"))
    return write_tiny_bundle(tmp_path / "edge", sensors=[VIBRATION]).path


def test_registered_backend_diagnoses_with_fp32_file(bundle):
    diagnoser = Diagnoser(bundle, "minimal")
    assert diagnoser.students["vibration"].file.precision == "fp32"
    assert diagnoser.predict(vibration=make_tone("rotor")).label == "rotor"
    assert diagnoser.diagnose(vibration=make_tone("rotor", 4 * WINDOW)).label == "rotor"


@pytest.mark.parametrize("backend", ["native", "minimal"])
def test_units_warning_points_at_caller_of_predict(bundle, backend):
    diagnoser = Diagnoser(bundle, backend)
    with pytest.warns(UnitsWarning) as warnings:
        diagnoser.predict(vibration=make_tone("rotor") * 1000)
    assert warnings[0].filename == __file__
