"""A job spread over a Ray cluster. The store is the checkpoint: a retried worker skips what is there."""

from dataclasses import replace
from functools import partial

from embedstore.cluster import SharedStore, connect, unseen
from embedstore.extraction.job import Job, Outcome, Work
from embedstore.extraction.shares import Shard
from embedstore.io import places
from embedstore.progress import OnProgress, Progress, ignore_progress
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder

# More calls than slots even out slow machines, and each pays for loading the models.
MAX_CALLS_PER_SLOT = 8
PARTS_PER_CALL = 8


def run_on_cluster(
    work: Work,
    layout: Layout,
    address: str,
    device: str | None,
    batch_size: int | None,
    on_progress: OnProgress,
) -> Outcome:
    parts = [share.part for share in work.shares]
    folders = [SpaceFolder(layout, space) for space in {space for space, _ in work.targets}]

    def held() -> int:
        return sum(commit.rows for folder in folders for commit in folder.live_commits())

    outcome, held_before, finished = Outcome(dict(work.hopeless)), held(), 0
    with connect(address, device) as cluster:
        count = cluster.slots * max(
            1, min(MAX_CALLS_PER_SLOT, len(parts) // (PARTS_PER_CALL * cluster.slots))
        )
        pieces = [replace(work, shares=Shard(index, count).shares(parts)) for index in range(count)]

        def report() -> None:
            on_progress(Progress("Embedding on Ray", finished, count, {"new vectors": held() - held_before}))

        do = partial(_work, SharedStore.of(layout), device, batch_size)
        for _, result in cluster.map(do, pieces, report):
            if isinstance(result, Exception):
                raise result
            outcome, finished = outcome + result, finished + 1
    return outcome


def _work(store: SharedStore, device: str | None, batch_size: int | None, work: Work) -> Outcome:
    if places.is_gone(work.root):
        raise unseen(work.root)
    return Job(store.open(), work, ignore_progress).run(device, batch_size)
