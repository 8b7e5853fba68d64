"""Which dataset a folder becomes, and whether a word means a folder or a dataset."""

import itertools
from pathlib import Path

from embedstore.errors import InputError
from embedstore.store.datasets import Dataset, as_name, check_name, dataset_names, find_dataset
from embedstore.store.layout import Layout

DATASET_PREFIX = "dataset:"


def name_for_folder(layout: Layout, folder: Path, chosen: str | None) -> str:
    """A name never passes from one folder to another while the first still exists."""

    def holder(name: str) -> Dataset | None:
        dataset = find_dataset(layout, name)
        free = dataset is None or dataset.source == folder or (dataset.source and not dataset.source.exists())
        return None if free else dataset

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
    path = Path(data).expanduser()
    if not data or (dataset is None and not path.exists()):
        raise InputError(
            f"'{data}' is neither a folder nor a dataset in {layout.root}; `embedstore ls` lists those."
        )
    if dataset is not None and path.is_dir() and path.resolve() != dataset.source:
        raise InputError(
            f"'{data}' is both a folder and a different dataset; write ./{data} or {DATASET_PREFIX}{data}."
        )
    return dataset
