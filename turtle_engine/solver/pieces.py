"""Cutting the rows into more pieces than there are clusters, so that each piece is nearly pure."""

import numpy as np
import torch

from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.sphere import Sphere

LLOYD_STEPS = 8


def cut_into_pieces(
    sphere: Sphere, n_pieces: int, known: torch.Tensor, rng: np.random.Generator
) -> torch.Tensor:
    """Spherical k-means, as (rows, pieces) memberships. Piece c grows from the known rows of class c."""
    is_known = known != UNKNOWN
    if is_known.any():
        centres = one_hot(known[is_known], int(known.max()) + 1).T @ sphere.points[is_known].float()
    else:
        centres = sphere.points[int(rng.integers(len(sphere)))][None].float()
    centres = _spread(sphere, centres, n_pieces, rng)
    for _ in range(LLOYD_STEPS):
        nearest = sphere.gaps_to(centres).min(1).indices
        memberships = one_hot(torch.where(is_known, known, nearest), n_pieces)
        centres = sphere.sums(memberships)
    return memberships


def one_hot(labels: torch.Tensor, n_clusters: int) -> torch.Tensor:
    return torch.zeros(len(labels), n_clusters, device=labels.device).scatter_(1, labels[:, None], 1.0)


def _spread(sphere: Sphere, centres: torch.Tensor, count: int, rng: np.random.Generator) -> torch.Tensor:
    """Adds rows far from every centre so far, as k-means++ does, in batches that grow with their number."""
    distances = sphere.gaps_to(centres).amin(1)
    while len(centres) < count:
        # The smallest of exponential draws, each divided by a weight, is a weighted sample.
        luck = torch.from_numpy(rng.standard_exponential(len(sphere), np.float32)).to(centres.device)
        batch = min(count - len(centres), 1 + len(centres) // 8)
        added = sphere.points[
            (luck / distances.clamp_min(1e-9) ** 2).topk(batch, largest=False).indices
        ].float()
        centres = torch.cat([centres, added])
        distances = distances.minimum(sphere.gaps_to(added).amin(1))
    return centres
