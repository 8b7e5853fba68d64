"""What code that reads vectors may assume of them, whether they lie in memory or in a store."""

from typing import Any, Protocol

import numpy as np


class Rows(Protocol):
    """An array that gives a numpy array for a slice or an array of row numbers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """float32 rows of length one. A zero row stays zero."""
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def finite_rows(vectors: np.ndarray) -> np.ndarray:
    """Which rows hold neither NaN nor infinity."""
    return np.isfinite(vectors).reshape(len(vectors), -1).all(axis=1)
