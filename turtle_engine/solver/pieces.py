"""Cutting the rows into more pieces than there are clusters, so that each piece is nearly pure."""

import numpy as np
import torch
import torch.nn.functional as F

from turtle_engine.solver.inputs import UNKNOWN

LLOYD_STEPS = 8


def cut_into_pieces(
    points: torch.Tensor, n_pieces: int, known: torch.Tensor, rng: np.random.Generator
) -> torch.Tensor:
    """Spherical k-means, as (rows, pieces) memberships. Piece c grows from the known rows of class c."""
    is_known = known != UNKNOWN
    if is_known.any():
        centres = F.normalize(one_hot(known[is_known], int(known.max()) + 1).T @ points[is_known])
    else:
        centres = points[int(rng.integers(len(points)))][None]
    centres = _spread(points, centres, n_pieces, rng)
    for _ in range(LLOYD_STEPS):
        memberships = one_hot(torch.where(is_known, known, (points @ centres.T).argmax(1)), n_pieces)
        centres = F.normalize(memberships.T @ points)
    return memberships


def one_hot(labels: torch.Tensor, n_clusters: int) -> torch.Tensor:
    return torch.zeros(len(labels), n_clusters, device=labels.device).scatter_(1, labels[:, None], 1.0)


def _spread(
    points: torch.Tensor, centres: torch.Tensor, count: int, rng: np.random.Generator
) -> torch.Tensor:
    """Adds rows far from every centre so far, as k-means++ does, in batches that grow with their number."""
    distances = 1 - (points @ centres.T).amax(1)
    while len(centres) < count:
        # The smallest of exponential draws, each divided by a weight, is a weighted sample.
        luck = torch.from_numpy(rng.standard_exponential(len(points), np.float32)).to(points.device)
        batch = min(count - len(centres), 1 + len(centres) // 8)
        added = points[(luck / distances.clamp_min(1e-9) ** 2).topk(batch, largest=False).indices]
        centres = torch.cat([centres, added])
        distances = distances.minimum(1 - (points @ added.T).amax(1))
    return centres
