"""Relation knowledge: the similarities between classes in a model's feature space (Zhao and Zhang, eq. 4 to 7).

Both matrices are (classes, classes) whatever the width of the features, so they compare models of different sizes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.graph.ir import Graph
from edgediag.graph.run import infer_shapes, trace


@dataclass(frozen=True)
class Relations:
    prototype: Tensor  # R^p
    sensitivity: Tensor  # R^s
    valid_mask: Tensor  # (2, classes, classes): a mask of the valid entries of each matrix

    def to(self, device: torch.device) -> "Relations":
        return Relations(self.prototype.to(device), self.sensitivity.to(device), self.valid_mask.to(device))


def _compute_class_cosines(vectors: Tensor, membership: Tensor) -> Tensor:
    """Return the cosines between the class means of the normalized `vectors`. Class sums give the same cosines."""
    means = functional.normalize(membership.T @ functional.normalize(vectors.flatten(1), dim=1), dim=1)
    return means @ means.T


def compute_sensitivities(features: Tensor, logits: Tensor, labels: Tensor, differentiable: bool) -> Tensor:
    """Return g = ∂z_c / ∂h of eq. 6, where c is each window's label. `logits` must be computed from `features`."""
    return torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), features, create_graph=differentiable)[0]


def compute_relations(features: Tensor, gradients: Tensor, labels: Tensor, class_count: int) -> Relations:
    """Return the relations of eq. 4 to 7 from `features` h and `gradients` g, both (n, width), and `labels` (n,).

    A window whose label is outside `range(class_count)` is ignored.
    """
    membership = (labels[:, None] == torch.arange(class_count, device=labels.device)).to(features.dtype)
    present = membership.any(0)
    valid_mask = (present[:, None] & present).expand(2, -1, -1)
    return Relations(
        _compute_class_cosines(features, membership), _compute_class_cosines(gradients, membership), valid_mask
    )


def compute_outputs_and_sensitivities(
    graph: Graph, batches: Iterable[tuple[Sequence[Tensor], Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, features h and sensitivities g of `graph` for `batches` of (inputs, labels).

    Only the classifier head is run with gradients.
    """
    name = find_feature_name(graph)
    body = graph.find_ancestors(name) & graph.varying
    head = Graph({name: ()}, tuple(node for node in graph.nodes if node.name not in body), graph.output)
    batch_outputs = []
    for inputs, labels in batches:
        with torch.no_grad():
            features = trace(graph, inputs, [name])[name].requires_grad_()
        with torch.enable_grad():
            logits = trace(head, [features])[graph.output]
            gradients = compute_sensitivities(features, logits, labels, differentiable=False)
        batch_outputs.append((logits.detach(), features.detach(), gradients))
    logits, features, gradients = (torch.cat(tensors) for tensors in zip(*batch_outputs, strict=True))
    return logits, features, gradients


def find_feature_name(graph: Graph) -> str:
    """Return the name of the value h that enters the classifier head, or its first layer if it has several."""
    value_shapes, features = infer_shapes(graph), graph.output
    node = graph.by_name[graph.output]
    while len(sources := [name for name in node.sources if name in graph.varying]) == 1:
        if len(value_shapes.get(sources[0], ())) != 2 or sources[0] not in graph.by_name:
            break
        if node.op == "linear":
            features = sources[0]
        node = graph.by_name[sources[0]]
    return features
