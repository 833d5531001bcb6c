import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgediag import InputError
from edgediag.profiling import comparison, energy
from edgediag.profiling.board import Board
from edgediag.profiling.budgets import is_target_machine
from edgediag.profiling.latency import Latency
from edgediag.profiling.machine import describe_machine
from edgediag.profiling.meters import Conditions
from edgediag.profiling.nvml import open_nvml
from edgediag.spec.target import load_target
from tests.cli.runner import run_cli, write_dataset
from tests.stand_ins.machines import AGX_ORIN, ORIN_NANO, RASPBERRY_PI, make_nvml
from tests.tiny_bundle import VIBRATION, convert_for_gpu, write_tiny_bundle

ROOT = Path(__file__).parents[2]
FEW_RUNS = ("--warmup", 1, "--runs", 5)
TARGETS = ("raspberry-pi-5", "jetson-orin-nano", "jetson-orin-nx", "jetson-agx-orin")


@pytest.fixture(autouse=True)
def short_power_sampling(monkeypatch):
    monkeypatch.setattr(energy, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(energy, "SAMPLING_SECONDS", 0.01)


@pytest.fixture
def bundle(tmp_path):
    return write_tiny_bundle(tmp_path / "edge", convert_for_gpu, sensors=[VIBRATION]).path


def write_target(directory, budgets):
    (file := directory / "[mine].toml").write_text((ROOT / "profiles/cpu.toml").read_text() + budgets)
    return file


def test_board_reads_orin_nano_meters(board):
    board(ORIN_NANO)
    assert (describe_machine().board, describe_machine().l4t) == ("NVIDIA Jetson Orin Nano Developer Kit", "36.4.3")
    assert Board().read_conditions() == Conditions(
        power_mode="MAXN_SUPER",
        cpu_clock_mhz=1728,
        gpu_clock_mhz=306,
        gpu_clock_pinned=False,
        temperatures_c={"cpu-thermal": 47.5, "gpu-thermal": 49},
    )
    assert (Board().read_watts(), Board().read_gpu_memory_mib(412), Board().read_gpu_memory_mib(12)) == (7, 50, None)


def test_agx_orin_power_requires_all_three_rails(board):
    root = board(AGX_ORIN)
    assert Board().read_conditions() == Conditions(power_mode="mode 0", gpu_clock_mhz=1300.5, gpu_clock_pinned=True)
    assert Board().read_watts() == 9
    next(root.glob("**/1-0040/**/curr2_input")).unlink()
    assert Board().read_watts() is None


def test_thor_power_is_read_from_ina238(board):
    meter = {"sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": 21_500_000}
    root = board({**AGX_ORIN, **meter, "proc/device-tree/compatible": "nvidia,p3834-0008\0nvidia,tegra264\0"})
    assert Board().read_watts() == 21.5
    (root / next(iter(meter))).unlink()
    assert Board().read_watts() is None


def test_missing_readings_are_none(board):
    assert (describe_machine().board, describe_machine().l4t, Board().read_conditions()) == (None, None, Conditions())
    board(RASPBERRY_PI)
    assert (describe_machine().board, Board().read_watts()) == ("Raspberry Pi 5 Model B", None)


@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, []), (RASPBERRY_PI, ["raspberry-pi-5"]), (ORIN_NANO, ["jetson-orin-nano"]), (AGX_ORIN, ["jetson-agx-orin"])],
)
def test_board_matches_only_its_target(files, expected, board):
    board(files)
    assert [name for name in TARGETS if is_target_machine(load_target(name), "native")] == expected
    assert [is_target_machine(load_target("desktop-gpu"), backend) for backend in ("native", "tensorrt")] == [
        False,
        not files,
    ]


def test_nvml_reads_gpu_selected_by_cuda(gpu_machine):
    gpu_machine()
    nvml = open_nvml()
    assert nvml.read_conditions() == Conditions(gpu_clock_mhz=1980, temperatures_c={"gpu": 61})
    assert (nvml.read_watts(), nvml.read_gpu_memory_mib(os.getpid()), nvml.read_gpu_memory_mib(0)) == (45, 120, None)


def test_nvml_stand_in_defines_only_real_names():
    assert set(vars(make_nvml())) <= set(dir(pytest.importorskip("pynvml")))


def test_energy_is_power_times_duration_with_and_without_idle(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(energy, "time", SimpleNamespace(sleep=lambda _: None, perf_counter=lambda: clock[0]))
    meters = SimpleNamespace(power_scope="board", read_watts=lambda: 7.0)
    measured = energy.measure_energy(lambda: clock.append(clock.pop() + 0.002), meters, idle_watts=5)
    assert (measured.total_mj, measured.above_idle_mj) == pytest.approx((14, 4))


def test_jetson_profile_reports_each_measurement_under_its_key(gpu_machine, board, bundle, tmp_path, monkeypatch):
    gpu_machine()
    board(ORIN_NANO)
    # The subprocess that measures memory needs the stand-ins too.
    startup_code = "import sys; from tests.stand_ins.machines import install; install(sys.modules.__setitem__)"
    (tmp_path / "sitecustomize.py").write_text(startup_code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT), *sys.path]))
    data = write_dataset(tmp_path / "data")
    report = run_cli("profile", bundle, *FEW_RUNS, "--backend", "tensorrt", "--data", data, "--json").report
    assert (report["on_target"], report["conditions"]["after"]["power_mode"]) == (True, "MAXN_SUPER")
    student = report["modes"]["vibration"]
    assert (student["precision"], student["guards"][0]["passed"]) == ("fp16", True)
    assert [check["measured"] for check in student["budgets"]] == [
        student["latency_ms"]["p50"],
        student["peak_memory_mib"],
    ]
    for model in (student, student["teacher"]):
        assert model["gpu_time_ms"]["p50"] == 1
        assert model["gpu_memory_mib"] == 120
        assert model["engine"]["context_bytes"] == 4096
        assert (model["energy"]["scope"], model["energy"]["busy_watts"]) == ("board", 7)


@pytest.mark.parametrize(
    ("times", "advice"),
    [
        ((1.0, 3.0, 3.0, 3.0), "native"),
        ((1.0, 0.9, 0.9, 0.9), "native"),
        ((1.0, 0.5, 0.6, 0.45), "tensorrt"),
        ((1.0, 0.5, 0.6, 0.3), "tensorrt --precision int8"),
    ],
)
def test_profile_recommends_clearly_fastest_backend(
    times, advice, gpu_machine, board, bundle, monkeypatch, no_child_processes
):
    gpu_machine()
    order = [("native", "fp32"), *(("tensorrt", precision) for precision in ("fp16", "fp32", "int8"))]
    timed = {key: Latency.from_times([time]) for key, time in zip(order, times, strict=True)}
    timed["onnxruntime", "fp32"] = Latency.from_times([4.0])
    monkeypatch.setattr(comparison, "time_interleaved", lambda calls, *_: {key: timed[key] for key in calls})
    text = run_cli("profile", bundle, *FEW_RUNS).stdout
    assert f"Use --backend {advice}\n" in text
    assert f"Backend {advice.split()[0]}," in text
    assert ["tensorrt", "fp32", f"{times[2]:.4f}", f"{times[2]:.4f}"] in [line.split() for line in text.splitlines()]
    assert ("GPU 1,980 MHz" in text) == ("whole GPU" in text) == (advice != "native")
    assert "not figures of the target, jetson-orin-nano" in text


def test_profile_exit_status_reflects_budget_check(bundle, tmp_path, no_child_processes):
    def run_profile(budgets):
        return run_cli("profile", bundle, *FEW_RUNS, "--backend", "cpu", "--target", write_target(tmp_path, budgets))

    within_budget = run_profile("peak_memory_mib = 50\nenergy_mj = 1")
    rows = [line.split() for line in within_budget.stdout.splitlines()]
    assert within_budget.status == 0
    assert ["peak_memory_mib", "50", "50", "passed"] in rows
    over_budget = run_profile("peak_memory_mib = 49")
    assert over_budget.status == 3
    assert "budgets of [mine]: peak_memory_mib in vibration." in over_budget.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"int8"', '"fp16"', 'fp16 needs backend = "tensorrt"'),
        ('backend = "cpu"', 'backend = "tensorrt"', "compress times only the CPU"),
        ("[budgets]", "[budgets]\nlatency = 1", "unknown field `latency`"),
        ("node_us = 0.02", "node_us = inf", "node_us"),
        ("node_us = 0.02", "", "missing required field `node_us`"),
    ],
)
def test_invalid_target_file_error_names_cause(old, new, message, tmp_path):
    file = write_target(tmp_path, "")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_target(str(file))


def test_target_accepts_key_and_name_spelling_variants(tmp_path):
    expected = load_target(str(file := write_target(tmp_path, "latency_ms = 2")))
    variant_text = (
        file.read_text().replace("node_us = 0.02", 'Node-us = "0.02"').replace("latency_ms = 2", "Latency-ms = 2")
    )
    file.write_text(variant_text)
    assert load_target(str(file)) == expected
    assert load_target("Cortex-M4") == load_target("cortex-m4")


@pytest.mark.parametrize("command", [["profile"], ["evaluate", "--data", "."]])
def test_onnx_file_with_gpu_backend_is_rejected(command, gpu_machine, bundle):
    gpu_machine()
    outcome = run_cli(*command, bundle / "vibration.fp32.onnx", "--backend", "tensorrt")
    assert outcome.status == 2
    assert "Leave out --backend" in outcome.stderr
