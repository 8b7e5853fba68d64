"""The store's datasets, held open. A request names one, and never a path."""

import io
from dataclasses import replace
from pathlib import Path

from PIL import Image

from embedstore.errors import InputError
from embedstore.service.limits import NotFoundError
from embedstore.sources.fetching import FETCHED_COLUMNS
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset, find_dataset
from embedstore.store.layout import Layout

JPEG_QUALITY = 85


class OpenDatasets:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._open: dict[str, Dataset] = {}

    def latest(self, name: str) -> Dataset:
        """The same object, with the columns that it has read, for as long as the dataset is unchanged."""
        if (found := find_dataset(self._layout, name)) is None:
            self._open.pop(name, None)
            raise NotFoundError(f"There is no dataset '{name}'; GET /v1/datasets lists them.")
        found = replace(found, complete=True)  # it is served as far as it goes: a request embeds no source
        if name not in self._open or _state(self._open[name]) != _state(found):
            self._open[name] = found
        return self._open[name]


def public_name(space: Space) -> str:
    """Of a model in a folder, only the folder's own name."""
    return (Path(space.name).name or Path(space.folder).name) if space.folder else space.name


def public_columns(dataset: Dataset) -> list[str]:
    """All but those that say where the files are."""
    return [name for name in dataset.schema.names if name not in FETCHED_COLUMNS]


def space_named(dataset: Dataset, name: str) -> Space:
    for space in dataset.spaces:
        if public_name(space) == name:
            return space
    held = ", ".join(map(public_name, dataset.spaces))
    raise InputError(f"The dataset '{dataset.name}' has no vectors of '{name}'; it has {held}.")


def row_named(dataset: Dataset, key: str) -> int:
    try:
        return dataset.row_of(key)
    except InputError as error:
        raise NotFoundError(str(error)) from None


def jpeg_of(dataset: Dataset, row: int, side: int) -> bytes:
    """Encoded anew, so that neither a photograph's metadata nor anything else in its file gets out."""
    try:
        image = dataset.image(row, enough=side)
    except InputError as error:
        raise NotFoundError(f"That image cannot be shown: {str(error).rstrip('.')}.") from None
    image.thumbnail((side, side), Image.Resampling.BICUBIC)
    image.info.clear()
    image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


def _state(dataset: Dataset) -> tuple[object, ...]:
    return dataset.version, dataset.files, dataset.root, dataset.spaces, dataset.imports
