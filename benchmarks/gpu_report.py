"""Runs edgediag's GPU paths within 8 minutes, and writes the results to one Markdown file to send to the maintainers.

It needs no network and no outside data. A step whose packages are missing is skipped. The exit status is 1 if there is
no GPU, if no step could run, or if a step failed or timed out.
"""

import argparse
import contextlib
import getpass
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = "models/ottawa-motor"
TOTAL_TIMEOUT_SECONDS = 465  # 15 s below 8 minutes, for the interpreter's start and the cleanup
MAX_OUTPUT_CHARACTERS = 30_000  # per step
REPORTED_PACKAGES = re.compile(r"numpy|onnx|onnxruntime.*|torch|triton|cuda-bindings|tensorrt.*|nvidia-ml-py|pytest")
TRAINING_MODULES = "torch", "onnxscript", "safetensors"
DETECTION_STEP, TEACHER_STEP = "GPU detection", "teacher"

Status = Literal["passed", "failed", "timed out", "skipped"]


@dataclass(frozen=True)
class Step:
    name: str
    arguments: tuple[str, ...]  # for the Python interpreter
    reserved_seconds: float  # the minimum timeout; the time that earlier steps did not use is added
    required_modules: tuple[str, ...] = ()
    prerequisites: tuple[str, ...] = ()  # the names of steps that must have passed


@dataclass(frozen=True)
class StepResult:
    name: str
    status: Status
    seconds: float = 0.0
    reason: str = ""
    output: str = ""


def build_steps(work_directory: Path) -> list[Step]:
    """Return the steps in their order of execution. The tests are last, since they need the most time."""
    cli, step_script = ("-c", "from edgediag.cli.app import main; main()"), "benchmarks/gpu_report_steps.py"
    gpu = (DETECTION_STEP,)

    def build_compress_step(device: str) -> Step:
        arguments = step_script, "compress", str(work_directory), f"--device={device}"
        return Step(f"compress --device {device}", arguments, 60, TRAINING_MODULES, (*gpu, TEACHER_STEP))

    # The deselected cases need no GPU, and `make test` runs them.
    tests = "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-k", "not interpreter and not stand-in"
    tests += ("--ignore=tests/gpu/test_gpu_report.py",)
    if is_module_installed("xdist") and (worker_count := min(4, (os.cpu_count() or 1) // 4)) > 1:
        tests += "-n", str(worker_count)
    benchmark = "benchmarks/gpu.py", "--simulated", BUNDLE, "--json"
    return [
        Step(DETECTION_STEP, (step_script, "describe-gpu"), 30),
        Step(TEACHER_STEP, (step_script, "train-teacher", str(work_directory)), 40, TRAINING_MODULES, gpu),
        build_compress_step("cpu"),
        build_compress_step("cuda"),
        Step("benchmarks/gpu.py", benchmark, 70, ("torch", "triton", "safetensors", "cuda.bindings"), gpu),
        Step("profile", (*cli, "profile", BUNDLE, "--runs=300"), 45, ("cuda.bindings",), gpu),
        Step("GPU tests", (*tests, "tests/gpu"), 160, ("pytest", "hypothesis"), gpu),
    ]


def is_module_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ImportError:  # the parent package is missing
        return False


def get_skip_reason(step: Step, results: Sequence[StepResult]) -> str | None:
    """Return why `step` cannot run, given the `results` so far; None if it can."""
    if missing := [name for name in step.required_modules if not is_module_installed(name)]:
        return f"not installed: {', '.join(missing)}"
    unmet = [result.name for result in results if result.name in step.prerequisites and result.status != "passed"]
    return f"the step '{unmet[0]}' did not pass" if unmet else None


def run_step(step: Step, timeout_seconds: float, work_directory: Path) -> StepResult:
    """Run `step` in a new process group, which is killed afterwards so that no worker process remains."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "TMPDIR": str(work_directory),
        "COLUMNS": "160",
        "NO_COLOR": "1",
    }
    status: Status
    # A file rather than a pipe: reading a pipe blocks for as long as any descendant holds it open.
    with tempfile.TemporaryFile() as log:
        start = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            exit_status = process.wait(timeout_seconds)
            status, reason = ("failed", f"exit status {exit_status}") if exit_status else ("passed", "")
        except subprocess.TimeoutExpired:
            status, reason = "timed out", f"the timeout was {timeout_seconds:.0f} s"
        finally:
            seconds = time.monotonic() - start
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process blocked in the driver may ignore SIGKILL
                process.wait(1)
        log.seek(0)
        output = log.read().decode(errors="replace")
    # A script exits with this message if it does not apply, as on a GPU that is too old for the cuda backend.
    if status == "failed" and (message := re.search(r"^Skipped[:.] (.+)", output, re.MULTILINE)):
        status, reason = "skipped", message[1]
    elif counts := re.search(r"^=+ (\d+ .+) in [\d.]+s.* =+$", output, re.MULTILINE):  # pytest's summary
        reason = counts[1]
        if status == "passed" and "passed" not in reason:
            status = "skipped"
    return StepResult(step.name, status, seconds, reason, output)


def run_steps(
    steps: Sequence[Step], deadline: float, work_directory: Path, on_result: Callable[[Sequence[StepResult]], None]
) -> list[StepResult]:
    """Run `steps` by `deadline`, a `time.monotonic` value. `on_result` gets the results so far after each step."""
    results: list[StepResult] = []
    for index, step in enumerate(steps):
        if reason := get_skip_reason(step, results):
            results.append(StepResult(step.name, "skipped", reason=reason))
        else:
            pending = (later for later in steps[index + 1 :] if not get_skip_reason(later, results))
            reserved = sum(later.reserved_seconds for later in pending)
            results.append(run_step(step, max(0.0, deadline - time.monotonic() - reserved), work_directory))
        on_result(results)
    return results


def is_successful(results: Sequence[StepResult]) -> bool:
    """Return whether no step failed or timed out, and a step other than the detection passed."""
    statuses = {result.status for result in results}
    has_passed_step = any(result.status == "passed" and result.name != DETECTION_STEP for result in results)
    return has_passed_step and statuses <= {"passed", "skipped"}


def get_private_strings(work_directory: Path) -> dict[str, str]:
    """Return the paths and names that identify this machine or its user, each with its placeholder."""
    paths = {Path(sys.prefix): "<python>", Path.home(): "<home>", ROOT: "<checkout>", work_directory: "<temporary>"}
    private = {str(form): label for path, label in paths.items() for form in (path, path.resolve()) if form.name}
    host_name = socket.gethostname()
    private |= dict.fromkeys((host_name, host_name.partition(".")[0]), "<host>")
    user_names = [Path.home().name, os.environ.get("SUDO_USER", "")]
    with contextlib.suppress(KeyError, OSError):  # a container's user ID may have no name
        user_names.append(getpass.getuser())
    private |= dict.fromkeys(user_names, "<user>")
    return {text: label for text, label in private.items() if text}


def redact_text(text: str, private: Mapping[str, str]) -> str:
    """Replace each key of `private` that is not part of a longer word, and each GPU's UUID."""
    alternatives = "|".join(map(re.escape, sorted(private, key=len, reverse=True)))
    text = re.sub(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", lambda match: private[match[0]], text)
    return re.sub(r"\b[0-9a-f]{8}-?(?:[0-9a-f]{4}-?){3}[0-9a-f]{12}\b", "<uuid>", text)


def truncate_output(output: str) -> str:
    if (excess := len(output) - MAX_OUTPUT_CHARACTERS) <= 0:
        return output
    half = MAX_OUTPUT_CHARACTERS // 2
    return f"{output[:half]}\n[{excess} characters omitted]\n{output[-half:]}"


def get_versions() -> dict[str, str]:
    """Return the versions from package metadata only, so that a broken package cannot stop the report."""
    versions = {"edgediag commit": "unknown"}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = "git", "describe", "--always", "--dirty"
        commit = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=3)
        versions["edgediag commit"] = commit.strip()
    versions["system"] = f"{platform.system()} {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs"
    versions["Python"] = platform.python_version()
    names = {(package.metadata.get("Name") or "").lower().replace("_", "-") for package in metadata.distributions()}
    return versions | {name: metadata.version(name) for name in sorted(filter(REPORTED_PACKAGES.fullmatch, names))}


def format_report(versions: Mapping[str, str], results: Sequence[StepResult], private: Mapping[str, str]) -> str:
    lines = ["# edgediag GPU report", "", "| component | version |", "| --- | --- |"]
    lines += [f"| {name} | {redact_text(version, private)} |" for name, version in versions.items()]
    lines += ["", "| step | result | seconds | details |", "| --- | --- | --- | --- |"]
    for result in results:
        reason = redact_text(result.reason, private)
        lines.append(f"| {result.name} | {result.status} | {result.seconds:.1f} | {reason} |")
    for result in results:
        if output := redact_text(result.output, private).strip():  # before the truncation, which could split a name
            lines += ["", f"## {result.name}", "", "````text", truncate_output(output), "````"]
    return "\n".join(lines) + "\n"


def main() -> None:
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    report_path = parser.parse_args().out
    try:
        report_path.write_text("")
    except OSError as error:
        parser.error(f"cannot write --out {report_path}: {error.strerror}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # exit through run_step's cleanup, as on SIGINT
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    print("This takes up to 8 minutes.", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        work_directory = Path(directory)
        versions, private = get_versions(), get_private_strings(work_directory)

        def write_report(results: Sequence[StepResult]) -> None:
            report_path.write_text(format_report(versions, results, private), encoding="utf-8")
            last = results[-1]
            print(f"{last.name}: {last.status} ({last.reason or f'{last.seconds:.0f} s'})", flush=True)

        results = run_steps(build_steps(work_directory), deadline, work_directory, write_report)
    if results[0].status != "passed":
        print(results[0].output.strip())
    print(f"The report is in {report_path}, without your user name, home directory and host name.")
    sys.exit(0 if is_successful(results) else 1)


if __name__ == "__main__":
    main()
