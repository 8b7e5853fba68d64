"""The file of a user's corrections. It names images by hash, so it outlasts a dataset's version."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore import Dataset, EmbedstoreError
from embedstore.io.files import published
from embedstore.store.datasets import keys_of
from embedstore.store.keys import HASH_TYPE, first_equal
from embedstore.store.layout import refuse_newer

FORMAT_VERSION = 1
SCHEMA = pa.schema(
    {"hash": HASH_TYPE, "view": pa.uint64(), "name": pa.string(), "how": pa.int8(), "run": pa.string()},
    metadata={"format_version": str(FORMAT_VERSION)},
)


class How(IntEnum):
    """How an image came by its name."""

    UNTOUCHED = 0
    MEMBER = 1  # of a cluster that was named, merged or split; this holds only for that very run
    EXAMPLE = 2  # a member that stands for its cluster in later fits
    MOVED = 3  # the user's word on this image


@dataclass(frozen=True)
class Corrections:
    """`run` is the id of the run on which each was made."""

    table: pa.Table

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls(SCHEMA.empty_table())
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                table = file.read()
            version = int(table.schema.metadata[b"format_version"])
        except (OSError, pa.ArrowException, KeyError, TypeError) as error:
            raise EmbedstoreError(
                f"{path} is damaged; restore it, or delete it to lose those corrections."
            ) from error
        refuse_newer(f"The file {path}", version, FORMAT_VERSION)
        return cls(table)

    def write(self, path: Path) -> None:
        with published(path, replace=True) as draft:
            pq.write_table(self.table, draft, use_dictionary=["name", "run"], write_page_checksum=True)

    def places(self, dataset: Dataset) -> np.ndarray:
        """For each of the dataset's rows, its row here, or -1."""
        return first_equal(dataset.vector_keys(), keys_of(self.table))

    def known_labels(self, dataset: Dataset) -> dict[str, str]:
        """By key, for a new fit."""
        known = Corrections(self.table.filter(self.table["how"].to_numpy() >= How.EXAMPLE))
        places, names = known.places(dataset), known.table["name"].to_pylist()
        rows = np.flatnonzero(places >= 0)
        return {
            key: names[place]
            for key, place in zip(dataset.column("key").take(rows).to_pylist(), places[rows], strict=True)
        }
