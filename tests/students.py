"""Small ONNX files for the compiler: of each benchmark student's kind, and of seeded random shapes."""

from functools import cache

import numpy as np
import torch
from onnx import helper
from torch import nn
from torch.nn import functional as F

from edgediag.export.onnx_model import to_onnx
from edgediag.spec.model import INVERSE_LEVELS, LOGITS, SAMPLES
from tests import zoo
from tests.tiny_bundle import make_onnx_model
from tests.zoo import Net, make_conv_block


def build_two_branches():
    def build_branch():
        return nn.Sequential(
            nn.Conv1d(1, 16, 16, 4, 6), nn.ReLU(), make_conv_block(16, 12, stride=2), nn.AdaptiveAvgPool1d(1)
        )

    def forward(model, vibration, acoustic):
        return model.fc(torch.cat([model.first(vibration).flatten(1), model.second(acoustic).flatten(1)], 1))

    return Net(forward, first=build_branch(), second=build_branch(), fc=nn.Linear(24, zoo.CLASSES))


def build_se_resnet():
    def forward(model, x):
        x = model.stem(x)
        y = model.second(model.first(x))
        return model.fc(F.relu(y * model.gate(y.mean(-1)).unsqueeze(-1) + model.skip(x)).mean(-1))

    return Net(
        forward,
        stem=nn.Sequential(make_conv_block(2, 8, 15, 2), nn.MaxPool1d(2)),
        first=make_conv_block(8, 20, stride=2),
        second=nn.Conv1d(20, 20, 3, padding=1),
        gate=nn.Sequential(nn.Linear(20, 5), nn.ReLU(), nn.Linear(5, 20), nn.Sigmoid()),
        skip=nn.Conv1d(8, 20, 1, 2),
        fc=nn.Linear(20, zoo.CLASSES),
    )


def build_wide_kernel():
    return nn.Sequential(
        *(
            nn.Conv1d(1, 16, 64, 8, 28),
            nn.ReLU(),
            nn.MaxPool1d(2),
            make_conv_block(16, 24),
            nn.MaxPool1d(2),
            nn.Flatten(),
        ),
        *(nn.Linear(24 * zoo.WINDOW // 32, 32), nn.ReLU(), nn.Linear(32, zoo.CLASSES)),
    )


def build_wide_branches():
    """Some layers are as wide as a teacher's, so that Triton distributes them over several blocks."""

    def forward(model, x):
        x = model.stem(x)
        return model.head(torch.cat([model.short(x), model.long(x)], 1).flatten(1))

    head = nn.Sequential(nn.Linear(74 * zoo.WINDOW // 8, 9), nn.ReLU(), nn.Linear(9, zoo.CLASSES))
    return Net(
        forward,
        stem=make_conv_block(1, 40, 9, 8),
        short=make_conv_block(40, 34),
        long=make_conv_block(40, 40, 5),
        head=head,
    )


def build_remaining_operators():
    """Uses every operator that the other kinds omit."""

    def forward(model, x):
        x = model.norm(model.depthwise(F.pad(model.stem(x), (2, 1))))
        activations = F.gelu, F.silu, F.elu, F.hardswish, F.hardsigmoid, F.leaky_relu, torch.tanh
        branches = [activation(x) for activation in activations]
        branches += [x.clamp(-0.2, 0.3), (-x).exp(), x * x.sign(), (x.abs() + 1).log().sqrt(), x.amax(2, True) - x]
        image = model.image(torch.cat(branches, 1).unflatten(2, (5, 7)))
        summaries = x[:, :, :-1:2].transpose(1, 2).flatten(1), F.adaptive_avg_pool1d(x, 3).flatten(1), x.sum(2)
        return model.fc(torch.cat([image.flatten(1), *summaries], 1))

    return Net(
        forward,
        stem=nn.Conv1d(1, 3, 8, 8),
        depthwise=nn.Sequential(nn.Conv1d(3, 6, 3, padding=1, groups=3), nn.Tanh()),
        norm=nn.BatchNorm1d(6),
        image=nn.Sequential(nn.Conv2d(72, 4, (2, 3), (1, 2), 1), nn.MaxPool2d(2)),
        fc=nn.Linear(24 + 6 * 17 + 18 + 6, zoo.CLASSES),
    )


# Per kind: the network's builder, the channels per sensor, and the preprocessing.
KINDS = {
    "two_branches": (build_two_branches, zoo.TWO_SENSORS, "zscore"),
    "se_resnet": (build_se_resnet, {"vibration": 2}, "zscore"),
    "wide_kernel": (build_wide_kernel, None, "zscore"),
    "wide_branches": (build_wide_branches, None, "none"),
    "all_the_rest": (build_remaining_operators, None, "minmax"),
}


def build_normalization_layers():
    """Norms, a softmax, mirrored padding, and reductions along other axes than time."""

    def forward(model, x):
        x = model.instance(model.mirrored(model.group(model.stem(x))))
        x = F.pad(x[:, 1:-1, 2:-1], (2, 1, 1, 1), value=0.5)
        x = x * x.softmax(1) + x.softmax(2) - x.amax(1, keepdim=True)
        return model.fc(
            torch.cat([x.unflatten(2, (4, 8)).mean(3).flatten(1), model.layer(x.transpose(1, 2)).mean(1)], 1)
        )

    return Net(
        forward,
        stem=nn.Conv1d(3, 6, 8, 8),
        group=nn.GroupNorm(2, 6),
        mirrored=nn.Conv1d(6, 5, 5, padding=2, padding_mode="reflect"),
        instance=nn.InstanceNorm1d(5, affine=True),
        layer=nn.LayerNorm(5),
        fc=nn.Linear(25, zoo.CLASSES),
    )


def build_sequence_layers():
    def forward(model, x):
        x = model.lstm(model.stem(x).transpose(1, 2))[0]
        return model.fc(torch.cat([model.attention(x).mean(1), *model.gru(x)[1]], 1))

    return Net(
        forward,
        stem=make_conv_block(1, 7, 33, 24),
        lstm=nn.LSTM(7, 9, batch_first=True, bidirectional=True),
        attention=nn.TransformerEncoderLayer(18, 2, 10, batch_first=True),
        gru=nn.GRU(18, 5, batch_first=True, bidirectional=True),
        fc=nn.Linear(28, zoo.CLASSES),
    )


def build_four_heads():
    """GCC 12 at -O2 dropped one of the copies that join these heads."""

    def forward(model, x):
        return model.fc(model.attention(model.stem(x).transpose(1, 2)).mean(1))

    attention, fc = nn.TransformerEncoderLayer(16, 4, 64, batch_first=True), nn.Linear(16, zoo.CLASSES)
    return Net(forward, stem=nn.Conv1d(1, 16, 4, 4), attention=attention, fc=fc)


def make_spectral_builder(channels, dimensions=1):
    conv, pool = (nn.Conv1d, nn.AdaptiveAvgPool1d) if dimensions == 1 else (nn.Conv2d, nn.AdaptiveAvgPool2d)
    return lambda: nn.Sequential(conv(channels, 9, 3), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(9, zoo.CLASSES))


# Models with operators that only the C renderer implements.
C_KINDS = {
    "normalised_axes": (build_normalization_layers, {"vibration": 3}, "global:mean=0.5,std=2"),
    "sequences": (build_sequence_layers, None, "zscore"),
    "four_heads": (build_four_heads, None, "zscore"),
    "fft": (make_spectral_builder(2), {"vibration": 2}, "zscore+fft:divide=1+log:eps=0.01+zscore"),
    "logmel": (make_spectral_builder(1, 2), None, "logmel:n_fft=60,hop=11,mels=6"),
    "uncentred_mel": (make_spectral_builder(2, 2), {"vibration": 2}, "mel:n_fft=32,mels=5,center=false+db+symmetric"),
}


@cache
def export_student(kind, features=True):
    """Return the ONNX file of `kind`, which is a key of `KINDS` or `C_KINDS`."""
    return to_onnx(_build_graph(kind), features=features)


@cache
def _build_graph(kind):
    torch.manual_seed(0)
    build, channels, normalize = (KINDS | C_KINDS)[kind]
    return zoo.capture_teacher(zoo.randomize_norms(build()), channels, normalize)[0].graph()


def make_random_model(seed):
    """Return an ONNX file of arbitrary sizes: two convolutions with optional residuals and poolings, and a head."""
    rng, nodes, weights = np.random.default_rng(seed), [], {}

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def add_weight(*shape):
        weights[name := f"w{len(weights)}"] = (rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        return name

    def add_node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [name := f"t{len(nodes)}"], **attributes))
        return name

    shape = (1, channels := choose(1, 2, 3), length := int(rng.integers(150, 400)))
    nodes.append(helper.make_node("LayerNormalization", [SAMPLES, add_weight(length)], ["z", "", INVERSE_LEVELS]))
    x = "z"
    for is_first in (True, False):
        width, kernel, stride = (
            int(rng.integers(1, 45)),
            choose(1, 2, 3, 7),
            choose(2, 3, 4) if is_first else choose(1, 2),
        )
        dilation, pads = choose(1, 1, 2), [int(rng.integers(kernel)) for _ in range(2)]
        conv_attributes = {"strides": [stride], "dilations": [dilation], "pads": pads}
        x = add_node(
            "Relu", add_node("Conv", x, add_weight(width, channels, kernel), add_weight(width), **conv_attributes)
        )
        channels, length = width, (length + sum(pads) - dilation * (kernel - 1) - 1) // stride + 1
        if choose(False, True):
            x = add_node("Add", add_node("Conv", x, add_weight(width, width, 1)), x)
        if length > 16:
            kernel, stride, pad, ceil = choose((2, 2, 0, 0), (4, 4, 0, 0), (3, 2, 1, 0), (3, 3, 0, 1), (2, 2, 0, 1))
            average_pools = [("AveragePool", {"count_include_pad": flag}) for flag in (0, 1)]
            op, pool_attributes = choose(("MaxPool", {}), *average_pools)
            x = add_node(
                op, x, kernel_shape=[kernel], strides=[stride], pads=[pad, pad], ceil_mode=ceil, **pool_attributes
            )
            length = (length + 2 * pad - kernel + ceil * (stride - 1)) // stride + 1
    if op := choose("GlobalAveragePool", "GlobalMaxPool", None):
        x, length = add_node(op, x), 1
    operands = add_node("Flatten", x), add_weight(classes := choose(2, 5, 17), channels * length), add_weight(classes)
    nodes.append(helper.make_node("Gemm", operands, [LOGITS], transB=1))
    return make_onnx_model(nodes, {SAMPLES: shape}, {LOGITS: (1, classes), INVERSE_LEVELS: (*shape[:2], 1)}, weights)


def make_auxiliary_input_model(channels=1, window=256, classes=zoo.CLASSES):
    """Return an ONNX file with the auxiliary inputs `gains` (1, 6), `orders` (1, 3) and `speed` (1, 1).

    `gains` and `speed` multiply a convolution's output, and `orders` is concatenated ahead of the last linear layer.
    """
    rng = np.random.default_rng(0)
    shapes = {"kernel": (6, channels, 5), "bias": (6,), "head": (classes, 9)}
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    weights |= {"ones": np.ones(window, np.float32), "last_axis": np.array([2])}
    nodes = [
        helper.make_node("LayerNormalization", [SAMPLES, "ones"], ["zscores", "", INVERSE_LEVELS]),
        helper.make_node("Conv", ["zscores", "kernel", "bias"], ["convolved"], strides=[4], pads=[2, 2]),
        helper.make_node("Unsqueeze", ["gains", "last_axis"], ["channel_gains"]),
        helper.make_node("Mul", ["convolved", "channel_gains"], ["gated"]),
        helper.make_node("Mul", ["gated", "speed"], ["scaled"]),
        helper.make_node("Relu", ["scaled"], ["activated"]),
        helper.make_node("GlobalAveragePool", ["activated"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Concat", ["flat", "orders"], ["joined"], axis=1),
        helper.make_node("Gemm", ["joined", "head"], [LOGITS], transB=1),
    ]
    inputs = {SAMPLES: (1, channels, window), "gains": (1, 6), "orders": (1, 3), "speed": (1, 1)}
    return make_onnx_model(nodes, inputs, {LOGITS: (1, classes), INVERSE_LEVELS: (1, channels, 1)}, weights)
