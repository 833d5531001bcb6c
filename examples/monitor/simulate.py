"""Stream a simulated motor to stdout in real time, as a recorder would: int16, two channels, 12 kHz.

Each argument is a condition and its seconds, such as healthy=20, and the list repeats. A condition is a class of the
simulator, `stopped`, or `dead_microphone`. With no arguments, it regenerates the bundle in `baseline/`.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from edgediag.signals import simulator

FRAMES_PER_WRITE = simulator.RATE // 10


def make_baseline() -> None:
    from edgediag import fit_baseline

    with tempfile.TemporaryDirectory() as directory:
        simulator.write_wav_folders(simulator.simulate(0, 64, 64), Path(directory))
        out, sensors = Path(__file__).with_name("baseline"), {"vibration": 0, "acoustic": 1}
        fit_baseline(Path(directory, "healthy"), out=out, modality=sensors, window=1024, force=True)
    (out / "report.html").unlink()


def simulate_frames(condition: str, seconds: float, seed: int) -> np.ndarray:
    """Return `seconds` of (frames, 2) int16 samples of the motor in `condition`."""
    label = "healthy" if condition in ("stopped", "dead_microphone") else condition
    recording = next(
        recording for recording in simulator.simulate(seed, seconds, 1).recordings if recording.label == label
    )
    gains = {"stopped": [0.02, 0.02], "dead_microphone": [1, 0]}.get(condition, 1)
    frames = np.resize(recording.stacked(["vibration", "acoustic"]).T, (round(seconds * simulator.RATE), 2))
    return (2**15 * frames * gains).astype("<i2")


def stream_conditions(steps: list[str]) -> None:
    deadline = time.monotonic()
    for seed, step in enumerate(itertools.cycle(steps), 1):
        condition, _, seconds = step.partition("=")
        frames = simulate_frames(condition, float(seconds), seed)
        for start in range(0, len(frames), FRAMES_PER_WRITE):
            deadline += FRAMES_PER_WRITE / simulator.RATE
            time.sleep(max(deadline - time.monotonic(), 0))
            sys.stdout.buffer.write(frames[start : start + FRAMES_PER_WRITE].tobytes())
            sys.stdout.flush()


if __name__ == "__main__":
    if sys.argv[1:]:
        stream_conditions(sys.argv[1:])
    else:
        make_baseline()
