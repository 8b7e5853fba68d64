"""Linear maps that bring out the directions in which rows form groups."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from embedstore.devices import clustering_dtype
from turtle_engine.encoder import Projection, side_by_side
from turtle_engine.solver.graph import Graph
from turtle_engine.solver.sphere import Sphere

COMPONENTS = 256  # kept of each space; up to twice as many for more clusters than that
ROWS_PER_COMPONENT = 8  # with fewer, a linear classifier fits almost any labelling
FEW_DIMENSIONS = 16
UNEVEN_LENGTHS = 0.3  # standard deviation over mean; image embeddings stay near 0.1
# Shrinkage of each covariance that gets inverted, as a share of its mean variance.
SHARED_RIDGE, NEIGHBOUR_RIDGE, WITHIN_RIDGE = 0.3, 0.1, 0.3


@dataclass(frozen=True)
class Features:
    """The sampled rows, with each space reduced and scaled by its projection, side by side."""

    rows: torch.Tensor
    projections: list[Projection]
    euclidean: bool  # whether distances matter, and not only directions

    @cached_property
    def centre(self) -> torch.Tensor:
        return self.rows.mean(0)

    @cached_property
    def centred(self) -> torch.Tensor:
        return self.rows - self.centre

    @cached_property
    def covariance(self) -> torch.Tensor:
        return self.centred.T @ self.centred / len(self.rows)

    @property
    def dtype(self) -> torch.dtype:
        """Of the large products. Where distances matter, an outlier can leave all else in the last digits."""
        return torch.float32 if self.euclidean else clustering_dtype(self.rows.device)

    def seen_by(self, projection: Projection) -> Sphere:
        return Sphere(projection(self.rows, self.dtype), self.dtype)

    @property
    def crowding(self) -> float:
        """Columns per row. The higher it is, the more of a covariance is chance, and must be shrunk away."""
        return self.rows.shape[1] / self.rows.shape[0]

    @property
    def columns(self) -> list[slice]:
        """Where each space lies in `rows`."""
        ends = itertools.accumulate((p.basis.shape[1] + 1 for p in self.projections), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def prepare(spaces: Sequence[torch.Tensor], n_clusters: int) -> Features:
    """Reduces each space to its principal components."""
    affordable = min(COMPONENTS, len(spaces[0]) // ROWS_PER_COMPONENT)
    n_components = max(FEW_DIMENSIONS, affordable, min(n_clusters, 2 * COMPONENTS))
    maps, lengths_matter = [], []
    for rows in spaces:
        centre = rows.mean(0)
        centred = rows - centre
        unit = centred.abs().max().clamp_min(1e-30)  # keeps squares within float32's range
        centred /= unit
        variances, axes = _eigen(centred.T @ centred)
        lengths_matter.append(_lengths_matter(centred.norm(dim=1), variances))
        maps.append((rows, centre, axes[:, :n_components] / unit))
    return _reduced(maps, any(lengths_matter))


def prepare_like(spaces: Sequence[torch.Tensor], other: Features) -> Features:
    """For rows with the mean and covariance of the `other`'s, and so the same principal components."""
    maps = [(rows, p.centre, p.basis) for rows, p in zip(spaces, other.projections, strict=True)]
    return _reduced(maps, other.euclidean)


def _reduced(maps: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], euclidean: bool) -> Features:
    projections = [_onto_sphere(rows, centre, basis, euclidean) for rows, centre, basis in maps]
    return Features(side_by_side(projections, [rows for rows, *_ in maps]), projections, euclidean)


def shared_view(features: Features) -> torch.Tensor:
    """The rows in the directions that the spaces agree on: regularised canonical correlation."""
    columns, covariance = features.columns, features.covariance
    if len(columns) > 1 and not features.euclidean:
        whiten = torch.block_diag(*(_whitener(covariance[part, part], SHARED_RIDGE) for part in columns))
        between_spaces = whiten.T @ covariance @ whiten
        for part in columns:
            between_spaces[part, part] = 0
        correlations, axes = _eigen(between_spaces)
        if correlations[0] > 0:
            basis = whiten @ (axes * correlations)[:, : COMPONENTS // 2]
            return _onto_sphere(features.rows, features.centre, basis, euclidean=False)(
                features.rows, features.dtype
            )
    return features.rows / len(columns) ** 0.5


def neighbour_view(features: Features, graph: Graph, n_clusters: int) -> torch.Tensor:
    """The rows in the directions along which neighbours agree: discriminant analysis without classes."""
    whiten = _whitener(features.covariance, NEIGHBOUR_RIDGE + features.crowding)
    own, theirs = features.centred.to(features.dtype), graph.average(features.centred).to(features.dtype)
    with_neighbours = (own.T @ theirs).float() / len(own)
    agreements, axes = _eigen(whiten.T @ (with_neighbours + with_neighbours.T) @ whiten / 2)
    weights = (agreements / agreements[0].clamp_min(1e-12)).clamp_min(1e-3) ** 1.5
    basis = whiten @ (axes * weights)[:, : max(COMPONENTS, n_clusters) // 2]
    return _onto_sphere(features.rows, features.centre, basis, features.euclidean, lift=0.8)(
        features.rows, features.dtype
    )


def discriminant(features: Features, memberships: torch.Tensor) -> Projection:
    """Whitens the scatter within clusters, after which the nearest centroid is the best linear rule."""
    n_rows, sizes = len(memberships), memberships.sum(0).clamp_min(1e-6)
    means = memberships.T @ features.centred / sizes[:, None]
    within = features.covariance - (means.T * sizes) @ means / n_rows
    # Clusters of one row each have no scatter, and rounding may leave less than none.
    floor = 1e-4 * features.covariance.diagonal().max()
    whiten = _whitener(within, WITHIN_RIDGE + features.crowding, floor)
    # The mean of the rows lies inside a dominant cluster, and from there its rows point everywhere.
    # So look from the mean of the centroids, and from higher up the more one cluster dominates.
    centre = features.centre + (means * (sizes / (sizes + 1))[:, None]).mean(0)
    return _onto_sphere(features.rows, centre, whiten, features.euclidean, lift=float(sizes.max()) / n_rows)


def _lengths_matter(lengths: torch.Tensor, variances: torch.Tensor) -> bool:
    """Embeddings lie near a shell of many dimensions. Other data may differ in length alone."""
    few_dimensions = variances[:FEW_DIMENSIONS].sum() > 0.99 * variances.sum()
    return bool(few_dimensions or lengths.std() > UNEVEN_LENGTHS * lengths.mean())


def _onto_sphere(
    rows: torch.Tensor, centre: torch.Tensor, basis: torch.Tensor, euclidean: bool, lift: float = 0.0
) -> Projection:
    """The projection whose height is `lift` times the usual length, or so great that it keeps distances."""
    if euclidean:
        height = 2 * ((rows - centre) @ basis).norm(dim=1).max()
    else:
        every = 1 + len(rows) // 500
        height = lift * ((rows[::every] - centre) @ basis).norm(dim=1).mean()
    return Projection(centre, basis, height[None])


def _whitener(covariance: torch.Tensor, ridge: float, floor: torch.Tensor | float = 0.0) -> torch.Tensor:
    """W such that W.T @ (covariance + shrinkage) @ W is the identity."""
    identity = torch.eye(len(covariance), device=covariance.device)
    shrinkage = (ridge * covariance.diagonal().mean()).clamp_min(floor).clamp_min(1e-20)
    factor = torch.linalg.cholesky(covariance + shrinkage * identity, upper=True)
    return torch.linalg.solve_triangular(factor, identity, upper=True)


def _eigen(symmetric: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Eigenvalues, the largest first and none below zero, and their vectors as columns."""
    # Not every accelerator has eigh, and in float32 it can fail on a matrix of low rank.
    values, vectors = torch.linalg.eigh(symmetric.cpu().double())
    return values.flip(0).clamp_min(0).to(symmetric), vectors.flip(1).to(symmetric)
