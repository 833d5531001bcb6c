"""Run the monitor on the motor's test recordings, with a bundle of that task. Each benchmark takes under two minutes.

states    a replay in real time against Mosquitto, with the broker killed in the middle
day       a healthy hour, then a day with an alarm each hour, at maximum speed
machines  how many machines one core serves in real time (Linux)
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
import soundfile
from tasks import MOTOR, ROOT

sys.path.insert(0, str(ROOT))
from tests.monitor.harness import MOSQUITTO, MonitorProcess, Mosquitto, get_state_name, parse_state_changes, wait_until

SAMPLE_RATE, FRAME_BYTES = 42_000, 4
WRITE_PERIOD = 0.125  # seconds between writes, as in `arecord`


def load_pcm(label: str, seconds: float, gains: tuple[int, int] = (1, 1)) -> bytes:
    """Return `seconds` of int16 PCM: the test recordings of class `label`, concatenated and repeated."""
    files = sorted((MOTOR.resolve_path("test") / label).iterdir())
    frames = np.concatenate([soundfile.read(file, dtype="int16")[0] for file in files])
    return (np.resize(frames, (round(seconds * SAMPLE_RATE), 2)) * gains).astype("<i2").tobytes()


def write_config(directory: Path, bundle: Path, extra_toml: str) -> Path:
    (directory / "monitor.toml").write_text(
        f'json_lines = "events.jsonl"\n[defaults]\nbundle = "{bundle.absolute()}"\nformat = "int16"\nchannels = 2\n'
        f'sample_rate = {SAMPLE_RATE}\nunits = {{ vibration = "128 m/s2" }}\n{extra_toml}'
    )
    return directory


def parse_timestamp(event: dict) -> float:
    return datetime.fromisoformat(event["time"].replace("Z", "+00:00")).timestamp()


def measure_state_delays(directory: Path, bundle: Path) -> None:
    if not MOSQUITTO:
        sys.exit("Skipped: mosquitto is not installed.")
    on_delay, off_delay, no_data_after = 2, 4, 3
    steps = [  # the PCM data, and the configured delay of the state that it causes
        (load_pcm("healthy", 6), on_delay),
        (load_pcm("broken_rotor_bar", 6), on_delay),
        (load_pcm("healthy", 8, (1, 0)), off_delay),
        (b"", no_data_after),
        (load_pcm("healthy", 6), on_delay),
    ]
    with Mosquitto(directory) as broker:
        machine_toml = (
            f"[machines.motor]\nstdin = true\non_delay = {on_delay}\n"
            f"off_delay = {off_delay}\nno_data_after = {no_data_after}\n"
        )
        write_config(
            directory, bundle, f'{machine_toml}[mqtt]\nhost = "127.0.0.1"\nport = {broker.port}\nprefix = "plant"'
        )
        _, messages = broker.subscribe("plant/#")
        with MonitorProcess(directory) as monitor:
            wait_until(lambda: messages)
            onsets, chunk_bytes = [], int(WRITE_PERIOD * SAMPLE_RATE) * FRAME_BYTES
            for step_index, (samples, _) in enumerate(steps):
                {1: broker.kill, 3: broker.start}.get(step_index, lambda: None)()
                onsets.append(time.time())
                for chunk_count, offset in enumerate(range(0, len(samples) or 40 * chunk_bytes, chunk_bytes), 1):
                    time.sleep(max(onsets[-1] + chunk_count * WRITE_PERIOD - time.time(), 0))
                    monitor.process.stdin.write(samples[offset : offset + chunk_bytes])
            wait_until(lambda: len(parse_state_changes(messages)) == len(monitor.read_states()))
    print("| state at the subscriber | its delay (s) | raised after (s) |\n| --- | --- | --- |")
    for change, onset, (_, delay) in zip(parse_state_changes(messages), onsets, steps, strict=True):
        print(f"| {get_state_name(change)} | {delay} | {parse_timestamp(change) - onset:.2f} |")


def simulate_day(directory: Path, bundle: Path) -> None:
    healthy, faulty, memory_mib = load_pcm("healthy", 60), load_pcm("broken_rotor_bar", 60), []
    extra_toml = "[machines.motor]\nstdin = true\nno_data_after = 600\n[alarms]\nmax_megabytes = 20"
    with MonitorProcess(write_config(directory, bundle, extra_toml)) as monitor:
        process = psutil.Process(monitor.process.pid)
        for hour in range(25):
            for minute in range(60):
                monitor.process.stdin.write(faulty if hour and minute == 10 else healthy)
                memory_mib.append(process.memory_info().rss / 2**20)
            if not hour:
                summaries = wait_until(lambda: len(events := monitor.read_events("summary")) >= 60 and events)
                unhealthy_fraction = statistics.mean(1 - summary["shares"]["healthy"] for summary in summaries)
                print(
                    f"A healthy hour: the states were {monitor.read_states()}; "
                    f"{unhealthy_fraction:.2%} of the windows were not healthy."
                )
        cpu_seconds = sum(process.cpu_times()[:2])
    hourly_memory = [statistics.median(memory_mib[start : start + 60]) for start in range(0, len(memory_mib), 60)]
    saved_megabytes = sum(file.stat().st_size for file in directory.rglob("*.wav")) / 1e6
    print(
        f"The day after it: {len(monitor.read_states()) // 2} alarms, "
        f"and {saved_megabytes:.1f} MB kept under a cap of 20."
    )
    print(
        f"Median memory per hour (MiB): {' '.join(f'{median:.0f}' for median in hourly_memory)}; "
        f"the peak was {max(memory_mib):.0f}."
    )
    print(f"CPU time: {cpu_seconds:.0f} s, or {25 * 3600 / cpu_seconds:,.0f} times real time.")


def measure_load(directory: Path, bundle: Path, machine_count: int, seconds: int = 24) -> tuple[float, float, float]:
    """Feed `machine_count` machines in real time. Return the CPU utilization, the final lag in seconds, and the MiB.

    The utilization is measured over the second half, when the sample buffers for alarms have stopped growing.
    """
    directory.mkdir()
    fifos = [directory / str(index) for index in range(machine_count)]
    for fifo in fifos:
        os.mkfifo(fifo)
    machine_toml = "".join(f'[machines.m{fifo.name}]\ncommand = "cat {fifo.name}"\n' for fifo in fifos)
    samples, chunk_bytes, cores = (
        load_pcm("healthy", seconds),
        int(WRITE_PERIOD * SAMPLE_RATE) * FRAME_BYTES,
        sorted(os.sched_getaffinity(0)),
    )
    write_config(directory, bundle, f"no_data_after = 600\ninterval = 5\n{machine_toml}")
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(MonitorProcess(directory, stderr=subprocess.DEVNULL))
        pipes, process = (
            [stack.enter_context(fifo.open("wb", 0)) for fifo in fifos],
            psutil.Process(monitor.process.pid),
        )
        for thread in process.threads():  # pin only the monitor, not the recorders or this script
            os.sched_setaffinity(thread.id, cores[:1])
        start, cpu_seconds = time.time(), []
        for step, offset in enumerate(range(0, len(samples), chunk_bytes), 1):
            time.sleep(max(start + step * WRITE_PERIOD - time.time(), 0))
            cpu_seconds.append(sum(process.cpu_times()[:2]))
            for pipe in pipes:
                pipe.write(samples[offset : offset + chunk_bytes])
        cpu_utilization, memory_mib = (
            (cpu_seconds[-1] - cpu_seconds[len(cpu_seconds) // 2 - 1]) / (seconds / 2),
            process.memory_info().rss / 2**20,
        )
        diagnosed_seconds, lag_seconds = Counter(), {}
        for summary in monitor.read_events("summary"):
            diagnosed_seconds[summary["machine"]] += summary["seconds"]
            lag_seconds[summary["machine"]] = parse_timestamp(summary) - start - diagnosed_seconds[summary["machine"]]
        return cpu_utilization, max(lag_seconds.values()), memory_mib


def measure_capacity(directory: Path, bundle: Path) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    print("| machines | share of the core | behind at the end (s) | memory (MiB) |\n| --- | --- | --- | --- |")
    machine_count = 100
    for attempt in range(3):
        cpu_utilization, lag_seconds, memory_mib = measure_load(directory / str(attempt), bundle, machine_count)
        print(f"| {machine_count} | {cpu_utilization:.0%} | {lag_seconds:.1f} | {memory_mib:,.0f} |", flush=True)
        # A busy monitor processes larger batches, so it may serve more machines than its utilization suggests.
        machine_count = min(
            int(machine_count * (0.75 if lag_seconds > 2 else max(1 / cpu_utilization, 1.3))) // 10 * 10, 1500
        )


BENCHMARKS = {"states": measure_state_delays, "day": simulate_day, "machines": measure_capacity}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("bundle", type=Path)
parser.add_argument("part", choices=BENCHMARKS)
arguments = parser.parse_args()
os.environ["OPENBLAS_NUM_THREADS"] = "1"
with tempfile.TemporaryDirectory() as temporary_directory:
    BENCHMARKS[arguments.part](Path(temporary_directory), arguments.bundle)
