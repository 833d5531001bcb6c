"""A task that trains in about a second: four classes of tone in noise on two sensors, and a teacher for it."""

from functools import cache

import numpy as np
import soundfile
import torch
from torch import nn

from edgediag.graph.run import zscore

WINDOW, RATE = 128, 8000
CLASSES = ("bar", "healthy", "inner", "outer")
SETTINGS = {"window": WINDOW, "normalize": "zscore", "modality": ["vibration=0", "acoustic=1"]}
SOURCE = f"{__file__}:ToneNet"


class ToneNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.vibration, self.acoustic = (
            nn.Sequential(nn.Conv1d(1, 40, 16, 4), nn.ReLU(), nn.Conv1d(40, 40, 3), nn.BatchNorm1d(40), nn.ReLU())
            for _ in range(2)
        )
        self.fc = nn.Linear(80, len(CLASSES))

    def forward(self, vibration, acoustic):
        return self.fc(torch.cat([self.vibration(vibration).mean(2), self.acoustic(acoustic).mean(2)], 1))


def synthesize_signal(label, length, rng, mute_acoustic=False):
    """Return samples of class `label`, of shape (2, length).

    Each sensor has a different frequency, so swapping them matters. With `mute_acoustic`, the second has only noise.
    """
    frequencies = 0.05 + 0.1 * np.array([[label], [(label + 1) % 4]])
    tones = np.sin(2 * np.pi * (frequencies * np.arange(length) + rng.random((2, 1)))) * [[1], [not mute_acoustic]]
    return (0.01 * (tones + 0.4 * rng.standard_normal((2, length)))).astype(np.float32)


def make_labelled_windows(count, seed, mute_acoustic=False):
    """Return `count` windows of shape (2, WINDOW), and their class indices, which cycle through the classes."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % len(CLASSES)
    return np.stack([synthesize_signal(label, WINDOW, rng, mute_acoustic) for label in labels]), labels


def write_dataset(directory, seed):
    """Write one recording per class into `directory`, and return it. The class bar is rare."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(CLASSES):
        (directory / name).mkdir(parents=True)
        samples = synthesize_signal(label, WINDOW * (16 if name == "bar" else 80), rng)
        soundfile.write(directory / name / "take.wav", samples.T, RATE, subtype="FLOAT")
    return directory


@cache
def get_trained_teacher(mute_acoustic=False):
    """Return a trained `ToneNet`. It is cached, so copy it before modifying it."""
    torch.manual_seed(0)
    model = ToneNet()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(80):
        windows, labels = map(torch.from_numpy, make_labelled_windows(32, 1000 + step, mute_acoustic))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*zscore(windows).split(1, 1)), labels).backward()
        optimizer.step()
    return model.eval()
