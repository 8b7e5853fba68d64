"""One run under review: its corrections applied to it, changed, and saved."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore import Dataset, Store
from embedstore.service.limits import BusyError, ConflictError, NotFoundError
from turtle_engine.encoder import TaskEncoder
from turtle_engine.estimator import Turtle
from turtle_engine.report.charts import ScatterMap, scatter_map
from turtle_engine.runs.label_tables import label_table
from turtle_engine.runs.run import Run
from turtle_engine.service.corrections import Corrections, commonest, corrected
from turtle_engine.service.grouping import Grouping, How

UNDO_STEPS = 20
SMALLEST_SPLIT = 4

_splitting = threading.Lock()  # a split takes every core


class Review:
    """Threads may share one. `given` are the labels that the operator gave the run, by key."""

    def __init__(self, run: Run, file: Path, given: Mapping[str, str], store: Store) -> None:
        self.run, self._file, self._store, self._lock = run, file, store, threading.Lock()
        self.dataset = dataset = run.open_dataset(store)
        self.clusters = run.clusters_of(dataset)
        self._given = _by_row(given, dataset)
        fitted = Grouping(
            run.names, self.clusters, np.zeros(len(dataset), np.int8), run.labels()["confidence"].to_numpy()
        )
        known = {cluster.name for cluster in run.clusters if cluster.name_source == "known"}
        saved, self._others = Corrections.read(file).divided(dataset)
        self.grouping = corrected(saved, self._given, fitted, known)
        self._earlier: deque[tuple[Grouping, Corrections]] = deque(maxlen=UNDO_STEPS)

    @property
    def can_undo(self) -> bool:
        return bool(self._earlier)

    def change(self, edit: Callable[[Grouping], Grouping], renaming: tuple[str, str] | None = None) -> None:
        """It is on disk when this returns. `renaming` goes for images that this run lacks too."""
        with self._lock:
            before = self.grouping, self._others
            self._save(edit(self.grouping), self._others.renamed(*renaming) if renaming else self._others)
            self._earlier.append(before)

    def undo(self) -> None:
        with self._lock:
            if not self._earlier:
                raise ConflictError("There is nothing to undo.")
            self._save(*self._earlier[-1])
            self._earlier.pop()

    def known(self) -> Corrections:
        with self._lock:
            return self._as_saved(self.grouping, self._others).known()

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
        rows = self.grouping.rows_of(name)
        if len(rows) < SMALLEST_SPLIT:
            raise ConflictError(f"'{name}' is too small to split; move its images instead.")
        if not _splitting.acquire(blocking=False):
            raise BusyError("Another cluster is being split; try again.")
        try:
            spaces = [self.dataset.vectors(space)[rows] for space in self.run.spaces]
            halves = Turtle(2, random_state=0, device=self._store.device).fit(spaces)
        finally:
            _splitting.release()

        def edit(grouping: Grouping) -> Grouping:
            if not np.array_equal(grouping.rows_of(name), rows):
                raise ConflictError(f"'{name}' was changed meanwhile; try again.")
            return grouping.split(name, halves.labels_ == 1, halves.confidence_)

        self.change(edit)

    def cluster_names(self) -> list[str]:
        """For each of the run's own clusters, the name that most of its images have now."""
        grouping = self.grouping
        usual = commonest(self.clusters, grouping.groups, self.run.n_clusters).tolist()
        return [grouping.names[cluster if group < 0 else group] for cluster, group in enumerate(usual)]

    def name_sources(self, grouping: Grouping) -> list[str]:
        """Of each of the grouping's names."""
        touched = np.bincount(grouping.groups[grouping.how != How.UNTOUCHED], minlength=len(grouping.names))
        own = self.run.name_sources
        return [
            "known" if count or number >= len(own) else own[number] for number, count in enumerate(touched)
        ]

    def labels(self) -> pa.Table:
        """As a run's labels.parquet. Only where `moved` is true did a person label that very image."""
        grouping = self.grouping
        table = label_table(
            grouping.names,
            self.name_sources(grouping),
            self.dataset.column("key"),
            grouping.groups,
            grouping.confidence,
        )
        return table.append_column("moved", pa.array(grouping.how >= How.GIVEN))

    @cached_property
    def encoder(self) -> TaskEncoder:
        return self.run.encoder()

    @cached_property
    def map(self) -> ScatterMap:
        spaces = [self.dataset.vectors(space) for space in self.run.spaces]
        return scatter_map(spaces, self.clusters, self.run.settings["seed"])

    def _save(self, grouping: Grouping, others: Corrections) -> None:
        self._as_saved(grouping, others).write(self._file)
        self.grouping, self._others = grouping, others

    def _as_saved(self, grouping: Grouping, others: Corrections) -> Corrections:
        names = pa.array(grouping.names).take(grouping.groups)
        return Corrections.of(self.dataset, names, grouping.how, self._given) + others


def _by_row(given: Mapping[str, str], dataset: Dataset) -> pa.Array:
    """Corrections know images by hash, so the label of one goes for its copies too."""
    if not given:
        return pa.nulls(len(dataset), pa.string())
    prints = dataset.vector_keys().fingerprints().tolist()
    labels = {image: given[key] for image, key in zip(prints, dataset.keys, strict=True) if key in given}
    return pa.array(map(labels.get, prints), pa.string())
