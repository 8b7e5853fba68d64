"""Whether a mirrored image keeps its class. A left arrow does not."""

import numpy as np

from embedstore.arrays import places_in_groups
from embedstore.spaces import Preprocessing
from retrieval.exact import exact_search
from transfer_engine.examples.classes import class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import whole_images
from transfer_engine.examples.reading import unreadable

GLANCE = Preprocessing((16, 16), (16, 16), (0, 0, 0), (1, 1, 1), "squash")
MOST_IMAGES, MOST_OF_A_CLASS, LEAST_OF_A_CLASS = 2000, 40, 5
TURNED_SHARE = 0.6  # of two classes that pixels cannot tell apart, a quarter turn by chance
NEAR = 1.5  # times the gap between an image and its nearest; shoes that all face left mirror into nothing


def class_changed_by_mirroring(labelled: Examples) -> tuple[str, str] | None:
    """A class whose mirror images look like another class, and that one.

    It goes by pixels, as backbones are taught to overlook mirroring.
    """
    assert labelled.truth is not None
    sample = _some_of_each_class(labelled)
    sample = sample[~np.isin(sample.rows, list(unreadable(sample.dataset, sample.rows.tolist())))]
    if len(sample) < 2 * LEAST_OF_A_CLASS:
        return None
    classes, rows = class_numbers(sample), np.arange(len(sample))
    images = whole_images(sample, GLANCE)(rows, np.zeros_like(rows)).astype(np.float32)
    images -= images.mean((1, 2), keepdims=True)
    plain_gaps, plain = _nearest_others(images, images)
    mirrored_gaps, mirrored = _nearest_others(images[:, :, ::-1], images)
    for number in np.unique(classes).tolist():
        own = classes == number
        other = int(np.bincount(classes[mirrored[own]]).argmax())
        turned = int(((classes[plain[own]] == number) & (classes[mirrored[own]] == other)).sum())
        is_near = np.median(mirrored_gaps[own]) <= NEAR * np.median(plain_gaps[own])
        if other != number and is_near and turned >= max(LEAST_OF_A_CLASS, TURNED_SHARE * own.sum()):
            return labelled.truth.names[number], labelled.truth.names[other]
    return None


def _some_of_each_class(labelled: Examples) -> Examples:
    """Without copies, which would be each other's nearest."""
    distinct = labelled[np.unique(labelled.items(), axis=0, return_index=True)[1]]  # in order of their hashes
    classes = class_numbers(distinct)
    each = int(np.clip(MOST_IMAGES // len(np.unique(classes)), LEAST_OF_A_CLASS, MOST_OF_A_CLASS))
    chosen = np.flatnonzero(places_in_groups(classes) < each)
    return distinct[chosen[np.argsort(distinct.rows[chosen])]]  # archives are quickest to read in order


def _nearest_others(queries: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each query, 1 - cosine to the nearest image but its own, and that image."""
    rows = np.arange(len(images))
    scores, nearest = exact_search(
        queries.reshape(len(rows), -1), images.reshape(len(rows), -1), 2, device="cpu"
    )
    column = (nearest[:, 0] == rows).astype(int)
    return 1 - scores[rows, column], nearest[rows, column]
