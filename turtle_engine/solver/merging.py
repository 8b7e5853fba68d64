"""Joining clusters that share many neighbours."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from turtle_engine.solver.graph import Graph
from turtle_engine.solver.pieces import one_hot


@dataclass(frozen=True)
class Linkage:
    """A pair's claim to be joined is its traffic, divided by these three quantities to these powers."""

    smaller_size: float
    larger_size: float
    distance: float


def merge(
    memberships: torch.Tensor,
    n_clusters: int,
    graph: Graph,
    points: torch.Tensor,
    linkage: Linkage,
    n_fixed: int = 0,
) -> torch.Tensor:
    """Joins columns of `memberships` until `n_clusters` remain. The first `n_fixed` keep their places."""
    if memberships.shape[1] <= n_clusters:
        return memberships
    # These are small, and on the CPU their sums come out the same every time.
    traffic = graph.traffic(memberships).cpu()
    sums = (memberships.T @ points).cpu()
    sizes = memberships.sum(0).cpu().clamp_min(1e-6)
    owners = torch.arange(len(sizes))
    while len(sizes) > n_clusters:
        quota = max(1, min((len(sizes) - n_clusters) // 2, len(sizes) // 32))
        targets = _choose_joins(_claims(traffic, sums, sizes, linkage, n_fixed), quota)
        traffic = _add_rows(_add_rows(traffic, targets).T, targets)
        sums, sizes, owners = _add_rows(sums, targets), _add_rows(sizes, targets), targets[owners]
    return memberships @ one_hot(owners.to(memberships.device), n_clusters)


def _claims(
    traffic: torch.Tensor, sums: torch.Tensor, sizes: torch.Tensor, linkage: Linkage, n_fixed: int
) -> torch.Tensor:
    """[a, b] is the logarithm of the claim of cluster a to be absorbed by b."""
    directions, log_sizes = F.normalize(sums), sizes.log()
    distances = (1 - directions @ directions.T).clamp_min(1e-7)
    claims = (
        (traffic + 0.01).log()  # islands have no traffic, and must still be ranked
        - linkage.smaller_size * log_sizes.minimum(log_sizes[:, None])
        - linkage.larger_size * log_sizes.maximum(log_sizes[:, None])
        - linkage.distance * distances.log()
    )
    # The larger absorbs the smaller, except that a fixed cluster is never absorbed.
    rank = sizes.argsort(stable=True).argsort()
    rank[:n_fixed] = len(sizes)
    return claims.masked_fill_(rank[:, None] >= rank, -torch.inf)


def _choose_joins(claims: torch.Tensor, quota: int) -> torch.Tensor:
    """Each cluster's new number, after up to `quota` of the strongest joins."""
    strongest, partners = claims.max(1)
    chosen = torch.zeros(len(claims), dtype=torch.bool)
    chosen[strongest.topk(quota).indices] = True
    # A cluster waits if its partner is moving: otherwise chains would join in one go.
    moving = chosen & ~chosen[partners]
    return torch.where(moving, partners, torch.arange(len(claims))).unique(return_inverse=True)[1]


def _add_rows(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(int(targets.max()) + 1, *values.shape[1:]).index_add_(
        0, targets, values.contiguous()
    )
