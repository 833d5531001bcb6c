"""The device side's speed and memory, on Linux: python benchmarks/runtime.py BUNDLE [--data RECORDINGS] [--json]

The signal is the first recording of `--data`, repeated. Without that it is synthetic, and so unfamiliar. `--data` also
counts the real windows in which a sensor is wrongly classified as dead.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import soundfile

from edgediag import Diagnoser
from edgediag.runtime import sources
from edgediag.storage.probes import make_probe_windows

# Each child prints its own peak RSS at exit, since the figure that the parent gets includes the parent's memory.
PRINT_PEAK_RSS = "import sys; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
CLI_SCRIPT = (
    f"import atexit; atexit.register(lambda: exec({PRINT_PEAK_RSS!r})); from edgediag.cli.app import main; main()"
)
BARE_SCRIPT = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
session.run(None, {"samples": np.load(sys.argv[2])[None]})
"""
READING_SCRIPT = f"""
import sys
from pathlib import Path
from edgediag.runtime import sources
from edgediag.spec.modalities import parse_modalities
modalities = parse_modalities([option.partition("=")[2] for option in sys.argv[2:]])
for recording in sources.{sources.open_file_streams.__name__}(Path(sys.argv[1]), modalities, None, None):
    for block in recording.blocks:
        pass
"""
DIAGNOSER_SCRIPT = """
import sys, numpy as np
from edgediag import Diagnoser
diagnoser = Diagnoser(sys.argv[1])
sensor_windows = np.split(np.load(sys.argv[2]), np.cumsum(list(diagnoser.channels.values()))[:-1])
assert diagnoser.predict(**dict(zip(diagnoser.channels, sensor_windows))).guess
"""


def get_child_cpu_seconds() -> float:
    """Return the total CPU time of the child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_python(script: str, *arguments: object) -> tuple[float, float, str]:
    """Run `script` in a new interpreter, and return its CPU seconds, peak MiB and stdout."""
    start = get_child_cpu_seconds()
    child = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, check=True)
    return get_child_cpu_seconds() - start, int(child.stderr.split()[-1]) / 1024, child.stdout.decode()


def load_signal(diagnoser: Diagnoser, data: Path | None) -> np.ndarray:
    """Return (length, channels) samples in the bundle's sensor order: from `data`, or synthetic if that is None."""
    if data is None:
        return make_probe_windows(diagnoser.manifest.sensors, 16 * diagnoser.window)[0].T
    modalities = sources.choose_modalities(diagnoser.manifest, ())
    recording = next(sources.open_file_streams(sources.list_files(data)[0], modalities, None, diagnoser.sample_rate))
    return np.concatenate(list(next(iter(recording.blocks)).values())).T


def repeat_to_length(signal: np.ndarray, length: int) -> np.ndarray:
    return signal[np.arange(length) % len(signal)].copy()


def make_modality_options(diagnoser: Diagnoser) -> list[str]:
    columns = iter(range(sum(diagnoser.channels.values())))
    columns_by_sensor = {
        name: ",".join(str(next(columns)) for _ in range(count)) for name, count in diagnoser.channels.items()
    }
    return [f"--modality={name}={indices}" for name, indices in columns_by_sensor.items()]


def measure_startup(diagnoser: Diagnoser, signal: np.ndarray, directory: Path) -> dict:
    np.save(window := directory / "window.npy", np.ascontiguousarray(repeat_to_length(signal, diagnoser.window).T))
    model = diagnoser.bundle.path / next(iter(diagnoser.students.values())).file.path
    scripts = {"bare script": (BARE_SCRIPT, model), "Diagnoser": (DIAGNOSER_SCRIPT, diagnoser.bundle.path)}
    rounds = [
        {name: run_python(text + PRINT_PEAK_RSS, path, window) for name, (text, path) in scripts.items()}
        for _ in range(9)
    ]
    return {
        f"{name}: {figure}": statistics.median(results[name][index] for results in rounds)
        for index, figure in enumerate(("start to first result (s)", "peak (MiB)"))
        for name in scripts
    }


def measure_long_wav(diagnoser: Diagnoser, signal: np.ndarray, directory: Path, seconds: int) -> dict:
    rate = round(diagnoser.sample_rate or 42_000)
    block = repeat_to_length(signal, rate)
    full_scale = float(np.abs(block).max()) * 1.01
    with soundfile.SoundFile(wav_path := directory / "long.wav", "w", rate, block.shape[1], "PCM_16") as file:
        for _ in range(seconds):
            file.write(block / full_scale)
    arguments = (diagnoser.bundle.path, wav_path, *make_modality_options(diagnoser), "--scale", full_scale, "--json")
    reading_arguments = READING_SCRIPT + PRINT_PEAK_RSS, wav_path, *make_modality_options(diagnoser)
    rounds = [(run_python(CLI_SCRIPT, "infer", *arguments), run_python(*reading_arguments)) for _ in range(3)]
    (elapsed, peak, output), (reading_seconds, _, _) = map(min, zip(*rounds, strict=True))
    result = json.loads(output)
    assert sum(result["modes"].values()) == seconds * rate // diagnoser.window, result
    figures = {
        "infer (s)": elapsed,
        "reading alone (s)": reading_seconds,
        "ratio": elapsed / reading_seconds,
        "peak (MiB)": peak,
    }
    return {f"WAV of {seconds} s: {name}": figure for name, figure in figures.items()}


def measure_long_stream(diagnoser: Diagnoser, signal: np.ndarray, directory: Path, window_count: int) -> dict:
    """Stream `window_count` windows through `infer -`. In every tenth block, the last sensor is ±1 LSB of noise."""
    hop, windows_per_block = max(1, diagnoser.window // 8), 1000
    live_block = repeat_to_length(signal, hop * windows_per_block)
    dead_block = live_block.copy()
    dead_block[:, -1] = np.random.default_rng(0).choice([-1, 1], len(live_block)) / 32768
    block_count = max(20, window_count // windows_per_block)
    arguments = [diagnoser.bundle.path, "-", *make_modality_options(diagnoser), f"--hop={hop}", "--json"]
    rss_mib, start = [], get_child_cpu_seconds()
    with (
        (directory / "results.jsonl").open("w+") as results,
        subprocess.Popen(
            [sys.executable, "-c", CLI_SCRIPT, "infer", *arguments],
            stdin=subprocess.PIPE,
            stdout=results,
            stderr=subprocess.DEVNULL,
        ) as child,
    ):
        for block_index in range(block_count):
            child.stdin.write((dead_block if block_index % 10 == 5 else live_block).tobytes())
            rss_mib.append(psutil.Process(child.pid).memory_info().rss / 2**20)
        child.stdin.close()
        assert child.wait() == 0
        elapsed = get_child_cpu_seconds() - start
        results.seek(0)
        modes = Counter(json.loads(line)["mode"] for line in results)
    return {
        "stream: windows lost": (block_count * len(live_block) - diagnoser.window) // hop + 1 - modes.total(),
        **{f"stream: windows in mode {mode}": count for mode, count in modes.items()},
        "stream: windows per second of CPU time": modes.total() / elapsed,
        "stream: memory after 10 blocks (MiB)": rss_mib[10],
        "stream: memory at the end (MiB)": rss_mib[-1],
    }


def count_sensor_findings(diagnoser: Diagnoser, data: Path) -> dict:
    modalities = sources.choose_modalities(diagnoser.manifest, ())
    counts: Counter[str] = Counter()
    for file in sources.list_files(data):
        for recording in sources.open_file_streams(file, modalities, None, diagnoser.sample_rate):
            for result in diagnoser.stream(rate=recording.rate, hop=diagnoser.window // 2).iterate_diagnoses(
                recording.blocks
            ):
                counts["real windows"] += 1
                counts["real windows taken for dead"] += bool(result.dead)
                counts["real windows taken for other units"] += len(result.findings) > len(result.dead)
                counts["real windows flagged as clipped"] += bool(result.clipped)
    return dict(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--data", type=Path, help="real recordings with every sensor alive")
    parser.add_argument("--seconds", type=int, default=3600, help="the length of the WAV file")
    parser.add_argument("--windows", type=int, default=1_000_000, help="the length of the stream")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    diagnoser = Diagnoser(arguments.bundle)
    signal = load_signal(diagnoser, arguments.data)
    with tempfile.TemporaryDirectory() as directory:
        figures = measure_startup(diagnoser, signal, Path(directory))
        figures |= measure_long_wav(diagnoser, signal, Path(directory), arguments.seconds)
        figures |= measure_long_stream(diagnoser, signal, Path(directory), arguments.windows)
    if arguments.data:
        figures |= count_sensor_findings(diagnoser, arguments.data)
    lines = (f"{name:<52}{round(value, 3):>14,}" for name, value in figures.items())
    print(json.dumps(figures, indent=2) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
