import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from edgediag.monitor.statistics import SensorStatistics, Unit
from edgediag.spec.statistics import compute_kurtosis, compute_level


def compute_statistics(samples, rate, unit, cuts=()):
    statistics = SensorStatistics("vibration", len(samples), unit)
    for chunk in np.split(samples.astype(np.float32), sorted(cuts), axis=1):
        statistics.add(chunk, rate)
    return statistics.flush()


@given(st.sets(st.integers(1, 4999), max_size=6), st.sampled_from([0, 9.81]))
def test_statistics_match_reference_for_any_chunking_and_offset(cuts, offset):
    samples = offset + 0.01 * np.random.default_rng(0).laplace(size=(2, 5000))
    for channel, measured in zip(samples, compute_statistics(samples, 8000, Unit(2), cuts), strict=True):
        expected = 2 * channel.std(), 2 * np.abs(channel - channel.mean()).max(), stats.kurtosis(channel, fisher=False)
        assert (measured.rms, measured.peak, measured.kurtosis) == pytest.approx(expected, rel=1e-3)
        assert measured.velocity_rms is None
        assert measured.rms == pytest.approx(2 * compute_level(channel), rel=1e-3)
        assert measured.kurtosis == pytest.approx(compute_kurtosis(channel), rel=1e-3)


@pytest.mark.parametrize("rate", [2560, 42_000])
@pytest.mark.parametrize(("hertz", "gain"), [(4, 0), (16.3, 1), (159.2, 1), (980, 1), (1100, 0)])
def test_tone_velocity_is_acceleration_over_angular_frequency(rate, hertz, gain):
    tone = 1 + np.sqrt(2) * np.sin(2 * np.pi * hertz * np.arange(3 * rate) / rate)[None]  # an RMS of 1, on gravity
    in_mm_per_s = 0.5 * 9806.65 / (2 * np.pi * hertz)
    (measured,) = compute_statistics(tone, rate, Unit.parse("0.5 G"), range(1000, 3 * rate, 1000))
    assert measured.velocity_rms / in_mm_per_s == pytest.approx(gain, abs=0.01)
    assert compute_statistics(tone, rate, Unit.parse("in/s"))[0].velocity_rms / 25.4 == pytest.approx(gain, abs=0.01)


def test_unmeasurable_statistics_are_none():
    constant, non_finite = compute_statistics(np.array([[0.7] * 3000, [np.nan] * 3000]), 1500, Unit.parse("m/s²"))
    assert (constant.rms, constant.kurtosis, constant.velocity_rms, non_finite.rms, non_finite.peak) == (
        0,
        None,
        None,
        None,
        None,
    )
