"""Keeping what is scored apart from what is trained on."""

import numpy as np

from embedstore import Dataset, Space, Store
from embedstore.arrays import places_in_groups
from embedstore.store.keys import ItemSet
from retrieval.duplicates.matching import WORTH_A_LOOK, Matcher, Side
from retrieval.duplicates.sketches import Sketches
from transfer_engine.examples.examples import Examples


def leaked(examples: Examples, test: Examples, space: Space | None, store: Store) -> np.ndarray:
    """Which are test images: the same file, a crop of one, or a copy as `dedup` would find it.

    Without a `space`, the images' layouts alone choose the pairs whose pixels are compared.
    """

    def side(dataset: Dataset) -> Side:
        sketches = Sketches(dataset, store.on_progress)
        return Side(sketches if space is None else dataset.vectors(space), sketches)

    found = ItemSet(test.items()).contains(examples.items())
    if found.all():
        return found
    matcher = Matcher(WORTH_A_LOOK, store.device, store.on_progress)
    copies = matcher.between(side(examples.dataset), examples.rows[~found], side(test.dataset), test.rows)
    return found | np.isin(examples.rows, copies.first)


def held_out(examples: Examples, share: float, groups: np.ndarray | None = None) -> np.ndarray:
    """Chooses this share of each group by the images' hashes, so that the seed and the order play no part."""
    items = examples.items()
    groups = np.zeros(len(items), int) if groups is None else groups
    order = np.argsort(items[:, 0], kind="stable")
    chosen = order[places_in_groups(groups[order]) < (share * np.bincount(groups)).astype(int)[groups[order]]]
    return ItemSet(items[chosen]).contains(items)  # with their copies and their other crops
