"""One worker's job: finding which of its images lack vectors, computing those, and committing them."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.arrays import finite_rows
from embedstore.extraction.pipeline import extract
from embedstore.extraction.scans import Scans, is_current
from embedstore.extraction.shares import Share
from embedstore.extraction.tally import Tally
from embedstore.extraction.tasks import Done, Target, Task
from embedstore.images.decoding import UnreadableImageError
from embedstore.parallel import map_ahead
from embedstore.progress import OnProgress
from embedstore.sources.fetching import FETCHED_COLUMNS, Fetcher
from embedstore.sources.loose import READERS
from embedstore.sources.parts import Image, Scan
from embedstore.sources.rows import Failure
from embedstore.store.keys import Keys, items_from_arrow, items_from_digests
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer

# Images are looked up in blocks, of no more than this many, or this many bytes.
BLOCK_IMAGES, BLOCK_BYTES = 1024, 64 * 2**20
# After this many new images, the store is asked about them rather than a set in memory.
REMEMBERED_IMAGES = 100_000


@dataclass(frozen=True)
class Work:
    """`hopeless` are the images that one of these spaces is known to give a non-finite vector."""

    source: str
    root: str
    shares: Sequence[Share]
    targets: Sequence[Target]
    hopeless: dict[bytes, Failure]


@dataclass
class Outcome:
    """`failed` goes by hash, as copies of an image share their fate. `wasted` vectors belong to those."""

    failed: dict[bytes, Failure] = field(default_factory=dict)
    computed: int = 0
    wasted: int = 0

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(self.failed | other.failed, self.computed + other.computed, self.wasted + other.wasted)


class Job:
    def __init__(self, layout: Layout, work: Work, on_progress: OnProgress) -> None:
        self._work, self._scans, self._fetcher = work, Scans(layout, work.source), Fetcher(work.root)
        self._folders = {space: SpaceFolder(layout, space) for space, _ in work.targets}
        self._snapshots = {space: Snapshot(folder) for space, folder in self._folders.items()}
        self._writers = {space: Writer(folder) for space, folder in self._folders.items()}
        self._outcome = Outcome(dict(work.hopeless))
        self._tally = Tally(work.shares, on_progress)
        self._under_way: set[bytes] = set()
        self._recent: set[bytes] = set()  # finished since the snapshots were taken

    def run(self, device: str | None, batch_size: int | None) -> Outcome:
        with ExitStack() as stack:
            for writer in self._writers.values():
                stack.enter_context(writer)
            tasks = stack.enter_context(closing(self._tasks()))
            for done in stack.enter_context(closing(extract(tasks, device=device, batch_size=batch_size))):
                self._keep(done)
        return self._outcome

    def _tasks(self) -> Generator[Task, None, None]:
        for share in self._work.shares:
            stamps, table = share.part.stamps(), self._scans.read(share.part)
            if table is None or not is_current(table, stamps):
                earlier, scan = table, Scan(share.part, stamps, table)
                for block in _blocks(scan):
                    yield from self._tasks_for_read(share, block)
                table = scan.table()
                self._scans.save(share.part, table, stamps if scan.is_final else None, earlier)
            yield from self._tasks_for_unread(share, table)

    def _tasks_for_read(self, share: Share, images: list[Image]) -> Iterator[Task]:
        items = items_from_digests(image.hash or b"" for image in images)
        owned = share.owns(items)
        wanted = list(self._wanted(items, owned))
        self._tally.read(
            share, int(owned.sum()), sum(len(image.data or b"") for image in images), len(wanted)
        )
        for row, targets in wanted:
            yield Task(items[row].tobytes(), images[row].data or b"", targets)

    def _tasks_for_unread(self, share: Share, table: pa.Table) -> Iterator[Task]:
        """For the images whose hashes were known without reading them."""
        items = items_from_arrow(table["hash"])
        owned, readable = share.owns(items), table["hash"].is_valid().to_numpy()
        self._tally.scanned(share, int(owned.sum()), int((owned & ~readable).sum()))
        with ThreadPoolExecutor(READERS, "fetch") as pool:
            for start in range(0, len(table), 16 * BLOCK_IMAGES):
                block = slice(start, start + 16 * BLOCK_IMAGES)
                wanted = dict(self._wanted(items[block], (owned & readable)[block]))
                self._tally.looked_up(int(owned[: block.stop].sum()), len(wanted))
                rows = (
                    table[block].select(FETCHED_COLUMNS).take(pa.array(list(wanted), pa.int64())).to_pylist()
                )
                fetched = map_ahead(pool, partial(_fetch, self._fetcher), rows, READERS)
                for row, targets, data in zip(rows, wanted.values(), fetched, strict=True):
                    if isinstance(data, str):
                        self._keep(Done(failures={row["hash"]: data}))
                    else:
                        yield Task(row["hash"], data, targets)

    def _wanted(self, items: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[int, tuple[Target, ...]]]:
        """The rows that need work, each with the vectors that it lacks. They count as under way from now."""
        if len(self._recent) >= REMEMBERED_IMAGES:
            for space, writer in self._writers.items():
                writer.flush()
                self._snapshots[space] = Snapshot(self._folders[space])
            self._recent.clear()
        targets = self._work.targets
        lacking = ~np.transpose(
            [self._snapshots[space].holds(Keys.of(items, view.id)) for space, view in targets]
        )
        for row in np.flatnonzero(chosen & lacking.any(axis=1)).tolist():
            digest = items[row].tobytes()
            if not (digest in self._under_way or digest in self._recent or digest in self._outcome.failed):
                self._under_way.add(digest)
                yield row, tuple(target for target, lacks in zip(targets, lacking[row], strict=True) if lacks)

    def _keep(self, done: Done) -> None:
        failed = {digest: Failure("", reason, None, digest) for digest, reason in done.failures.items()}
        items, kept = items_from_digests(done.hashes), np.zeros(len(done.hashes), int)
        for (space, view), vectors in done.vectors.items():
            finite = finite_rows(vectors)
            self._writers[space].add(Keys.of(items, view.id)[finite], vectors[finite])
            kept += finite
            for digest in (done.hashes[row] for row in np.flatnonzero(~finite)):
                failed[digest] = Failure("", f"{space.name} gives it a non-finite vector", space.id, digest)
        self._outcome.failed |= failed
        self._outcome.computed += int(kept.sum())
        self._outcome.wasted += int(kept[kept < len(done.vectors)].sum())
        self._under_way -= {*done.hashes, *done.failures}
        self._recent.update(done.hashes)
        self._tally.finish(len(done.hashes) + len(done.failures), len(failed))


def _fetch(fetcher: Fetcher, row: dict[str, Any]) -> bytes | str:
    try:
        return fetcher.fetch(row)
    except UnreadableImageError as error:
        return str(error)


def _blocks(images: Iterable[Image]) -> Iterator[list[Image]]:
    block, size = [], 0
    for image in images:
        block.append(image)
        size += len(image.data or b"")
        if len(block) >= BLOCK_IMAGES or size >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
