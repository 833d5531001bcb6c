"""Peak memory and time of a training step, with each strategy in a separate process. Linux only."""

import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from tasks import MOTOR, TEACHERS, WINDOW
from torch.utils.checkpoint import checkpoint

from edgediag.graph.ir import Graph
from edgediag.graph.run import trace
from edgediag.importers.source import build_module
from edgediag.training.blockwise.footprint import MB, Footprint, get_peak_mb, release_freed_memory
from edgediag.training.blockwise.rounds import RoundState, Schedule
from edgediag.training.blockwise.stages import get_live_values
from edgediag.training.fitting import create_balanced_batches, encode_labels, train_network
from edgediag.training.initialization import build_network
from edgediag.training.job import load_training_set
from edgediag.training.loop import optimize_graph
from edgediag.training.losses import compute_cross_entropy
from edgediag.training.settings import TrainSettings

BATCH_SIZE, STEPS = 128, 3
STRATEGIES = ("end to end", "block-wise", "checkpointing", "batch 32")


def train_with_checkpointing(network, recordings, cuts, batch_size, rng):
    """Train `network` with an activation checkpoint at each node index in `cuts`."""

    def compute_loss(graph, minibatch):
        values = list(minibatch.inputs)
        for start, stop in pairwise(cuts):
            segment = Graph(dict.fromkeys(get_live_values(graph, start), ()), graph.nodes[start:stop], "")
            output_names = get_live_values(graph, stop) or [graph.output]

            def run_segment(*inputs, segment=segment, output_names=output_names):
                return list(map(trace(segment, inputs, output_names, training=True).get, output_names))

            values = checkpoint(run_segment, *values, use_reentrant=False)
        return compute_cross_entropy(values[0], minibatch.labels, None)

    batches, _ = create_balanced_batches(
        recordings, encode_labels(recordings, network.spec.classes), network.spec, batch_size, rng
    )
    optimize_graph(network.graph, batches, compute_loss, STEPS, 1e-3)


def measure_in_process(name: str, strategy: str) -> dict[str, float]:
    """Measure `strategy` in this process. `name` is a benchmark teacher or a built-in architecture."""
    release_freed_memory()
    teacher = TEACHERS.get(name)
    settings = TrainSettings(window=WINDOW, modality=MOTOR.modalities, architecture="branches" if teacher else name)
    dataset, spec = load_training_set(MOTOR.resolve_path("train"), settings, None)
    network = build_network(spec, settings, teacher and build_module(teacher.source, teacher.arguments))
    footprint, rng, recordings = Footprint(network, BATCH_SIZE), np.random.default_rng(0), dataset.recordings
    blocks = footprint.plan_blocks(footprint.measure_minimum()) if strategy == "block-wise" else [footprint.full_block]

    def train(batch_size: int) -> None:
        if strategy == "block-wise":
            start = RoundState.create_initial(
                network, blocks, Schedule(sweeps=1, local_steps=STEPS, batch_size=batch_size)
            )
            start.train_locally(recordings, rng)
        elif strategy == "checkpointing":
            train_with_checkpointing(network, recordings, [0, *footprint.splitter.cuts[1:]], batch_size, rng)
        else:
            batch_divisor = 4 if strategy == "batch 32" and batch_size == BATCH_SIZE else 1
            train_network(network, recordings, STEPS * batch_divisor, batch_size // batch_divisor, rng)

    train(2)  # warm up, so that the idle RSS includes the model, the recordings and the kernels
    planned_mb = max(map(footprint.measure_block, blocks))
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # reset the peak RSS
    idle_mb, start = psutil.Process().memory_info().rss / MB, time.process_time()
    train(BATCH_SIZE)
    seconds = (time.process_time() - start) / STEPS
    return {
        "idle_mb": idle_mb,
        "peak_mb": get_peak_mb() - idle_mb,
        "planned_mb": planned_mb,
        "seconds": seconds,
        "blocks": len(blocks),
    }


def measure_in_subprocess(name: str, strategy: str) -> dict[str, float]:
    """Return the result of `measure_in_process` from a new process.

    Its `peak_mb` is relative to the idle RSS, and `seconds` is the CPU time for BATCH_SIZE windows through every block.
    """
    child = subprocess.run([sys.executable, __file__, name, strategy], check=True, stdout=subprocess.PIPE)
    return json.loads(child.stdout)


if __name__ == "__main__":
    print(json.dumps(measure_in_process(*sys.argv[1:])))
