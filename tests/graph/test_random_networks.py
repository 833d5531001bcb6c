"""Random networks composed of the zoo's patterns. Capture, pruning and export must preserve their outputs."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgediag.compression.recipes import plan_shapes
from edgediag.compression.search_space import StudentBuilder
from edgediag.compression.time_model import estimate_latency_us
from edgediag.graph import cost
from edgediag.graph.folding import fold_batch_norms
from edgediag.graph.run import predict
from edgediag.spec.target import load_target
from tests import zoo
from tests.agreement import assert_close, assert_export_matches, assert_removal_is_exact
from tests.zoo import Net, make_conv_block, make_parameter


def list_stage_factories(width, out_width):
    """Return factories of stages that take `width` channels, an even number. Their output widths vary."""
    half = width // 2
    return [
        lambda: make_conv_block(width, out_width),
        lambda: nn.Sequential(nn.Conv1d(width, out_width, 4, padding="same"), nn.Sigmoid(), nn.BatchNorm1d(out_width)),
        lambda: nn.Sequential(nn.BatchNorm1d(width), nn.PReLU(width), nn.MaxPool1d(3, 2, 1, ceil_mode=True)),
        lambda: nn.Sequential(nn.AvgPool1d(3, 1, 1, count_include_pad=False), nn.Hardsigmoid()),
        lambda: make_conv_block(width, 2 * width, groups=width),
        lambda: make_conv_block(width, out_width, groups=2),
        lambda: nn.GroupNorm(half, width),
        lambda: nn.GroupNorm(1, width),
        lambda: Net(lambda self, x: x + self.a(x), a=make_conv_block(width, width)),
        lambda: Net(lambda self, x: x * self.a(x.mean(2)).sigmoid()[..., None], a=nn.Linear(width, width)),
        lambda: Net(lambda self, x: x * self.a(x).sigmoid(), a=nn.Conv1d(width, 1, 1)),
        lambda: Net(
            lambda self, x: self.a(x) * self.b(x), a=make_conv_block(width, out_width), b=nn.Conv1d(width, out_width, 1)
        ),
        lambda: Net(lambda self, x: torch.cat([self.a(x), x], 1), a=make_conv_block(width, out_width)),
        lambda: Net(lambda self, x: torch.cat([x, x.abs()], 1)),
        lambda: Net(lambda self, x: torch.cat([x[..., 1:], self.a(x)], 2), a=make_conv_block(width, width, stride=2)),
        lambda: Net(lambda self, x: F.glu(self.a(x), 1), a=nn.Conv1d(width, 2 * out_width, 1)),
        lambda: Net(lambda self, x: torch.cat([x[:, half:], self.a(x[:, :half])], 1), a=make_conv_block(half, half)),
        lambda: Net(lambda self, x: x + torch.cat([x[:, 1:], x[:, :1]], 1)),
        lambda: Net(lambda self, x: torch.stack([x, self.a(x)], 1).sum(1), a=make_conv_block(width, width)),
        lambda: Net(lambda self, x: torch.stack([x, -x], 2).flatten(1, 2)),
        lambda: Net(
            lambda self, x: x * self.scale + self.shift[:, None],
            scale=make_parameter(1, width, 1),
            shift=make_parameter(width),
        ),
        lambda: Net(lambda self, x: x - x.mean(1, keepdim=True)),
        lambda: Net(lambda self, x: x * x.softmax(1) + x.softmax(2)),
        lambda: Net(lambda self, x: self.a(x.transpose(1, 2)).relu().transpose(1, 2), a=nn.Linear(width, out_width)),
        lambda: Net(lambda self, x: self.a(x.transpose(1, 2)).transpose(1, 2), a=nn.LayerNorm(width)),
        lambda: Net(lambda self, x: x.unflatten(1, (2, half)).transpose(1, 2).flatten(1, 2)),
        lambda: Net(lambda self, x: F.pad(x, (1, 2, 1, 1), value=0.5)),
        lambda: Net(
            lambda self, x: self.a(x[:, :, None]).squeeze(2), a=nn.Conv2d(width, out_width, (1, 3), padding=(0, 1))
        ),
        lambda: Net(lambda self, x: torch.sign(x) * (x.abs() - x.abs().amax(2, keepdim=True) / 4).clamp(min=0)),
        lambda: Net(lambda self, x: x + (x @ x.transpose(1, 2)).softmax(2) @ x),
    ]


POOLINGS = [
    lambda x: x.mean(2),
    lambda x: x.flatten(1),
    lambda x: x.transpose(1, 2).flatten(1),
    lambda x: torch.cat([x.amax(2), F.adaptive_avg_pool1d(x, 3).flatten(1), x[:, :, -1]], 1),
]


def build_random_network(rng):
    network, probe = nn.Sequential(make_conv_block(1, 8, 9, 8)).eval(), torch.zeros(2, 1, zoo.WINDOW)
    for _ in range(rng.integers(3, 8)):
        factories = list_stage_factories(network(probe).shape[1], 2 * int(rng.integers(2, 6)))
        network.append(factories[rng.integers(len(factories))]().eval())
    pooling = POOLINGS[rng.integers(len(POOLINGS))]
    network.append(Net(lambda _, x: pooling(x)))
    return zoo.randomize_norms(network.append(nn.Linear(network(probe).shape[1], zoo.CLASSES)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEDIAG_RANDOM_NETWORKS", "30"))))
def test_gated_sliced_and_exported_models_match_original(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    teacher, adapter, preprocessor, windows = zoo.capture_teacher(build_random_network(rng))
    graph = teacher.graph()
    assert_close(predict(graph, windows), adapter.compute_logits(preprocessor(windows)))
    for _ in range(2):  # a pruned graph is pruned again during the search
        graph = assert_removal_is_exact(graph, windows, rng)
    assert_export_matches(graph, windows, as_images=bool(seed % 3))


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEDIAG_RANDOM_NETWORKS", "8"))))
def test_every_candidate_has_finite_logits_and_is_faster_than_teacher(seed):
    torch.manual_seed(seed)
    teacher, _, _, windows = zoo.capture_teacher(build_random_network(np.random.default_rng(seed)))
    builder = StudentBuilder(teacher.graph(), torch.randn(16, *windows.shape[1:]))
    context = SimpleNamespace(builder=builder, target=load_target("cpu"))
    shapes = plan_shapes(
        context, lambda graph: cost.compute_size(graph).macs < cost.compute_size(builder.teacher).macs, False, False
    )
    for shape in {*shapes, *plan_shapes(context, None, False, False)}:
        student = fold_batch_norms(builder.build_student(shape, shape.width))
        assert predict(student, windows).abs().max() < 1e4
        assert estimate_latency_us(student, context.target) < estimate_latency_us(builder.teacher, context.target)
