"""Simulated vibration and sound of a two-pole induction motor on a 50 Hz supply, healthy and with five faults.

The signatures are the textbook ones, at levels chosen to be learnable from one window. Simulated recordings are for
demos and tests: they say nothing about how a model does on a real machine.
"""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.modalities import Modality

RATE = 12_000
MODALITIES = (Modality("vibration", ("0",)), Modality("acoustic", ("1",)))
CLASSES = ("broken_rotor_bar", "healthy", "inner_race", "misalignment", "outer_race", "unbalance")
RARE_CLASS = "broken_rotor_bar"
RARE_SHARE = 0.2

SUPPLY_HZ = 50.0
ROTOR_BARS = 28
FAN_BLADES = 7
OUTER_RACE_ORDER, INNER_RACE_ORDER = 3.585, 5.415  # impacts per revolution of a 6205 bearing

Wave = NDArray[np.float64]


def simulate(seed: int = 0, seconds_per_class: float = 24.0, recordings_per_class: int = 8) -> Dataset:
    """Return a simulated data set with `recordings_per_class` recordings of each of `CLASSES`.

    Speed, load and gain differ between recordings. Each class lasts `seconds_per_class` in total, except `RARE_CLASS`,
    which lasts a fifth of that.
    """
    recordings = []
    for class_index, label in enumerate(CLASSES):
        seconds = seconds_per_class / recordings_per_class * (RARE_SHARE if label == RARE_CLASS else 1)
        for recording_index in range(recordings_per_class):
            samples = _synthesize_signals(
                label, round(seconds * RATE), np.random.default_rng([seed, class_index, recording_index])
            )
            signals = {
                modality.name: row[None].astype(np.float32) for modality, row in zip(MODALITIES, samples, strict=True)
            }
            source = f"simulated {label} {recording_index}"
            recordings.append(Recording(signals, float(RATE), source, label, source))
    return Dataset(tuple(recordings), CLASSES, float(RATE))


def write_wav_folders(dataset: Dataset, folder: Path) -> None:
    """Write `dataset` to `folder` as 16-bit WAV files, one directory per class: channel 0 vibration, 1 acoustic."""
    for label in dataset.classes:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for index, recording in enumerate(candidate for candidate in dataset.recordings if candidate.label == label):
            samples = recording.stacked(list(dataset.channels)).T
            soundfile.write(folder / label / f"simulated_{index:02}.wav", samples, RATE, subtype="PCM_16")


def _synthesize_signals(label: str, length: int, rng: np.random.Generator) -> tuple[Wave, Wave]:
    """Return `length` samples of vibration and of sound for the class `label`."""
    time = np.arange(length) / RATE
    load = rng.uniform(0.4, 1.0)
    supply_hz = SUPPLY_HZ * rng.uniform(0.97, 1.03)  # a drive's set point
    slip = 0.02 + 0.04 * load
    phase_drift = 0.02 * np.sin(2 * np.pi * rng.uniform(0.3, 1.0) * time + rng.uniform(0, 2 * np.pi))
    revolutions = supply_hz * (1 - slip) * time + phase_drift
    severity = rng.uniform(0.7, 1.3)

    def make_tone(cycles: Wave, amplitude: float) -> Wave:
        return amplitude * rng.uniform(0.8, 1.2) * np.sin(2 * np.pi * (cycles + rng.uniform()))

    shaft = make_tone(revolutions, 0.4) + make_tone(2 * revolutions, 0.15) + make_tone(3 * revolutions, 0.08)
    hum = make_tone(2 * supply_hz * time, 0.3 * load)
    bar_pass = make_tone(ROTOR_BARS * revolutions, 0.25 * load)
    fault = np.zeros(length)
    if label == "unbalance":  # a centrifugal force, once per revolution
        fault = make_tone(revolutions, 1.8 * severity)
    elif label == "misalignment":  # the coupling flexes twice per revolution, and not sinusoidally
        fault = severity * (
            make_tone(2 * revolutions, 1.2) + make_tone(3 * revolutions, 0.6) + make_tone(4 * revolutions, 0.5)
        )
    elif label == "outer_race":
        fault = _synthesize_impacts(OUTER_RACE_ORDER * revolutions, np.full(length, 3.2 * severity), 2_600, rng)
    elif label == "inner_race":  # the defect rotates with the shaft, in and out of the load zone
        load_zone = 0.6 + 0.4 * np.cos(2 * np.pi * revolutions)
        fault = _synthesize_impacts(INNER_RACE_ORDER * revolutions, 4.2 * severity * load_zone, 3_500, rng)
    elif label == RARE_CLASS:  # the bar-pass tone gains sidebands at twice the supply, all beating at twice the slip
        beat = 1 + make_tone(2 * slip * supply_hz * time, 0.5)
        sidebands = sum(
            make_tone(ROTOR_BARS * revolutions + sideband * 2 * supply_hz * time, 0.45) for sideband in (-1, 0, 1)
        )
        fault = severity * beat * sidebands + (beat - 1) * shaft
    machine = shaft + hum + bar_pass + fault
    vibration = machine + 0.6 * rng.standard_normal(length)
    # The microphone records the machine with one wall reflection, plus the fan and low-frequency room noise.
    airborne = 0.7 * machine + 0.2 * np.roll(machine, rng.integers(20, 60))
    ambient_noise = _apply_fir_filter(rng.standard_normal(length), 0.15 * 0.9 ** np.arange(64))
    acoustic = airborne + make_tone(FAN_BLADES * revolutions, 0.5) + ambient_noise + 0.65 * rng.standard_normal(length)
    return 0.04 * rng.uniform(0.5, 1.5) * vibration, 0.02 * rng.uniform(0.5, 1.5) * acoustic


def _synthesize_impacts(cycles: Wave, strength: Wave, resonance_hz: float, rng: np.random.Generator) -> Wave:
    """Return one impact per cycle, jittered by the rolling elements' slip, each exciting the housing's resonance."""
    impact_indices = np.flatnonzero(np.diff(np.floor(cycles + rng.uniform())))
    impact_indices = np.clip(impact_indices + rng.integers(-1, 2, len(impact_indices)), 0, len(cycles) - 1)
    impulse_train = np.zeros(len(cycles))
    impulse_train[impact_indices] = strength[impact_indices] * rng.uniform(0.7, 1.3, len(impact_indices))
    time = np.arange(64) / RATE
    return _apply_fir_filter(
        impulse_train, np.exp(-1_100 * time) * np.sin(2 * np.pi * resonance_hz * rng.uniform(0.95, 1.05) * time)
    )


def _apply_fir_filter(signal: Wave, impulse_response: Wave) -> Wave:
    return np.convolve(signal, impulse_response)[: len(signal)]
