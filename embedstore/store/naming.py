"""Which dataset a source becomes, and whether a word means a source or a dataset."""

import itertools
import re
from pathlib import Path

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.remote import is_url
from embedstore.sources.patterns import split_pattern
from embedstore.sources.plan import is_source
from embedstore.store.datasets import Dataset, as_name, check_name, find_dataset, latest_datasets
from embedstore.store.keys import ItemSet
from embedstore.store.layout import Layout
from embedstore.store.publishing import Draft

DATASET_PREFIX = "dataset:"

_FILE_ENDING = re.compile(r"\.(tar|zip|parquet|csv|tsv|txt|jsonl)$", re.IGNORECASE)


def name_for_source(layout: Layout, source: str, chosen: str | None, draft: Draft | None = None) -> str:
    """A name passes to another source only when the first is gone.

    Unless the name was chosen, some of the `draft`'s images must also show that it is the same one, moved.
    """

    def holder(name: str) -> Dataset | None:
        dataset = find_dataset(layout, name)
        if dataset is None or dataset.source == source:
            return None
        if dataset.source is None or not source_is_gone(dataset):
            return dataset
        return None if chosen or draft is None or _overlap(dataset, draft) else dataset

    if chosen is not None:
        if (other := holder(check_name(chosen))) is None:
            return chosen
        if other.source is None:
            held = (
                f"was chosen from '{other.selected_from}'"
                if other.selected_from
                else "holds imported vectors"
            )
            raise InputError(f"The dataset '{chosen}' {held}; choose another --name.")
        raise InputError(
            f"The dataset '{chosen}' holds the images of {other.source}; choose another --name, "
            "or use `embedstore relocate` if this is a copy of them."
        )

    for dataset in latest_datasets(layout):
        if dataset.source == source:
            return dataset.name
    pattern = split_pattern(source)
    base = as_name(_FILE_ENDING.sub("", places.split(pattern[0] if pattern else source)[1])[:50])
    candidates = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if holder(name) is None)


def source_is_gone(dataset: Dataset) -> bool:
    if dataset.source is None or dataset.root is None:
        return True
    return places.is_gone(dataset.root) or not is_source(dataset.source)


def dataset_named(layout: Layout, data: str | Path) -> Dataset | None:
    """The dataset that `data` names, or None if it is the address of a source."""
    if isinstance(data, Path) or is_url(data):
        return None
    dataset = find_dataset(layout, data.removeprefix(DATASET_PREFIX))
    if data.startswith(DATASET_PREFIX) and dataset is not None:
        return dataset
    if not data or (dataset is None and not is_source(places.absolute(data))):
        raise InputError(
            f"'{data}' is neither a path that exists nor a dataset in {layout.address}; "
            "`embedstore ls` lists those."
        )
    if dataset is not None and looks_like_a_source(data) and places.absolute(data) != dataset.source:
        raise InputError(
            f"'{data}' is both a path and a different dataset; write ./{data} or {DATASET_PREFIX}{data}."
        )
    return dataset


def looks_like_a_source(word: str) -> bool:
    path = user_path(word)
    return path.is_dir() or (path.is_file() and _FILE_ENDING.search(word) is not None)


def _overlap(dataset: Dataset, draft: Draft) -> bool:
    held = ItemSet(dataset.vector_keys().items)
    return any(held.contains(block).any() for block in draft.item_blocks())
