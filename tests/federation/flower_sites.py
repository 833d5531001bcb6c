"""Three sites with the task in `tones.py`, and a stand-in for Flower's Grid that calls their ClientApp directly."""

import itertools

import numpy as np
import soundfile

from edgediag.importers.network import read_network
from tests import tones

BOTH_SENSORS = "vibration=0;acoustic=1"
# Only north has the class bar. South has its sensors in swapped columns, and west has no microphone.
SITES = {
    "north": (tones.CLASSES, [0, 1], BOTH_SENSORS),
    "south": (tones.CLASSES[1:], [1, 0], "acoustic=0;vibration=1"),
    "west": (tones.CLASSES[1:], [0], "vibration=0"),
}


def write_site(directory, classes, rows, seed, rate=tones.RATE):
    rng = np.random.default_rng(seed)
    for name in classes:
        (directory / name).mkdir(parents=True)
        samples = tones.synthesize_signal(tones.CLASSES.index(name.lower()), tones.WINDOW * 30, rng)
        soundfile.write(directory / name / "take.wav", samples[rows].T, rate, subtype="FLOAT")
    return str(directory)


def write_sites(directory):
    """Write the sites' recordings, and return their node configs. The calibration set is `directory / "common"`."""
    calibration_path = str(tones.write_dataset(directory / "common", seed=0))
    return {
        name: {
            "name": name,
            "data": write_site(directory / name, classes, rows, seed),
            "calibration": calibration_path,
            "modality": modality,
            "may-send": "both",
        }
        for seed, (name, (classes, rows, modality)) in enumerate(SITES.items(), 1)
    }


def compute_accuracy(path):
    network = read_network(path)
    windows, labels = tones.make_labelled_windows(100, seed=9)
    predicted = network.make_classifier(["vibration", "acoustic"])(windows).argmax(1)
    return np.mean(np.array(network.spec.classes)[predicted] == np.array(tones.CLASSES)[labels])


def set_task_identity(monkeypatch):
    """Set the IDs that `Message` reads, as Flower does in an app's process."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(f"flwr.supercore.task_identity.TaskIdentity.{name}", 1)


class StandInGrid:
    """A Grid with node IDs from 11 upwards, which calls the ClientApp in this process.

    `intercept(name, message, reply)` returns the reply to deliver, or None to deliver none.
    """

    def __init__(self, node_configs, intercept=lambda name, message, reply: reply):
        self.nodes = dict(enumerate(node_configs.values(), 11))
        self.names = dict(enumerate(node_configs, 11))
        self.intercept = intercept
        self.requests = []
        self.replies = []
        self._waiting = {}
        self._ids = itertools.count()

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        from flwr.app import Context, RecordDict

        from edgediag.federation.flower.client import app

        for message in messages:
            node = message.metadata.dst_node_id
            message_id = str(next(self._ids))
            message.metadata.__dict__["_message_id"] = message_id
            self.requests.append((self.names[node], message.metadata.message_type))
            self.replies.append(app(message, Context(1, node, self.nodes[node], RecordDict(), {})))
            self._waiting[message_id] = self.intercept(self.names[node], message, self.replies[-1])
            yield message_id

    def pull_messages(self, message_ids):
        return [reply for message_id in message_ids if (reply := self._waiting.pop(message_id, None))]
