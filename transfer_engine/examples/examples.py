"""Some rows of a dataset, and what is true of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from embedstore import Dataset, View
from embedstore.arrays import evenly

VOID = -1


class Truth(Protocol):
    """Classes are numbered by their place in `names`."""

    @property
    def names(self) -> list[str]: ...

    @property
    def identity(self) -> str: ...

    def of(self, row: int, views: Sequence[View], size: tuple[int, int] | None) -> np.ndarray:
        """For each view a class, or a map of classes and VOID at this size (default: its own)."""
        ...


@dataclass(frozen=True)
class Examples:
    dataset: Dataset
    rows: np.ndarray
    truth: Truth | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[chosen])

    def sample(self, count: int) -> Self:
        return self[evenly(len(self), count)]

    def items(self) -> np.ndarray:
        return self.dataset.vector_keys().items[self.rows]
