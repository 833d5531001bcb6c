"""Runs the examples in the README and the manual, extracted from the pages. Each page gets a new directory.

Recordings are tiny and training is shortened, so this checks that the examples run, and not their accuracy.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
import soundfile
import torch
import typer

from edgediag.cli.app import app
from edgediag.compression import job
from edgediag.compression.search_space import SEARCH_SPACE
from edgediag.compression.settings import Settings, parse_settings
from edgediag.graph.run import zscore
from edgediag.spec.modalities import format_mode_name, parse_modalities
from edgediag.training.settings import TrainSettings
from tests import tones
from tests.cli.runner import run_cli
from tests.speedups import patch_max_varied_windows

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]

# The examples that are not run, with the reasons. An exempt `edgediag` command must still parse.
TESTED_ELSEWHERE = {"docs/flower.md": "tests/federation/test_flower_network.py runs it"}
NON_EXECUTABLE_LANGUAGES = {"c", "csv", "toml"}
EXEMPT_PATTERNS = {
    r"^(make|pip|python3\.14 -m venv) ": "installs packages, or runs these tests",
    r"^edgediag profile .*--target cortex": "needs the Arm compiler and QEMU; tests/firmware runs it",
    r"--(backend|format) tensorrt\b": "needs a GPU",
    r"\bbenchmarks/\w+\.py\b|\bexamples/scenarios/": "needs the real recordings",
    r"^edgediag monitor examples/": "runs until it is stopped; tests/monitor/test_service.py runs this example",
    r"^calibration/\S+\.wav$": "shows a folder's layout",
}
# The single sensors for which a page's `compress` makes students. Several pages reuse the README's bundle.
SINGLE_SENSORS = {
    **dict.fromkeys(("README.md", "docs/microcontrollers.md"), ("vibration", "acoustic")),
    **dict.fromkeys(("docs/tutorial.md", "docs/your-model.md"), ("vibration",)),
}
MICROPHONE_PIPE = re.compile(r"^arecord -t raw -f S16_LE -c 2 -r 48000 \| ")  # replaced by one synthetic second

CLASSES = ("broken_rotor_bar", "healthy", "outer_race")
WINDOW, RATE = 2048, 48_000
TRAINING_EFFORT, COMPRESSION_EFFORT = 0.06, 0.05
MODELS_SOURCE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.vibration, self.acoustic = (nn.Sequential(nn.Conv1d(1, 16, 32, 32), nn.ReLU()) for _ in range(2))
        self.fc = nn.Linear(32, 3)

    def forward(self, vibration, acoustic):
        return self.fc(torch.cat([self.vibration(vibration).mean(2), self.acoustic(acoustic).mean(2)], 1))
"""
MAIN_SCRIPT = "from edgediag.cli.app import main; main()"
LOW_EFFORT_SCRIPT = f"""
from edgediag.cli.app import main
from edgediag.training.settings import TrainSettings

TrainSettings.effort_factor = {TRAINING_EFFORT / 10}
main()
"""


@cache
def extract_examples(page: str) -> list[tuple[str, str]]:
    """Return the examples of `page` in order, each as ("python", a whole block) or ("shell", one command)."""
    examples = []
    for language, block in re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text("utf-8"), re.S | re.M):
        if language == "python":
            examples.append(("python", block))
        elif language not in NON_EXECUTABLE_LANGUAGES:
            lines = map(str.strip, block.replace("\\\n", " ").splitlines())
            examples += [("shell", line) for line in lines if line and not line.startswith("#")]
    return examples


def write_configs(page: str) -> None:
    """Write each TOML block of `page` that starts with a file name in a comment, as the reader would."""
    for block, name in re.findall(r"^```toml\n(# (\S+\.toml)\n.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M):
        Path(name).write_text(block, "utf-8")


def patch_modes(patch: pytest.MonkeyPatch, single_sensors: tuple[str, ...]) -> None:
    """Give every `compress` example the `modes` setting: the mode with every sensor, and `single_sensors`."""

    def parse_with_modes(*arguments) -> Settings:
        settings = parse_settings(*arguments)
        sensors = [modality.name for modality in parse_modalities(settings.modality)]
        modes = settings.modes or (format_mode_name(sensors), *(name for name in sensors if name in single_sensors))
        return msgspec.structs.replace(settings, modes=modes)

    patch.setattr(job, "parse_settings", parse_with_modes)


def is_exempt(line: str) -> bool:
    return any(re.search(pattern, line) for pattern in EXEMPT_PATTERNS)


def extract_arguments(line: str) -> list[str] | None:
    words = shlex.split(line, comments=True)
    return words[words.index("edgediag") + 1 :] if "edgediag" in words else None


def parse_arguments(arguments: list[str]) -> None:
    command, remaining = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[remaining.pop(0)]
    command.make_context("edgediag", remaining)


def write_recordings(directory: Path, window_count: int, rng: np.random.Generator) -> None:
    for label, name in enumerate(CLASSES):
        (directory / name).mkdir(parents=True)
        soundfile.write(
            directory / name / "take.wav", tones.synthesize_signal(label, window_count * WINDOW, rng).T, RATE, "FLOAT"
        )


def write_model(directory: Path, rng: np.random.Generator) -> dict[str, object]:
    (directory / "models.py").write_text(MODELS_SOURCE)
    torch.manual_seed(0)
    model = runpy.run_path(str(directory / "models.py"))["Net"]()
    labels = np.arange(48) % len(CLASSES)
    windows = np.stack([tones.synthesize_signal(label, WINDOW, rng) for label in labels])
    inputs, optimizer = zscore(torch.from_numpy(windows)).split(1, 1), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*inputs), torch.from_numpy(labels)).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), directory / "net.pth")
    example = tuple(sensor[:1] for sensor in inputs)
    torch.onnx.export(model, example, directory / "mine.onnx", external_data=False, verbose=False)
    return {"model": model, "windows": windows, "labels": labels}


@pytest.fixture(scope="module", autouse=True)
def reduced_effort():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "effort_factor", COMPRESSION_EFFORT)
        patch.setattr(TrainSettings, "effort_factor", TRAINING_EFFORT)
        patch.setattr("edgediag.compression.recipes.SEARCH_SPACE", SEARCH_SPACE[:1])
        patch_max_varied_windows(patch)
        yield


@pytest.fixture(scope="module")
def user_files(tmp_path_factory) -> tuple[Path, dict[str, object]]:
    """The directory of files, and the Python variables, that the pages assume the reader has."""
    directory, rng = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    for name in ("motor/train", "motor/calibration", "motor/test", "north", "south", "common"):
        write_recordings(directory / name, 24, rng)
    write_recordings(directory / "recordings", 2, rng)
    vibration, acoustic = pump = tones.synthesize_signal(0, RATE, rng)
    soundfile.write(directory / "pump7.wav", pump.T, RATE, "FLOAT")
    signals = {"v": vibration[:WINDOW], "a": acoustic[:WINDOW], "recording": vibration}
    return directory, {**write_model(directory, rng), **signals, "chunks": np.array_split(pump, 7, axis=1)}


@pytest.fixture(scope="module")
def run_page(user_files, tmp_path_factory):
    """A function that runs the examples of a page, at most once, and returns their working directory."""

    @cache
    def run_examples(page: str) -> Path:
        directory = shutil.copytree(user_files[0], tmp_path_factory.mktemp("page") / "work")
        variables, example_text = dict(user_files[1]), "\n".join(text for _, text in extract_examples(page))
        if "motor-edge" in example_text and not re.search(r'out[ =]"?motor-edge', example_text):
            shutil.copytree(run_examples("README.md") / "motor-edge", directory / "motor-edge")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            patch.setenv("PYTHONPATH", str(ROOT))
            patch_modes(patch, SINGLE_SENSORS.get(page, ()))
            write_configs(page)
            for language, text in extract_examples(page):
                if language == "python":
                    exec(compile(text, page, "exec"), variables)
                elif not is_exempt(text):
                    execute_command(text)
        return directory

    return run_examples


def run_monitor_until_alarm(arguments: list[str]) -> None:
    """Run `monitor` until its first event, which must be a fault. Its summary event after a minute is the timeout."""
    with subprocess.Popen([sys.executable, "-c", MAIN_SCRIPT, *arguments], stdout=subprocess.PIPE) as monitor:
        try:
            event = json.loads(monitor.stdout.readline())
        finally:
            monitor.terminate()
        monitor.communicate()
    assert monitor.returncode == 0
    assert (event["event"], event.get("state"), event.get("fault")) == ("state", "fault", "outer_race"), event
    assert list(Path().glob("*-state/alarms/*/outer_race/*.wav"))


def execute_command(line: str) -> None:
    line, is_piped = MICROPHONE_PIPE.subn("", line)
    assert line.startswith("edgediag "), f"Cannot run `{line}`. If CI cannot either, add it to EXEMPT_PATTERNS."
    arguments = extract_arguments(line)
    if arguments[0] == "monitor":
        run_monitor_until_alarm(arguments)
        return
    if "--memory-budget" in arguments:  # the budget counts the whole process
        child = subprocess.run([sys.executable, "-c", LOW_EFFORT_SCRIPT, *arguments], capture_output=True, text=True)
        status, stdout, stderr = child.returncode, child.stdout, child.stderr
    else:
        samples = (2**15 * soundfile.read("pump7.wav")[0]).astype("<i2")
        outcome = run_cli(*arguments, stdin=samples.tobytes() if is_piped else b"")
        status, stdout, stderr = outcome.status, outcome.stdout, outcome.stderr
    assert status == 0, f"{line}\n{stderr}"
    if "--out" in arguments:
        assert Path(arguments[arguments.index("--out") + 1]).exists(), line
    if arguments[0] == "infer":
        assert CLASSES[0] in stdout, f"{line}\n{stdout}"


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page) and page not in TESTED_ELSEWHERE])
def test_page_examples_run_in_order(page, run_page):
    run_page(page)


def test_exempt_commands_parse():
    lines = [text for page in PAGES for kind, text in extract_examples(page) if kind == "shell" and is_exempt(text)]
    commands = [arguments for line in lines if (arguments := extract_arguments(line))]
    assert commands
    for arguments in commands:
        parse_arguments(arguments)


@pytest.mark.parametrize(
    ("line", "invalid_option"),
    [("export b --format tensorrt --precission fp16", "--precission"), ("federate simulate s --seeds many", "--seeds")],
)
def test_parser_rejects_invalid_command(line, invalid_option):
    with pytest.raises(typer.TyperException) as raised:
        parse_arguments(line.split())
    assert invalid_option in raised.value.format_message()


@pytest.mark.parametrize("pattern", EXEMPT_PATTERNS)
def test_every_exempt_pattern_matches_an_example(pattern):
    assert any(re.search(pattern, text) for page in PAGES for kind, text in extract_examples(page) if kind == "shell")
