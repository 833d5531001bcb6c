import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag.datasets.dataset import load_dataset
from edgediag.datasets.split import check_no_overlap, split_dataset
from edgediag.signals.recording import Dataset, Recording
from edgediag.signals.windows import make_sliding_windows
from edgediag.spec.errors import InputError
from tests.readers.savers import DEFAULT_MODALITIES, TWO_MODALITIES

WINDOW = 128


def make_recording(seed, length, label="a", group=None):
    """Return a recording whose channel 1 holds a unique ID per sample, to trace samples through a split."""
    samples = np.stack([np.random.default_rng(seed).standard_normal(length), seed * 10_000 + np.arange(length)])
    return Recording({"vibration": samples.astype(np.float32)}, None, f"take {seed}", label, group)


def make_dataset(*recordings):
    return Dataset(recordings, tuple(sorted({recording.label for recording in recordings})), None)


def collect_sample_ids(dataset):
    return {sample_id for recording in dataset.recordings for sample_id in recording.signals["vibration"][1].tolist()}


def assert_valid_split(dataset, fit, held_out):
    assert not collect_sample_ids(fit) & collect_sample_ids(held_out)
    for subset in (fit, held_out):
        assert {recording.label for recording in subset.recordings} == set(dataset.classes)
        assert min(recording.length for recording in subset.recordings) >= WINDOW


@given(st.lists(st.tuples(st.integers(2 * WINDOW, 900), st.sampled_from("ab")), min_size=1, max_size=14))
def test_split_neither_shares_nor_loses_samples(lengths_and_labels):
    dataset = make_dataset(
        *(make_recording(seed, length, label) for seed, (length, label) in enumerate(lengths_and_labels))
    )
    fit, held_out = split_dataset(dataset, WINDOW)
    assert_valid_split(dataset, fit, held_out)
    assert collect_sample_ids(fit) | collect_sample_ids(held_out) == collect_sample_ids(dataset)
    assert collect_sample_ids(split_dataset(dataset, WINDOW)[1]) == collect_sample_ids(held_out)


@given(st.integers(8, 96), st.integers(1, 6), st.booleans(), st.randoms())
def test_shuffled_overlapping_windows_never_leak(hop, recording_count, normalized, random):
    windows_by_recording = [
        make_sliding_windows(make_recording(seed, 900).signals["vibration"], WINDOW, hop)
        for seed in range(recording_count)
    ]
    windows = np.concatenate(windows_by_recording)
    random.shuffle(order := list(range(len(windows))))
    windows = windows[order]
    if normalized:
        windows[:, 0] = (windows[:, 0] - windows[:, 0].mean(1, keepdims=True)) / windows[:, 0].std(1, keepdims=True)
    dataset = load_dataset((windows, ["a"] * len(windows)), DEFAULT_MODALITIES, window=WINDOW)
    fit, held_out = split_dataset(dataset, WINDOW)
    assert_valid_split(dataset, fit, held_out)
    assert len(fit.recordings) + len(held_out.recordings) > 0.6 * len(windows)


def test_windows_overlapping_label_change_do_not_leak():
    windows = make_sliding_windows(make_recording(0, 3_000).signals["vibration"], WINDOW, 16)
    dataset = load_dataset((windows, np.arange(len(windows)) // 90), DEFAULT_MODALITIES, window=WINDOW)
    assert_valid_split(dataset, *split_dataset(dataset, WINDOW))


def test_split_holds_out_recording_ends_when_recordings_are_few():
    held_out = split_dataset(make_dataset(make_recording(0, 1_000), make_recording(1, 300)), WINDOW)[1]
    assert collect_sample_ids(held_out) == {*range(750, 1_000), *range(10_300 - WINDOW, 10_300)}


@pytest.mark.parametrize("machines", [2, 3, 8])
def test_split_keeps_each_machine_in_one_subset_across_classes(machines):
    dataset = make_dataset(
        *(make_recording(index, 300, "ab"[index // 24], f"pump {index % machines}") for index in range(48))
    )
    fit, held_out = split_dataset(dataset, WINDOW)
    assert_valid_split(dataset, fit, held_out)
    assert not {recording.group for recording in fit.recordings} & {
        recording.group for recording in held_out.recordings
    }
    assert len({recording.group for recording in held_out.recordings}) == max(machines // 4, 1)


def test_split_accepts_three_single_windows_and_rejects_one_short_recording():
    dataset = make_dataset(*(make_recording(seed, WINDOW) for seed in range(3)))
    assert [len(subset.recordings) for subset in split_dataset(dataset, WINDOW)] == [2, 1]
    with pytest.raises(InputError, match=r"too little of rare.*`validation`"):
        split_dataset(make_dataset(make_recording(0, 900), make_recording(1, 2 * WINDOW - 1, "rare")), WINDOW)


@pytest.mark.parametrize(("start", "stop", "gain"), [(0, 1_000, 1), (960, 2_000, 1), (301, 450, 128)])
def test_validation_set_is_rejected_when_it_overlaps_calibration_set(start, stop, gain):
    def make_span(start, stop, gain=1):
        samples = gain * make_recording(0, 2_000).signals["vibration"][:, start:stop]
        return make_dataset(Recording({"vibration": samples}, None, f"from {start}", "a"))

    check_no_overlap(make_span(0, 1_000), make_span(1_000, 2_000), WINDOW)
    with pytest.raises(InputError, match=f"from {start} overlaps from 0"):
        check_no_overlap(make_span(0, 1_000), make_span(start, stop, gain), WINDOW)


def test_adjacent_spans_of_real_recordings_are_not_reported_as_overlap(shared):
    train, calibration = (
        load_dataset(shared / "tasks/motor" / name, TWO_MODALITIES, window=2_048) for name in ("train", "calibration")
    )
    check_no_overlap(train, calibration, 2_048)
    with pytest.raises(InputError, match="repeats samples"):
        check_no_overlap(calibration, split_dataset(calibration, 2_048)[1], 2_048)


def make_fault_recordings(counts):
    """Return recordings of one class, `counts[size]` per fault size. Each size has a tone at a distinct frequency."""
    rng = np.random.default_rng(0)
    sizes = [size for size, count in enumerate(counts) for _ in range(count)]
    tones = (3 * np.sin((0.4 + 0.6 * size) * np.arange(600)) + rng.standard_normal((1, 600)) for size in sizes)
    return [
        Recording({"vibration": tone.astype(np.float32)}, None, str(size), "a")
        for size, tone in zip(sizes, tones, strict=True)
    ]


@given(st.lists(st.integers(1, 4), min_size=3, max_size=4).filter(lambda counts: sum(counts) >= 8), st.randoms())
def test_split_is_order_independent_and_fits_on_every_fault_size(counts, random):
    recordings = make_fault_recordings(counts)
    subsets = split_dataset(make_dataset(*recordings), WINDOW)
    random.shuffle(recordings)
    for subset, shuffled_subset in zip(subsets, split_dataset(make_dataset(*recordings), WINDOW), strict=True):
        assert [recording.signals["vibration"].tobytes() for recording in subset.recordings] == [
            recording.signals["vibration"].tobytes() for recording in shuffled_subset.recordings
        ]
    assert len({recording.source for recording in subsets[0].recordings}) == len(counts)


def test_split_holds_out_every_fault_size_with_several_recordings():
    held_out = split_dataset(make_dataset(*make_fault_recordings([4, 4, 4])), WINDOW)[1]
    assert sorted(recording.source for recording in held_out.recordings) == ["0", "1", "2"]
