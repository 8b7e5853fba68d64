"""A run folder: what `discover` leaves behind, and the other commands start from."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError
from safetensors.numpy import load_file

from embedstore import Dataset, InputError, Space, Store
from embedstore.io.files import user_path
from embedstore.io.records import changed, read_folder_record
from turtle_engine.runs.label_tables import label_table

if TYPE_CHECKING:
    from turtle_engine.encoder import TaskEncoder

FORMAT_VERSION = 1

RECORD = "run.json"
MODEL = "model.safetensors"
LABELS = "labels.parquet"
LABELS_CSV = "labels.csv"
REPORT = "report.html"
KNOWN = "known.parquet"
SUSPECTS = "suspects.csv"


@dataclass(frozen=True)
class Cluster:
    """A name is `known` from the user's labels, `suggested` by CLIP, or just the cluster's `number`."""

    cluster: int
    name: str
    name_source: Literal["known", "suggested", "number"]
    size: int


@dataclass(frozen=True)
class Run:
    """The content of run.json.

    `settings` holds all that decides the result, `scores` compares it with the folder names if there were
    any, and `notes` are sentences for the user.
    """

    path: Path
    store: str
    dataset: dict[str, Any]
    spaces: list[Space]
    settings: dict[str, Any]
    clusters: list[Cluster]
    structure: dict[str, Any]
    k_search: dict[str, Any] | None
    scores: dict[str, float] | None
    counts: dict[str, int]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, run: "str | Path | Run") -> "Run":
        if isinstance(run, Run):
            return run
        path = user_path(run)
        return read_folder_record(
            path / RECORD, "run", "discover", FORMAT_VERSION, partial(cls._from_json, path)
        )

    @classmethod
    def _from_json(cls, path: Path, record: dict[str, Any]) -> Self:
        del record["n_clusters"]
        record["spaces"] = [Space.from_json(space) for space in record["spaces"]]
        record["clusters"] = [Cluster(**cluster) for cluster in record["clusters"]]
        return cls(path, **record)

    def to_json(self) -> dict[str, Any]:
        record = asdict(self) | {"spaces": [space.to_json() for space in self.spaces]}
        del record["path"]
        return {"format_version": FORMAT_VERSION, "n_clusters": self.n_clusters} | record

    @property
    def n_clusters(self) -> int:
        return len(self.clusters)

    @property
    def names(self) -> list[str]:
        return [cluster.name for cluster in self.clusters]

    @property
    def name_sources(self) -> list[str]:
        return [cluster.name_source for cluster in self.clusters]

    def is_complete(self) -> bool:
        extras = (KNOWN, SUSPECTS) if self.counts["known"] else ()
        return all(
            (self.path / name).is_file() for name in (RECORD, MODEL, LABELS, LABELS_CSV, REPORT, *extras)
        )

    def labels(self) -> pa.Table:
        """Columns `key`, `cluster`, `name`, `confidence` and `name_source`."""
        return self._table(LABELS)

    def encoder(self) -> "TaskEncoder":
        from turtle_engine.encoder import TaskEncoder  # the rest of a run needs no torch

        try:
            return TaskEncoder.from_tensors(load_file(self.path / MODEL))
        except (FileNotFoundError, SafetensorError, KeyError, ValueError) as error:
            raise damaged(self.path / MODEL) from error

    def known_labels(self) -> dict[str, str]:
        """The labels that the user gave, by key."""
        return (
            dict(zip(*self._table(KNOWN).to_pydict().values(), strict=True)) if self.counts["known"] else {}
        )

    def clusters_of(self, dataset: Dataset) -> np.ndarray:
        """The cluster of each of the dataset's rows."""
        labels = self.labels()
        if not labels["key"].equals(dataset.column("key")):
            raise damaged(self.path / LABELS)
        return labels["cluster"].to_numpy()

    def open_dataset(self, store: Store) -> Dataset:
        """The very version that was clustered."""
        name, version = self.dataset["name"], self.dataset["version"]
        try:
            dataset = store.dataset(name, version)
            if dataset.content(self.spaces) == self.dataset["content"]:
                # A selection does not record the spaces that it is embedded in later.
                return replace(dataset, spaces=tuple(self.spaces)) if dataset.selected_from else dataset
        except InputError:
            pass
        raise InputError(
            f"{store.address} lacks the dataset '{name}' as {self.path} saw it; "
            f"give --store the store that the run was made with ({self.store})."
        )

    def label_table(self, keys: pa.ChunkedArray, labels: np.ndarray, confidence: np.ndarray) -> pa.Table:
        return label_table(self.names, self.name_sources, keys, labels, confidence)

    def _table(self, name: str) -> pa.Table:
        try:
            with pq.ParquetFile(self.path.absolute() / name) as file:
                return file.read()
        except (OSError, pa.ArrowException) as error:
            raise damaged(self.path / name) from error


def damaged(path: Path) -> InputError:
    return changed(path, "discover")
