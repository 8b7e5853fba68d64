"""The store's datasets, held open. A request names one, and never a path."""

import io
from dataclasses import replace

from PIL import Image

from embedstore.errors import InputError
from embedstore.service.limits import NotFoundError
from embedstore.sources.fetching import FETCHED_COLUMNS
from embedstore.store.datasets import Dataset, find_dataset
from embedstore.store.layout import Layout

JPEG_QUALITY = 85
OPEN_DATASETS = 32


class OpenDatasets:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._open: dict[tuple[str, int], Dataset] = {}

    def get(self, name: str, version: int | None = None) -> Dataset:
        """The latest by default. While unchanged it is the same object, with the columns it has read."""
        if (latest := find_dataset(self._layout, name)) is None:
            raise NotFoundError(f"There is no dataset '{name}'; GET /v1/datasets lists them.")
        found = latest if version in (None, latest.version) else find_dataset(self._layout, name, version)
        if found is None:
            raise NotFoundError(f"The dataset '{name}' has no version {version}.")
        # It is served as far as it goes: a request embeds no source.
        found, key = replace(found.moved_with(latest), complete=True), (name, found.version)
        if (known := self._open.get(key)) is not None and _state(known) == _state(found):
            return known
        self._open = dict([*self._open.items()][1 - OPEN_DATASETS :]) | {key: found}
        return found


def public_columns(dataset: Dataset) -> list[str]:
    """All but those that say where the files are."""
    return [name for name in dataset.schema.names if name not in FETCHED_COLUMNS]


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
