"""A gallery's candidates, whole or cropped, and the rules that keep some of them out."""

import math
from collections.abc import Sequence

import numpy as np

from embedstore import Dataset, View
from embedstore.arrays import Rows
from embedstore.store.keys import Keys, first_equal
from embedstore.views import WHOLE_IMAGE
from retrieval.duplicates.pairs import BLOCK_ROWS, Subset, pairs_between, pairs_within
from retrieval.exact import NO_ROW, exact_search

SAME_IMAGE = 0.99
CROP_AREAS, CROP_ASPECTS = (0.1, 0.7), (3 / 4, 4 / 3)


def crop_views(count: int) -> list[View]:
    """Always the same ones, so that their vectors are computed once, whatever the seed and the count."""
    views = []
    for number in range(count):
        area, aspect, left, top = (
            (number + 1) * math.sqrt(prime) % 1 for prime in (2, 3, 5, 7)
        )  # evenly spread
        area = CROP_AREAS[0] + area * (CROP_AREAS[1] - CROP_AREAS[0])
        aspect = CROP_ASPECTS[0] + aspect * (CROP_ASPECTS[1] - CROP_ASPECTS[0])
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        left, top = left * (1 - width), top * (1 - height)
        views.append(View((round(left, 3), round(top, 3), round(left + width, 3), round(top + height, 3))))
    return views


class Candidates:
    """The vectors of each view in turn: candidate c is view c // n of image c % n."""

    def __init__(self, dataset: Dataset, views: Sequence[View]) -> None:
        self.dataset, self.views = dataset, list(views) or [WHOLE_IMAGE]
        self._vectors = [dataset.vectors(view=view) for view in self.views]
        self.every_view = self._vectors + ([dataset.vectors()] if views else [])
        self.shape = (len(self.views) * len(dataset), *self._vectors[0].shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: slice | np.ndarray) -> np.ndarray:
        if len(self._vectors) == 1:
            return self._vectors[0][chosen]
        numbers = np.arange(*chosen.indices(len(self))) if isinstance(chosen, slice) else chosen
        views, images = np.divmod(numbers, len(self.dataset))
        vectors = np.empty((len(numbers), *self.shape[1:]), self._vectors[0].dtype)
        for view in np.unique(views).tolist():
            vectors[views == view] = self._vectors[view][images[views == view]]
        return vectors

    def of_images(self, images: np.ndarray) -> np.ndarray:
        return (np.arange(len(self.views))[:, None] * len(self.dataset) + images).ravel()


class Gate:
    """Refuses copies of what has been chosen, and every crop of an image that is near an excluded one."""

    def __init__(
        self, candidates: Candidates, excluded: Sequence[Dataset], within: float, device: str | None
    ) -> None:
        self._candidates, self._within, self._device = candidates, within, device
        self._excluded = [dataset.vectors() for dataset in excluded]
        self._excluded_keys = [Keys.of(dataset.vector_keys().items) for dataset in excluded]
        self._looked_at = np.zeros(len(candidates.dataset), bool)
        self.is_leak = self.has_excluded_bytes(candidates.dataset)
        self.duplicates = 0

    def has_excluded_bytes(self, dataset: Dataset) -> np.ndarray:
        found = np.zeros(len(dataset), bool)
        for keys in self._excluded_keys:
            found |= first_equal(Keys.of(dataset.vector_keys().items), keys) >= 0
        return found

    def is_near_excluded(self, vectors: Rows) -> np.ndarray:
        """By exact search: a leak that slipped through would spoil an evaluation."""
        near = np.zeros(len(vectors), bool)
        for excluded in self._excluded:
            for block in (slice(start, start + BLOCK_ROWS) for start in range(0, len(near), BLOCK_ROWS)):
                found = exact_search(vectors[block], excluded, 1, above=self._within, device=self._device)
                near[block] |= (found.rows != NO_ROW).any(axis=1)
        return near

    def admit(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        images = rows % len(self._looked_at)
        new = np.unique(images[~self._looked_at[images]])
        self._looked_at[new] = True
        for vectors in self._candidates.every_view:
            self.is_leak[new] |= self.is_near_excluded(Subset(vectors, new))
        admitted = np.flatnonzero(~self.is_leak[images])

        newcomers, is_copy = Subset(self._candidates, rows[admitted]), np.zeros(len(admitted), bool)
        suspects = np.arange(len(admitted))
        while (
            len(suspects) > 1
        ):  # a row has only a few partners, so a large group of copies takes several rounds
            pairs = pairs_within(Subset(newcomers, suspects), SAME_IMAGE, 8, self._device)
            is_copy[suspects[pairs.second]] = True
            suspects = suspects[np.setdiff1d(pairs.first, pairs.second)]
        is_copy[
            pairs_between(newcomers, Subset(self._candidates, chosen), SAME_IMAGE, 1, self._device).first
        ] = True
        self.duplicates += int(is_copy.sum())
        return admitted[~is_copy]
