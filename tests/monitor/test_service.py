"""End-to-end tests of the monitor, in a subprocess that cannot import torch."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from edgediag.cli.monitor import _run_service
from edgediag.monitor.prometheus import METRICS
from tests.monitor.harness import (
    RAW_SETTINGS,
    WITHOUT_TORCH,
    MonitorProcess,
    find_free_port,
    get_state_name,
    make_frames,
    wait_until,
)
from tests.tiny_bundle import RATE, write_tiny_bundle

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/monitor"


def test_failing_sources_are_reported_without_blocking_others(write_config):
    port, special_name = find_free_port(), 'a/"b"\n[red]'
    directory = write_config(
        f"""
        [machines.ending]
        command = ["sh", "-c", "cat samples.raw; echo 'device busy' >&2; exit 3"]
        [machines.stalling]
        command = ["sh", "-c", "echo $$ >> pids; cat samples.raw; exec sleep 60"]
        no_data_after = 0.3
        [machines.header]
        command = "cat in/1.wav"
        [machines.{json.dumps(special_name)}]
        folder = "in"
        settle = 0.1
        interval = 1.28
        units = {{ vibration = "g" }}
        [prometheus]
        port = {port}
        """,
        f"on_delay = 0.32\noff_delay = 0.64\n{RAW_SETTINGS}",
    )
    (directory / "samples.raw").write_bytes(make_frames("healthy", 0.5).tobytes())
    (directory / "in").mkdir()
    (directory / "in/0.wav").write_bytes(b"RIFF, and no more")
    soundfile.write(directory / "in/1.wav", make_frames("healthy", 1.28), RATE, "FLOAT")
    with MonitorProcess(directory) as monitor:
        wait_until(
            lambda: (
                monitor.read_states("stalling")[:3] == ["healthy", "no data", "healthy"]
                and monitor.read_states(special_name)
            )
        )
        soundfile.write(directory / "in/2.wav", make_frames("rotor", 1.28), RATE, "FLOAT")
        wait_until(lambda: any(summary["shares"]["rotor"] for summary in monitor.read_events("summary", special_name)))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    assert monitor.process.returncode == 0
    assert not any(map(psutil.pid_exists, map(int, (directory / "pids").read_text().split())))
    assert monitor.has_notice('ended with status 3. It last printed "device busy". It is started again in 1 s.')
    assert monitor.has_notice("has produced no data for 0.3 s")
    assert monitor.has_notice("starts with a file header")
    assert monitor.has_notice("0.wav cannot be read")
    samples = [
        sample for family in families for sample in family.samples if sample.labels.get("machine") == special_name
    ]
    assert [sample.labels["state"] for sample in samples if sample.name == "edgediag_state" and sample.value] == [
        "fault"
    ]
    assert {sample.name for sample in samples} == {f"edgediag_{name}" for name in METRICS} - {"edgediag_mqtt_connected"}

    soundfile.write(directory / "in/3.wav", make_frames("healthy", 1.28), RATE, "FLOAT")
    with MonitorProcess(directory) as monitor:  # the journal restores the state and the processed files
        wait_until(lambda: len(monitor.read_states(special_name)) == 3)
    assert monitor.read_states(special_name) == ["healthy", "rotor", "healthy"]
    assert sum(summary["windows"] for summary in monitor.read_events("summary", special_name)) == 3 * 40


def test_rejected_file_is_retried_after_restart(write_config):
    directory = write_config('[machines.fan]\nfolder = "in"\nsettle = 0.1\n')
    (directory / "in").mkdir()
    np.save(directory / "in/recording.npy", make_frames("rotor", 1.28))
    with MonitorProcess(directory) as monitor:
        wait_until(lambda: monitor.has_notice("State it with `sample_rate`"))
    config = directory / "monitor.toml"
    config.write_text(config.read_text().replace("settle =", f"sample_rate = {RATE}\nsettle ="))
    with MonitorProcess(directory) as monitor:
        assert wait_until(monitor.read_states, 8) == ["rotor"]


def test_warnings_become_notices_without_growing_registry():
    registry, notices = {}, []

    def warn(*_):
        for name in "abc":
            warnings.warn_explicit(f"{name} lacks a sensor", UserWarning, __file__, 1, registry=registry)

    with warnings.catch_warnings():
        warnings.resetwarnings()
        _run_service(SimpleNamespace(run=warn, notify=lambda _, message: notices.append(message)), False, True)
    assert len(notices) == 3
    assert registry.keys() == {"version"}


def test_sighup_loads_valid_bundle_and_rejects_corrupt_bundle(write_config):
    directory = write_config(f"[machines.pump]\nstdin = true\nno_data_after = 600\n{RAW_SETTINGS}")
    first, second, third = np.split(make_frames("bearing", 3.2), [8100, 16_300])
    with MonitorProcess(directory) as monitor:
        monitor.process.stdin.write(first.tobytes())
        wait_until(monitor.read_states)
        (directory / "bundle/vibration.fp32.onnx").write_bytes(b"cut short")
        monitor.process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: monitor.has_notice(
                "The new bundle is refused, and the old one keeps running. machines.pump.bundle: "
            )
        )
        monitor.process.stdin.write(second.tobytes())
        shutil.rmtree(directory / "bundle")
        write_tiny_bundle(directory / "bundle", classes=("healthy", "inner", "rotor"), familiar_radius=0.2)
        monitor.process.send_signal(signal.SIGHUP)
        wait_until(lambda: monitor.has_notice("is loaded"))
        monitor.process.stdin.write(third.tobytes())
        monitor.process.stdin.close()
        assert monitor.process.wait(30) == 0
    assert monitor.read_states() == ["bearing", "inner"]
    assert monitor.read_events("summary")[0]["windows"] == 100


def test_piped_stdout_contains_only_json_lines(write_config):
    config = write_config(f"[machines.pump]\nstdin = true\n{RAW_SETTINGS}") / "monitor.toml"
    config.write_text(config.read_text().replace('json_lines = "events.jsonl"', ""))
    samples = np.concatenate([make_frames("healthy", 60), make_frames("rotor", 1)]).tobytes()
    child = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "monitor", config], input=samples, capture_output=True)
    events = [json.loads(line) for line in child.stdout.splitlines()]
    assert child.returncode == 0
    assert not child.stderr
    assert [get_state_name(event) for event in events if event["event"] == "state"] == ["healthy", "rotor"]
    assert [event["seconds"] for event in events if event["event"] == "summary"] == [60, 1]
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z", event["time"]) for event in events)


def test_example_config_shows_live_table_in_terminal(tmp_path):
    directory = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "example", ignore=shutil.ignore_patterns("monitor-state"))
    reader, terminal = pty.openpty()
    os.set_blocking(reader, False)
    with (
        os.fdopen(reader, "rb", 0) as screen,
        MonitorProcess(directory, stdout=terminal, env=os.environ | {"TERM": "xterm"}),
    ):
        output = bytearray()
        wait_until(lambda: output.extend(screen.read(1 << 16) or b"") or re.search(rb"pump .*healthy.* 0\.0%", output))
    os.close(terminal)


def test_dashboard_queries_only_existing_metrics():
    panels = json.loads((EXAMPLE_DIRECTORY / "grafana.json").read_text())["panels"]
    queried_metrics = {name for panel in panels for name in re.findall(r"edgediag_(\w+)", panel["targets"][0]["expr"])}
    assert len(queried_metrics) == len(panels)
    assert queried_metrics <= set(METRICS)
