import numpy as np

from edgediag.storage.probes import make_probe_windows
from tests.tiny_bundle import ACOUSTIC, VIBRATION


def test_probes_lie_at_the_calibrated_levels():
    probes = make_probe_windows([VIBRATION, ACOUSTIC], 512)
    assert (probes.shape, probes.dtype) == ((4, 2, 512), np.float32)
    np.testing.assert_allclose(probes.std(axis=2), [[0.075, 0.015]] * 4, rtol=1e-5)


def test_probes_never_change_because_bundles_store_their_logits():
    stored = [0.000944, 0.0053199, 0.0849183, 0.0013591, -0.0516958, 0.0041447, 0.1237632, 0.0262528]
    np.testing.assert_allclose(make_probe_windows([VIBRATION, ACOUSTIC], 512)[:, :, 100].ravel(), stored, atol=2e-7)
