"""The pixels that a student is shown."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from embedstore import Dataset, InputError, View
from embedstore.extraction.tasks import OVERSAMPLING
from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.preprocessing import preprocess, replay
from embedstore.parallel import map_ahead
from embedstore.sources.loose import READERS
from embedstore.sources.rows import Failure
from embedstore.spaces import Preprocessing
from embedstore.views import WHOLE_IMAGE
from transfer_engine.examples.examples import Examples


def read_image(dataset: Dataset, row: int, enough: int | None = None) -> Image.Image:
    """The whole file, whose bytes must be those that the teacher saw."""
    try:
        return decode_image(dataset.image_bytes(row), enough=enough)
    except UnreadableImageError as error:
        raise InputError(
            f"Cannot use {dataset.column('key')[row]} of '{dataset.name}': {error}; "
            "embed its source again, or relocate it."
        ) from None


def unreadable(dataset: Dataset, rows: Sequence[int]) -> dict[int, Failure]:
    """By row, the images that have gone or changed since the dataset was recorded."""

    def fault(row: int) -> Failure | None:
        try:
            dataset.image_bytes(row)
        except UnreadableImageError as error:
            return Failure(dataset.keys[row], str(error))
        return None

    with ThreadPoolExecutor(READERS, "check") as pool:
        faults = map_ahead(pool, fault, rows, READERS)
        return {row: failure for row, failure in zip(rows, faults, strict=True) if failure is not None}


def read_views(dataset: Dataset, row: int, views: Sequence[View], recipe: Preprocessing) -> np.ndarray:
    """(views, height, width, 3), from one decoding."""
    views = [view.inside(dataset.view(row)) for view in views]
    image = read_image(dataset, row, enough_for(recipe, min(view.shorter_side for view in views)))
    return np.stack([preprocess(replay(image, view), recipe) for view in views])


def read_whole(examples: Examples, recipe: Preprocessing) -> np.ndarray:
    """(images, height, width, 3), for as few as fit in memory."""
    return np.concatenate(
        [read_views(examples.dataset, row, [WHOLE_IMAGE], recipe) for row in examples.rows.tolist()]
    )


def enough_for(recipe: Preprocessing, share: float = 1.0) -> int:
    """How large a JPEG must be decoded, for a crop of this share of its sides."""
    return math.ceil(OVERSAMPLING * max(recipe.size) / share)
