"""How fast recordings are read: a 100 MB CSV against Arrow alone, and a one-hour WAV as a stream.

    python benchmarks/reading.py

Times are process CPU time on one thread, so other load on the machine barely affects them.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import soundfile

from edgediag.readers.reading import read_recordings, stream_recordings
from edgediag.spec.modalities import parse_modalities

SAMPLE_RATE = 42_000
SECONDS_PER_HOUR = 3_600
MODALITIES = parse_modalities(["vibration=0", "acoustic=1"])


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def benchmark_csv(path: Path) -> None:
    import pyarrow.csv  # imported here, to keep it out of the streaming process's memory

    pyarrow.set_cpu_count(1)
    row_count = 2_100_000
    table = np.column_stack(
        [np.arange(row_count) / SAMPLE_RATE, np.random.default_rng(0).standard_normal((row_count, 4))]
    )
    np.savetxt(path, table, fmt="%.6f", delimiter=",", header="time (s),x,sound,y,z", comments="")
    jobs = (lambda: pyarrow.csv.read_csv(path), lambda: read_recordings(path, MODALITIES))
    arrow_seconds, reader_seconds = np.min([[measure_cpu_seconds(job) for job in jobs] for _ in range(5)], axis=0)
    print(
        f"{path.stat().st_size / 1e6:.0f} MB CSV: {reader_seconds:.2f} s; "
        f"Arrow alone {arrow_seconds:.2f} s; ratio {reader_seconds / arrow_seconds:.2f}"
    )


def benchmark_stream(path: Path, model_rate: float) -> None:
    process = psutil.Process()
    rss_bytes: list[int] = []

    def drain_streams() -> None:
        for stream in stream_recordings(path, MODALITIES, model_rate=model_rate):
            rss_bytes.extend(process.memory_info().rss for _ in stream.blocks)

    speed = SECONDS_PER_HOUR / measure_cpu_seconds(drain_streams)
    print(f"1 h WAV at {model_rate} Hz: {speed:,.0f} times real time, in {max(rss_bytes) / 2**20:.0f} MiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        wav_path = Path(directory) / "hour.wav"
        block = np.random.default_rng(0).integers(-9_000, 9_000, (SAMPLE_RATE, 2), dtype=np.int16)
        with soundfile.SoundFile(wav_path, "w", SAMPLE_RATE, 2, "PCM_16") as file:
            for _ in range(SECONDS_PER_HOUR):
                file.write(block)
        for model_rate in (SAMPLE_RATE, 12_000):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(benchmark_stream, (wav_path, model_rate))
        benchmark_csv(Path(directory) / "large.csv")


if __name__ == "__main__":
    main()
