"""ScaleFL's curriculum mentor (Wu et al.). Early blocks retain input information, and late blocks label information."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.graph.ir import Graph
from edgediag.graph.run import trace
from edgediag.training.losses import Minibatch, compute_cross_entropy

BAND_ENERGIES_INPUT_NAME = "mentor.band_energies"  # an input of a stage's graph
INPUT_HSIC_WEIGHT = 0.5  # λ in the first block
LABEL_HSIC_WEIGHT = 0.5  # γ in the final block
PROXIMAL_WEIGHT = 0.01  # μ
_BAND_COUNT, _MAX_ROWS = 32, 64


def _sample_rows(batch: Tensor) -> Tensor:
    """Return at most `_MAX_ROWS` evenly spaced rows of `batch`, since nHSIC's memory is quadratic in the row count."""
    return batch[:: -(-len(batch) // _MAX_ROWS)]


def compute_band_energies(inputs: Sequence[Tensor]) -> Tensor:
    """Return the mentor's X: the log band energies of `inputs`.

    Two windows of one signal have a large Euclidean distance as raw samples, but similar band energies.
    """
    spectra = (torch.fft.rfft(_sample_rows(tensor).flatten(1, -2)).abs() for tensor in inputs)
    return torch.cat([functional.adaptive_avg_pool1d(tensor, _BAND_COUNT).flatten(1).log1p() for tensor in spectra], 1)


def _compute_centered_kernel(rows: Tensor) -> Tensor:
    """Return the centered Gaussian kernel matrix of `rows`. Its bandwidth is their mean squared distance."""
    rows = rows - rows.mean(0)
    products = rows @ rows.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    kernel = torch.exp(-distances / (distances.detach().mean() + 1e-12))
    return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()


def compute_nhsic(first: Tensor, second: Tensor) -> Tensor:
    """Return the normalized Hilbert-Schmidt independence criterion, from 0 to 1, of two (batch, n) tensors."""
    first_kernel = _compute_centered_kernel(first)
    second_kernel = _compute_centered_kernel(second)
    return (first_kernel * second_kernel).sum() / (
        first_kernel.square().sum() * second_kernel.square().sum() + 1e-8
    ).sqrt()


@dataclass(frozen=True)
class Mentor:
    """L = CE − λ nHSIC(X; Z) − γ nHSIC(Y; Z) + (μ/2) ‖θ − θ of the previous round‖²"""

    previous_round_graph: Graph  # on the training device, as `class_weights` is
    summaries: Sequence[str]  # the node names of Z, the block's time-averaged outputs; if empty, the loss is CE
    depth: float  # 0 for the first block, 1 for the last
    class_weights: Tensor | None = None

    def __call__(self, graph: Graph, batch: Minibatch) -> Tensor:
        values = trace(graph, batch.inputs, [*self.summaries, graph.output], training=True)
        logits = values[graph.output]
        loss = compute_cross_entropy(logits, batch.labels, self.class_weights)
        if not self.summaries:
            return loss
        z = torch.cat([_sample_rows(values[name]).flatten(1) for name in self.summaries], 1)
        loss = loss - INPUT_HSIC_WEIGHT * (1 - self.depth) * compute_nhsic(values[BAND_ENERGIES_INPUT_NAME], z)
        y = functional.one_hot(_sample_rows(batch.labels), logits.shape[1]).to(z)
        loss = loss - LABEL_HSIC_WEIGHT * (1 + self.depth) / 2 * compute_nhsic(y, z)
        for node, previous_node in zip(graph.nodes, self.previous_round_graph.nodes, strict=True):
            for parameter, previous_parameter in zip(node.parameters, previous_node.parameters, strict=True):
                loss = loss + PROXIMAL_WEIGHT / 2 * functional.mse_loss(parameter, previous_parameter, reduction="sum")
        return loss
