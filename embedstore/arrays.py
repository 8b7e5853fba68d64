"""What code that reads vectors may assume of them, whether they lie in memory or in a store."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

BLOCK_VALUES = 2**24


class Rows(Protocol):
    """An array that gives a numpy array for a slice or an array of row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """float32 rows of length one. A zero row stays zero."""
    vectors = vectors.astype(np.float32)
    vectors /= np.sqrt(np.vecdot(vectors, vectors))[..., None].clip(min=1e-12)
    return vectors


def side_by_side(spaces: Sequence[np.ndarray]) -> np.ndarray:
    """The spaces as one matrix, each at unit length so that none outweighs the others."""
    return np.hstack([unit_length(space) for space in spaces])


def finite_rows(vectors: np.ndarray) -> np.ndarray:
    """Which rows hold neither NaN nor infinity."""
    return np.isfinite(vectors).reshape(len(vectors), -1).all(axis=1)


def blocks_of(array: Rows, rows: range | None = None) -> Iterator[slice]:
    """Runs of these rows, or of all, that fit in memory with ease."""
    rows = range(len(array)) if rows is None else rows
    step = max(1, BLOCK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, min(start + step, rows.stop)) for start in rows[::step])


def evenly(total: int, most: int) -> np.ndarray:
    """At most this many of the numbers below `total`, spread evenly."""
    return np.linspace(0, total - 1, min(most, total)).astype(int)


def places_in_groups(groups: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are of its group."""
    order, places = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places
