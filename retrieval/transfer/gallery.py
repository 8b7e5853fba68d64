"""A gallery's candidates, whole or cropped, and the rules that keep some of them out."""

import itertools
from collections.abc import Sequence

import numpy as np

from embedstore import Dataset, View
from embedstore.arrays import Rows
from embedstore.store.view_vectors import ViewVectors
from embedstore.views import WHOLE_IMAGE
from retrieval.duplicates.matching import Matcher, Side
from retrieval.duplicates.pairs import BLOCK_ROWS, Subset, pairs_between, pairs_within
from retrieval.duplicates.sketches import Sketches
from retrieval.exact import NO_ROW, exact_search

SAME_IMAGE = 0.99
CROP_AREAS = (0.1, 0.7)


class Candidates(ViewVectors):
    """The crops of a gallery's images, or without any the images themselves."""

    def __init__(self, dataset: Dataset, views: Sequence[View]) -> None:
        super().__init__(dataset, views or [WHOLE_IMAGE])
        self.every_view = self._vectors + ([dataset.vectors()] if views else [])

    def of_images(self, images: np.ndarray) -> np.ndarray:
        return (np.arange(len(self.views))[:, None] * len(self.dataset) + images).ravel()


class Exclusion:
    """Which images are like excluded ones: by the vector of any of their views, or by their pixels."""

    def __init__(
        self,
        dataset: Dataset,
        views: Sequence[Rows],
        excluded: Sequence[Side],
        above: float,
        matcher: Matcher,
        by_pixels: bool,
    ) -> None:
        self._views, self._excluded, self._above, self._matcher = views, excluded, above, matcher
        compares = by_pixels and bool(excluded) and dataset.root is not None
        self._side = Side(dataset.vectors(), Sketches(dataset, matcher.on_progress) if compares else None)
        self._looked_at, self.found = np.zeros((2, len(dataset)), bool)

    def is_excluded(self, images: np.ndarray) -> np.ndarray:
        new = np.unique(images[~self._looked_at[images]])
        self._looked_at[new] = True
        for other in self._excluded:
            for vectors, block in itertools.product(
                self._views, np.array_split(new, 1 + len(new) // BLOCK_ROWS)
            ):
                # By exact search: a leak that slipped through would spoil an evaluation.
                near = exact_search(
                    Subset(vectors, block), other.vectors, 1, above=self._above, device=self._matcher.device
                )
                self.found[block] |= (near.rows != NO_ROW).any(axis=1)
            if self._side.sketches is not None and other.sketches is not None:
                self.found[self._matcher.between(self._side, new[~self.found[new]], other).first] = True
        return self.found[images]


class Gate:
    """Refuses copies of what has been chosen or is `included` anyway, and every crop of an excluded image."""

    def __init__(
        self, candidates: Candidates, exclusion: Exclusion, included: Rows, device: str | None
    ) -> None:
        self._candidates, self._exclusion, self._device = candidates, exclusion, device
        self._included = included
        self.duplicates = 0

    def admit(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        admitted = np.flatnonzero(~self._exclusion.is_excluded(rows % len(self._candidates.dataset)))

        newcomers, is_copy = Subset(self._candidates, rows[admitted]), np.zeros(len(admitted), bool)
        suspects = np.arange(len(admitted))
        while (
            len(suspects) > 1
        ):  # a row has only a few partners, so a large group of copies takes several rounds
            pairs = pairs_within(Subset(newcomers, suspects), SAME_IMAGE, 8, self._device)
            is_copy[suspects[pairs.second]] = True
            suspects = suspects[np.setdiff1d(pairs.first, pairs.second)]
        for present in (Subset(self._candidates, chosen), self._included):
            is_copy[pairs_between(newcomers, present, SAME_IMAGE, 1, self._device).first] = True
        self.duplicates += int(is_copy.sum())
        return admitted[~is_copy]
