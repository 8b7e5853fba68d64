"""Bytes to vectors: images are decoded while earlier ones are in the forward pass."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from embedstore.extraction.tasks import Done, Prepared, Task, prepare
from embedstore.parallel import map_ahead, usable_cores

MAX_DECODERS = 32
AHEAD_PER_DECODER = 8


def extract(
    tasks: Iterable[Task], *, device: str | None, batch_size: int | None
) -> Generator[Done, None, None]:
    """Unless some image decodes, no model is loaded."""
    lanes = None

    def prepare_unless_the_device_will(task: Task) -> Prepared:
        if lanes is not None and lanes.decodes(task):
            return Prepared(task.hash, task.targets, data=task.data)
        return prepare(task)

    count = min(usable_cores(), MAX_DECODERS)
    with ThreadPoolExecutor(count, "decode") as decoders:
        prepared = map_ahead(decoders, prepare_unless_the_device_will, tasks, AHEAD_PER_DECODER * count)
        for first in prepared:
            if first.failure is None:
                break
            yield Done(failures={first.hash: first.failure})
        else:
            return
        from embedstore.extraction.lanes import Lanes

        with Lanes(device, batch_size) as lanes:
            yield from lanes.encode(_batches(itertools.chain([first], prepared), lanes.batch_size))


def _batches(images: Iterable[Prepared], size: int) -> Iterator[list[Prepared]]:
    """Each holds images of one kind: the same targets, and all with pixels, with bytes or with a failure."""
    waiting: dict[object, list[Prepared]] = defaultdict(list)
    for image in images:
        kind = image.targets, image.pixels is None, image.failure is None
        waiting[kind].append(image)
        if len(waiting[kind]) == size or image.failure:
            yield waiting.pop(kind)
    yield from waiting.values()
