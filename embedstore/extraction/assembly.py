"""From the scans of a source, and the vectors that exist, to the rows of its dataset."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from embedstore.extraction.scans import Scans, is_outdated
from embedstore.extraction.shares import Shard, Share
from embedstore.extraction.tasks import Target
from embedstore.sources.archives import Zip
from embedstore.sources.folder_labels import overruled_folders, with_folder_labels
from embedstore.sources.loose import LooseFiles
from embedstore.sources.metadata import no_such_images, without
from embedstore.sources.plan import Plan
from embedstore.sources.rows import LABEL_FOLDER, SCAN_COLUMNS, SCHEMA, Failure, common_schema, conform
from embedstore.store.keys import Keys, items_from_arrow
from embedstore.store.layout import Layout
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot


class Assembly:
    """`blocks` yields the rows that have every vector. The other attributes are whole once it has ended.

    `failed` are the failures of this shard, and `failed_elsewhere` those that other shards have recorded.
    """

    def __init__(
        self,
        layout: Layout,
        plan: Plan,
        shard: Shard,
        targets: Sequence[Target],
        failed: dict[bytes, Failure],
        failed_elsewhere: dict[bytes, Failure],
    ) -> None:
        self._layout, self._plan, self._targets = layout, plan, targets
        self._failed, self._failed_elsewhere = failed, failed_elsewhere
        self._shares = {share.part.id: share for share in shard.shares(plan.parts)}
        self.scans = Scans(layout, plan.address)
        schema = common_schema([SCHEMA, *filter(None, map(self.scans.schema, plan.parts))])
        self.schema = pa.schema(field for field in schema if field.name not in SCAN_COLUMNS)
        self.failures = list(plan.failures)
        self._is_first = shard.index == 0
        self.own_images, self.own_failures = 0, len(plan.failures) if self._is_first else 0
        self.own_work_is_done = self.complete = True

    def blocks(self) -> Iterator[pa.Table]:
        snapshots = {space: Snapshot(SpaceFolder(self._layout, space)) for space, _ in self._targets}
        overruled, unmatched = self._overruled_loose_folders(), self._plan.unmatched
        for part in self._plan.parts:
            share, table = self._shares.get(part.id), self.scans.read(part)
            if table is None or (share is None and is_outdated(table, part)):
                self._note_pending(own=share is not None)
                continue
            if unmatched is not None and isinstance(part, Zip):
                unmatched = without(unmatched, part.unpacked(table["key"]))
            table = with_folder_labels(
                table, overruled if isinstance(part, LooseFiles) else overruled_folders(table)
            )
            items = items_from_arrow(table["hash"])
            held = np.all([snapshots[s].holds(Keys.of(items, view.id)) for s, view in self._targets], axis=0)
            self._account(table, held, _owned(share, items))
            yield conform(table if held.all() else table.filter(held), self.schema)
        if unmatched is not None and self.complete:
            self.failures += no_such_images(unmatched)
            self.own_failures += len(unmatched) if self._is_first else 0
        self.failures.sort(key=lambda failure: failure.key)

    def _overruled_loose_folders(self) -> set[str]:
        """A folder's files may be spread over many parts."""
        parts = (p for p in self._plan.parts if isinstance(p, LooseFiles) and len(p.paths) > p.n_images)
        return {
            f for part in parts for f in overruled_folders(self.scans.read(part, ["label", LABEL_FOLDER]))
        }

    def _account(self, table: pa.Table, held: np.ndarray, owned: np.ndarray) -> None:
        self.own_images += int((held & owned).sum())
        left_out = table.select(["key", "hash", "failure"]).filter(~held).to_pydict().values()
        for key, digest, reason, own in zip(*left_out, owned[~held].tolist(), strict=True):
            known = self._failed.get(digest) or (None if own else self._failed_elsewhere.get(digest))
            if failure := Failure(key, reason) if reason else known and known._replace(key=key):
                self.failures.append(failure)
                self.own_failures += own
            else:
                self._note_pending(own)

    def _note_pending(self, own: bool) -> None:
        self.complete = False
        self.own_work_is_done &= not own


def _owned(share: Share | None, items: np.ndarray) -> np.ndarray:
    return np.zeros(len(items), bool) if share is None else share.owns(items)
