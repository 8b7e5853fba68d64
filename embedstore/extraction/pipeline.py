"""Files to vectors: each image is decoded once for all models, while earlier ones are in the forward pass."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.folder import read_file
from embedstore.images.preprocessing import preprocess, replay
from embedstore.parallel import map_ahead, usable_cores
from embedstore.spaces import Space
from embedstore.views import View

MAX_DECODERS = 32
DECODED_AHEAD = 256


class Target(NamedTuple):
    space: Space
    view: View


@dataclass(frozen=True)
class Task:
    """An image, and the vectors that are wanted of it."""

    path: Path
    hash: bytes
    targets: list[Target]


@dataclass(frozen=True)
class Batch:
    """Each row carries its task, so nothing depends on position or on the order in which work ends."""

    target: Target
    tasks: list[Task]


Decoded = tuple[Task, list[np.ndarray]]


def extract(
    tasks: Iterable[Task],
    on_failure: Callable[[Task, str], None],
    *,
    device: str | None,
    batch_size: int | None,
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yields batches with their vectors. Unless some image decodes, no model is loaded."""
    with ThreadPoolExecutor(min(usable_cores(), MAX_DECODERS), "decode") as decoders:
        decoded = _successes(map_ahead(decoders, _decode, tasks, DECODED_AHEAD), on_failure)
        first = next(decoded, None)
        if first is None:
            return
        from embedstore.extraction.lanes import Lanes

        with Lanes(device, batch_size) as lanes:
            yield from lanes.encode(_batches(itertools.chain([first], decoded), lanes.batch_size))


def _decode(task: Task) -> tuple[Task, list[np.ndarray] | str]:
    try:
        image = decode_image(read_file(task.path, task.hash))
    except UnreadableImageError as error:
        return task, str(error)
    wanted = [(space.network.preprocessing, view) for space, view in task.targets]
    pixels = {(recipe, view): preprocess(replay(image, view), recipe) for recipe, view in set(wanted)}
    return task, [pixels[key] for key in wanted]


def _successes(
    results: Iterable[tuple[Task, list[np.ndarray] | str]], on_failure: Callable[[Task, str], None]
) -> Iterator[Decoded]:
    for task, result in results:
        if isinstance(result, str):
            on_failure(task, result)
        else:
            yield task, result


def _batches(decoded: Iterable[Decoded], size: int) -> Iterator[tuple[Space, list[np.ndarray], Batch]]:
    waiting: dict[Target, list[tuple[Task, np.ndarray]]] = defaultdict(list)

    def take(target: Target) -> tuple[Space, list[np.ndarray], Batch]:
        rows = waiting.pop(target)
        return target.space, [pixels for _, pixels in rows], Batch(target, [task for task, _ in rows])

    for task, images in decoded:
        for target, pixels in zip(task.targets, images, strict=True):
            waiting[target].append((task, pixels))
            if len(waiting[target]) == size:
                yield take(target)
    yield from map(take, list(waiting))
