"""Built-in networks. Each takes one preprocessed (batch, channels, ..., time) tensor per sensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgediag.graph.ir import Shape

_MAX_STRIDE, _MIN_FRAMES = 16, 64  # limits on the first convolution's stride and output length
_OUTPUT_FRAMES = 8


def _build_conv(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv1d(in_channels, out_channels, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm1d(out_channels))


def _build_stem(shapes: Sequence[Shape], width: int) -> tuple[nn.Sequential, int]:
    """Return the first layer, and the stride of each of the 3 later stages.

    The layer has a wide kernel (Zhang et al., 2017), which is narrower on short inputs.
    """
    channels = sum(math.prod(shape[:-1]) for shape in shapes)
    length = shapes[0][-1]
    stride = min(max(length // _MIN_FRAMES, 1), _MAX_STRIDE)
    pool = min(2, length)
    stem = nn.Sequential(*_build_conv(channels, width, max(4 * stride, 7), stride), nn.MaxPool1d(pool), nn.ReLU())
    return stem, max(round((length / stride / pool / _OUTPUT_FRAMES) ** (1 / 3)), 1)


def _build_encoder(shapes: Sequence[Shape], width: int) -> nn.Sequential:
    stem, pool = _build_stem(shapes, width)
    stages = [
        nn.Sequential(
            *_build_conv(in_factor * width, out_factor * width), nn.MaxPool1d(pool, ceil_mode=True), nn.ReLU()
        )
        for in_factor, out_factor in ((1, 2), (2, 2), (2, 4))
    ]
    return nn.Sequential(stem, *stages)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool1d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
        self.main = nn.Sequential(
            *_build_conv(in_channels, out_channels), nn.ReLU(), *_build_conv(out_channels, out_channels)
        )
        self.skip = nn.Identity() if in_channels == out_channels else _build_conv(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(x)
        return torch.relu(self.main(x) + self.skip(x))


class _StackedClassifier(nn.Module):
    """A classifier that concatenates all sensors along the channel axis, and has one encoder."""

    def __init__(self, encoder: nn.Module, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(feature_count, class_count)

    def forward(self, *sensors: Tensor) -> Tensor:
        stacked = torch.cat(sensors, 1) if len(sensors) > 1 else sensors[0]
        logits: Tensor = self.head(self.encoder(stacked.flatten(1, -2)).mean(-1))
        return logits


def build_wide_kernel(shapes: Sequence[Shape], class_count: int, width: int) -> nn.Module:
    return _StackedClassifier(_build_encoder(shapes, width), 4 * width, class_count)


def build_resnet(shapes: Sequence[Shape], class_count: int, width: int) -> nn.Module:
    stem, stride = _build_stem(shapes, width)
    sizes = ((1, 1, 1), (1, 2, stride), (2, 2, stride), (2, 4, stride))
    stages = (
        _ResidualBlock(in_factor * width, out_factor * width, stage_stride)
        for in_factor, out_factor, stage_stride in sizes
    )
    return _StackedClassifier(nn.Sequential(stem, *stages), 4 * width, class_count)


class BranchedClassifier(nn.Module):
    """A classifier with one encoder per sensor, joined after global pooling. An absent sensor's branch is removable."""

    def __init__(self, shapes: Sequence[Shape], class_count: int, width: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(_build_encoder([shape], width) for shape in shapes)
        self.head = nn.Linear(4 * width * len(shapes), class_count)

    def forward(self, *sensors: Tensor) -> Tensor:
        pairs = zip(self.encoders, sensors, strict=True)
        features = [encoder(samples.flatten(1, -2)).mean(-1) for encoder, samples in pairs]
        logits: Tensor = self.head(torch.cat(features, 1) if len(features) > 1 else features[0])
        return logits


ARCHITECTURES = {"branches": BranchedClassifier, "wide-kernel": build_wide_kernel, "resnet": build_resnet}
