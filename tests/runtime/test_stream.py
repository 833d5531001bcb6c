"""Streams and whole recordings on both CPU backends."""

import io
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag import Diagnoser, InputError
from edgediag.runtime.sources import read_raw_blocks
from tests.tiny_bundle import CLASSES, RATE, WINDOW, make_sensor_tones, make_tone, write_tiny_bundle

ALL_CLASSES_SIGNAL = np.concatenate([make_tone(label, 2 * WINDOW) for label in CLASSES])


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def diagnoser(request, tmp_path_factory):
    return Diagnoser(write_tiny_bundle(tmp_path_factory.mktemp("stream") / "edge").path, request.param)


@given(
    boundaries=st.lists(st.integers(0, len(ALL_CLASSES_SIGNAL)), max_size=8),
    hop=st.integers(50, 3 * WINDOW),
    rate=st.sampled_from([None, RATE, 6000, 11025]),
)
def test_results_are_independent_of_chunk_boundaries(diagnoser, boundaries, hop, rate):
    stream = diagnoser.stream(rate=rate, hop=hop)
    edges = pairwise([0, *sorted(boundaries), len(ALL_CLASSES_SIGNAL)])
    results = [
        result for start, end in edges for result in stream.feed(vibration=ALL_CLASSES_SIGNAL[start:end])
    ] + stream.finish()
    single_chunk_results = list(
        diagnoser.stream(rate=rate, hop=hop).iterate_diagnoses([{"vibration": ALL_CLASSES_SIGNAL}])
    )
    length = round(len(ALL_CLASSES_SIGNAL) * RATE / (rate or RATE))
    assert [result.start for result in results] == list(range(0, length - WINDOW + 1, hop))
    np.testing.assert_allclose(
        [result.confidence for result in results], [result.confidence for result in single_chunk_results], atol=0.02
    )


def test_summary_reports_share_of_intermittent_fault(diagnoser):
    summary = diagnoser.diagnose(
        vibration=np.concatenate([make_tone("healthy", 9 * WINDOW), make_tone("rotor", WINDOW + 5)])
    )
    assert (summary.label, summary.mode, summary.windows) == ("healthy", "vibration", 10)
    assert summary.shares == {"healthy": 0.9, "bearing": 0.0, "rotor": 0.1}
    assert summary.confidence == pytest.approx(0.9, abs=0.02)


def test_clipping_is_detected_despite_resampling(diagnoser):
    signals = make_sensor_tones("bearing", 30 * WINDOW, rate=3 * RATE)
    signals["acoustic"] = np.clip(signals["acoustic"], -0.017, 0.017)
    summary = diagnoser.diagnose(rate=3 * RATE, **signals)
    assert (summary.shares["bearing"], summary.windows, summary.clipped) == (1, 10, {"acoustic": 10})
    assert diagnoser.diagnose(rate=3 * RATE, vibration=np.full(30 * WINDOW, 0.7)).undiagnosed == 10


def test_too_low_sample_rate_is_rejected(diagnoser):
    signals = make_sensor_tones("rotor", 4 * WINDOW, RATE // 4)
    with pytest.raises(InputError, match="lacks much of the band"):
        diagnoser.diagnose(rate=RATE // 4, **signals)
    with pytest.raises(InputError, match="lacks much of the band"):
        diagnoser.stream(rate=RATE // 4).feed(**signals)


@pytest.mark.parametrize("rate", [RATE, 2 * RATE])
def test_mode_follows_sensor_dropout_and_recovery(diagnoser, rate):
    signals, stream = make_sensor_tones("rotor", 40 * WINDOW * rate // RATE, rate), diagnoser.stream(rate=rate)
    results = list(stream.iterate_diagnoses([signals, {"vibration": signals["vibration"]}, signals]))
    assert [result.label for result in results] == ["rotor"] * 120
    assert [results[index].mode for index in (0, 60, 119)] == ["vibration+acoustic", "vibration", "vibration+acoustic"]
    assert results[60].dead == ("acoustic",)


def test_stream_memory_is_bounded(diagnoser):
    stream, chunk = diagnoser.stream(rate=2 * RATE), make_sensor_tones("rotor", 8 * WINDOW, 2 * RATE)
    tracemalloc.start()
    try:
        for _ in range(100):
            stream.feed(**chunk)
        traced_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert traced_bytes < 20 * 2 * chunk["vibration"].nbytes


def test_invalid_chunks_are_rejected(diagnoser):
    with pytest.raises(InputError, match="all of one length"):
        diagnoser.stream().feed(vibration=np.ones(5), acoustic=np.ones(6))
    with pytest.raises(InputError, match="less than a window"):
        diagnoser.diagnose(vibration=np.ones(WINDOW - 1))
    with pytest.raises(InputError, match="channels first"):
        diagnoser.diagnose(vibration=np.ones((1000, 2)))
    stream = diagnoser.stream()
    stream.finish()
    with pytest.raises(InputError, match="finished"):
        stream.feed(**make_sensor_tones("rotor"))


@given(size=st.integers(1, 40))
def test_raw_frames_are_reassembled_from_short_reads(size):
    class ShortReadPipe(io.BytesIO):
        def read1(self, _):
            return self.read(size)

    frames = np.arange(-30, 30, dtype="<i2").reshape(-1, 3)
    blocks = read_raw_blocks(ShortReadPipe(frames.tobytes()), {"vibration": [2, 0]}, 3, "int16")
    np.testing.assert_array_equal(np.hstack([block["vibration"] for block in blocks]) * 32768, frames.T[[2, 0]])
