"""What goes into the pipeline, and what comes out. Rows travel with their hashes, never by position."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.preprocessing import preprocess, replay
from embedstore.spaces import Space
from embedstore.views import View

# A JPEG decoded at no less than this many times a model's size gives the vector that the whole one does.
OVERSAMPLING = 2


class Target(NamedTuple):
    space: Space
    view: View


class Task(NamedTuple):
    """An image, and the vectors that are wanted of it."""

    hash: bytes
    data: bytes
    targets: tuple[Target, ...]


class Prepared(NamedTuple):
    """A task with pixels for each target, or the reason why it has none, or still with its bytes."""

    hash: bytes
    targets: tuple[Target, ...]
    pixels: list[np.ndarray] | None = None
    failure: str | None = None
    data: bytes = b""


@dataclass
class Done:
    """`vectors` has a row for each of `hashes`. `failures` are the images that could not be decoded."""

    hashes: list[bytes] = field(default_factory=list)
    vectors: dict[Target, np.ndarray] = field(default_factory=dict)
    failures: dict[bytes, str] = field(default_factory=dict)


def prepare(task: Task) -> Prepared:
    """Decodes the image once, for all its targets."""
    wanted = [(space.network.preprocessing, view) for space, view in task.targets]
    needed = max(max(recipe.resize) / view.shorter_side for recipe, view in wanted)
    try:
        image = decode_image(task.data, enough=math.ceil(OVERSAMPLING * needed))
    except UnreadableImageError as error:
        return Prepared(task.hash, task.targets, failure=str(error))
    pixels = {(recipe, view): preprocess(replay(image, view), recipe) for recipe, view in set(wanted)}
    return Prepared(task.hash, task.targets, [pixels[key] for key in wanted])
