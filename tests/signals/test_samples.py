"""Windowing, resampling, time columns and rate parsing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.readers.columns import Column
from edgediag.readers.rates import parse_rate
from edgediag.readers.time_columns import apply_time_columns, parse_time_column
from edgediag.signals.resample import resample, resample_blocks
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.errors import InputError
from tests.readers.savers import make_noise


@given(st.integers(0, 60), st.integers(1, 20), st.integers(1, 25))
def test_sliding_windows_equal_slices_at_each_hop(length, window, hop):
    samples = make_noise(0, length, 2)
    windows = make_sliding_windows(samples, window, hop)
    assert windows.shape[1:] == (2, window)
    assert windows.tolist() == [
        samples[:, start : start + window].tolist() for start in range(0, length - window + 1, hop)
    ]


def test_resampling_keeps_tones_and_offsets_and_does_not_alias():
    def make_tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate)[None].astype(np.float32)

    result = resample(100 + make_tone(1_000, 48_000) + make_tone(10_000, 48_000), 48_000, 12_000)
    error = np.abs(result - 100 - make_tone(1_000, 12_000))[0]
    assert error[200:-200].max() < 1e-3
    assert error.max() < 1, "the offset rings at the ends"


@given(st.lists(st.integers(500, 5_000), max_size=5), st.sampled_from([12_000, 25_600, 48_828]))
def test_blockwise_resampling_equals_single_pass(boundaries, rate):
    samples = make_noise(1, 5_000, 2)
    streamed = np.concatenate(
        list(resample_blocks(np.split(samples, sorted(boundaries), axis=1), 42_000, rate)), axis=1
    )
    np.testing.assert_allclose(streamed[:, 200:-200], resample(samples, 42_000, rate)[:, 200:-200], atol=1e-5)


def test_resampling_propagates_nan_only_to_nearby_samples_of_same_channel():
    samples = make_noise(0, 200_000, 2)
    samples[1, 100_000] = np.nan
    is_nan = np.isnan(resample(samples, 48_000, 12_000))
    assert not is_nan[0].any()
    assert is_nan[1, 25_000]
    assert is_nan[1].sum() < 2_500


@given(st.sampled_from([1_000, 12_000, 25_600, 42_000, 44_100, 51_200]), st.integers(4, 9), st.floats(0, 1e4))
def test_rounded_time_column_gives_exact_rate(rate, decimals, start):
    times = np.round(start + np.arange(8_000) / rate, decimals)
    assert parse_time_column(Column("time", times), "take") == (rate, ())


@pytest.mark.parametrize(
    "signal",
    [np.zeros(2_000), np.repeat([0.0, 1.0], 500), np.sin(np.arange(2_000) / 300), np.sin(np.arange(2_000) / 20)],
)
def test_flat_or_slow_signal_is_not_detected_as_time_column(signal):
    assert len(apply_time_columns([Column("", signal), Column("", make_noise(0, len(signal))[0])], "take")) == 2


@pytest.mark.parametrize("text", ["25600", "25600.0", "25 600 Hz", "25.6k", "25,6 kHz", "2.56E+04"])
def test_parse_rate_accepts_common_notations(text):
    assert parse_rate(text, "cell") == 25_600


@pytest.mark.parametrize("text", ["25,600", "25.600", "0", "-5", "nan", "1e999"])
def test_parse_rate_rejects_ambiguous_or_invalid_text(text):
    with pytest.raises(InputError, match="cell"):
        parse_rate(text, "cell")
