"""Embedding a source from end to end, on this machine or on a cluster, and recording it as a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from embedstore.errors import EmbedstoreError, InputError
from embedstore.extraction.assembly import Assembly
from embedstore.extraction.job import Outcome, Work
from embedstore.extraction.shares import Shard
from embedstore.extraction.tasks import Target
from embedstore.sources.plan import Plan, plan_source
from embedstore.sources.rows import Failure
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset, EmbedCounts, find_dataset
from embedstore.store.keys import Keys
from embedstore.store.layout import Layout
from embedstore.store.naming import name_for_source
from embedstore.store.publishing import Draft, drafted, publish_draft
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot

# Work can be undone under a job's feet: `rm` drops vectors that it found, or another job rescans a part.
ATTEMPTS = 3


@dataclass(frozen=True)
class Embedding:
    layout: Layout
    source: str
    chosen_name: str | None
    targets: Sequence[Target]
    shard: Shard

    @property
    def spaces(self) -> tuple[Space, ...]:
        return tuple(dict.fromkeys(space for space, _ in self.targets))

    def run(self, do: Callable[[Work], Outcome]) -> Dataset:
        name = name_for_source(self.layout, self.source, self.chosen_name)
        plan = plan_source(self.source)
        space_ids = {space.id for space in self.spaces}
        recorded = _by_hash(find_dataset(self.layout, name))
        outcome = Outcome({digest: f for digest, f in recorded.items() if f.space in space_ids})
        for _ in range(ATTEMPTS):
            outcome += do(
                Work(self.source, plan.root, self.shard.shares(plan.parts), self.targets, outcome.failed)
            )
            dataset = self._record(plan, name, outcome)
            # Looking again after publishing closes the race with `rm`, which does the same.
            if dataset is not None and not any(map(dataset.count_missing, self.spaces)):
                return dataset
        raise EmbedstoreError(
            f"Vectors of {self.source} keep vanishing from the store; run `embedstore verify`."
        )

    def _record(self, plan: Plan, name: str, outcome: Outcome) -> Dataset | None:
        """None if some of this shard's work has still to be done."""
        while True:
            # Read first: whoever publishes after this has left its rows where the assembly will find them.
            earlier = find_dataset(self.layout, name)
            rows = Assembly(self.layout, plan, self.shard, self.targets, outcome.failed, _by_hash(earlier))
            with drafted(rows.schema, rows.blocks(), rows.failures) as draft:
                if not rows.own_work_is_done:
                    return None
                if rows.complete and not draft.rows:
                    raise _no_images(self.source, rows.failures)
                name, guess = name_for_source(self.layout, self.source, self.chosen_name, draft), name
                if name != guess:
                    continue
                dataset = publish_draft(
                    self.layout,
                    name,
                    draft,
                    after=earlier,
                    source=self.source,
                    root=plan.root,
                    spaces=self._covering(earlier, draft),
                    complete=rows.complete,
                )
            if dataset is not None:
                rows.scans.keep_only(plan.parts)
                cached = max(0, rows.own_images * len(self.targets) - (outcome.computed - outcome.wasted))
                counts = EmbedCounts(rows.own_images, rows.own_failures, outcome.computed, cached)
                return replace(dataset, spaces=self.spaces, counts=counts)

    def _covering(self, earlier: Dataset | None, draft: Draft) -> list[Space]:
        """The spaces just embedded, and those of the earlier version that hold all the rows too."""

        def covers(space: Space) -> bool:
            snapshot = Snapshot(SpaceFolder(self.layout, space))
            return all(snapshot.holds(Keys.of(items)).all() for items in draft.item_blocks())

        names = {space.name for space in self.spaces}
        others = () if earlier is None else earlier.spaces
        kept = [s for s in others if s in self.spaces or (s.name not in names and covers(s))]
        return list({space.id: space for space in [*kept, *self.spaces]}.values())


def _by_hash(dataset: Dataset | None) -> dict[bytes, Failure]:
    return {} if dataset is None else {f.hash: f for f in dataset.failures if f.hash is not None}


def _no_images(source: str, failures: list[Failure]) -> InputError:
    if not failures:
        return InputError(f"{source} holds no images (JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF, BMP).")
    key, reason, *_ = failures[0]
    return InputError(f"No image in {source} is usable; of {len(failures):,} files, {key}: {reason}.")
