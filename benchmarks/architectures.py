"""Compare teachers of other architectures with a plain CNN on the same task.

This script trains them on the motor's vibration. The ONNX teachers come from `other_frameworks.py`, and are skipped if
it has not been run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tasks import (
    BEARING,
    DATA,
    OUT,
    TEACHERS,
    Task,
    Teacher,
    compress,
    measure_latencies,
    print_table,
    score_bundle_modes,
)
from torch import Tensor, nn

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.importers.checkpoint import load_model
from edgediag.importers.source import build_module
from edgediag.importers.teacher import Preprocessor
from edgediag.spec.model import ModelSpec, Sensor
from edgediag.storage.bundle import open_bundle

STEPS, BATCH_SIZE = 400, 32
VIBRATION = Task("motor", ("vibration=0",), "broken_rotor_bar")
# The models in `cases/models` take 1,024 samples, and give four classes.
FOUR_CLASSES = Task(
    "motor", ("vibration=0",), "broken_rotor_bar", 1024, ("bearing", "broken_rotor_bar", "healthy", "misalignment")
)
CASES = ("Plain", "ClampedKernel", "Mixer", "Recurrent", "transposed", "quadratics", "causal")


def make_block(conv: nn.Conv1d) -> nn.Module:
    return nn.Sequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU(), nn.MaxPool1d(2))


def make_convolutions() -> nn.Sequential:
    convs = nn.Conv1d(1, 32, 32, 8, 12), nn.Conv1d(32, 64, 3, padding=1), nn.Conv1d(64, 64, 3, padding=1)
    return nn.Sequential(*map(make_block, convs))


def make_plain_cnn(classes: int = 8) -> nn.Module:
    return nn.Sequential(*make_convolutions(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, classes))


class CnnLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs, self.lstm, self.fc = make_convolutions(), nn.LSTM(64, 64, batch_first=True), nn.Linear(64, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.lstm(self.convs(x).transpose(1, 2))[0][:, -1])


class CnnTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs, self.position = make_convolutions(), nn.Parameter(torch.randn(1, 32, 64) * 0.02)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
        self.fc = nn.Linear(64, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.encoder(self.convs(x).transpose(1, 2) + self.position).mean(1))


class Inception(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.ModuleList(
                make_block(nn.Conv1d(in_channels, 16, kernel_size, stride, kernel_size // 2))
                for kernel_size in kernel_sizes
            )
            for in_channels, stride, kernel_sizes in ((1, 4, (9, 19, 39)), (48, 2, (1, 5, 11)), (48, 1, (1, 3, 5)))
        )
        self.fc = nn.Linear(48, 8)

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = torch.cat([branch(x) for branch in stage], 1)
        return self.fc(x.mean(2))


def make_log_mel_cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.BatchNorm2d(1)]
    for conv in (nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)):
        layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d((8, 1)), nn.Flatten(), nn.Linear(512, 8))


def train_teacher(teacher: Teacher) -> None:
    """Train the model of `teacher.source` in plain PyTorch, as a user would, and save it to `teacher.weights`."""
    torch.manual_seed(0)
    model, rng, task = build_module(teacher.source, teacher.arguments), np.random.default_rng(0), teacher.task
    for _, factor, square in (module.convs for module in model.modules() if type(module).__name__ == "Quadratic"):
        for tensor in (factor.weight, square.weight, square.bias):  # it trains only from a linear initialization
            nn.init.zeros_(tensor)
        nn.init.ones_(factor.bias)
    dataset, sensors = task.load("train"), (Sensor("vibration", (), 1),)
    preprocessor = Preprocessor(
        ModelSpec(
            classes=dataset.classes,
            sensors=sensors,
            window=task.window,
            sample_rate=dataset.rate,
            normalize=teacher.normalize,
        )
    )
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        windows, labels = map(torch.from_numpy, sample_balanced_windows(dataset, BATCH_SIZE, task.window, rng))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*preprocessor(windows)), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    torch.save(model.state_dict(), teacher.weights)


def export_wide_kernel(teacher: Teacher) -> None:
    source = TEACHERS["wide_kernel"]
    model = load_model(source.weights, source.source).eval()
    torch.onnx.export(model, (torch.ones(1, 1, BEARING.window),), teacher.weights, verbose=False)


def list_teachers() -> dict[str, tuple[Teacher, Callable[[Teacher], None] | None]]:
    """Return, by name, each teacher and the function that writes its weights. Each task's first is its plain CNN."""

    def make_local_teacher(
        name: str, factory: str, normalize: str = "zscore"
    ) -> tuple[Teacher, Callable[[Teacher], None]]:
        return Teacher(VIBRATION, OUT / f"{name}.pth", f"{__file__}:{factory}", (), normalize), train_teacher

    cases_source = DATA.parent / "cases/models/models.py"
    return {
        "plain_cnn": make_local_teacher("plain_cnn", "make_plain_cnn"),
        **{name: make_local_teacher(name, name) for name in ("CnnLstm", "CnnTransformer", "Inception")},
        "log_mel": make_local_teacher("log_mel", "make_log_mel_cnn", "logmel"),
        "keras": (Teacher(VIBRATION, OUT / "keras.onnx"), None),
        "scikit-learn": (Teacher(VIBRATION, OUT / "scikit-learn.onnx", normalize="zscore+fft+log"), None),
        "plain_cnn_4": (
            Teacher(FOUR_CLASSES, OUT / "plain_cnn_4.pth", f"{__file__}:make_plain_cnn", ("4",)),
            train_teacher,
        ),
        **{
            name: (Teacher(FOUR_CLASSES, OUT / f"{name}.pth", f"{cases_source}:{name}"), train_teacher)
            for name in CASES
        },
        "wide_kernel": (TEACHERS["wide_kernel"], None),
        "wide_kernel_onnx": (Teacher(BEARING, OUT / "wide_kernel.onnx"), export_wide_kernel),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(list_teachers()))
    parser.add_argument("--part", default="test", help="the split to score; use another one for tuning")
    arguments = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    rows, plain_cnn_latencies = [], {}
    for name in arguments.names:
        (teacher, write_weights), bundle = list_teachers()[name], Path(OUT, f"architecture-{name}")
        if write_weights and not teacher.weights.exists():
            write_weights(teacher)
        if not teacher.weights.exists():
            continue
        compress(teacher, bundle)
        (mode,) = open_bundle(bundle).manifest.modes.values()
        (latency,), (scores,) = (
            measure_latencies(bundle, teacher.task, []).values(),
            score_bundle_modes(bundle, teacher.task, arguments.part).values(),
        )
        student_kind = "the teacher" if mode.size == mode.teacher_size else "standard" if mode.standard else "pruned"
        mac_cells = f"{mode.teacher_size.macs:,}", f"{mode.size.macs:,}"
        score_cells = (f"{scores[index]:.1f} / {scores[index + 1]:.1f}" for index in (2, 0))
        rows.append(
            [
                name,
                student_kind,
                *mac_cells,
                latency,
                latency / plain_cnn_latencies.setdefault(teacher.task, latency),
                *score_cells,
            ]
        )
    print_table(["teacher", "student", "MACs", "student's", "µs", "× the plain CNN's", "teacher", "student"], rows)


if __name__ == "__main__":
    main()
