"""Reads one signal from text files with random layouts. Set EDGEDIAG_FUZZ_ROUNDS for a longer run."""

import os
import random
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pytest

from edgediag.datasets.calibration import build_bundle_modalities
from edgediag.runtime.sources import open_file_streams
from edgediag.spec.errors import InputError
from edgediag.spec.sensors import CalibratedSensor
from tests.readers.savers import SIGNAL

LAYOUT_COUNT = 20 * int(os.environ.get("EDGEDIAG_FUZZ_ROUNDS", "12"))
LEVELS = ((0.1, 1.0),)
BUNDLES = {
    "format 1": [CalibratedSensor("vibration", ("0",), LEVELS), CalibratedSensor("acoustic", ("1",), LEVELS)],
    "with names": [
        CalibratedSensor("vibration", ("0",), LEVELS, ("DE",), ("Room",), (2,)),
        CalibratedSensor("acoustic", ("1",), LEVELS, ("Room",), ("DE",), (2,)),
    ],
}
DESCRIPTIVE_NAMES = [
    ("vib", "mic"),
    ("Accelerometer (m/s²)", "Microphone (V)"),
    ("ACCEL_X", "Sound"),
    ("Ax", "audio"),
    ("ch2 (g)", "Schall"),
]
START = datetime(2024, 12, 31, 23, 59, 59, 990_000)


def make_timestamp_formatter(pattern):
    return lambda seconds: (START + timedelta(seconds=seconds)).strftime(pattern)


# A float is written with the file's decimal mark.
TIME_COLUMNS = {
    "time": lambda seconds: round(seconds, 8),
    "Time (µs)": lambda seconds: round(seconds * 1e6, 2),
    "t_ms": lambda seconds: round(seconds * 1e3 + 500, 5),
    "X_Value": lambda seconds: float(f"{seconds:.6e}"),
    "timestamp": lambda seconds: 1_770_000_000 * 10**9 + round(seconds * 1e9),
    "epoch": lambda seconds: 1_770_000_000 * 10**6 + round(seconds * 1e6),
    "Uhrzeit": make_timestamp_formatter("%H:%M:%S.%f"),
    "when": make_timestamp_formatter("%Y-%m-%dT%H:%M:%S.%fZ"),
    "Date": make_timestamp_formatter("%d.%m.%Y %H:%M:%S.%f"),
    "Logged": make_timestamp_formatter("%m/%d/%Y %I:%M:%S.%f %p"),
}
EXTRA_COLUMNS = {
    "Speed_RPM": lambda index: 900 + index / 1000,
    "Temp (°C)": lambda index: 21.5,
    "accel_temp": lambda index: 30.5,
    "Humidity (%)": lambda index: 40.5,
    "label": lambda index: "healthy",
    "Load": lambda index: 50 + index % 3,
    "Current (A)": lambda index: round(np.sin(index).item(), 3),
    "index": lambda index: index,
    "aux": lambda index: round(np.cos(index).item(), 3),
}
RATE_STATEMENTS = [
    lambda rate: ["Sample rate:", rate],
    lambda rate: ["Sampling frequency", f"{rate:E}"],
    lambda rate: [f"# fs = {rate / 1000:g} kSa/s"],
    lambda rate: ["Scan Rate (Hz)", rate],
    lambda rate: [f"Samples per second: {rate}"],
    lambda rate: [f"Sampled at {rate / 1000:g} kHz"],
    lambda rate: ["Delta_X", f"{1 / rate:E}"],
    lambda rate: [f"Sample interval: {1e6 / rate:.4f} µs"],
]
TITLES = [["Prüfstand 7"], ["FS: 5000 mV"], ["Date", "2024/05/01"], [], ["# gain 2.5"], ["Channels", 2], ["=" * 40]]
FOOTERS = [["End of data"], [], ["# 400 rows"], ["Mean", 0.25, 0.5], ["Stopped by the user at 10:00:05"]]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def generate_random_layout(rng, sensors):
    """Return a random file's bytes, suffix and rate, and whether it has all the information needed to read it."""
    rate = rng.choice([12_000, 21_000, 25_600, 48_000])
    calibrated_names = [("de", "ROOM (V)")] * 2 if sensors[0].column_names else []
    names = rng.choice([*DESCRIPTIVE_NAMES, *calibrated_names, ("ch1", "ch2"), None])
    is_named = names not in (None, ("ch1", "ch2"))
    columns = [(name, samples.tolist()) for name, samples in zip(names or "ab", SIGNAL, strict=True)]
    if is_named:  # reordering cannot be detected without descriptive names
        rng.shuffle(columns)
    extras = rng.sample(sorted(EXTRA_COLUMNS), rng.choice([0, 0, 1, 3]))
    for name in extras:
        columns.insert(
            rng.randint(0, len(columns)), (name, [EXTRA_COLUMNS[name](index) for index in range(SIGNAL.shape[1])])
        )
    time_name = rng.choice([None, None, *TIME_COLUMNS])
    if time_name:
        times = [TIME_COLUMNS[time_name](index / rate) for index in range(SIGNAL.shape[1])]
        columns.insert(rng.choice([0, 0, len(columns)]) if names else 0, (time_name, times))
    wrong_rates = [rate // 2] if time_name and names else []  # only a time column with a unit can contradict one
    stated_rate = rng.choice([None, None, rate, rate, rate, *wrong_rates])
    header = rng.sample(TITLES, rng.randint(0, 3)) + ([rng.choice(RATE_STATEMENTS)(stated_rate)] if stated_rate else [])
    rng.shuffle(header)
    rows = [list(row) for row in zip(*(values for _, values in columns), strict=True)]
    for _ in range(rng.choice([0, 0, 2])):
        rows.insert(rng.randrange(1, len(rows)), rng.choice([[], ["# marker 1"], [""] * len(columns)]))
    footer = rng.sample(FOOTERS, rng.choice([0, 0, 1, 2]))
    separator, decimal = rng.choice([",.", ";.", ";,", "\t.", "\t,", "|."])
    lines = [
        separator.join(str(cell).replace(".", decimal) if isinstance(cell, float) else str(cell) for cell in row)
        for row in [*header, *([[name for name, _ in columns]] if names else []), *rows, *footer]
    ]
    content = (rng.choice(["\n", "\r\n"]).join([*lines, ""])).encode(rng.choice(ENCODINGS))
    has_rate = stated_rate == rate or (time_name and not stated_rate)
    is_unambiguous = has_rate and (is_named or (not extras and not calibrated_names and names))
    return content, rng.choice([".csv", ".TXT", ".dat", ""]), rate, bool(is_unambiguous)


@pytest.mark.parametrize("bundle", BUNDLES)
def test_random_layout_gives_original_samples_or_is_rejected(tmp_path, bundle):
    modalities = list(build_bundle_modalities(BUNDLES[bundle], 12_000).values())
    outcomes = Counter()
    for seed in range(LAYOUT_COUNT):
        content, suffix, rate, is_unambiguous = generate_random_layout(random.Random(seed), BUNDLES[bundle])
        (path := tmp_path / f"{seed}{suffix}").write_bytes(content)
        try:
            recordings = [stream.read_all() for stream in open_file_streams(path, modalities, None, 12_000)]
        except InputError as error:
            assert not is_unambiguous
            assert path.name in str(error)
            assert "cannot be read" not in str(error)
            outcomes["rejected"] += 1
            continue
        assert [recording.rate for recording in recordings] == [rate], path
        np.testing.assert_array_equal(recordings[0].stacked(["vibration", "acoustic"]), SIGNAL, str(path))
        outcomes["read"] += 1
    assert outcomes["read"] > outcomes["rejected"] > 0
