"""Tests the equations of Zhao and Zhang against analytic values or an independent implementation."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from edgediag.compression.gates import Gates
from edgediag.graph.run import run
from edgediag.importers.capture import capture_graph
from edgediag.training.losses import compute_gate_loss, compute_output_loss, compute_relation_loss
from edgediag.training.relations import Relations, compute_relations, compute_sensitivities, find_feature_name

SQRT_HALF = math.sqrt(0.5)


def test_output_loss_is_kl_divergence_times_squared_temperature():
    # At T = 3 these logits give q_G = (3/4, 1/4) and q_S = (1/2, 1/2); the second window agrees exactly.
    teacher = torch.tensor([[3 * math.log(3), 0], [1, 2]])
    student = torch.tensor([[5.0, 5], [1, 2]])
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert compute_output_loss(student, teacher).item() == pytest.approx(9 * divergence / 2, rel=1e-5)


def test_prototype_relations_average_unit_vectors_by_eq_4_and_5():
    features = torch.tensor([[100.0, 0], [0, 1], [3, 0], [0, -2]])
    labels = torch.tensor([0, 0, 1, 3])
    result = compute_relations(features, features, labels, class_count=4)
    expected = [[1, SQRT_HALF, 0, -SQRT_HALF], [SQRT_HALF, 1, 0, 0], [0, 0, 0, 0], [-SQRT_HALF, 0, 0, 1]]
    np.testing.assert_allclose(result.prototype, expected, atol=1e-6)
    assert result.valid_mask[0].diagonal().tolist() == [True, True, False, True]


def test_sensitivities_follow_eq_6_and_7_for_two_layer_head():
    # z = W relu(h), so ∂z_c/∂h is row c of W with zeros where h < 0.
    weight = torch.tensor([[3.0, 4], [1, 1]], requires_grad=True)
    features = torch.tensor([[1.0, 1], [2, -1], [-1, 5]], requires_grad=True)
    labels = torch.tensor([0, 0, 1])
    gradients = compute_sensitivities(features, features.relu() @ weight.T, labels, differentiable=True)
    assert gradients.tolist() == [[3, 4], [3, 0], [0, 1]]
    # s_0 = ((0.6, 0.8) + (1, 0)) / 2 = (0.8, 0.4) and s_1 = (0, 1).
    cosine = compute_relations(features, gradients, labels, 2).sensitivity[0, 1]
    assert cosine.item() == pytest.approx(0.4 / math.sqrt(0.8))
    assert torch.autograd.grad(cosine, weight)[0][0].abs().min() > 0


def test_relation_loss_skips_pairs_with_absent_class():
    teacher = Relations(torch.zeros(3, 3), torch.zeros(3, 3), torch.ones(2, 3, 3, dtype=torch.bool))
    student = Relations(
        torch.full((3, 3), 0.5),
        torch.full((3, 3), -1.0),
        torch.tensor([[1, 0, 1], [0, 0, 0], [1, 0, 1]]).bool().expand(2, 3, 3),
    )
    assert compute_relation_loss(student, teacher).item() == pytest.approx(0.5 * 4 * 0.25 + 0.5 * 4 * 1)


def test_gate_loss_sums_sparsity_and_binarization_terms():
    gates = torch.tensor([0.5, 0.9])
    assert compute_gate_loss(gates).item() == pytest.approx(1e-4 * 1.4 + 1e-3 * (0.25 + 0.09))
    assert compute_gate_loss(gates, torch.tensor([2.0, 0])).item() == pytest.approx(1e-4 * 1.0 + 1e-3 * 0.34)


def test_gates_scale_units_by_sigmoid_and_prune_below_threshold():
    model = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 2, bias=False)).eval()
    model[0].weight.data = torch.tensor([[1.0], [10], [100]])
    model[0].bias.data = torch.zeros(3)
    model[1].weight.data = torch.ones(2, 3)
    graph = capture_graph(model, [(1,)])
    unit_input = torch.ones(1, 1)
    gates = Gates(graph, initial_value=0.5, device=torch.device("cpu"))
    assert run(gates.apply(graph)[0], unit_input)[0, 0].item() == pytest.approx(111)  # initial gates have no effect
    gates.logits.data = torch.tensor([math.log(3), 0, -math.log(3)])  # m = 3/4, 1/2, 1/4
    assert run(gates.apply(graph)[0], unit_input)[0, 0].item() == pytest.approx((0.75 + 5 + 25) / 0.5)
    for threshold, width, total in [(0.5, 2, 5.75), (0.2, 3, 30.75), (0.9, 1, 0.75)]:
        gates.close_gates_below(threshold)
        sliced = gates.remove_closed_units(graph)
        assert len(sliced.nodes[0]["weight"]) == width
        assert run(sliced, unit_input)[0, 0].item() == pytest.approx(total / 0.5)


def test_features_are_input_of_multilayer_head():
    model = nn.Sequential(nn.Conv1d(1, 5, 3), nn.Flatten(), nn.Linear(30, 7), nn.ReLU(), nn.Linear(7, 2)).eval()
    graph = capture_graph(model, [(1, 8)])
    assert graph.users[find_feature_name(graph)][0]["weight"].shape == (7, 30)
