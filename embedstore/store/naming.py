"""Which dataset a folder becomes, and whether a word means a folder or a dataset."""

import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import InputError
from embedstore.files import user_path
from embedstore.store.datasets import Dataset, as_name, check_name, dataset_names, find_dataset
from embedstore.store.layout import Layout

DATASET_PREFIX = "dataset:"


def name_for_folder(
    layout: Layout, folder: Path, chosen: str | None, hashes: pa.ChunkedArray | None = None
) -> str:
    """A name passes to another folder only when the first is gone.

    Unless the name was chosen, some of the folder's `hashes` must also show that it is the same one, moved.
    """

    def holder(name: str) -> Dataset | None:
        dataset = find_dataset(layout, name)
        if dataset is None or dataset.source == folder:
            return None
        if dataset.source is None or dataset.source.exists():
            return dataset
        moved = (
            chosen
            or hashes is None
            or pc.any(pc.is_in(hashes, dataset.table["hash"].combine_chunks())).as_py()
        )
        return None if moved else dataset

    if chosen is not None:
        if other := holder(check_name(chosen)):
            held = f"the images of {other.source}" if other.source else "imported vectors"
            raise InputError(f"The dataset '{chosen}' holds {held}; choose another --name.")
        return chosen

    for name in dataset_names(layout):
        if (dataset := find_dataset(layout, name)) and dataset.source == folder:
            return name
    base = as_name(folder.name[:50])
    candidates = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if holder(name) is None)


def dataset_named(layout: Layout, data: str | Path) -> Dataset | None:
    """The dataset that `data` names, or None if it is a path."""
    if isinstance(data, Path):
        return None
    dataset = find_dataset(layout, data.removeprefix(DATASET_PREFIX))
    if data.startswith(DATASET_PREFIX) and dataset is not None:
        return dataset
    path = user_path(data)
    if not data or (dataset is None and not path.exists()):
        raise InputError(
            f"'{data}' is neither a folder nor a dataset in {layout.root}; `embedstore ls` lists those."
        )
    if dataset is not None and path.is_dir() and path.resolve() != dataset.source:
        raise InputError(
            f"'{data}' is both a folder and a different dataset; write ./{data} or {DATASET_PREFIX}{data}."
        )
    return dataset
