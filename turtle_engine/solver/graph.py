"""The nearest-neighbour graph, as the transition probabilities of a random walk."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from turtle_engine.solver.sphere import Sphere

BLOCK_ROWS = 512
GROUP = 16
# An edge loses a factor e of its weight for each such share of the usual distance to a neighbour.
SOFTNESS = 0.7


@dataclass(frozen=True)
class Graph:
    neighbours: torch.Tensor  # (rows, k) row numbers
    weights: torch.Tensor  # (rows, k); each row sums to one

    def average(self, values: torch.Tensor) -> torch.Tensor:
        """For each row, the weighted mean of its neighbours' values."""
        return F.embedding_bag(
            self.neighbours, values.contiguous(), per_sample_weights=self.weights, mode="sum"
        )

    def traffic(self, memberships: torch.Tensor) -> torch.Tensor:
        """(clusters, clusters): how many rows' worth of edges join each pair of clusters."""
        directed = memberships.T @ self.average(memberships)
        return (directed + directed.T) / 2

    def cut(self, labels: torch.Tensor) -> float:
        """The share of all edges that join different clusters."""
        return 1 - float(self._kept(labels).mean())

    def leakage(self, labels: torch.Tensor, n_clusters: int) -> float:
        """The share of a cluster's edges that leave it, averaged over clusters. An empty one counts as 1."""
        labels, kept = labels.cpu(), self._kept(labels).cpu()  # a GPU would add them up in no fixed order
        sizes = labels.bincount(minlength=n_clusters).clamp_min(1)
        return 1 - float((labels.bincount(kept, minlength=n_clusters) / sizes).mean())

    def _kept(self, labels: torch.Tensor) -> torch.Tensor:
        return (self.weights * (labels[self.neighbours] == labels[:, None])).sum(1)


def neighbour_graph(points: Sphere, k: int) -> Graph:
    """Joins each of the points to its `k` nearest, the nearer ones more strongly."""
    k = min(k, len(points) - 1)
    opposite, nearest = points.opposite(), []
    for start in range(0, len(points), BLOCK_ROWS):
        gaps = points.gaps(opposite, slice(start, start + BLOCK_ROWS))
        gaps.diagonal(start).fill_(torch.inf)
        nearest.append(_smallest(gaps, k))
    distances, neighbours = (torch.cat(part) for part in zip(*nearest, strict=True))
    # One scale for all rows: a group of fewer than k rows then keeps its weight to itself.
    scale = SOFTNESS * distances[:, k // 3].quantile(0.5).clamp_min(1e-7)
    return Graph(neighbours, (-distances / scale).softmax(1))


def _smallest(gaps: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As `topk`, in less time: the k smallest lie in the k groups of columns whose minima are smallest."""
    # Positive floats rank as their bits do, and integers compare faster. A rounded zero may be negative.
    bits = gaps.view(torch.int16 if gaps.itemsize == 2 else torch.int32)
    n_rows, n_columns = gaps.shape
    n_groups = max(k, n_columns // GROUP)
    grouped = n_columns - n_columns % n_groups
    minima = bits[:, :grouped].unflatten(1, (-1, n_groups)).amin(1)
    groups = minima.topk(k, largest=False, sorted=False).indices
    members = groups[:, None] + torch.arange(0, grouped, n_groups, device=gaps.device)[:, None]
    left_over = torch.arange(grouped, n_columns, device=gaps.device).expand(n_rows, -1)
    columns = torch.hstack([members.flatten(1), left_over])
    chosen = columns.gather(1, bits.gather(1, columns).topk(k, largest=False).indices)
    return gaps.gather(1, chosen).float(), chosen
