"""The geometry of the report's charts. The templates draw them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from embedstore.arrays import Rows, side_by_side
from turtle_engine.report.tsne import tsne
from turtle_engine.runs.scoring import Truth

MAP_POINTS = 1200
MATRIX_SIDE = 110
_NEAR_ON_MAP = 0.08


@dataclass(frozen=True)
class ScatterMap:
    """`positions` lie in the unit square."""

    rows: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class Confusion:
    """Matches lie on the diagonal. A cell is (row, column, count, share of row)."""

    classes: list[str]
    clusters: list[int]
    cells: list[tuple[int, int, int, float]]
    is_cut: bool


def scatter_map(spaces: Sequence[Rows], labels: np.ndarray, seed: int) -> ScatterMap:
    """t-SNE of a sample that holds a row of every cluster, as far as it can."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    firsts = np.unique(labels[shuffled], return_index=True)[1]
    rows = np.concatenate([shuffled[firsts], np.delete(shuffled, firsts)])[:MAP_POINTS]
    features = _prepared([space[rows] for space in spaces])
    positions = np.pad(features, ((0, 0), (0, 2)))[:, :2]
    if features.shape[1] > 2 and np.ptp(features, axis=0).any():
        positions = tsne(features, seed)
    return ScatterMap(rows, (positions - positions.min(axis=0)) / np.ptp(positions, axis=0).clip(min=1e-9))


def thickest_place(positions: np.ndarray) -> np.ndarray:
    """The point with the most others near it. The middle of a cluster in two parts lies in neither."""
    gaps = np.linalg.norm(positions[:, None] - positions, axis=-1)
    return positions[np.exp(-((gaps / _NEAR_ON_MAP) ** 2)).sum(axis=1).argmax()]


def _prepared(spaces: list[np.ndarray]) -> np.ndarray:
    # Scaling to unit length would put points of a plane on a circle.
    if sum(space.shape[1] for space in spaces) > 8:
        return side_by_side(spaces)
    columns = np.hstack(spaces, dtype=np.float64)
    return (columns - columns.mean(axis=0)).astype(np.float32)


def confusion(truth: Truth, labels: np.ndarray, n_clusters: int) -> Confusion:
    """Of the largest classes, and the clusters that hold most of them."""
    classes = np.sort(np.argsort(-np.bincount(truth.classes), kind="stable")[:MATRIX_SIDE])
    shown = np.isin(truth.classes, classes)
    counts = np.zeros((len(classes), n_clusters), int)
    np.add.at(counts, (np.searchsorted(classes, truth.classes[shown]), labels[truth.rows][shown]), 1)

    matched_rows, matched = linear_sum_assignment(counts, maximize=True)
    order = np.concatenate([matched_rows, np.setdiff1d(np.arange(len(classes)), matched_rows)])
    by_size = np.argsort(-counts.sum(axis=0), kind="stable")
    clusters = np.concatenate([matched, by_size[~np.isin(by_size, matched)]])[:MATRIX_SIDE]
    totals, counts = counts.sum(axis=1)[order], counts[order][:, clusters]
    return Confusion(
        classes=[truth.names[number] for number in classes[order]],
        clusters=clusters.tolist(),
        cells=[(int(r), int(c), int(counts[r, c]), counts[r, c] / totals[r]) for r, c in np.argwhere(counts)],
        is_cut=len(truth.names) > MATRIX_SIDE or n_clusters > MATRIX_SIDE,
    )


def k_curve(search: dict[str, Any]) -> list[tuple[int, float, float]]:
    """Each candidate K with its place in the unit square: log K across, and its score upwards."""
    candidates, scores = np.array(search["candidates"]), np.array(search["scores"], float)
    across, up = ((v - v.min()) / max(np.ptp(v), 1e-9) for v in (np.log(candidates), scores))
    return sorted(zip(candidates.tolist(), across.tolist(), up.tolist(), strict=True))
