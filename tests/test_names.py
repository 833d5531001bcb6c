"""Class names that contain commas."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgediag.evaluation.guards import resolve_rare_and_healthy_classes
from edgediag.spec.names import join_names, rejoin_split_names, split_names
from edgediag.spec.recorded import parse_for_teacher
from edgediag.spec.settings import JobSettings, parse_settings_as
from edgediag.training.data import build_spec, load_labelled_dataset
from tests import tones

CLASSES = ("outer, 0.007", "healthy", "outer, 0.014", "inner")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab ,\"'", min_size=1).map(str.strip).filter(bool)))
def test_split_names_inverts_join_names(names):
    assert split_names(join_names(names)) == names


def test_unquoted_parts_are_not_rejoined_when_they_are_classes():
    classes = ["inner", "outer", "inner,outer"]
    assert rejoin_split_names(split_names('inner,outer,"inner,outer"'), classes) == tuple(classes)


@pytest.mark.parametrize("class_list", [",".join(CLASSES), ", ".join(CLASSES), join_names(CLASSES)])
def test_classes_and_rare_settings_accept_unquoted_commas(class_list):
    windows, labels = tones.make_labelled_windows(8, 0)
    job_settings = parse_settings_as({**tones.SETTINGS, "classes": class_list}, JobSettings)
    dataset = load_labelled_dataset((windows, [CLASSES[label] for label in labels]), job_settings)
    assert dataset.classes == CLASSES
    assert resolve_rare_and_healthy_classes(dataset, split_names("inner,Outer, 0.014"), None)[0] == (
        "inner",
        "outer, 0.014",
    )
    assert parse_for_teacher({"classes": class_list}, JobSettings, build_spec(dataset, job_settings)).classes == CLASSES
