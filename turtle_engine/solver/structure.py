"""Whether the rows form groups at all. Any method will cut one shapeless cloud into clusters if asked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from turtle_engine.solver.alternation import silhouette
from turtle_engine.solver.geometry import Features, prepare, prepare_like
from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.problem import ANY_SIZES, pose

SURVEYED_ROWS = 2000
ROWS_PER_GROUP = 10
THRESHOLD = 0.45  # shapeless clouds seldom pass 0.35; a hundred real images reach 0.7


@dataclass(frozen=True)
class Structure:
    """`score` is 0 where groups are no better separated than in a Gaussian cloud, and near 1 for islands."""

    found: bool
    score: float


def measure_structure(spaces: Sequence[torch.Tensor], n_clusters: int, rng: np.random.Generator) -> Structure:
    """Compares the rows with a Gaussian twin of equal covariance."""
    chosen = rng.permutation(len(spaces[0]))[: max(SURVEYED_ROWS, ROWS_PER_GROUP * n_clusters)]
    surveyed, n_rows = [rows[chosen] for rows in spaces], len(chosen)
    features = prepare(surveyed, 2)
    twin = prepare_like(gaussian_twin(surveyed, rng), features)
    leakage, overlap = _separation(features, n_clusters, rng)
    twin_leakage, twin_overlap = _separation(twin, n_clusters, rng)
    # A small sample has gaps by chance, so its differences are discounted.
    chance = n_rows**-0.5
    # In few dimensions such gaps are commoner. There even a Gaussian leaks little, but its groups overlap.
    discount = 2 * chance if features.euclidean else chance
    score = max(0.0, float(np.max((twin_leakage - leakage) / (twin_leakage + discount))))
    if features.euclidean:
        blur, twin_blur = (leakage + overlap).min(), (twin_leakage + twin_overlap).min()
        score = max(score, float((twin_blur - blur) / (twin_blur + chance)))
    return Structure(score > THRESHOLD, score)


def gaussian_twin(spaces: Sequence[torch.Tensor], rng: np.random.Generator) -> list[torch.Tensor]:
    """Rows with exactly the same covariance, within and between spaces, and no other structure.

    Turning the phases of the Fourier transform down the columns makes each new row a mixture of all rows.
    """
    n_rows = len(spaces[0])
    angles = rng.uniform(0, 2 * np.pi, (n_rows // 2 + 1, 1))
    angles[[0, -1]] = 0  # the constant term, and the fastest one, must stay real
    turns = torch.from_numpy(np.exp(1j * angles).astype(np.complex64)).to(spaces[0].device)
    order = rng.permutation(n_rows)
    return [torch.fft.irfft(torch.fft.rfft(rows[order], dim=0) * turns, n_rows, dim=0) for rows in spaces]


def _separation(features: Features, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Two measures of how badly the groups of a quick hierarchy are parted, each level by level."""
    n_rows = len(features.rows)
    problem = pose(features, torch.full((n_rows,), UNKNOWN, device=features.rows.device), 2)
    count = max(2, min(n_rows // ROWS_PER_GROUP, max(32, n_clusters)))
    memberships = problem.pieces(count, rng)
    levels = []
    while count >= 2:
        memberships = problem.merged(memberships, count, ANY_SIZES)
        leakage = problem.judge.leakage(memberships.argmax(1), count) / (1 - 1 / count)
        levels.append((leakage, 1 - silhouette(problem.sphere, memberships)))
        count = min(count - 1, round(0.7 * count))
    return np.array(levels).T
