"""The native backend on shapes that it was not tuned to: python benchmarks/native_shapes.py

The networks are untrained, and output features as a student does. Each is timed beside one bound call of ONNX Runtime.
"""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from native import REPEATS, measure_median_us, measure_peak_macs_per_us
from tasks import print_table
from torch import nn

from edgediag.backends.native.backend import NativeBackend
from edgediag.backends.onnxruntime import OnnxRuntimeBackend
from edgediag.compiler.c.cost import estimate_microseconds
from edgediag.compiler.c.network import CAPABILITIES
from edgediag.compiler.plan import plan_model
from edgediag.export.onnx_model import to_onnx
from edgediag.importers.adapter import adapt_model
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.spec.model import LOGITS, SAMPLES, ModelSpec, Sensor

CASES = {
    "window of 500": {"window": 500, "stride": 16},
    "window of 1,000": {"window": 1000, "stride": 22},
    "window of 16,384": {"window": 16384, "stride": 90},
    "three axes": {"channels": 3},
    "100 classes": {"classes": 100},
    "widths of 11, 21 and 37": {"widths": (11, 21, 37)},
    "widths of 64, stride of 4": {"widths": (64, 64, 64, 64), "stride": 4},
    "depthwise layers": {"widths": (32, 32, 32), "depthwise": True},
    "an LSTM of 32 units": {"build_middle_layer": lambda: nn.LSTM(16, 32, batch_first=True)},
    "a transformer layer": {"build_middle_layer": lambda: nn.TransformerEncoderLayer(16, 4, 64, batch_first=True)},
    "`fft+log`": {"normalize": "fft+log", "stride": 16},
    "`fft+log`, window of 1,000": {"normalize": "fft+log", "window": 1000, "stride": 16},
    "`logmel`": {"normalize": "logmel"},
}


class TimeMajor(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x.transpose(1, 2))
        return (y[0] if isinstance(y, tuple) else y).transpose(1, 2)[:, :16]


def export_student(
    window=2048,
    channels=1,
    classes=10,
    stride=32,
    widths=(16, 16, 16),
    depthwise=False,
    build_middle_layer=None,
    normalize="zscore",
):
    if normalize == "logmel":
        layers = [nn.Flatten(1, 2), nn.Conv1d(32 * channels, widths[0], 3, padding=1), nn.ReLU()]
    else:
        layers = [nn.Conv1d(channels, widths[0], 2 * stride, stride, stride // 2), nn.ReLU()]
    layers += [TimeMajor(build_middle_layer())] if build_middle_layer else []
    for input_width, output_width in pairwise(widths):
        layers += [
            nn.MaxPool1d(2),
            nn.Conv1d(input_width, output_width, 3, padding=1, groups=input_width if depthwise else 1),
        ]
        layers += [nn.Conv1d(output_width, output_width, 1), nn.ReLU()] if depthwise else [nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(widths[-1], classes)).eval()
    sensors = (Sensor("vibration", (), channels),)
    preprocessor = Preprocessor(
        ModelSpec(classes=(), sensors=sensors, window=window, sample_rate=12e3, normalize=normalize)
    )
    windows = torch.randn(4, channels, window)
    teacher = Teacher(adapt_model(network, preprocessor(windows), None, classes), preprocessor, windows)
    return to_onnx(teacher.graph(), features=True)


def main() -> None:
    torch.manual_seed(0)
    peak_rate, rows = measure_peak_macs_per_us(), []
    for name, options in CASES.items():
        model = export_student(**options)
        native, reference = NativeBackend(model), OnnxRuntimeBackend(model)
        tensors = {key: np.random.default_rng(0).normal(size=shape).astype("f") for key, shape in native.shapes.items()}
        calls = {
            "C": partial(
                native.compute_logits, np.broadcast_to(tensors[SAMPLES], (REPEATS, *native.shapes[SAMPLES][1:]))
            )
        }
        times = measure_median_us(calls | {"reference": reference.bind(tensors)}, 150)
        np.testing.assert_allclose(calls["C"]()[:1], tensors[LOGITS], atol=1e-3)
        native_microseconds, macs = times["C"] / REPEATS, plan_model(model, CAPABILITIES).macs
        speedup = f"{times['reference'] / native_microseconds:.1f}×"
        latencies = macs / peak_rate, native_microseconds, estimate_microseconds(model), times["reference"]
        rows.append([name, f"{macs:,}", *latencies, speedup])
    print_table(
        ["network", "MACs", "at the limit (µs)", "C (µs)", "estimate (µs)", "ONNX Runtime (µs)", "speed-up"], rows
    )


if __name__ == "__main__":
    main()
