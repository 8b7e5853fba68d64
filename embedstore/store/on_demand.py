"""A dataset's vectors, for a job that may read only a few of them."""

from functools import cached_property
from typing import Any

import numpy as np

from embedstore.spaces import Space
from embedstore.store.datasets import Dataset
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot, Vectors

FEW = 0.02  # past this share of the rows, it is cheaper to look all of them up at once


class VectorsOnDemand:
    """Unlike `Dataset.vectors`, it looks a row up only when that is read, and so finds a missing one late."""

    def __init__(self, dataset: Dataset, space: Space) -> None:
        self.shape = (len(dataset), *space.shape)
        self._snapshot, self._keys = Snapshot(SpaceFolder(dataset.layout, space)), dataset.vector_keys()
        self._rows_read = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        self._rows_read += len(self) if isinstance(rows, slice) else np.size(rows)
        if self._rows_read >= FEW * len(self):
            return self._all[rows]
        found = np.asarray(self._snapshot.vectors(self._keys[np.ravel(rows)]))
        return found.reshape(*np.shape(rows), *self.shape[1:])

    @cached_property
    def _all(self) -> Vectors:
        return self._snapshot.vectors(self._keys)
