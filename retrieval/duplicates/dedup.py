"""Finding the copies within a dataset, or those that it shares with another."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore import Dataset, InputError, Store
from embedstore.arrays import Rows, unit_length
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.io.tables import write_csv
from embedstore.sources.rows import Failure
from embedstore.store.keys import first_equal
from embedstore.store.naming import source_is_gone
from embedstore.store.selections import check_selection_name, publish_selection
from embedstore.store.store import Data, Model
from retrieval.duplicates.groups import keepers
from retrieval.duplicates.matching import BY_VECTORS, WORTH_A_LOOK, Matcher, Side
from retrieval.duplicates.pairs import Pairs
from retrieval.duplicates.report import duplicates_sheet
from retrieval.duplicates.sketches import Sketches

OUTPUT_KIND = "duplicates"


@dataclass(frozen=True)
class Duplicates:
    """Each of `groups` is a list of keys, the one to keep first. For leaks, that is the other set's.

    `table` has a row for each copy: its `group`, its `key`, the key that it is a `copy_of`, their `score`,
    and whether their bytes are `identical`. `kept` is the dataset of the other rows, if one was asked for.
    """

    groups: list[list[str]]
    table: pa.Table
    images: int
    method: str
    skipped: list[Failure]
    kept: Dataset | None = None


def dedup(
    data: Data,
    against: Data | None = None,
    *,
    model: Model | None = None,
    threshold: float | None = None,
    vectors_only: bool = False,
    name: str | None = None,
    out: str | Path | None = None,
    store: Store | None = None,
) -> Duplicates:
    """Finds exact and near copies in one space (default: the last). No image is changed or deleted.

    Pairs whose cosine is above `threshold` have their pixels compared, unless there are none or
    `vectors_only` is set. `name` is for a new dataset without the copies, and `out` a folder for a report.
    """
    store = store or Store()
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"--threshold is a cosine between 0 and 1, not {threshold}.")
    if out is not None:
        check_output_folder(user_path(out), OUTPUT_KIND)
    whole = store.load(data, model)
    if name is not None:
        _check_name(name, whole)
    dataset = store.load(whole, whole.spaces[-1])
    other = dataset if against is None else store.load(against, dataset.space())
    if against is not None and other.name == dataset.name:
        raise InputError("DATA and --against are the same dataset; leave out --against.")
    if name in (dataset.name, other.name):
        raise InputError(f"'{name}' is a dataset that is being compared; choose another --name.")
    by_pixels = not vectors_only and dataset.root is not None and other.root is not None
    matcher = Matcher(
        threshold or (WORTH_A_LOOK if by_pixels else BY_VECTORS), store.device, store.on_progress
    )
    datasets = [dataset] if against is None else [dataset, other]
    sides = [Side(d.vectors(), Sketches(d, store.on_progress) if by_pixels else None) for d in datasets]

    # Byte-for-byte copies are looked at once.
    rows, keys = np.arange(len(dataset)), dataset.vector_keys()
    first_copy = _original_files(dataset) if by_pixels else first_equal(keys, keys)
    distinct = rows[first_copy == rows]
    if against is None:
        originals = keepers(matcher, sides[0], distinct)[first_copy]
        rows = rows[originals != rows]
    else:
        originals = first_equal(keys, other.vector_keys())
        near = matcher.between(sides[0], distinct[originals[distinct] < 0], sides[1])
        originals[near.first] = near.second
        originals = originals[first_copy]
        rows = rows[originals >= 0]
    copies = _scored(sides[0].vectors, rows, sides[-1].vectors, originals[rows])
    skipped = [failure for d in datasets for failure in d.failures]
    skipped += [failure for side in sides if side.sketches for failure in side.sketches.skipped]

    table = _describe(dataset, other, copies)
    groups: dict[int, list[str]] = {}
    for group, key, original in zip(
        *table.select(["group", "key", "copy_of"]).to_pydict().values(), strict=True
    ):
        groups.setdefault(group, [original]).append(key)
    method = (
        f"{dataset.space().name}, cosine above {matcher.threshold}"
        + " or a like layout, then pixels" * by_pixels
    )
    if out is not None:
        sheet = duplicates_sheet(dataset, None if against is None else other, copies, table, method)
        with output_folder(user_path(out), OUTPUT_KIND) as folder:
            write_csv(table, folder / "duplicates.csv")
            (folder / "report.html").write_text(sheet.html(), encoding="utf-8")
    kept = None if name is None else _without(dataset, rows, name, store)
    return Duplicates(list(groups.values()), table, len(dataset), method, skipped, kept)


def _check_name(name: str, dataset: Dataset) -> None:
    """As with `embed --name`, a name passes to other images only once the first are gone."""
    earlier = check_selection_name(dataset.layout, name, dataset.is_transfer_set)
    parent = None if earlier is None else earlier.parent()
    if parent is None or parent.name == (dataset.selected_from or dataset.name):
        return
    if parent.source is None or not source_is_gone(parent):
        raise InputError(
            f"The dataset '{name}' holds the images of {parent.source or parent.name}; choose another --name."
        )


def _original_files(dataset: Dataset) -> np.ndarray:
    """For each row, which of the identical files to keep: a labelled one, and 'a.jpg' before 'a copy.jpg'."""
    file_names = pc.replace_substring_regex(dataset.column("key"), "(?s)^.*/", "")
    ranking = np.lexsort(
        (pc.utf8_length(file_names).to_numpy(), dataset.column("label").is_null().to_numpy())
    )
    keys = dataset.vector_keys()
    return ranking[first_equal(keys, keys[ranking])]


def _without(dataset: Dataset, rows: np.ndarray, name: str, store: Store) -> Dataset:
    if len(rows) == len(dataset):
        raise InputError(f"Every image of '{dataset.name}' is a copy, so none is left for '{name}'.")
    spaces = list(dict.fromkeys([*store.dataset(dataset.name, dataset.version).spaces, *dataset.spaces]))
    others = np.setdiff1d(np.arange(len(dataset)), rows)
    return publish_selection(dataset, name, dataset.table.take(others), spaces)


def _scored(vectors: Rows, rows: np.ndarray, theirs: Rows, originals: np.ndarray) -> Pairs:
    """In order of their originals, those with the most copies first."""
    order = np.lexsort((rows, originals, -np.bincount(originals)[originals]))
    rows, originals = rows[order], originals[order]
    blocks = [slice(start, start + 4096) for start in range(0, len(rows), 4096)]
    scores = [np.vecdot(unit_length(vectors[rows[b]]), unit_length(theirs[originals[b]])) for b in blocks]
    return Pairs(rows, originals, np.concatenate([np.empty(0, np.float32), *scores]).clip(max=1))


def _describe(dataset: Dataset, other: Dataset, copies: Pairs) -> pa.Table:
    ours, theirs = dataset.vector_keys()[copies.first], other.vector_keys()[copies.second]
    return pa.table(
        {
            "group": np.cumsum(np.diff(copies.second, prepend=-1) != 0),
            "key": dataset.column("key").take(copies.first),
            "copy_of": other.column("key").take(copies.second),
            "score": copies.scores,
            "identical": (ours.items == theirs.items).all(axis=1) & (ours.views == theirs.views),
        }
    )
