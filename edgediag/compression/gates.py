"""Gated channel pruning (Zhao and Zhang, eq. 13 to 15): as published, and under a latency budget."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgediag.compression.channels import KeepMask, analyze_channels
from edgediag.compression.search_space import Widths, select_top_units
from edgediag.compression.surgery import apply_gates, find_gate_indices, remove_channels
from edgediag.compression.time_model import TimeModel
from edgediag.graph.ir import Graph
from edgediag.graph.run import make_example_inputs, run
from edgediag.spec.target import Target
from edgediag.training.losses import compute_gate_loss


class Gates:
    """The paper's gates: m = sigmoid(a) per unit. All have the same cost, and none closes during training."""

    learning_rate = 0.1  # at the weights' rate, every gate would stay within one threshold step of its start

    def __init__(self, graph: Graph, initial_value: float, device: torch.device) -> None:
        self.channels, self._initial_value = analyze_channels(graph), initial_value
        self._device, self._indices = device, find_gate_indices(graph, self.channels, device)
        self._set_keep(self.channels.make_keep_mask())
        self.logits = torch.full(
            (len(self.keep) - 1,), math.log(initial_value / (1 - initial_value)), device=device, requires_grad=True
        )
        self._costs: Tensor | float = 1.0

    def _set_keep(self, keep: KeepMask) -> None:
        """Store `keep` on the host, for planning, and copy it to the device as `_mask`, for the training steps."""
        self.keep, self._mask = keep, torch.from_numpy(keep).to(self._device)

    def _compute_factors(self) -> Tensor:
        """Return the factor of each unit, the locked one first.

        Each gate is divided by its initial value, so that gating leaves the graph's outputs unchanged at the start.
        """
        factors = torch.cat([self.logits.new_ones(1), torch.sigmoid(self.logits) / self._initial_value])
        return factors * self._mask

    def apply(self, graph: Graph) -> tuple[Graph, Tensor]:
        """Return `graph` with the gates multiplied into its weights, and the gates' regularization loss."""
        gated_graph = apply_gates(graph, self.channels, self._compute_factors(), self._indices)
        return gated_graph, compute_gate_loss(torch.sigmoid(self.logits), self._costs)

    def observe(self, progress: float) -> None:
        """Do nothing: only the optimizer updates these gates."""

    def close_gates_below(self, threshold: float) -> None:
        """Keep the units with m ≥ `threshold` (eq. 15), and the best unit of a group that would otherwise be empty."""
        gate_values = np.concatenate([[1.0], torch.sigmoid(self.logits).detach().cpu().numpy()])
        widths = [max(int((gate_values[group.units] >= threshold).sum()), 1) for group in self.channels.groups]
        self._set_keep(select_top_units(self.channels, gate_values, np.array(widths, dtype=np.intp)))

    @torch.no_grad()
    def remove_closed_units(self, graph: Graph) -> Graph:
        """Return `graph` with the gates folded into its weights and the closed units removed."""
        gated_graph = apply_gates(graph, self.channels, self._compute_factors().cpu())
        pruned_graph = remove_channels(gated_graph, self.channels, self.keep)
        expected, actual = (run(variant, *make_example_inputs(graph, 4)) for variant in (gated_graph, pruned_graph))
        if (expected - actual).abs().max() > 1e-3 * max(1.0, float(expected.abs().max())):
            raise RuntimeError("Removing channels changed the gated model's outputs. This is a bug in edgediag.")
        return pruned_graph


class BudgetGates(Gates):
    """Gates that are penalized by their channels' latency, and closed in stages until the budget is met.

    Soft gates ahead of a batch norm can all shrink together without changing the loss, so their values are not
    comparable across layers. Units are ranked by the saliency (m ∂L/∂m)², which such a rescaling does not change.
    """

    learning_rate = 5e-2
    _CLOSINGS = np.linspace(0.35, 0.95, 7)  # the values of training progress at which gates close

    def __init__(self, graph: Graph, widths: Widths, target: Target, device: torch.device, rebalance: bool) -> None:
        """The budget is the latency at `widths`. With `rebalance`, a group may be wider if others are narrower."""
        super().__init__(graph, 0.88, device)
        self._time_model = TimeModel(graph, self.channels, target)
        self._budget_widths, self._rebalance = widths, rebalance
        self._block_sizes = [
            max(target.channel_multiple // group.channels_per_unit, 1) for group in self.channels.groups
        ]
        self._saliency = np.zeros(len(self.keep))
        self._pending_saliencies: list[Tensor] = []  # one per step, on the device until a closing reads them
        self._closings_done = 0
        costs = np.zeros(len(self.keep), np.float32)
        for group, one_hot in zip(self.channels.groups, np.eye(len(widths), dtype=np.intp), strict=True):
            costs[group.units] = self._time_model() - self._time_model(self._time_model.full_widths - one_hot)
        self._costs = torch.from_numpy(costs[1:] * (len(costs) - 1) / max(float(costs.sum()), 1e-12)).to(device)

    def observe(self, progress: float) -> None:
        """Record this step's saliencies, and run the closings that are due at `progress`, from 0 to 1."""
        if self.logits.grad is not None:
            sensitivity = self.logits.grad / torch.sigmoid(-self.logits.detach())  # m ∂L/∂m, from ∂L/∂a
            self._pending_saliencies.append(sensitivity.square())
        while self._closings_done < len(self._CLOSINGS) and progress >= self._CLOSINGS[self._closings_done]:
            remaining_closings = len(self._CLOSINGS) - self._closings_done
            self._update_saliency()
            scores = np.where(self.keep, self._saliency, -np.inf)
            current_widths = np.array([self.keep[group.units].sum() for group in self.channels.groups], dtype=np.intp)
            target_widths = self._plan_widths(scores, current_widths) if self._rebalance else self._budget_widths
            units_to_close = -(-(current_widths - target_widths) // remaining_closings)  # rounded up
            self._set_keep(select_top_units(self.channels, scores, current_widths - units_to_close))
            self._closings_done += 1

    def _update_saliency(self) -> None:
        """Add the pending steps to the moving average, with one transfer to the host."""
        if self._pending_saliencies:
            for saliency in torch.stack(self._pending_saliencies).cpu().numpy():
                self._saliency[1:] += 0.05 * (saliency - self._saliency[1:])
            self._pending_saliencies.clear()

    def _plan_widths(self, scores: NDArray[np.float64], current_widths: Widths) -> Widths:
        """Return widths in whole blocks that meet the budget, dropping the lowest saliency per microsecond first."""
        sorted_scores = [np.sort(scores[group.units])[::-1] for group in self.channels.groups]
        widths = np.array(
            [
                width // block_size * block_size or width
                for width, block_size in zip(current_widths, self._block_sizes, strict=True)
            ],
            np.intp,
        )
        budget = self._time_model(self._budget_widths) * 1.001
        while (latency := self._time_model(widths)) > budget:
            options = []
            for index in np.flatnonzero(widths > self._block_sizes):
                reduced_widths = widths.copy()
                reduced_widths[index] -= self._block_sizes[index]
                lost_saliency = sorted_scores[index][reduced_widths[index] : widths[index]].sum()
                options.append((lost_saliency / max(latency - self._time_model(reduced_widths), 1e-9), reduced_widths))
            if not options:
                break
            widths = min(options, key=lambda option: option[0])[1]
        return widths
