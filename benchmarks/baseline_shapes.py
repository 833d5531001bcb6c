"""Models with the layer sizes of the Torch-Pruning baselines, built without that library."""

import copy
import types

import torch
from torch import Tensor, nn

# Per teacher, the highest of the ratios 0.5, 0.75 and 0.875 that preserves its accuracy.
PRUNING_RATIOS = {"two_branch": 0.5, "se_resnet": 0.875, "wide_kernel": 0.875, "four_loads": 0.875}


def patch_for_torch_pruning(name: str, model: nn.Module) -> None:
    """Replace `model.forward` with an equivalent one if Torch-Pruning fails on the teacher `name`."""

    def forward_with_dynamic_flatten(self: nn.Module, x: Tensor) -> Tensor:
        return self.fc2(self.bn(self.fc1(self.features(x).flatten(1))).relu())

    def forward_with_concat_before_flatten(self: nn.Module, vibration: Tensor, acoustic: Tensor) -> Tensor:
        return self.head(torch.cat([self.vibration[:-1](vibration), self.acoustic[:-1](acoustic)], 1).flatten(1))

    forward_overrides = dict.fromkeys(("wide_kernel", "four_loads"), forward_with_dynamic_flatten) | {
        "two_branch": forward_with_concat_before_flatten
    }
    if forward := forward_overrides.get(name):
        model.forward = types.MethodType(forward, model)


def split_inputs(name: str, windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(1, 1) if name == "two_branch" else (windows,)


def make_baseline_sized_model(name: str, teacher: nn.Module) -> nn.Module:
    """Return a copy of `teacher` with every hidden layer truncated to its baseline's width. Use it for timing only."""
    model = copy.deepcopy(teacher)
    patch_for_torch_pruning(name, model)
    classifier = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    for layer in model.modules():
        is_input_layer = isinstance(layer, nn.Conv1d) and layer.in_channels <= 2
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            for axis, is_unpruned in enumerate((layer is classifier, is_input_layer)[: tensor.ndim]):
                if not is_unpruned:
                    tensor.data = tensor.data.narrow(
                        axis, 0, round(tensor.shape[axis] * (1 - PRUNING_RATIOS[name]))
                    ).clone()
    return model
