"""Rebuild the baselines: Torch-Pruning at one ratio, distillation, `torch.onnx.export` and static INT8.

To compare against them, run: python benchmarks/speed.py --baselines benchmarks/out/baselines
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch_pruning
from baseline_shapes import PRUNING_RATIOS, patch_for_torch_pruning, split_inputs
from onnxruntime import quantization
from tasks import FOUR_LOADS, OUT, TEACHERS, WINDOW
from torch import Tensor, nn

from edgediag.augmentation.sampler import sample_balanced_windows
from edgediag.graph.run import zscore
from edgediag.importers.checkpoint import load_model
from edgediag.training.losses import compute_output_loss


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], inputs: tuple[Tensor, ...]) -> None:
        windows = zip(*inputs, strict=True)
        self.feeds = ({name: x[None].numpy() for name, x in zip(names, window, strict=True)} for window in windows)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def rebuild_baseline(name: str, steps: int, output_directory: Path, seed: int = 0) -> None:
    """Prune the teacher `name`, distill it for `steps` steps, and write its FP32 and INT8 ONNX files."""
    teacher_config, rng = (TEACHERS | {"four_loads": FOUR_LOADS})[name], np.random.default_rng(seed)
    torch.manual_seed(seed)
    output_directory.mkdir(parents=True, exist_ok=True)
    teacher = load_model(teacher_config.weights, teacher_config.source, teacher_config.arguments).eval()
    calibration_windows, labels = map(
        torch.from_numpy, sample_balanced_windows(teacher_config.task.load("calibration"), 8192, WINDOW, rng)
    )

    to_inputs = partial(split_inputs, name)
    student, example_inputs = copy.deepcopy(teacher), to_inputs(zscore(calibration_windows[:128]))
    patch_for_torch_pruning(name, student)
    classifier = [layer for layer in student.modules() if isinstance(layer, nn.Linear)][-1]
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    options = {"pruning_ratio": PRUNING_RATIOS[name], "ignored_layers": [classifier]}
    torch_pruning.pruner.BasePruner(student, tuple(x[:2] for x in example_inputs), importance, **options).step()

    optimizer = torch.optim.AdamW(student.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    with torch.no_grad():
        targets = torch.cat([teacher(*to_inputs(zscore(windows))) for windows in calibration_windows.split(32)])
    for batch_indices in rng.integers(len(calibration_windows), size=(steps, 64)):
        windows = zscore(calibration_windows[batch_indices])
        if windows.shape[1] == 2:  # a quarter of the windows lack one sensor, and a quarter the other
            windows *= torch.randint(4, (len(windows), 1, 1)) != torch.arange(2)[:, None]
        logits = student(*to_inputs(windows))
        optimizer.zero_grad()
        (
            nn.functional.cross_entropy(logits, labels[batch_indices])
            + compute_output_loss(logits, targets[batch_indices])
        ).backward()
        optimizer.step()
        schedule.step()

    fp32_path, input_names = (
        output_directory / f"{name}.fp32.onnx",
        [f"input{index}" for index in range(len(example_inputs))],
    )
    torch.onnx.export(
        student.eval(),
        tuple(x[:1] for x in example_inputs),
        fp32_path,
        input_names=input_names,
        external_data=False,
        verbose=False,
    )
    quantization_types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(
        fp32_path,
        output_directory / f"{name}.int8.onnx",
        CalibrationReader(input_names, example_inputs),
        per_channel=True,
        **quantization_types,
    )
    print(f"{name}: {sum(weight.numel() for weight in student.parameters()):,} parameters, in {output_directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teachers", nargs="*", default=list(TEACHERS))
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    for teacher_name in arguments.teachers:
        rebuild_baseline(teacher_name, arguments.steps, OUT / "baselines")
