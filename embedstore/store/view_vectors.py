"""The vectors of several views of a dataset, as one array."""

from collections.abc import Sequence

import numpy as np

from embedstore.store.datasets import Dataset
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.views import View


class ViewVectors:
    """In the dataset's first space, of n `rows` (default: all). Row r is view r // n of the (r % n)th."""

    def __init__(self, dataset: Dataset, views: Sequence[View], rows: np.ndarray | None = None) -> None:
        self.dataset, self.views = dataset, list(views)
        snapshot, chosen = (
            Snapshot(SpaceFolder(dataset.layout, dataset.space())),
            slice(None) if rows is None else rows,
        )
        self._vectors = [snapshot.vectors(dataset.vector_keys(view)[chosen]) for view in self.views]
        self.shape = (sum(map(len, self._vectors)), *dataset.space().shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: slice | np.ndarray) -> np.ndarray:
        if len(self._vectors) == 1:
            return self._vectors[0][chosen]
        numbers = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen
        views, images = np.divmod(numbers, len(self._vectors[0]))
        vectors = np.empty((len(numbers), *self.shape[1:]), self._vectors[0].dtype)
        for view in np.unique(views).tolist():
            vectors[views == view] = self._vectors[view][images[views == view]]
        return vectors
