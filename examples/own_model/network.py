"""A model as a user might have written it. It does not depend on edgediag."""

import torch
from torch import Tensor, nn


class PumpNet(nn.Module):
    """Vibration and sound as two channels, z-scored per window."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for conv in (nn.Conv1d(2, 32, 64, 8), nn.Conv1d(32, 64, 5), nn.Conv1d(64, 64, 5), nn.Conv1d(64, 128, 3)):
            layers += [conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU(), nn.MaxPool1d(2)]
        self.features, self.make_classifier = nn.Sequential(*layers), nn.Linear(128, classes)

    def forward(self, x: Tensor) -> Tensor:
        return torch.softmax(self.make_classifier(self.features(x).mean(-1)), dim=1)
