"""Estimates a model's latency in the native backend. It uses no compiler and no clock, so it is deterministic."""

from edgediag.compiler.c.machine import AVX2, VectorUnit
from edgediag.compiler.c.network import CAPABILITIES
from edgediag.compiler.c.operator_tables import get_implementation
from edgediag.compiler.plan import plan_model
from edgediag.spec.model import FEATURES, SAMPLES

# Times are counted in vector operations. These two are fitted to a 3.2 GHz core that issues two per cycle.
_OPERATIONS_PER_MICROSECOND = 6400
_CALL_MICROSECONDS = 0.25
_STEP_OVERHEAD = 40
_SENSOR_CHECK_OPERATIONS = 4  # per vector of samples


def estimate_microseconds(model: bytes, unit: VectorUnit = AVX2) -> float:
    """Return the latency of `predict` for the ONNX file `model`. Raise UnsupportedError if it cannot be compiled."""
    plan = plan_model(model, CAPABILITIES)
    diagnosis_time = (_SENSOR_CHECK_OPERATIONS * plan.sizes[SAMPLES] + plan.sizes.get(FEATURES, 0) ** 2) / unit.lanes
    network_time = sum(_STEP_OVERHEAD + get_implementation(step).estimate_time(step, unit) for step in plan.steps)
    return _CALL_MICROSECONDS + (diagnosis_time + network_time) / _OPERATIONS_PER_MICROSECOND
