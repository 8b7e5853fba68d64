"""Embedding a few images that belong to no dataset, such as queries, through the same cache."""

import hashlib
from collections.abc import Mapping

import numpy as np

from embedstore.arrays import finite_rows
from embedstore.errors import InputError
from embedstore.extraction.pipeline import extract
from embedstore.extraction.tasks import Target, Task
from embedstore.store.keys import Keys, items_from_digests
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer
from embedstore.views import WHOLE_IMAGE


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
    with Writer(folder) as writer:
        for done in extract(tasks, device=device, batch_size=None):
            for digest, reason in done.failures.items():
                raise InputError(f"Cannot use {names[digest]}: {reason}.")
            if not (finite := finite_rows(done.vectors[target])).all():
                raise InputError(
                    f"Cannot use {names[done.hashes[finite.argmin()]]}: its vector is not finite."
                )
            writer.add(Keys.of(items_from_digests(done.hashes)), done.vectors[target])
    digests = (hashlib.sha256(data).digest() for data in images.values())
    return np.asarray(Snapshot(folder).vectors(Keys.of(items_from_digests(digests))))
