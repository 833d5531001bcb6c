"""One bundle's figures for gpu.py. Every call starts with a window in host memory, and ends with logits there."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from baseline_shapes import make_baseline_sized_model, split_inputs
from tasks import TEACHERS, WINDOW
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from edgediag import Diagnoser
from edgediag.graph import storage
from edgediag.graph.run import run, zscore
from edgediag.importers.checkpoint import load_model
from edgediag.profiling.latency import time_interleaved
from edgediag.signals import simulator

Model = Callable[[Tensor], Tensor]
Signals = Mapping[str, np.ndarray]  # (channels, length) per sensor


def create_torch_call(model: Model, window: Tensor, classes: int, graphed: bool) -> Callable[[], np.ndarray]:
    """Return a synchronous call of `model` through pinned buffers. With `graphed`, a CUDA graph includes the copies."""
    pinned, result = window.pin_memory(), torch.empty(1, classes).pin_memory()
    on_gpu, samples, staged, logits = window.cuda(), window.numpy(), pinned.numpy(), result.numpy()

    def enqueue_inference() -> None:
        on_gpu.copy_(pinned, non_blocking=True)
        result.copy_(model(on_gpu), non_blocking=True)

    start, wait = enqueue_inference, torch.cuda.current_stream().synchronize
    if graphed:
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream := torch.cuda.Stream()):
            for _ in range(3):  # compiling, tuning and allocating, which a capture forbids
                enqueue_inference()
        torch.cuda.synchronize()
        expected = logits.copy()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side_stream):
            enqueue_inference()
        logits[:], start = np.nan, graph.replay

    def call() -> np.ndarray:
        staged[...] = samples
        start()
        wait()
        return logits

    vars(call)["keep_alive"] = enqueue_inference  # a graph holds only addresses
    if graphed:
        np.testing.assert_allclose(call(), expected, rtol=1e-2, atol=1e-2, err_msg="The graph misses some of its work")
    return call


def compare_labels(cuda: Diagnoser, cpu: Diagnoser, recordings: Sequence[Signals]) -> dict[str, object]:
    """Compare the labels of every window in every mode, and the guesses, since an unfamiliar window has no label."""
    size = cpu.window
    pairs = [
        [
            diagnoser.predict(**{name: signals[name][:, start : start + size] for name in mode.sensors})
            for diagnoser in (cuda, cpu)
        ]
        for mode in cpu.manifest.modes.values()
        for signals in recordings
        for start in range(0, signals[mode.sensors[0]].shape[1] - size + 1, size // 2)
    ]
    differences = [
        np.abs(on_cuda.probabilities - on_cpu.probabilities).max()
        for on_cuda, on_cpu in pairs
        if on_cuda.guess and on_cpu.guess
    ]
    return {
        "windows": len(pairs),
        "other_labels": sum(
            (on_cuda.label, on_cuda.guess, on_cuda.mode) != (on_cpu.label, on_cpu.guess, on_cpu.mode)
            for on_cuda, on_cpu in pairs
        ),
        "largest_probability_gap": float(max(differences)),
    }


def measure_calls(
    cuda: Diagnoser, calls: Mapping[str, Callable[[], object]], peer: str, runs: int
) -> dict[str, object]:
    """Return the median latency of each of `calls`. `speedup` is that of `peer` over that of "cuda"."""
    times = {key: 1000 * latency.p50 for key, latency in time_interleaved(calls, 200, runs).items()}
    engine = next(iter(cuda.students.values())).backend
    return {
        "speedup": times[peer] / times["cuda"],
        "peer": peer,
        "latency_us": times,
        "gpu_time_us": 1000 * float(np.median([engine.graph_runner.measure_gpu_milliseconds() for _ in range(runs)])),
        "engine": msgspec.to_builtins(engine.get_engine_info()),
        "torch": str(torch.__version__),
    }


def simulate_recordings(diagnoser: Diagnoser) -> list[Signals]:
    """Return simulated signals for the bundle's sensors, at the calibrated levels so that none counts as dead."""
    rng, recordings = np.random.default_rng(0), []
    seconds = 2 * diagnoser.window / (simulator.RATE * simulator.RARE_SHARE)  # two windows of the shortest class
    for recording in simulator.simulate(0, seconds, recordings_per_class=1).recordings:
        sources, signals = np.concatenate(list(recording.signals.values())), {}
        for sensor in diagnoser.manifest.sensors:
            samples = sources[rng.integers(len(sources), size=len(sensor.levels))]
            levels = np.mean(sensor.levels, axis=1, keepdims=True)
            signals[sensor.name] = (samples * levels / samples.std(axis=1, keepdims=True)).astype(np.float32)
        recordings.append(signals)
    return recordings


def trace_student(diagnoser: Diagnoser, window: Tensor) -> torch.nn.Module:
    """Return the student of the mode with every sensor, as ATen operators on the device of `window`."""
    graph_path = next(iter(diagnoser.manifest.modes.values())).graph_path
    if graph_path is None:
        sys.exit(f"{diagnoser.bundle.path} has no student for PyTorch. Use a bundle from `edgediag compress`.")
    graph = storage.from_bytes(diagnoser.bundle.read(graph_path)).map_tensors(lambda tensor: tensor.to(window.device))
    return make_fx(lambda samples: run(graph, samples))(window)


@torch.no_grad()
def measure_simulated(bundle: Path, runs: int) -> dict:
    """Time `predict` against the bundle's student under torch.compile, which computes no levels and no novelty."""
    cuda, cpu = Diagnoser(bundle, "cuda"), Diagnoser(bundle, precision="fp32")
    recordings, classes = simulate_recordings(cpu), len(cpu.classes)
    labels = compare_labels(cuda, cpu, recordings)
    names = next(iter(cpu.students.values())).sensors
    sensors = {name: recordings[0][name][:, : cpu.window].copy() for name in names}
    window = torch.from_numpy(np.concatenate(list(sensors.values())))[None]
    student, constant_logits = trace_student(cpu, window.cuda()), torch.zeros(1, classes).cuda()
    compiled = torch.compile(student, dynamic=False, fullgraph=True)
    calls = {
        "cuda": partial(cuda.predict, **sensors),
        "compiled_student": create_torch_call(compiled, window, classes, graphed=True),
        "empty_graph": create_torch_call(lambda _: constant_logits, window, classes, graphed=True),  # copies only
        "cpu": partial(cpu.predict, **sensors),
    }
    probabilities = torch.from_numpy(calls["compiled_student"]()[0]).softmax(0).numpy()
    expected = cpu.predict(**sensors).probabilities
    np.testing.assert_allclose(probabilities, expected, atol=2e-2, err_msg="compiled_student differs from the bundle")
    return measure_calls(cuda, calls, "compiled_student", runs) | labels


@torch.no_grad()
def measure(name: str, bundle: Path, runs: int) -> dict:
    """Time `predict` against PyTorch, which is spared the normalisation and the choice of a class."""
    print(f"{name}: {bundle}", file=sys.stderr, flush=True)
    source, cuda, cpu = TEACHERS[name], Diagnoser(bundle, "cuda"), Diagnoser(bundle, precision="fp32")
    dataset, classes = source.task.load("test"), len(cpu.classes)
    labels = compare_labels(cuda, cpu, [recording.signals for recording in dataset.recordings])
    print(f"{name}: {labels}", file=sys.stderr, flush=True)

    sensors = {sensor: signal[0, :WINDOW].copy() for sensor, signal in dataset.recordings[0].signals.items()}
    window = zscore(torch.from_numpy(np.stack(list(sensors.values())))[None])
    teacher = load_model(source.weights, source.source, source.arguments).eval()
    baseline = make_baseline_sized_model(name, teacher).cuda()
    compiled, constant_logits = torch.compile(baseline, dynamic=False, fullgraph=True), torch.zeros(1, classes).cuda()
    teacher.cuda()
    calls = {
        "cuda": partial(cuda.predict, **sensors),
        "compiled_baseline": create_torch_call(
            lambda x: compiled(*split_inputs(name, x)), window, classes, graphed=True
        ),
        "eager_teacher": create_torch_call(lambda x: teacher(*split_inputs(name, x)), window, classes, graphed=False),
        "empty_graph": create_torch_call(lambda _: constant_logits, window, classes, graphed=True),  # copies only
        "cpu": partial(cpu.predict, **sensors),
    }
    parameter_count = sum(weight.numel() for weight in baseline.parameters())
    return measure_calls(cuda, calls, "compiled_baseline", runs) | labels | {"baseline_parameters": parameter_count}
