"""The losses of Zhao and Zhang (eq. 2, 12 and 14), with the paper's weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.graph.ir import Graph
from edgediag.graph.run import trace
from edgediag.training.relations import Relations, compute_relations, compute_sensitivities
from edgediag.training.transfer import transfer_tensors

TEMPERATURE = 3.0
OUTPUT_WEIGHT, PROTOTYPE_WEIGHT, SENSITIVITY_WEIGHT = 1.0, 0.5, 0.5
SPARSITY_WEIGHT, BINARIZATION_WEIGHT = 1e-4, 1e-3
BALANCE_EXPONENT = 0.5
NO_LABEL = -1  # a window with this label contributes only to the output loss


@dataclass(frozen=True)
class Minibatch:
    inputs: Sequence[Tensor]  # one per input of the graph
    labels: Tensor
    teacher_logits: Tensor | None = None

    def to(self, device: torch.device) -> "Minibatch":
        logits = [] if self.teacher_logits is None else [self.teacher_logits]
        tensors = transfer_tensors([*self.inputs, self.labels, *logits], device)
        return Minibatch(tensors[: len(self.inputs)], *tensors[len(self.inputs) :])


@dataclass(frozen=True)
class Objective:
    """The training loss: cross-entropy, plus each term of eq. 12 and 14 for which a teacher's target is given.

    Its tensors must be on the training device.
    """

    features: str  # the name of the graph value h
    teacher_relations: Relations | None = None
    class_weights: Tensor | None = None
    labelled: bool = True  # if False, the labels are predictions, and are used only for the relation loss

    def __call__(self, graph: Graph, batch: Minibatch) -> Tensor:
        values = trace(graph, batch.inputs, [self.features, graph.output], training=True)
        logits = values[graph.output]
        features = values[self.features]
        terms = [compute_cross_entropy(logits, batch.labels, self.class_weights)] if self.labelled else []
        if batch.teacher_logits is not None:
            terms.append(compute_output_loss(logits, batch.teacher_logits))
        if self.teacher_relations and features.requires_grad:
            gradients = compute_sensitivities(features, logits, batch.labels.clamp(min=0), differentiable=True)
            student_relations = compute_relations(features, gradients, batch.labels, logits.shape[1])
            terms.append(compute_relation_loss(student_relations, self.teacher_relations))
        return sum(terms[1:], terms[0])


def compute_class_weights(counts: Tensor) -> Tensor:
    """Return γ of eq. 2 from the window `counts` per class. It sums to 1, and is 0 for a class without windows."""
    weights = (counts + 1e-6) ** -BALANCE_EXPONENT * (counts > 0)
    return weights / weights.sum()


def compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean cross-entropy over the windows that have a label, or 0 if none has."""
    loss = functional.cross_entropy(
        logits, labels, None if weights is None else weights.to(logits.dtype), ignore_index=NO_LABEL
    )
    # With no label, `loss` is NaN and its gradient is 0. A Python `if` here would make the host wait for the device.
    return loss.masked_fill((labels == NO_LABEL).all(), 0.0)


def compute_output_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return μ_o T² KL(q_G ‖ q_S), averaged over the windows, with q from eq. 3."""
    student, teacher = (functional.log_softmax(z / TEMPERATURE, 1) for z in (logits, teacher_logits))
    return OUTPUT_WEIGHT * TEMPERATURE**2 * functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def compute_relation_loss(student: Relations, teacher: Relations) -> Tensor:
    """Return μ_p ‖R^p_G − R^p_S‖² + μ_s ‖R^s_G − R^s_S‖², over the class pairs that are valid_mask in both."""
    valid_mask = student.valid_mask & teacher.valid_mask
    prototypes = PROTOTYPE_WEIGHT * (student.prototype - teacher.prototype).square()
    return (
        prototypes * valid_mask[0]
        + SENSITIVITY_WEIGHT * (student.sensitivity - teacher.sensitivity).square() * valid_mask[1]
    ).sum()


def compute_gate_loss(gates: Tensor, costs: Tensor | float = 1.0) -> Tensor:
    """Return μ_g Σ c m + μ_b Σ m (1 − m) for `gates` m and `costs` c. In the paper, every cost is 1."""
    return (SPARSITY_WEIGHT * costs * gates + BINARIZATION_WEIGHT * gates * (1 - gates)).sum()
