import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from edgediag.cli.app import app
from edgediag.cli.output import escape_csv_cell
from edgediag.spec.text import escape_control_characters
from tests.cli.runner import run_cli
from tests.tiny_bundle import write_tiny_bundle

PROGRAM = [sys.executable, "-c", "from edgediag.cli.app import main; main()"]


def test_help_imports_no_numerical_library():
    script = (
        "import atexit, sys; from edgediag.cli.app import main;"
        "atexit.register(lambda: print({'torch', 'onnxruntime', 'numpy'} & set(sys.modules))); main(['--help'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


@pytest.mark.parametrize("command", [command.callback.__name__ for command in app.registered_commands])
def test_help_has_an_example_and_fits_80_columns(command):
    text = run_cli(command, "--help").stdout
    assert f"  edgediag {command} " in text
    assert max(map(len, text.splitlines())) <= 80
    assert "\\[" not in text


def test_help_lists_each_argument_once_and_truncates_no_summary():
    assert run_cli("report", "--help").stdout.count("The folder that `edgediag compress` wrote.") == 1
    assert "..." not in run_cli("--help").stdout.partition("Commands:")[2]


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"edgediag {version('edgediag')}\n"


@pytest.mark.parametrize(("words", "completed"), [("rep", "report"), ("compress --calib", "--calibration")])
def test_shell_completes_commands_and_options(words, completed):
    completion_variables = {"_EDGEDIAG_COMPLETE": "complete_bash", "COMP_WORDS": f"edgediag {words}"}
    environment = os.environ | completion_variables | {"COMP_CWORD": str(len(words.split()))}
    assert subprocess.check_output(PROGRAM, env=environment, text=True).split() == [completed]


def test_ascii_pipe_gets_escaped_text_without_ansi_codes(tmp_path):
    bundle = write_tiny_bundle(tmp_path / "edge", classes=("healthy", "Lüfter", "rotor"))
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "FORCE_COLOR": ""}
    text = subprocess.check_output([*PROGRAM, "inspect", bundle.path], env=environment)
    assert b"L\\xfcfter" in text
    assert b"Verdict: passed" in text
    assert b"\x1b" not in text


def test_invalid_input_prints_error_and_exits_with_status_2(tmp_path):
    outcome = run_cli("profile", tmp_path / "[bold]\x1b[2Jgone")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "[bold]\\x1b[2Jgone does not exist" in outcome.stderr


def test_control_characters_and_formulas_are_escaped():
    assert escape_control_characters("Lüfter\n\x9b\u202e\udcff") == "Lüfter\\n\\x9b\\u202e\\udcff"
    assert [escape_csv_cell(text) for text in ("=1+1", " @a", "a+b")] == ["'=1+1", "' @a", "a+b"]
