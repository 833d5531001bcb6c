import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.augmentation.variations import WIDE_VARIATIONS, Variations
from edgediag.signals.recording import Dataset, Recording

WINDOW = 32


def make_dataset(*signals):
    recordings = [
        Recording({"v": np.atleast_2d(signal).astype(np.float32)}, None, "synthetic", str(index))
        for index, signal in enumerate(signals)
    ]
    return Dataset(tuple(recordings), tuple(str(index) for index in range(len(signals))), None)


@pytest.mark.parametrize("lengths", [(5000, 64, 900, 200), (WINDOW, WINDOW + 1, WINDOW + 7, 47)])
def test_balanced_draw_gives_equal_class_counts_and_contiguous_windows(lengths):
    ramps = make_dataset(*(10_000 * index + np.arange(length) for index, length in enumerate(lengths)))
    rng = np.random.default_rng(0)
    for _ in range(20):
        windows, labels = sample_balanced_windows(ramps, 64, WINDOW, rng)
        assert np.bincount(labels).tolist() == [16] * 4
        assert (np.diff(windows) == 1).all()
        assert (windows[:, 0, 0] // 10_000 == labels).all()


def test_speed_variation_shifts_tone_up_to_its_limit():
    tone = make_dataset(np.sin(2 * np.pi * 0.1 * np.arange(9000)))
    windows, _ = sample_balanced_windows(tone, 2000, 2000, np.random.default_rng(0), Variations(speed=0.06))
    peaks = np.abs(np.fft.rfft(windows[:, 0])).argmax(1)
    assert 188 <= peaks.min() <= 191
    assert 209 <= peaks.max() <= 212


@given(st.integers(16, 300), st.floats(1e-6, 1e4), st.floats(-20, 20), st.integers(0, 99))
def test_variations_preserve_offset_scale_and_flat_channel(length, level, offset, seed):
    rng = np.random.default_rng(seed)
    signal = level * (offset + np.sin(np.arange(length)))
    windows, _ = sample_balanced_windows(make_dataset([signal, np.zeros(length)]), 40, length, rng, WIDE_VARIATIONS)
    assert windows.dtype == np.float32
    assert not windows[:, 1].any()
    assert np.allclose(windows[:, 0].mean(1) / level, offset, atol=0.3)
    assert np.allclose(np.log(windows[:, 0].std(1) / signal.std()), 0, atol=0.5)
