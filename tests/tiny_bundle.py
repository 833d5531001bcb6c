"""Tiny bundles that need no training, and their input: a tone whose frequency determines the class."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import force_setattr, replace
from onnx import TensorProto, helper, numpy_helper

from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.export.half import to_fp16
from edgediag.spec.model import FEATURES, INVERSE_LEVELS, LOGITS, SAMPLES
from edgediag.spec.sensors import CalibratedSensor
from edgediag.spec.target import load_target
from edgediag.storage.bundle import Bundle, write_bundle
from edgediag.storage.evidence import Evidence, Guard
from edgediag.storage.manifest import Manifest, Mode, Size, StudentFile
from edgediag.storage.novelty import NoveltyModel
from edgediag.storage.portable import to_portable
from edgediag.storage.probes import make_probe_windows

CLASSES = ("healthy", "bearing", "rotor")
WINDOW, RATE = 256, 8000
VIBRATION = CalibratedSensor("vibration", ("0",), ((0.05, 0.1),))
ACOUSTIC = CalibratedSensor("acoustic", ("1",), ((0.01, 0.02),))


def make_tone(label: str, length: int = WINDOW, level: float = 0.07, rate: float = RATE) -> np.ndarray:
    frequency = 8 * (CLASSES.index(label) + 1) * RATE / WINDOW
    return (level * np.sqrt(2) * np.sin(2 * np.pi * frequency * np.arange(length) / rate + 0.3)).astype(np.float32)


def make_sensor_tones(label: str, length: int = WINDOW, rate: float = RATE) -> dict[str, np.ndarray]:
    return {"vibration": make_tone(label, length, rate=rate), "acoustic": make_tone(label, length, 0.015, rate)}


def make_onnx_model(nodes: Sequence, inputs: dict, outputs: dict, weights: dict[str, np.ndarray]) -> bytes:
    def declare(shapes: dict) -> list:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "tiny", declare(inputs), declare(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10).SerializeToString()


def make_tone_model(channels: int, window: int = WINDOW, gain: float = 10.0) -> bytes:
    """Return a model whose features are the powers at the classes' frequencies, and whose logits are their means."""
    phases = 2 * np.pi * 8 * np.outer(np.arange(window), np.arange(1, 4)) / WINDOW
    weights = {
        "ones": np.ones(window, np.float32),
        "basis": (np.hstack([np.sin(phases), np.cos(phases)]) / window).astype(np.float32),
        "pairs": np.kron(np.eye(channels), np.tile(np.eye(3), (2, 1))).astype(np.float32),
        "pool": (np.tile(np.eye(3), (2 * channels, 1)) * gain / channels).astype(np.float32),
    }
    nodes = [
        helper.make_node("LayerNormalization", [SAMPLES, "ones"], ["z", "", INVERSE_LEVELS], epsilon=1e-30),
        helper.make_node("MatMul", ["z", "basis"], ["amplitude"]),
        helper.make_node("Mul", ["amplitude", "amplitude"], ["power"]),
        helper.make_node("Flatten", ["power"], ["flat"]),
        helper.make_node("MatMul", ["flat", "pairs"], [FEATURES]),
        helper.make_node("MatMul", ["flat", "pool"], [LOGITS]),
    ]
    outputs = {LOGITS: (1, 3), INVERSE_LEVELS: (1, channels, 1), FEATURES: (1, 3 * channels)}
    return make_onnx_model(nodes, {SAMPLES: (1, channels, window)}, outputs, weights)


def make_tone_novelty(channels: int, radius: float) -> bytes:
    """Return a model under which windows are familiar within `radius` of a pure tone in every channel (power 0.5)."""
    means = np.tile(np.eye(3, dtype=np.float32) / 2, channels)
    whiteners = np.tile(np.eye(3 * channels, dtype=np.float32), (3, 1, 1))
    names = tuple(f"{label}_power[{channel}]" for channel in range(channels) for label in CLASSES)
    run_limits, limits = np.full(3, 0.6, np.float32), np.full(3, radius)
    return NoveltyModel(np.arange(3, dtype=np.int32), means, whiteners, run_limits, limits, names).to_bytes()


def make_tiny_bundle_parts(
    sensors: Sequence[CalibratedSensor] = (VIBRATION, ACOUSTIC),
    left_out: Sequence[str] = (),
    classes: tuple[str, ...] = CLASSES,
    window: int = WINDOW,
    familiar_radius: float = 100.0,
) -> tuple[Manifest, dict[str, bytes]]:
    evidence = Evidence("teacher", (Guard("accuracy", None, 1.0, 1.0, 0.01, 400, 0.009, 0),))
    files, modes = {}, {}
    for present in [sensors, *([sensor] for sensor in sensors if len(sensors) > 1)]:
        name = "+".join(sensor.name for sensor in present)
        if name in left_out:
            continue
        channels = sum(len(sensor.levels) for sensor in present)
        model = make_tone_model(channels, window)
        logits = tuple(
            map(tuple, OnnxRuntimeBackend(model).compute_logits(make_probe_windows(present, window)).tolist())
        )
        students = tuple(StudentFile(f"{name}.{kind}.onnx", kind, logits, evidence) for kind in ("int8", "fp32"))
        files |= {student.path: model for student in students}
        files |= {f"{name}.graph": b"graph", f"teacher/{name}.onnx": make_tone_model(channels, window, gain=20)}
        files[f"{name}.novelty.npz"] = make_tone_novelty(channels, familiar_radius)
        modes[name] = Mode(
            sensors=tuple(sensor.name for sensor in present),
            files=students,
            size=Size(100, 1000 * channels),
            graph_path=f"{name}.graph",
            teacher_path=f"teacher/{name}.onnx",
            teacher_size=Size(900, 9000),
            teacher_accuracy=1.0,
            channels={"conv": (4, 16)},
            novelty_path=f"{name}.novelty.npz",
        )
    manifest = Manifest(
        classes=classes,
        rare=classes[-1:],
        healthy=classes[0],
        sensors=tuple(sensors),
        sample_rate=RATE,
        window=window,
        normalization="zscore",
        modes=modes,
        left_out=dict.fromkeys(left_out, "its accuracy stayed at 41%"),
        verdict="passed",
        held_out="calibration",
        recipe="default",
        seed=0,
        versions={},
    )
    return manifest, files


def convert_for_gpu(manifest: Manifest, files: dict[str, bytes]) -> None:
    """An edit for `write_tiny_bundle`: the files and the target of a Jetson. INT8 rounds only the pooling weights."""
    force_setattr(manifest, "target", load_target("jetson-orin-nano").device)
    for name, mode in manifest.modes.items():
        int8, fp32 = mode.files
        fp16, portable = replace(fp32, path=f"{name}.fp16.onnx", precision="fp16"), to_portable(files[fp32.path])
        model = onnx.load_from_string(portable)
        scale, zero = numpy_helper.from_array(np.float32(1 / 12), "scale"), numpy_helper.from_array(np.int8(0), "zero")
        model.graph.initializer.extend([scale, zero])
        model.graph.node[-1].input[1] = "rounded"
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["steps", "scale", "zero"], ["rounded"]))
        model.graph.node.insert(0, helper.make_node("QuantizeLinear", ["pool", "scale", "zero"], ["steps"]))
        files |= {fp16.path: to_fp16(portable), int8.path: model.SerializeToString()}
        manifest.modes[name] = replace(mode, files=(fp16, fp32, int8))


def add_healthy_levels(manifest: Manifest, _: dict[str, bytes]) -> None:
    """An edit for `write_tiny_bundle`: each sensor's healthy range equals its calibrated range."""
    force_setattr(
        manifest, "sensors", tuple(replace(sensor, healthy_levels=sensor.levels) for sensor in manifest.sensors)
    )


def write_tiny_bundle(
    path: Path, edit: Callable[[Manifest, dict[str, bytes]], object] | None = None, **options
) -> Bundle:
    manifest, files = make_tiny_bundle_parts(**options)
    if edit:
        edit(manifest, files)
    return write_bundle(path, manifest, files)
