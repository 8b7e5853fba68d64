"""The nearest-neighbour graph, as the transition probabilities of a random walk."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

BLOCK_ROWS = 1024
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


def neighbour_graph(points: torch.Tensor, k: int) -> Graph:
    """Joins each of the unit-length `points` to its `k` nearest, the nearer ones more strongly."""
    k = min(k, len(points) - 1)
    nearest = []
    for start in range(0, len(points), BLOCK_ROWS):
        similarities = points[start : start + BLOCK_ROWS] @ points.T
        similarities.diagonal(start).fill_(-torch.inf)
        nearest.append(similarities.topk(k))
    distances = 1 - torch.cat([found.values for found in nearest])
    # One scale for all rows: a group of fewer than k rows then keeps its weight to itself.
    scale = SOFTNESS * distances[:, k // 3].quantile(0.5).clamp_min(1e-7)
    return Graph(torch.cat([found.indices for found in nearest]), (-distances / scale).softmax(1))
