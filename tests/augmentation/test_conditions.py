import numpy as np
import pytest
from scipy.signal import lfilter

from edgediag.augmentation.conditions import ConditionSampler, change_speed
from edgediag.signals.recording import Recording


def make_impacts(length, period=256, resonance=0.3):
    pulses = (np.arange(length) % period == 0) + 0.002 * np.random.default_rng(0).standard_normal(length)
    return lfilter([1], [1, -1.8 * np.cos(2 * np.pi * resonance), 0.81], pulses).astype(np.float32)[None]


@pytest.mark.parametrize("speed", [0.5, 0.75, 1.5])
def test_speed_change_scales_impact_rate_and_preserves_resonance(speed):
    original = 5 + make_impacts(round(4096 * speed))
    changed = change_speed(original, 4096)[0]
    assert (changed.mean(), changed.std()) == pytest.approx((original.mean(), original.std()), rel=1e-3)
    energy = (changed - 5) ** 2
    assert np.abs(np.fft.rfft(energy))[1 : round(24 * speed)].argmax() + 1 == 16 * speed
    assert np.abs(np.fft.rfft(changed - 5)).argmax() / 4096 == pytest.approx(0.3, abs=0.01)


def test_only_healthy_class_is_added_as_background():
    def measure_fraction_with_tone(healthy_label):
        tone = np.sin(2 * np.pi * np.arange(8192, dtype=np.float32) / 16)[None]
        recordings = [
            Recording({"a": samples}, None, "", label) for label, samples in (("bad", make_impacts(8192)), ("ok", tone))
        ]
        windows, recording_indices = ConditionSampler(recordings, [1, 0], ["a"], 1024, healthy_label).draw(
            200, np.random.default_rng(0)
        )
        power = np.abs(np.fft.rfft(windows[:, 0])) ** 2
        assert not recording_indices.any()
        return np.mean(power[:, 64] > 0.03 * power.sum(1))

    assert measure_fraction_with_tone(None) == 0
    assert 0.4 < measure_fraction_with_tone("ok") < 0.7


def test_speed_changes_only_in_sensor_with_impacts():
    tone = np.sin(2 * np.pi * np.arange(8192, dtype=np.float32) / 16)[None]
    recording = Recording({"hum": tone, "knock": make_impacts(8192)}, None, "")
    windows, _ = ConditionSampler([recording], [1], ["hum", "knock"], 2048, None).draw(64, np.random.default_rng(0))
    assert set(np.abs(np.fft.rfft(windows[:, 0])).argmax(1)) == {128}
    impacts_per_window = np.abs(np.fft.rfft(windows[:, 1] ** 2))[:, 3:16].argmax(1) + 3
    assert 0.25 < np.mean(impacts_per_window == 8) < 0.7


@pytest.mark.parametrize(("count", "length"), [(1, 2), (2, 7), (3, 101), (64, 16)])
def test_drawn_windows_are_finite_and_flat_channel_stays_flat(count, length):
    signals = {"a": np.concatenate([make_impacts(length), np.full((1, length), 3, np.float32)])}
    sampler = ConditionSampler([Recording(signals, None, "", "ok")], [1], ["a"], length, "ok")
    windows, _ = sampler.draw(count, np.random.default_rng(0))
    assert windows.shape == (count, 2, length)
    assert windows.dtype == np.float32
    assert np.isfinite(windows).all()
    assert np.allclose(windows[:, 1], 3)
