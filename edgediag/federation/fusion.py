"""Weights and fuses the sites' knowledge (Zhao and Zhang, eq. 10 and 11).

K is the number of sites, C of all classes, N of calibration windows, and V of varied windows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from edgediag.federation.calibration import Calibration
from edgediag.federation.knowledge import Knowledge
from edgediag.spec.errors import InputError, format_setting
from edgediag.training.relations import Relations

RARITY_WEIGHT, RELIABILITY_WEIGHT, DISPERSION_WEIGHT = 1.0, 1.0, 0.5  # β
_NOVELTY_QUANTILE = 0.2  # this quantile of a site's novelty on the calibration windows sets its scale
_ITERATIONS = 100


@dataclass(frozen=True)
class KnowledgePool:
    """The sites' knowledge, stacked along the first axis. The entries for a class that a site lacks are zero."""

    classes: tuple[str, ...]
    counts: Tensor  # (K, C)
    scores: Tensor  # (K, C): the input of the softmax in eq. 10
    relations: Tensor  # (K, 2, C, C)
    soft_outputs: Tensor  # (K, N, C), in the order of the calibration's windows
    novelty: Tensor  # (K, N)
    sites: Mapping[str, Knowledge] = field(default_factory=dict)

    @classmethod
    def from_sites(
        cls, sites: Mapping[str, Knowledge], classes: Sequence[str], calibration: Calibration
    ) -> "KnowledgePool":
        """Stack the knowledge of `sites`. Raise InputError for a duplicate site or a different calibration set."""
        site_count = len(sites)
        class_count = len(classes)
        window_count = len(calibration.windows)
        shapes = (
            (class_count,),
            (class_count,),
            (2, class_count, class_count),
            (window_count, class_count),
            (window_count,),
        )
        counts, scores, relations, outputs, novelty = (torch.zeros(site_count, *shape) for shape in shapes)
        pool = cls(tuple(classes), counts, scores, relations, outputs, novelty, sites)
        get_fingerprint_and_order = cache(calibration.compute_fingerprint_and_order)
        sites_by_fingerprint = dict[str, str]()
        for site_index, (name, site) in enumerate(sites.items()):
            if (first_site := sites_by_fingerprint.setdefault(site.card.recordings, name)) != name:
                raise InputError(f"{name} describes the same recordings as {first_site}. Give each site once.")
            fingerprint, order = get_fingerprint_and_order(tuple(site.card.spec.channels))
            if site.card.calibration != fingerprint or len(site.soft_outputs) != window_count:
                raise InputError(
                    f"{name} was made on another calibration set, or on other columns of it. Give "
                    f"{format_setting('calibration')} the recordings that all sites used, "
                    "or have that site run `edgediag "
                    "federate describe` on these, "
                    f"with {format_setting('calibration_modality')} if its own columns differ."
                )
            class_indices = _get_class_indices(site, classes)
            scores = RARITY_WEIGHT / torch.log(math.e + site.counts) + RELIABILITY_WEIGHT * site.reliability
            pool.scores[site_index, class_indices] = scores - DISPERSION_WEIGHT * site.dispersion
            pool.counts[site_index, class_indices] = site.counts
            site_relations = torch.stack([site.prototype_relations, site.sensitivity_relations])
            pool.relations[site_index, :, class_indices[:, None], class_indices] = site_relations
            pool.soft_outputs[site_index, torch.tensor(order)[:, None], class_indices] = site.soft_outputs
            pool.novelty[site_index, order] = site.strangeness
        return pool

    @property
    def has_class(self) -> Tensor:
        """A (K, C) mask of the classes that each site has."""
        return self.counts > 0

    def compute_weights(self) -> Tensor:
        """Return α of eq. 10, with shape (K, C)."""
        return self.scores.masked_fill(~self.has_class, -math.inf).softmax(0).nan_to_num()

    def fuse_relations(self, weights: Tensor) -> Relations:
        """Return the relations of eq. 11, with α_kcc′ ∝ √(α_kc α_kc′). A class pair that no site has stays unknown."""
        roots = (weights * self.has_class).sqrt()
        pairs = roots[:, :, None] * roots[:, None, :]
        fused = (pairs[:, None] * self.relations).sum(0) / pairs.sum(0).clamp(min=1e-12)
        return Relations(fused[0], fused[1], (pairs.sum(0) > 0).expand(2, -1, -1))

    def compute_soft_targets(self, labels: Tensor | None) -> Tensor:
        """Return the soft targets q̄, with shape (N, C).

        A site that lacks a class misclassifies its windows with high confidence, so it must get no weight for them.
        With `labels`, a site contributes only to the windows that it classifies correctly. Without them, it is
        weighted by its familiarity u with the window, and by the probability that it has the window's class:
        q̄_c ∝ Σ_k α_kc q_k[c] u_k Σ_(c′ held by k) q̄_c′.
        """
        votes = self.compute_weights()[:, None] * self.soft_outputs
        if labels is not None:
            is_correct = (self.soft_outputs.argmax(2) == labels) & self.has_class[:, labels]
            total_weight = is_correct.float().T @ self.compute_weights()
            targets = torch.einsum("kn,knc->nc", is_correct.float(), votes) / total_weight.clamp(min=1e-12)
            return normalize_rows(
                targets.where(is_correct.any(0)[:, None], functional.one_hot(labels, len(self.classes)))
            )
        novelty_scale = self.novelty.quantile(_NOVELTY_QUANTILE, 1, keepdim=True) + 1e-3
        votes = votes * (novelty_scale / (novelty_scale + self.novelty))[:, :, None]
        class_sets, set_indices = self.has_class.unique(dim=0, return_inverse=True)  # groups sites by class set
        votes = torch.zeros(len(class_sets), *votes.shape[1:]).index_add_(0, set_indices, votes)
        targets = normalize_rows(votes.sum(0))
        for _ in range(_ITERATIONS):
            targets = normalize_rows(((class_sets.float() @ targets.T)[:, :, None] * votes).sum(0))
        return targets

    def average_soft_outputs(self, weights: Tensor) -> Tensor:
        """Return the average of the sites' soft outputs, weighted by `weights` of shape (K,)."""
        return normalize_rows(torch.einsum("k,knc->nc", weights, self.soft_outputs))

    def compute_varied_targets(
        self, site_indices: Sequence[int], sources: Tensor, labels: Tensor, site_weights: Tensor | None
    ) -> Tensor:
        """Return q̄ (V, C) from the sites at `site_indices`, for variations of the calibration windows `sources`.

        `labels` (N,) are the calibration windows' labels. A site is weighted by its recall of the source window's label
        on the calibration set. If every recall is zero, the variation keeps that label. `site_weights` (K,), if given,
        replace this weighting with one weight per site.
        """
        sites = list(self.sites.values())
        alphas = self.compute_weights()
        one_hot_labels = functional.one_hot(labels, len(self.classes)).float()
        recalls = (self.soft_outputs.argmax(2) == labels).float() @ one_hot_labels / one_hot_labels.sum(0).clamp(min=1)
        votes, total_weight = torch.zeros(2, len(sources), len(self.classes))
        for site_index in site_indices:
            outputs = sites[site_index].varied_outputs
            class_indices = _get_class_indices(sites[site_index], self.classes)
            covered_rows = slice(len(outputs))
            if site_weights is None:
                weights = recalls[site_index, labels[sources[covered_rows]], None] * alphas[site_index]
            else:
                weights = site_weights[site_index].expand(len(outputs), len(self.classes))
            votes[covered_rows, class_indices] += weights[:, class_indices] * outputs
            total_weight[covered_rows] += weights
        targets = votes / total_weight.clamp(min=1e-12)
        return normalize_rows(targets.where(total_weight.any(1, keepdim=True), one_hot_labels[sources]))


def _get_class_indices(site: Knowledge, classes: Sequence[str]) -> Tensor:
    return torch.tensor([classes.index(label) for label in site.card.spec.classes])


def normalize_rows(votes: Tensor) -> Tensor:
    """Scale each row of `votes` to sum to 1. A row of zeros becomes uniform."""
    return functional.normalize(votes + 1e-12, p=1, dim=1)
