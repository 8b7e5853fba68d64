"""Feeds: from the numbers of some examples, and of a view for each, to one array of a batch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from embedstore import Progress, Space, View
from embedstore.parallel import map_ahead, usable_cores
from embedstore.progress import OnProgress, ignore_progress
from embedstore.spaces import Preprocessing
from embedstore.store.view_vectors import ViewVectors
from embedstore.views import WHOLE_IMAGE, spread_crops
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_views

Feed = Callable[[np.ndarray, np.ndarray], np.ndarray]

VIEW_AREAS = (0.4, 1.0)
HELD_BYTES = 2**31  # what is smaller is decoded once and kept; the rest is decoded whenever it is shown


def training_views(count: int, mirror: bool = True) -> list[View]:
    """The whole image, then crops, every other one in a `mirror`. A longer list begins with a shorter one."""
    crops = spread_crops(count - 1, VIEW_AREAS)
    return [
        WHOLE_IMAGE,
        *(replace(crop, mirror=mirror and number % 2 == 0) for number, crop in enumerate(crops)),
    ]


def in_turn(feeds: Sequence[Feed], views: int) -> Callable[[np.ndarray, np.ndarray], list[np.ndarray]]:
    """A stage's batches. Each example goes round its views, one an epoch, and all feeds give the same one."""
    return lambda examples, epochs: [feed(examples, (examples + epochs) % views) for feed in feeds]


def feature_feeds(examples: Examples, spaces: Sequence[Space], views: Sequence[View]) -> list[Feed]:
    def feed_of(space: Space) -> Feed:
        vectors = ViewVectors(replace(examples.dataset, spaces=(space,)), views, examples.rows)
        return lambda chosen, shown: vectors[shown * len(examples) + chosen]

    return list(map(feed_of, spaces))


def pixel_feed(
    examples: Examples, views: Sequence[View], recipe: Preprocessing, on_progress: OnProgress
) -> Feed:
    return _decoded(
        lambda row, some: read_views(examples.dataset, row, some, recipe), examples, views, on_progress
    )


def whole_images(
    examples: Examples, recipe: Preprocessing, on_progress: OnProgress = ignore_progress
) -> Feed:
    return pixel_feed(examples, [WHOLE_IMAGE], recipe, on_progress)


def truth_feed(
    examples: Examples, views: Sequence[View], size: tuple[int, int], on_progress: OnProgress
) -> Feed:
    truth = examples.truth
    assert truth is not None
    return _decoded(lambda row, some: truth.of(row, some, size), examples, views, on_progress)


def _decoded(
    read: Callable[[int, Sequence[View]], np.ndarray],
    examples: Examples,
    views: Sequence[View],
    on_progress: OnProgress,
) -> Feed:
    rows = examples.rows.tolist()
    first = read(rows[0], views)
    if first.nbytes * len(rows) > HELD_BYTES:
        return lambda chosen, shown: np.concatenate(
            [read(rows[example], [views[view]]) for example, view in zip(chosen, shown, strict=True)]
        )
    held = np.empty((len(rows), *first.shape), first.dtype)
    with ThreadPoolExecutor(usable_cores(), "read") as pool:
        for number, arrays in enumerate(
            map_ahead(pool, lambda row: read(row, views), rows, 4 * usable_cores())
        ):
            held[number] = arrays
            on_progress(Progress("Reading images", number + 1, len(rows)))
    return lambda chosen, shown: held[chosen, shown]
