"""t-SNE (van der Maaten and Hinton 2008), exact, for the thousand or so points of a map.

At that size it is through before scikit-learn's has been imported.
"""

import math

import numpy as np
import torch

COMPONENTS = 40
PERPLEXITY = 30
POWER_STEPS, BISECTIONS = 4, 24
STAGES = ((12, 0.5, 60), (1, 0.8, 160))  # exaggeration, momentum and steps


def tsne(features: np.ndarray, seed: int) -> np.ndarray:
    """(rows, 2), for rows that are not all equal."""
    components = _principal_components(torch.tensor(features), np.random.default_rng(seed))
    affinities = _affinities(components)
    positions = 1e-4 * components[:, :2] / components[:, 0].std()
    for exaggeration, momentum, steps in STAGES:
        rate = max(len(positions) / exaggeration, 200)
        velocity, gains = torch.zeros_like(positions), torch.ones_like(positions)
        scratch = affinities.new_empty(2, *affinities.shape)
        for _ in range(steps):
            gradient = exaggeration * _gradient(positions, affinities, exaggeration, *scratch)
            gains = torch.where(velocity * gradient < 0, gains + 0.2, gains * 0.8).clamp_min(0.01)
            velocity = momentum * velocity - rate * gains * gradient
            positions = positions + velocity
            positions -= positions.mean(0)
    return positions.numpy()


def _principal_components(rows: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    rows = rows - rows.mean(0)
    rows /= rows.abs().max()
    basis = torch.from_numpy(rng.standard_normal((rows.shape[1], min(COMPONENTS, *rows.shape)), np.float32))
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    return rows @ basis


def _affinities(rows: torch.Tensor) -> torch.Tensor:
    """Symmetric, and summing to one. Each row's Gaussian is as wide as the perplexity asks."""
    perplexity = max(1, min(PERPLEXITY, (len(rows) - 1) / 3))
    squares = torch.cdist(rows, rows).square_().fill_diagonal_(torch.inf)
    nearest, neighbours = squares.topk(min(3 * PERPLEXITY, len(rows) - 1), largest=False)
    nearest = nearest - nearest[:, :1]
    log_sharpness = rows.new_zeros(len(rows), 1)
    for step in range(BISECTIONS):
        weights = (-nearest * log_sharpness.exp()).softmax(1)
        excess = torch.special.entr(weights).sum(1, keepdim=True) - math.log(perplexity)
        log_sharpness += excess.sign() * 16 / 2**step
    one_way = torch.zeros_like(squares).scatter_(1, neighbours, weights)
    # Weights below this do not count, and products with them would be subnormal, which is slow.
    return (one_way + one_way.T).mul_(0.5 / len(rows)).masked_fill_(one_way + one_way.T < 1e-12, 0)


def _gradient(
    positions: torch.Tensor,
    affinities: torch.Tensor,
    exaggeration: float,
    kernel: torch.Tensor,
    forces: torch.Tensor,
) -> torch.Tensor:
    """Up to a factor. It works in `kernel` and `forces`, both (rows, rows)."""
    squares, ones = positions.square().sum(1, keepdim=True), positions.new_ones(len(positions), 1)
    left, right = torch.hstack([positions, squares + 1, ones]), torch.hstack([-2 * positions, ones, squares])
    torch.mm(left, right.T, out=kernel).reciprocal_().fill_diagonal_(0)  # 1 / (1 + distance squared)
    torch.sub(affinities, kernel, alpha=1 / (exaggeration * float(kernel.sum())), out=forces).mul_(kernel)
    sums = (torch.hstack([positions, ones]).T @ forces).T
    return sums[:, 2:] * positions - sums[:, :2]
