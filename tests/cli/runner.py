"""Runs the command line in this process, and writes recordings for it."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from edgediag.cli.app import main
from tests.tiny_bundle import CLASSES, RATE, WINDOW, make_sensor_tones


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def lines(self) -> list[dict]:
        """The JSON value on each line of stdout."""
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def report(self) -> dict:
        """All of stdout as one JSON value."""
        return json.loads(self.stdout)


def run_cli(*arguments: object, stdin: bytes = b"") -> CommandResult:
    stdout, stderr = io.StringIO(), io.StringIO()
    pipe = io.TextIOWrapper(io.BytesIO(stdin))
    with (
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.object(sys, "stdin", pipe),
        pytest.raises(SystemExit) as exit_info,
    ):
        main([str(argument) for argument in arguments])
    return CommandResult(exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())


def make_frames(*labels: str, rate: int = RATE) -> np.ndarray:
    """Return one window's duration of each class in `labels` in turn, of shape (length, 2)."""
    return np.concatenate(
        [np.stack(list(make_sensor_tones(label, WINDOW * rate // RATE, rate).values()), 1) for label in labels]
    )


def write_wav(path: Path, samples: np.ndarray, rate: int = RATE) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)
    return path


def write_dataset(directory: Path, classes=CLASSES) -> Path:
    for label in classes:
        write_wav(directory / label / "run.wav", make_frames(*[label] * 3))
    return directory
