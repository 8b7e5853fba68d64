"""A run's corrections as they are saved. They name images by hash, so they outlast a dataset's version."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore import Dataset, EmbedstoreError
from embedstore.io.files import published
from embedstore.io.records import refuse_newer
from embedstore.store.datasets import keys_of
from embedstore.store.keys import HASH_TYPE, first_equal, items_to_arrow
from turtle_engine.runs.naming import unused_name
from turtle_engine.service.grouping import Grouping, How

FORMAT_VERSION = 1
SCHEMA = pa.schema(
    {"hash": HASH_TYPE, "view": pa.uint64(), "name": pa.string(), "how": pa.int8(), "given": pa.string()},
    metadata={"format_version": str(FORMAT_VERSION)},
)


@dataclass(frozen=True)
class Corrections:
    """A row for each image that the run had, touched or not. `given` is its label in the run's --labels."""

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

    @classmethod
    def of(cls, dataset: Dataset, names: pa.Array, how: np.ndarray, given: pa.Array | None = None) -> Self:
        keys = dataset.vector_keys()
        given = pa.nulls(len(keys), pa.string()) if given is None else given
        table = pa.table([items_to_arrow(keys.items), keys.views, names, how, given], schema=SCHEMA)
        return cls(
            table.take(np.argsort(-how, kind="stable"))
        )  # of copies, the first row is the one that counts

    def write(self, path: Path) -> None:
        with published(path, replace=True) as draft:
            pq.write_table(
                self.table, draft, use_dictionary=["name"], compression="none", write_page_checksum=True
            )

    def __add__(self, other: Self) -> Self:
        return type(self)(pa.concat_tables([self.table, other.table]))

    def renamed(self, name: str, new_name: str) -> Self:
        names = pc.if_else(pc.equal(self.table["name"], name), new_name, self.table["name"])
        return type(self)(self.table.set_column(SCHEMA.get_field_index("name"), "name", names))

    def known(self) -> Self:
        """Those that a refit is told."""
        return type(self)(self.table.filter(self.table["how"].to_numpy() >= How.EXAMPLE))

    def divided(self, dataset: Dataset) -> tuple[pa.Table, Self]:
        """A row for each of the dataset's, null where there is none; and those of other, touched images."""
        ours, theirs = dataset.vector_keys(), keys_of(self.table)
        places = first_equal(ours, theirs)
        is_other = ~np.isin(theirs.fingerprints(), ours.fingerprints()) & (self.table["how"].to_numpy() > 0)
        return self.table.take(pa.array(places, mask=places < 0)), type(self)(self.table.filter(is_other))

    def by_key(self, dataset: Dataset) -> dict[str, str]:
        names = self.divided(dataset)[0]["name"]
        keys = dataset.column("key").filter(names.is_valid())
        return dict(zip(keys.to_pylist(), names.drop_null().to_pylist(), strict=True))

    def after_refit(self, dataset: Dataset, fitted: pa.ChunkedArray) -> Self:
        """What a person said stays. An example stays only where the fit agrees: nobody had looked at it."""
        ours, others = self.divided(dataset)
        how, agrees = (
            ours["how"].fill_null(0).to_numpy(),
            pc.equal(ours["name"], fitted).fill_null(False).to_numpy(),
        )
        how = np.select([how >= How.GIVEN, agrees], [How.MOVED, How.EXAMPLE], How.UNTOUCHED).astype(np.int8)
        return self.of(dataset, pc.if_else(how > 0, ours["name"], fitted), how) + others


def corrected(saved: pa.Table, given: pa.Array, fitted: Grouping, known_names: set[str]) -> Grouping:
    """A run's clusters, with the corrections that were made on it, or on an earlier run in its folder.

    Touched images keep their names. A new one is treated as most of the older ones in its cluster were.
    """
    is_new, how = saved["how"].is_null().to_numpy(), saved["how"].fill_null(0).to_numpy().copy()
    # The run's own labels replace those that an earlier one was given, but not the user's moves.
    differs = pc.not_equal(saved["given"].fill_null(""), given.fill_null("")).to_numpy() & (how != How.MOVED)
    is_given = differs & given.is_valid().to_numpy(zero_copy_only=False)
    how[differs], how[is_given] = How.UNTOUCHED, How.GIVEN
    said = pc.if_else(how > 0, pc.if_else(is_given, _as_renamed(given, saved), saved["name"]), None)
    words = said.drop_null().unique().to_pylist()
    word_of = pc.index_in(said, pa.array(words, pa.string())).fill_null(-1).to_numpy()

    usual = commonest(fitted.groups[~is_new], word_of[~is_new], len(fitted.names))
    inherits = is_new & (word_of < 0) & (usual[fitted.groups] >= 0)
    word_of, how[inherits] = np.where(inherits, usual[fitted.groups], word_of), How.MEMBER

    names, left = list(fitted.names), np.bincount(fitted.groups[word_of < 0], minlength=len(usual))
    lowered = {word.casefold() for word in words}
    for cluster, name in enumerate(fitted.names):
        if not left[cluster] and usual[cluster] >= 0:
            names[cluster] = words[usual[cluster]]  # so that a renamed cluster keeps its number
        elif name.casefold() in lowered and name not in known_names:  # a guess must not join the user's class
            names[cluster] = unused_name(name, [*words, *names])
    names += [word for word in words if word not in names]
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    by_word, by_cluster = (
        np.array([first[name] for name in listed] + [0], np.int32) for listed in (words, names)
    )
    return Grouping(
        names, np.where(word_of < 0, by_cluster[fitted.groups], by_word[word_of]), how, fitted.confidence
    )


def _as_renamed(given: pa.Array, saved: pa.Table) -> pa.Array:
    """A class of the given labels that the user has renamed goes by its new name."""
    earlier = saved.filter(pc.equal(saved["how"], int(How.GIVEN))).to_pydict()
    renamed = dict(zip(earlier["given"], earlier["name"], strict=True))
    return (
        pa.array([renamed.get(label, label) for label in given.to_pylist()], pa.string())
        if renamed
        else given
    )


def commonest(clusters: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` clusters, the value, from -1, that most of its rows have; -1 if it has no rows."""
    width, winners = values.max(initial=0) + 2, np.full(count, -1)
    pairs, votes = np.unique(clusters.astype(np.int64) * width + values + 1, return_counts=True)
    rising = pairs[np.argsort(votes, kind="stable")]
    winners[rising // width] = rising % width - 1
    return winners
