"""HUME (Gadetsky and Brbić 2023, arXiv 2311.02940), TURTLE's forerunner, as a baseline.

One space defines a labelling; the other judges it by how well a classifier trained on some rows does on
the rest. The runs advance together, as one batch of matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from embedstore.devices import clustering_dtype


@dataclass(frozen=True)
class HumeRecipe:
    """A short schedule. The published one (100 runs of 1,000 steps, 20 subsets a step) takes GPU days."""

    runs: int = 5
    steps: int = 100
    inner_steps: int = 5
    subset_size: int = 2000
    train_share: float = 0.7
    outer_rate: float = 0.1
    temperature: float = 0.1
    entropy_weight: float = 10.0


def sparsemax(logits: torch.Tensor) -> torch.Tensor:
    """The nearest point of the probability simplex, along the last axis."""
    with torch.no_grad():
        ranks = torch.arange(1, logits.shape[-1] + 1, device=logits.device)
        thresholds = (logits.sort(descending=True).values.cumsum(-1) - 1) / ranks
        kept = logits > thresholds.amax(-1, keepdim=True)
    threshold = ((logits * kept).sum(-1, keepdim=True) - 1) / kept.sum(-1, keepdim=True)
    return (logits - threshold).clamp_min(0)


def hume_labels(
    train: Sequence[np.ndarray],
    n_clusters: int,
    test: Sequence[np.ndarray],
    *,
    seed: int,
    device: torch.device,
    recipe: HumeRecipe = HumeRecipe(),
) -> np.ndarray:
    """The last space defines the labels and the first judges them. Needs n_clusters <= the last's width."""
    generator = torch.Generator().manual_seed(seed)
    defining, judging, unseen = (
        torch.from_numpy(space).to(device, torch.float32) for space in (train[-1], train[0], test[-1])
    )
    centre = defining.mean(0)
    defining, unseen = F.normalize(defining - centre), F.normalize(unseen - centre)
    # At unit spectral norm one inner step size is stable for any backbone.
    judging = judging - judging.mean(0)
    judging = judging * len(judging) ** 0.5 / torch.linalg.matrix_norm(judging.T @ judging, 2).sqrt()
    defining, judging, unseen = (rows.to(clustering_dtype(device)) for rows in (defining, judging, unseen))

    prototypes = torch.randn(recipe.runs, defining.shape[1], n_clusters, generator=generator)
    prototypes = prototypes.to(device).requires_grad_()
    optimiser = torch.optim.Adam([prototypes], lr=recipe.outer_rate)

    def labelling(rows: torch.Tensor) -> torch.Tensor:
        """(runs, clusters, rows): with the rows last, a softmax over few clusters vectorises."""
        logits = _product(torch.linalg.qr(prototypes).Q.mT, rows.T) / recipe.temperature
        return sparsemax(logits.mT).mT

    def losses() -> torch.Tensor:
        subset = torch.randperm(len(defining), generator=generator)[: recipe.subset_size].to(device)
        targets = labelling(defining[subset])
        entropy = torch.special.entr(targets.mean(-1).clamp_min(1e-8)).sum(-1)
        return _held_out_loss(judging[subset], targets, recipe) - recipe.entropy_weight * entropy

    for _ in range(recipe.steps):
        optimiser.zero_grad()
        losses().sum().backward()
        optimiser.step()

    with torch.no_grad():
        best = int(losses().argmin())
        seen_votes, unseen_votes = (labelling(rows).argmax(1).cpu().numpy() for rows in (defining, unseen))
    return _majority(seen_votes, unseen_votes, best, n_clusters)


def _held_out_loss(rows: torch.Tensor, targets: torch.Tensor, recipe: HumeRecipe) -> torch.Tensor:
    """Per run, the loss of a fresh classifier on rows it did not see, differentiable through its training."""
    split = max(1, int(len(rows) * recipe.train_share))
    rate = targets.shape[1]  # a softmax over K even classes has curvature 1/K
    seen, weights = rows[:split], targets.new_zeros(*targets.shape[:2], rows.shape[1])
    for _ in range(recipe.inner_steps):
        errors = _product(weights, seen.T).softmax(1) - targets[..., :split]
        weights = weights - rate * _product(errors, seen) / split
    return -(targets[..., split:] * _product(weights, rows[split:].T).log_softmax(1)).sum(1).mean(-1)


def _product(by_run: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In the precision of `rows`, and then float32."""
    return (by_run.flatten(0, 1).to(rows.dtype) @ rows).float().unflatten(0, by_run.shape[:2])


def _majority(seen: np.ndarray, unseen: np.ndarray, best: int, n_clusters: int) -> np.ndarray:
    """Renames each run's clusters to match the best run's, then votes. Both are (runs, rows)."""
    votes = np.zeros((unseen.shape[1], n_clusters))
    for run, (seen_labels, unseen_labels) in enumerate(zip(seen, unseen, strict=True)):
        overlap = np.zeros((n_clusters, n_clusters))
        np.add.at(overlap, (seen_labels, seen[best]), 1)
        _, renamed = linear_sum_assignment(overlap, maximize=True)
        votes[np.arange(len(votes)), renamed[unseen_labels]] += 1.5 if run == best else 1  # breaks ties
    return votes.argmax(1)
