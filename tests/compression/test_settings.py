from pathlib import Path

import numpy as np

from edgediag.compression.settings import parse_settings


def test_equivalent_setting_values_parse_equal():
    canonical = {"window": 64, "classes": ["a", "b"], "modality": ["x=0,1"], "effort": "quick", "target": "t.toml"}
    as_text = {"window": "64", "classes": "a, b,", "modality": "x=0,1", "effort": "Quick", "target": Path("t.toml")}
    as_numpy = canonical | {"window": np.int64(64), "classes": np.array(["a", "b"]), "modality": {"x": [0, 1]}}
    assert len({parse_settings(values | {"normalize": "none"}) for values in (canonical, as_text, as_numpy)}) == 1
