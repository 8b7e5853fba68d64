"""Keeping what is scored apart from what is trained on."""

import numpy as np

from embedstore import Space, Store
from embedstore.store.keys import ItemSet
from retrieval import dedup
from transfer_engine.examples.examples import Examples


def leaked(examples: Examples, test: Examples, space: Space | None, store: Store) -> np.ndarray:
    """Which are test images: the same file, a crop of one, or what `dedup` in `space` calls a copy."""
    found = ItemSet(test.items()).contains(examples.items())
    if space is None:
        return found
    scored = {test.dataset.keys[row] for row in test.rows.tolist()}
    is_same_dataset = examples.dataset.name == test.dataset.name
    if is_same_dataset or len(test) < len(test.dataset):  # then a copy in its own dataset may be the nearest
        groups = dedup(test.dataset, model=space, store=store).groups
        scored |= {key for group in groups if scored.intersection(group) for key in group}
    copies = scored
    if not is_same_dataset:
        groups = dedup(examples.dataset, test.dataset, model=space, store=store).groups
        copies = {key for original, *others in groups if original in scored for key in others}
    return found | np.array([examples.dataset.keys[row] in copies for row in examples.rows.tolist()], bool)


def held_out(examples: Examples, share: float, groups: np.ndarray | None = None) -> np.ndarray:
    """Chooses this share of each group by the images' hashes, so that the seed and the order play no part."""
    items = examples.items()
    groups = np.zeros(len(items), int) if groups is None else groups
    order = np.lexsort((items[:, 0], groups))
    sizes = np.bincount(groups)
    places = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    chosen = order[places < (share * sizes).astype(int)[groups[order]]]
    return ItemSet(items[chosen]).contains(items)  # with their copies and their other crops
