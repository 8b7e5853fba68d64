"""The sample as the search sees it, and the three moves from which every search is made."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from turtle_engine.solver.alternation import Labelling, Sizes, alternate
from turtle_engine.solver.geometry import Features, neighbour_view, shared_view
from turtle_engine.solver.graph import Graph, neighbour_graph
from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.merging import Linkage, merge
from turtle_engine.solver.pieces import cut_into_pieces
from turtle_engine.solver.sphere import Sphere

NEIGHBOURS = 10
# Both absorb small pieces first. The first then lets a cluster grow freely; the second holds it back.
ANY_SIZES = Linkage(smaller_size=1.5, larger_size=0, distance=1)
LIKE_SIZES = Linkage(smaller_size=2, larger_size=1, distance=0.01)


@dataclass(frozen=True)
class Problem:
    """What every route needs to know of the sample."""

    features: Features
    known: torch.Tensor
    judge: Graph  # the first graph, which no route works on
    points: torch.Tensor  # the rows in the directions along which those neighbours agree
    graph: Graph  # the neighbours among those points

    @property
    def n_rows(self) -> int:
        return len(self.points)

    @cached_property
    def sphere(self) -> Sphere:
        return Sphere(self.points, self.features.dtype)

    @property
    def n_known_classes(self) -> int:
        return int(self.known.max()) + 1

    @cached_property
    def smoothed(self) -> Sphere:
        """Two steps of the walk draw rows towards the middle of their group."""
        return Sphere(F.normalize(self.graph.average(self.graph.average(self.points))), self.features.dtype)

    def pieces(self, count: int, rng: np.random.Generator) -> torch.Tensor:
        return cut_into_pieces(self.smoothed, count, self.known, rng)

    def merged(self, memberships: torch.Tensor, n_clusters: int, linkage: Linkage) -> torch.Tensor:
        return merge(memberships, n_clusters, self.graph, self.points, linkage, self.n_known_classes)

    def refined(self, memberships: torch.Tensor, sizes: Sizes, heat: float) -> Labelling:
        return alternate(self.features, memberships, self.known, sizes, heat)

    def known_error(self, labels: torch.Tensor) -> float:
        """The share of the rows of known class that `labels` gets wrong; 0 if there are none."""
        is_known = self.known != UNKNOWN
        return float((is_known & (labels != self.known)).sum() / is_known.sum().clamp_min(1))


def pose(features: Features, known: torch.Tensor, n_clusters: int) -> Problem:
    """Builds both graphs. `n_clusters` may be a guess."""
    k = min(NEIGHBOURS, max(2, len(known) // (2 * n_clusters)))
    judge = neighbour_graph(Sphere(shared_view(features), features.dtype), k)
    points = neighbour_view(features, judge, n_clusters)
    return Problem(features, known, judge, points, neighbour_graph(Sphere(points, features.dtype), 3 * k))
