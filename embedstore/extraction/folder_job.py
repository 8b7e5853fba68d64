"""Embedding a folder: finding what the store lacks, computing that, and accounting for every file."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore.arrays import finite_rows
from embedstore.errors import InputError
from embedstore.extraction.hashing import FolderHashes
from embedstore.extraction.pipeline import Batch, Target, Task, extract
from embedstore.images.folder import Failure, list_images
from embedstore.progress import OnProgress, Progress
from embedstore.store.datasets import SCHEMA, EmbedCounts
from embedstore.store.keys import Keys, items_from_digests
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer

# Files are hashed a block ahead of decoding, while they are still in the page cache for it.
BLOCK_FILES = 512


class FolderJob:
    """`earlier_failures` spare a forward pass that is known to give a non-finite vector."""

    def __init__(
        self,
        layout: Layout,
        folder: Path,
        targets: Sequence[Target],
        earlier_failures: Sequence[Failure],
        on_progress: OnProgress,
    ) -> None:
        self._folder, self._targets, self._on_progress = folder, targets, on_progress
        self._spaces = {space: SpaceFolder(layout, space) for space, _ in targets}
        self._hasher = FolderHashes(layout, folder)
        self._files, self._unlisted = list_images(folder)
        self._hashes: list[bytes | Failure] = []

        # Copies of one image share their fate, so this is kept by hash.
        space_ids = {space.id for space in self._spaces}
        self._failed = {f.hash: f for f in earlier_failures if f.hash is not None and f.space in space_ids}
        self._tasked: dict[bytes, int] = {}
        self._unfinished: Counter[bytes] = Counter()
        self._done = self._computed = self._cached = self._skipped = 0

    def run(self, device: str | None, batch_size: int | None) -> tuple[pa.Table, list[Failure], EmbedCounts]:
        """The rows of the dataset, the files left out of it, and the counts."""
        with ExitStack() as stack:
            stack.callback(self._hasher.save, self._files)
            writers = {space: stack.enter_context(Writer(folder)) for space, folder in self._spaces.items()}
            for batch, vectors in extract(self._tasks(), self._fail, device=device, batch_size=batch_size):
                self._keep(batch, vectors, writers[batch.target.space])
        return self._account()

    def _tasks(self) -> Iterator[Task]:
        snapshots = {space: Snapshot(folder) for space, folder in self._spaces.items()}
        for start in range(0, len(self._files), BLOCK_FILES):
            files = self._files[start : start + BLOCK_FILES]
            hashes = self._hasher.of(files)
            self._hashes += hashes
            items = items_from_digests(h if isinstance(h, bytes) else bytes(32) for h in hashes)
            held = np.transpose(
                [snapshots[space].holds(Keys.of(items, view.id)) for space, view in self._targets]
            )

            tasks = []
            for file, digest, row in zip(files, hashes, held.tolist(), strict=True):
                if isinstance(digest, Failure) or digest in self._failed:
                    self._skipped += 1
                elif all(row) or digest in self._tasked:
                    self._cached += 1
                else:
                    missing = [
                        target for target, present in zip(self._targets, row, strict=True) if not present
                    ]
                    self._tasked[digest] = self._unfinished[digest] = len(missing)
                    tasks.append(Task(self._folder / file.path, digest, missing))
            self._report()
            yield from tasks

    def _fail(self, task: Task, reason: str) -> None:
        self._failed[task.hash] = Failure("", reason)
        del self._unfinished[task.hash]
        self._skipped += 1
        self._report()

    def _keep(self, batch: Batch, vectors: np.ndarray, writer: Writer) -> None:
        space, view = batch.target
        finite = finite_rows(vectors)
        keys = Keys.of(items_from_digests(task.hash for task in batch.tasks), view.id)
        writer.add(keys[finite], vectors[finite])
        self._computed += int(finite.sum())
        for task, usable in zip(batch.tasks, finite, strict=True):
            if not usable:
                self._failed[task.hash] = Failure(
                    "", f"{space.name} gives it a non-finite vector", space.id, task.hash
                )
            self._unfinished[task.hash] -= 1
            if not self._unfinished[task.hash]:
                del self._unfinished[task.hash]
                self._skipped += task.hash in self._failed
                self._done += task.hash not in self._failed
        self._report()

    def _report(self) -> None:
        counts = {"cached": self._cached, "failed": self._skipped + len(self._unlisted)}
        self._on_progress(
            Progress("Embedding", self._done + self._cached + self._skipped, len(self._files), counts)
        )

    def _account(self) -> tuple[pa.Table, list[Failure], EmbedCounts]:
        rows, failures = [], list(self._unlisted)
        for file, digest in zip(self._files, self._hashes, strict=True):
            if isinstance(digest, Failure):
                failures.append(digest)
            elif digest in self._failed:
                failures.append(self._failed[digest]._replace(key=file.key))
            else:
                rows.append((file.key, digest, os.fsencode(file.path), file.label))
        failures.sort(key=lambda failure: failure.key)
        if not rows and failures:
            key, reason, *_ = failures[0]
            raise InputError(
                f"No image in {self._folder} is usable; of {len(failures):,} files, {key}: {reason}."
            )
        if not rows:
            raise InputError(f"{self._folder} holds no images (JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF, BMP).")

        new = sum(count for digest, count in self._tasked.items() if digest not in self._failed)
        counts = EmbedCounts(len(rows), len(failures), self._computed, len(rows) * len(self._targets) - new)
        return pa.table(list(zip(*rows, strict=True)), schema=SCHEMA), failures, counts
