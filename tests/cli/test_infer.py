import csv
import io
import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from edgediag.storage.bundle import write_bundle
from tests.cli.runner import make_frames, run_cli, write_wav
from tests.readers import savers
from tests.tiny_bundle import RATE, WINDOW, make_tiny_bundle_parts, write_tiny_bundle


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("infer") / "edge", left_out=["acoustic"]).path


@pytest.fixture
def recording_path(tmp_path):
    return write_wav(tmp_path / "pump.wav", make_frames("healthy", "healthy", "rotor", "healthy"))


def test_recording_gets_one_result_with_class_shares(bundle, recording_path):
    [result] = run_cli("infer", bundle, recording_path, "--json").lines
    assert (result["label"], result["mode"], result["windows"]) == ("healthy", "vibration+acoustic", 4)
    assert result["shares"] == {"healthy": 0.75, "bearing": 0, "rotor": 0.25}
    rows = [line.split()[:2] for line in run_cli("infer", bundle, recording_path).stdout.splitlines()]
    assert rows == [["diagnosis", "share"], ["healthy", "75.0%"], ["rotor", "25.0%"]]


def test_per_window_results_follow_hop_in_every_output_format(bundle, recording_path):
    arguments = ("infer", bundle, recording_path, "--per-window", "--hop", 2 * WINDOW, "--only", "vibration")
    expected = [(0, "healthy", "vibration"), (2 * WINDOW / RATE, "rotor", "vibration")]
    for results in (
        run_cli(*arguments, "--json").lines,
        csv.DictReader(io.StringIO(run_cli(*arguments, "--csv").stdout)),
    ):
        assert [(float(result["seconds"]), result["label"], result["mode"]) for result in results] == expected
    assert [line.split()[0] for line in run_cli(*arguments).stdout.splitlines()] == ["diagnosis", "healthy", "rotor"]


def test_options_set_columns_sample_rate_and_scale(bundle, tmp_path):
    np.save(tmp_path / "swapped.npy", make_frames(*["bearing"] * 4, rate=2 * RATE)[:, ::-1] / 1000)
    arguments = ("infer", bundle, tmp_path / "swapped.npy", "--sample-rate", 2 * RATE, "--json")
    arguments += ("--modality", "acoustic=0", "--modality", "vibration=1")
    unscaled, scaled = run_cli(*arguments), run_cli(*arguments, "--scale", 1000)
    assert [unscaled.lines[0][key] for key in ("label", "confidence", "mode")] == [None] * 3
    assert "--scale vibration=" in unscaled.stderr
    assert (scaled.lines[0]["label"], scaled.lines[0]["windows"], scaled.stderr) == ("bearing", 4, "")


def test_invalid_files_are_reported_and_others_are_diagnosed(bundle, recording_path, tmp_path):
    (tmp_path / "empty.wav").touch()
    write_wav(tmp_path / "too_short.wav", make_frames("rotor")[:100])
    write_wav(tmp_path / "mono.wav", make_frames("rotor")[:, 0])
    outcome = run_cli("infer", bundle, tmp_path / "missing.wav", tmp_path, "--json")
    assert (outcome.status, [result["recording"] for result in outcome.lines]) == (2, [str(recording_path)])
    assert all(f"{name}.wav" in outcome.stderr for name in ("missing", "empty", "too_short", "mono"))
    assert outcome.stderr.count("--only") == 1


def test_stream_selects_mode_per_window(bundle):
    samples = np.round(make_frames(*["rotor"] * 4) * 32768).astype("<i2")
    samples[WINDOW : 3 * WINDOW, 1] = np.resize([1, -1, 0], 2 * WINDOW)
    samples[2 * WINDOW : 3 * WINDOW, 0] = 1000
    outcome = run_cli("infer", bundle, "-", "--format", "int16", "--json", stdin=samples.tobytes())
    assert [line["mode"] for line in outcome.lines] == ["vibration+acoustic", "vibration", None, "vibration+acoustic"]
    assert (outcome.status, outcome.stderr.count("acoustic is dead")) == (0, 1)
    assert outcome.stderr.startswith(f"Reading int16 samples in frames of 2 at {RATE} Hz, the bundle's rate")
    assert "vibration is channel 0; acoustic is channel 1" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["--only", "acoustic"], b"", "41%"),
        (["--only", "sound"], b"", "no sensor called 'sound'"),
        (["--only", "vibration"], b"", "Give --channels"),
        (["--channels", 1], b"", "--modality"),
        (["--precision", "fp16"], b"", "no guarded fp16 file"),
        (["--json", "--csv"], b"", "Choose one"),
        (["--scale", "big"], b"", "takes a number"),
        (["--format", "mp3"], b"", "float32"),
        (["--sample-rate", "nan"], b"", "positive number"),
        ([], b"", "less than a window"),
        ([], b"RIFF....WAVE", "file header"),
        pytest.param([], make_frames("rotor").tobytes() + b"\0", "inside a frame", id="truncated_frame"),
    ],
)
def test_invalid_options_and_streams_are_rejected(bundle, arguments, stdin, message):
    outcome = run_cli("infer", bundle, "-", *arguments, stdin=stdin)
    assert outcome.status == 2
    assert message in outcome.stderr


def test_class_names_are_escaped_in_csv_and_table(recording_path, tmp_path):
    bundle = write_tiny_bundle(tmp_path / "odd", classes=("=1+1", "[/b]", "\x1b[2J")).path
    assert (
        next(csv.DictReader(io.StringIO(run_cli("infer", bundle, recording_path, "--csv").stdout)))["label"] == "'=1+1"
    )
    assert "\\x1b[2J" in run_cli("infer", bundle, recording_path).stdout


def test_live_stream_flushes_results_without_torch_and_exits_cleanly_on_broken_pipe(bundle):
    script = "import sys; sys.modules.update(torch=None, onnx=None); from edgediag.cli.app import main; main()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, "infer", bundle, "-", "--json", f"--sample-rate={RATE}"]
    with subprocess.Popen(command, bufsize=0, **pipes) as child:
        child.stdin.write(make_frames("rotor").tobytes())
        assert json.loads(child.stdout.readline())["label"] == "rotor"
        child.stdout.close()
        child.stdin.write(make_frames("rotor").tobytes())
        assert (child.wait(30), child.stderr.read().splitlines()[1:]) == (0, [])


def test_diagnosis_is_same_in_every_file_format(tmp_path):
    manifest, files = make_tiny_bundle_parts()
    bundle = write_bundle(tmp_path / "edge", msgspec.structs.replace(manifest, sample_rate=savers.RATE), files)
    for name, save in savers.SAVERS.items():
        save(tmp_path / name)
    paths = [tmp_path / name for name in savers.SAVERS]
    results = run_cli("infer", bundle.path, *paths, "--sample-rate", savers.RATE, "--scale", 0.1, "--json").lines
    assert len(results) == len(paths)
    assert results[0]["mode"] == "vibration+acoustic"
    assert len({(result["label"], result["confidence"], result["mode"]) for result in results}) == 1
