"""The logic of benchmarks/gpu_report.py, with short Python commands as its steps. No test here needs a GPU."""

import getpass
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import gpu_report
from benchmarks.gpu_report import DETECTION_STEP, Step, StepResult

SLEEP = "import time; time.sleep(60)"


def make_step(name, code="", reserved_seconds=10, **options):
    return Step(name, ("-S", "-c", code), reserved_seconds, **options)


def run_steps(steps, directory, timeout_seconds=60):
    return gpu_report.run_steps(steps, time.monotonic() + timeout_seconds, directory, lambda _: None)


def get_statuses(results):
    return [result.status for result in results]


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """A function that runs `main` with the given steps, and returns the exit status and the report."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", "--out", str(tmp_path / "report.md")])

    def run_main(*steps):
        monkeypatch.setattr(gpu_report, "build_steps", lambda _: steps)
        with pytest.raises(SystemExit) as exit_info:
            gpu_report.main()
        return exit_info.value.code, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run_main


def test_reserved_times_fit_in_8_minutes(tmp_path):
    reserved_seconds = sum(step.reserved_seconds for step in gpu_report.build_steps(tmp_path))
    assert reserved_seconds <= gpu_report.TOTAL_TIMEOUT_SECONDS < 8 * 60


def test_failed_step_is_recorded_and_next_step_runs(tmp_path):
    failed, passed = run_steps([make_step("first", "raise SystemExit('no memory')"), make_step("second")], tmp_path)
    assert (failed.status, failed.reason, failed.output) == ("failed", "exit status 1", "no memory\n")
    assert passed.status == "passed"


def test_step_times_out_before_time_reserved_for_next_step(tmp_path):
    steps = [make_step("first", SLEEP), make_step("second", reserved_seconds=20)]
    assert get_statuses(run_steps(steps, tmp_path, timeout_seconds=20.2)) == ["timed out", "passed"]


def test_no_time_is_reserved_for_a_skipped_step(tmp_path):
    steps = [make_step("first"), make_step("second", reserved_seconds=100, required_modules=("absent_module",))]
    assert get_statuses(run_steps(steps, tmp_path)) == ["passed", "skipped"]


def test_child_process_of_step_is_killed(tmp_path):
    code = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {SLEEP!r}]).pid)"
    (result,) = run_steps([make_step("parent", code)], tmp_path)

    def is_running():
        try:
            return psutil.Process(int(result.output)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running()


def test_inapplicable_benchmark_is_skipped_with_its_message(tmp_path):
    (result,) = run_steps([make_step("benchmark", "raise SystemExit('Skipped. The GPU is too old.')")], tmp_path)
    assert (result.status, result.reason) == ("skipped", "The GPU is too old.")


@pytest.mark.parametrize(("counts", "expected"), [("2 passed, 1 skipped", "passed"), ("3 skipped", "skipped")])
def test_pytest_step_passes_only_if_a_test_passed(counts, expected, tmp_path):
    (result,) = run_steps([make_step("tests", f"print('=== {counts} in 61.20s (0:01:01) ===')")], tmp_path)
    assert (result.status, result.reason) == (expected, counts)


def test_without_torch_only_the_steps_that_need_it_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "is_module_installed", lambda name: name != "torch")
    reasons = {step.name: gpu_report.get_skip_reason(step, []) for step in gpu_report.build_steps(tmp_path)}
    skipped = "teacher", "compress --device cpu", "compress --device cuda", "benchmarks/gpu.py"
    expected = dict.fromkeys(skipped, "not installed: torch") | dict.fromkeys((DETECTION_STEP, "profile", "GPU tests"))
    assert reasons == expected


def test_gpu_tests_are_collected_without_torch():
    code = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    command = sys.executable, "-c", code, "--collect-only", "-q", "-p", "no:cacheprovider", "tests/gpu"
    collection = subprocess.run(command, cwd=gpu_report.ROOT, capture_output=True, text=True)
    assert collection.returncode == 0, collection.stdout


def test_without_a_gpu_the_report_gives_the_reason_and_the_exit_status_is_1(run_report):
    detection = make_step(DETECTION_STEP, "raise SystemExit('No GPU')")
    exit_status, report = run_report(detection, make_step("tests", prerequisites=(DETECTION_STEP,)))
    assert exit_status == 1
    assert "| tests | skipped | 0.0 | the step 'GPU detection' did not pass |" in report


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (("passed", "skipped"), True),
        (("passed", "failed"), False),
        (("passed", "timed out"), False),
        (("skipped", "skipped"), False),
    ],
)
def test_success_needs_a_passed_step_and_no_failure(statuses, expected):
    results = [StepResult(DETECTION_STEP, "passed"), *(StepResult("step", status) for status in statuses)]
    assert gpu_report.is_successful(results) is expected


def test_report_redacts_user_and_host_names(run_report, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/staff/a.lovelace"))
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "bench-7.plant.example")
    lines = {
        "/home/staff/a.lovelace/.triton/cache": "<home>/.triton/cache",
        "pytest-of-ada/torchinductor_ada": "pytest-of-<user>/torchinductor_<user>",
        "ada@bench-7, bench-7.plant.example": "<user>@<host>, <host>",
        f"{gpu_report.ROOT}{os.sep}tests": f"<checkout>{os.sep}tests",
        f'"uuid": "{"0f" * 16}", GPU-0f0f0f0f-0f0f-0f0f-0f0f-0f0f0f0f0f0f': '"uuid": "<uuid>", GPU-<uuid>',
        "adaptive_pool": "adaptive_pool",
    }
    output = "\n".join(lines)
    exit_status, report = run_report(make_step(DETECTION_STEP), make_step("step", f"print({output!r})"))
    assert exit_status == 0
    assert report.partition("````text\n")[2].splitlines()[:-1] == list(lines.values())


def test_long_output_keeps_its_start_and_end(monkeypatch):
    monkeypatch.setattr(gpu_report, "MAX_OUTPUT_CHARACTERS", 4)
    assert gpu_report.truncate_output("0123456789") == "01\n[6 characters omitted]\n89"
