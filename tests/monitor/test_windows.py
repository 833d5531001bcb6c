from types import SimpleNamespace

import numpy as np
import pytest

from edgediag.monitor.states import SENSOR_FAULT, STOPPED
from edgediag.monitor.windows import WindowCounter
from edgediag.runtime.modes import Block

LENGTH = 1000
NOISE = 0.01 * np.random.default_rng(0).standard_normal(LENGTH)
IMPACTS = np.where(np.arange(LENGTH) % 100, NOISE, 0.1)
CONSTANT = np.full(LENGTH, 0.7)


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ((NOISE, 9.81 + NOISE), STOPPED),
        ((NOISE, CONSTANT), STOPPED),
        ((CONSTANT, CONSTANT), SENSOR_FAULT),
        ((NOISE, IMPACTS), SENSOR_FAULT),
        ((NOISE, 100 * NOISE), SENSOR_FAULT),
        ((NOISE, np.nan * NOISE), SENSOR_FAULT),
    ],
)
def test_undiagnosed_window_is_stopped_only_with_low_level_noise(channels, expected):
    block = Block(None, None, 1, {"vibration": np.array(channels, np.float32)}, 0, LENGTH, [()])
    setup = SimpleNamespace(config=SimpleNamespace(stopped_below={}), stopped_below={"vibration": [0.1, 0.1]})
    (run,) = WindowCounter().add(block, setup)
    assert run.condition == expected
