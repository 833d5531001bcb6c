"""Tests of a label table's `machine` column: reading it, holding out whole machines, and cross-validation folds."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgediag.datasets.machines import describe_machine_split, list_machines, match_machine_spellings, split_by_machine
from edgediag.datasets.split import split_dataset
from edgediag.spec.errors import InputError
from edgediag.storage.details import MachineSplit
from edgediag.training.data import split_held_out
from tests.datasets.test_dataset import load_table
from tests.datasets.test_split import WINDOW, assert_valid_split, collect_sample_ids, make_dataset, make_recording


def make_machine_dataset(*rows, length=600):
    """Return a recording per item of `rows`, which is a one-letter label followed by the machine, if any."""
    return make_dataset(
        *(replace(make_recording(seed, length, row[0]), machine=row[1:] or None) for seed, row in enumerate(rows))
    )


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("MACHINE", ("Pump  1", "pump_1"), [("Pump 1", "pump1"), ("Pump 1", "pump1")]),
        ("Machine ID", ("7", "8"), [("7", "7"), ("8", "8")]),
        ("group", ("x", "y"), [(None, "x"), (None, "y")]),
        ("machine,group", ("m,x", "m,y"), [("m", "x"), ("m", "y")]),
        ("machine,rpm,bearing,specimen", ('m,900,"bpfo=3.5,bpfi=5.4",B7', "n,,,"), [("m", "m"), ("n", "n")]),
    ],
)
def test_table_gives_machine_and_group(tmp_path, header, cells, expected):
    table = f"file,label,rate,{header}\nnpy/a.npy,worn,8000,{cells[0]}\nnpy/b.npy,healthy,8000,{cells[1]}\n"
    assert [(recording.machine, recording.group) for recording in load_table(tmp_path, table).recordings] == expected


def test_two_machines_with_one_recording_per_class_are_split_by_machine():
    split = describe_machine_split(*split_dataset(make_machine_dataset("a1", "a2", "b1", "b2"), WINDOW))
    assert split in (MachineSplit(["1"], [], []), MachineSplit(["2"], [], []))


def test_only_machine_of_a_class_is_not_held_out_whole():
    split = describe_machine_split(*split_dataset(make_machine_dataset("a1", "a2", "b1"), WINDOW))
    assert split == MachineSplit(["2"], ["1"], ["b"])


def test_class_with_unnamed_recording_is_not_reported_as_held_out_by_machine():
    split = describe_machine_split(*split_dataset(make_machine_dataset("a1", "a2", "a", "b3", "b4"), WINDOW))
    assert split.classes_without_held_out_machine == ["a"]


def test_snapshots_of_one_machine_are_split_by_recording():
    dataset = make_machine_dataset("a1", "a1", "a1", length=WINDOW)
    dataset = replace(dataset, recordings=tuple(replace(recording, group="1") for recording in dataset.recordings))
    assert [len(subset.recordings) for subset in split_dataset(dataset, WINDOW)] == [2, 1]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("1234")).map("".join), min_size=2, max_size=12))
def test_split_by_machine_neither_shares_nor_loses_samples(rows):
    dataset = make_machine_dataset(*rows, length=300)
    fit, held_out = split_dataset(dataset, WINDOW)
    assert_valid_split(dataset, fit, held_out)
    assert collect_sample_ids(fit) | collect_sample_ids(held_out) == collect_sample_ids(dataset)


@pytest.mark.parametrize(("scarce_machine", "expected"), [("1", ["2"]), ("2", ["1"])])
def test_training_keeps_machine_of_scarce_class(scarce_machine, expected):
    scarce = replace(make_recording(9, WINDOW, "b"), machine=scarce_machine)
    dataset = make_dataset(*make_machine_dataset("a1", "a2", length=12 * WINDOW).recordings, scarce)
    assert describe_machine_split(*split_held_out(dataset, WINDOW)).held_out == expected


def test_validation_machine_in_other_letter_case_is_same_machine():
    calibration = make_machine_dataset("aPump 1")
    validation = match_machine_spellings(make_machine_dataset("apump1", "afan"), calibration)
    assert describe_machine_split(calibration, validation) == MachineSplit(["fan"], ["Pump 1"], ["a"])


def test_fold_excludes_copy_of_its_machine():
    recordings = make_machine_dataset("a1", "a2").recordings
    folds = split_by_machine(make_dataset(*recordings, replace(recordings[0], machine="3")), WINDOW)
    assert list_machines(folds["1"][0].recordings) == ["2"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [(["a", "b"], "names no machine"), (["a1", "b1"], "names only 1"), (["a1", "a2", "b"], "is empty for take 2")],
)
def test_folds_need_two_machines_and_one_in_every_row(rows, message):
    with pytest.raises(InputError, match=f"`cross_validate`.*{message}"):
        split_by_machine(make_machine_dataset(*rows), WINDOW)
