"""Vectors that change no dataset: those of a few loose images, such as queries, and those of crops."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import compress

import numpy as np

from embedstore.arrays import finite_rows
from embedstore.errors import InputError
from embedstore.extraction.pipeline import extract
from embedstore.extraction.tasks import Target, Task
from embedstore.images.decoding import UnreadableImageError
from embedstore.parallel import map_ahead
from embedstore.progress import OnProgress, Progress
from embedstore.sources.loose import READERS
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset
from embedstore.store.keys import Keys, first_equal, items_from_digests
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer
from embedstore.views import WHOLE_IMAGE, View


def embed_images(folder: SpaceFolder, images: Mapping[str, bytes], device: str | None) -> np.ndarray:
    """`images` are the files' bytes, under the names by which an error should call them."""
    names = {hashlib.sha256(data).digest(): name for name, data in images.items()}
    target, held = (
        Target(folder.space, WHOLE_IMAGE),
        Snapshot(folder).holds(Keys.of(items_from_digests(names))),
    )
    tasks = [
        Task(d, images[name], (target,))
        for (d, name), has in zip(names.items(), held, strict=True)
        if not has
    ]
    _compute(folder, tasks, names.__getitem__, device, None)
    digests = (hashlib.sha256(data).digest() for data in images.values())
    return np.asarray(Snapshot(folder).vectors(Keys.of(items_from_digests(digests))))


def record_views(layout: Layout, views: Sequence[View]) -> None:
    for view in set(views) - {WHOLE_IMAGE}:
        layout.write_record(f"views/{view.id:016x}.json", view.to_json())


def lacking_views(
    dataset: Dataset, space: Space, views: Sequence[View], rows: np.ndarray | None
) -> np.ndarray:
    """(all rows, views): what `rows` (default: all) lack. The first of equal rows stands for all."""
    snapshot, whole = Snapshot(SpaceFolder(dataset.layout, space)), dataset.vector_keys()
    rows = np.arange(len(dataset)) if rows is None else rows
    absent = ~np.transpose([snapshot.holds(dataset.vector_keys(view)[rows]) for view in views])
    rows, absent = rows[absent.any(axis=1)], absent[absent.any(axis=1)]
    is_first = first_equal(whole[rows], whole[rows]) == np.arange(len(rows))
    lacking = np.zeros((len(dataset), len(views)), bool)
    lacking[rows[is_first]] = absent[is_first]
    return lacking


def embed_views(
    dataset: Dataset,
    space: Space,
    views: Sequence[View],
    rows: np.ndarray | None,
    device: str | None,
    batch_size: int | None,
    on_progress: OnProgress,
) -> None:
    folder, whole = SpaceFolder(dataset.layout, space), dataset.vector_keys()
    lacking = lacking_views(dataset, space, views, rows)
    rows = np.flatnonzero(lacking.any(axis=1))
    rows = rows[np.argsort(whole.views[rows], kind="stable")]  # only rows of one crop can share a batch
    for row in rows[np.unique(whole.views[rows], return_index=True)[1]].tolist():
        record_views(dataset.layout, [view.inside(dataset.view(row)) for view in views])

    def task(row: int) -> Task:
        try:
            data = dataset.image_bytes(row)
        except UnreadableImageError as error:
            key = dataset.column("key")[row]
            raise InputError(
                f"Cannot crop {key}: {error}; embed {dataset.source} again, or relocate it."
            ) from None
        targets = tuple(
            Target(space, view.inside(dataset.view(row))) for view in compress(views, lacking[row])
        )
        return Task(whole.items[row].tobytes(), data, targets)

    def tasks() -> Iterator[Task]:
        with ThreadPoolExecutor(READERS, "fetch") as pool:
            for done, fetched in enumerate(map_ahead(pool, task, map(int, rows), READERS), 1):
                yield fetched
                on_progress(Progress("Embedding views", done, len(rows)))

    def name_of(digest: bytes) -> str:
        return f"a crop of {dataset.column('key')[dataset.column('hash').index(digest).as_py()]}"

    _compute(folder, tasks(), name_of, device, batch_size)


def _compute(
    folder: SpaceFolder,
    tasks: Iterable[Task],
    name_of: Callable[[bytes], str],
    device: str | None,
    batch_size: int | None,
) -> None:
    with Writer(folder) as writer, closing(extract(tasks, device=device, batch_size=batch_size)) as batches:
        for done in batches:
            for digest, reason in done.failures.items():
                raise InputError(f"Cannot use {name_of(digest)}: {reason}.")
            for target, vectors in done.vectors.items():
                if not (finite := finite_rows(vectors)).all():
                    raise InputError(
                        f"Cannot use {name_of(done.hashes[finite.argmin()])}: its vector is not finite."
                    )
                writer.add(Keys.of(items_from_digests(done.hashes), target.view.id), vectors)
