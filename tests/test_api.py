"""Tests of the Python API: keyword arguments in `help()`, keywords in error messages, and progress in the log."""

import inspect
import logging
import re

import pytest

import edgediag
from edgediag.compression.settings import Settings
from edgediag.progress import Reporter
from edgediag.spec.settings import JobSettings
from edgediag.training.settings import TrainSettings

SETTINGS = {
    "compress": set(Settings.__struct_fields__),
    "train": set(TrainSettings.__struct_fields__),
    "describe": set(JobSettings.__struct_fields__) - {"effort", "device", "seed"},
    "fuse": set(TrainSettings.__struct_fields__) - {"window", "memory_budget"},
    "simulate": set(),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_is_documented_keyword_argument(name):
    function = getattr(edgediag, name)
    parameters = inspect.signature(function).parameters
    documented = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(function), re.MULTILINE)
    assert ", ".join(documented).split(", ") == list(parameters)
    assert SETTINGS[name] <= parameters.keys()
    defaults = Settings(window=64, normalize="none") if name == "compress" else TrainSettings()
    for key in SETTINGS[name]:
        assert parameters[key].default in (None, getattr(defaults, key))


def test_error_message_names_python_keyword(tmp_path):
    with pytest.raises(edgediag.InputError, match=r"^`batch_size=1` is not valid"):
        edgediag.train(tmp_path, out=tmp_path / "t", batch_size=1)


@pytest.mark.parametrize("shown", [True, False])
def test_progress_is_either_shown_or_logged(shown, capsys, caplog):
    with caplog.at_level(logging.INFO, "edgediag"):
        Reporter(shown).print_message("100% \x1b")
    assert (capsys.readouterr().err, caplog.messages) == (("100% \\x1b\n", []) if shown else ("", ["100% \\x1b"]))
