"""One run under review: its corrections applied to it, changed, and saved."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore import Store
from embedstore.io.files import sha256_of
from embedstore.service.limits import ConflictError, NotFoundError
from embedstore.store.keys import items_to_arrow
from turtle_engine.encoder import TaskEncoder
from turtle_engine.estimator import Turtle
from turtle_engine.report.charts import ScatterMap, scatter_map
from turtle_engine.runs.label_tables import label_table
from turtle_engine.runs.run import LABELS, Run
from turtle_engine.service.corrections import SCHEMA, Corrections, How
from turtle_engine.service.grouping import Grouping, unused_name

UNDO_STEPS = 20
ENOUGH_VOTES = 5
SMALLEST_SPLIT = 4


class Review:
    """Threads may share one. The runs of one lineage of refits share the corrections' `file`, and `lock`."""

    def __init__(self, run: Run, file: Path, lock: threading.Lock, store: Store, *, is_refit: bool) -> None:
        self.run, self.file, self._lock, self._store = run, file, lock, store
        self.dataset = run.open_dataset(store)
        self.clusters, self._id = run.clusters_of(self.dataset), sha256_of(run.path / LABELS)[:16]
        self._confidence = run.labels()["confidence"].to_numpy()
        self._given = {} if is_refit else run.known_labels()  # a refit's came from the corrections
        self._earlier: deque[tuple[Grouping, Corrections]] = deque(maxlen=UNDO_STEPS)
        self._stamp: object = ()
        self.current()

    def current(self) -> Grouping:
        with self._lock:
            return self._current()

    @property
    def can_undo(self) -> bool:
        return bool(self._earlier)

    def change(self, edit: Callable[[Grouping], Grouping], renaming: tuple[str, str] | None = None) -> None:
        """It is on disk when this returns. `renaming` goes for images that this run has not seen too."""
        with self._lock:
            before, others = self._current(), self._others.table
            after = edit(before)
            if renaming is not None:
                names = pc.if_else(pc.equal(others["name"], renaming[0]), renaming[1], others["name"])
                others = others.set_column(SCHEMA.get_field_index("name"), "name", names)
            earlier = before, self._others
            self._save(after, Corrections(others))
            self._earlier.append(earlier)

    def undo(self) -> None:
        with self._lock:
            self._current()
            if not self._earlier:
                raise ConflictError("There is nothing to undo.")
            self._save(*self._earlier[-1])
            self._earlier.pop()

    def save(self) -> None:
        with self._lock:
            self._save(self._current(), self._others)

    def move(self, keys: Sequence[str], into: str) -> None:
        """Copies of an image go with it."""
        rows = pc.index_in(pa.array(keys), self.dataset.column("key"))
        if rows.null_count:
            raise NotFoundError(f"This run has no image with the key '{keys[rows.to_pylist().index(None)]}'.")
        prints = self.dataset.vector_keys().fingerprints()
        with_copies = np.flatnonzero(np.isin(prints, prints[rows.to_numpy()]))
        self.change(lambda grouping: grouping.moved(with_copies, into))

    def split(self, name: str) -> None:
        """In two, by discovery among its members. The smaller part gets a new name."""
        rows = self.current().rows_of(name)
        if len(rows) < SMALLEST_SPLIT:
            raise ConflictError(f"'{name}' is too small to split; move its images instead.")
        spaces = [self.dataset.vectors(space)[rows] for space in self.run.spaces]
        halves = Turtle(2, random_state=0, device=self._store.device).fit(spaces)

        def edit(grouping: Grouping) -> Grouping:
            if not np.array_equal(grouping.rows_of(name), rows):
                raise ConflictError(f"'{name}' was changed meanwhile; try again.")
            return grouping.split(name, halves.labels_ == 1, halves.confidence_)

        self.change(edit)

    def cluster_names(self) -> list[str]:
        """For each of the run's own clusters, the name that most of its images have now."""
        grouping, names = self.current(), self.run.names
        pairs, counts = np.unique(
            self.clusters.astype(np.int64) * len(grouping.names) + grouping.groups, return_counts=True
        )
        for pair in pairs[np.argsort(counts, kind="stable")].tolist():
            names[pair // len(grouping.names)] = grouping.names[pair % len(grouping.names)]
        return names

    def name_sources(self, grouping: Grouping) -> list[str]:
        """Of each of the grouping's names."""
        touched = np.bincount(grouping.groups[grouping.how != How.UNTOUCHED], minlength=len(grouping.names))
        own = self.run.name_sources
        return [
            "known" if count or number >= len(own) else own[number] for number, count in enumerate(touched)
        ]

    def labels(self) -> pa.Table:
        """As a run's labels.parquet. Only where `moved` is true did a person label that very image."""
        grouping = self.current()
        table = label_table(
            grouping.names,
            self.name_sources(grouping),
            self.dataset.column("key"),
            grouping.groups,
            grouping.confidence,
        )
        return table.append_column("moved", pa.array(grouping.how == How.MOVED))

    @cached_property
    def encoder(self) -> TaskEncoder:
        return self.run.encoder()

    @cached_property
    def map(self) -> ScatterMap:
        spaces = [self.dataset.vectors(space) for space in self.run.spaces]
        return scatter_map(spaces, self.clusters, self.run.settings["seed"])

    def _current(self) -> Grouping:
        if (stamp := self._file_stamp()) != self._stamp:  # another run of the lineage was corrected
            self._grouping, self._others = self._applied(Corrections.read(self.file))
            self._stamp = stamp
            self._earlier.clear()
        return self._grouping

    def _applied(self, corrections: Corrections) -> tuple[Grouping, Corrections]:
        """The grouping, and the corrections of images that are not in this run."""
        table, places = corrections.table, corrections.places(self.dataset)
        rows = np.flatnonzero(places >= 0)
        ours = table.take(places[rows])
        how, is_this_run = ours["how"].to_numpy(), pc.equal(ours["run"], self._id).to_numpy()
        kept = (how >= How.EXAMPLE) | is_this_run
        said = dict(zip(rows[kept].tolist(), ours["name"].filter(kept).to_pylist(), strict=True))
        marks = np.zeros(len(places), np.int8)
        marks[rows[kept]] = how[kept]
        if self._given:
            for row in (
                row
                for row, key in enumerate(self.dataset.keys)
                if key in self._given and marks[row] != How.MOVED
            ):
                said[row], marks[row] = self._given[self.dataset.keys[row]], How.MOVED

        examples = {row: said[row] for row in np.flatnonzero(marks == How.EXAMPLE).tolist()}
        names = self._inherited_names(examples, set(said.values()))
        numbers = {name: number for number, name in reversed(list(enumerate(names)))}
        groups = np.array([numbers[name] for name in names], np.int32)[self.clusters]
        for name in sorted(set(said.values()) - numbers.keys()):
            numbers[name] = len(names)
            names.append(name)
        groups[list(said)] = [numbers[name] for name in said.values()]
        is_other = ~np.isin(np.arange(len(table)), places) & (table["how"].to_numpy() >= How.EXAMPLE)
        return Grouping(names, groups, marks, self._confidence), Corrections(table.filter(is_other))

    def _inherited_names(self, examples: dict[int, str], taken: set[str]) -> list[str]:
        """A cluster takes the name of the examples that lie in it, whichever run they came from."""
        totals, names = Counter(examples.values()), self.run.names
        votes = Counter((int(self.clusters[row]), name) for row, name in examples.items())
        inherited = {
            cluster: name
            for (cluster, name), count in reversed(votes.most_common())
            if count >= min(ENOUGH_VOTES, totals[name] / 2)
        }
        for number, source in enumerate(self.run.name_sources):
            if number in inherited:
                names[number] = inherited[number]
            elif source != "known" and names[number] in taken:  # a guess must not join the user's class
                names[number] = unused_name(names[number], [*taken, *names])
        return names

    def _save(self, grouping: Grouping, others: Corrections) -> None:
        rows = np.flatnonzero(grouping.how != How.UNTOUCHED)
        keys = self.dataset.vector_keys()[rows]
        columns = [
            items_to_arrow(keys.items),
            keys.views,
            pa.array(grouping.names).take(grouping.groups[rows]),
            grouping.how[rows],
            pa.repeat(self._id, len(rows)),
        ]
        Corrections(pa.concat_tables([pa.table(columns, schema=SCHEMA), others.table])).write(self.file)
        self._grouping, self._others, self._stamp = grouping, others, self._file_stamp()

    def _file_stamp(self) -> object:
        status = self.file.stat() if self.file.exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)
