"""Pointing a dataset at a source that has moved, without reading all of it again."""

from dataclasses import replace

from embedstore.arrays import evenly
from embedstore.errors import InputError
from embedstore.images.decoding import UnreadableImageError
from embedstore.io import places
from embedstore.sources.patterns import split_pattern
from embedstore.sources.plan import plan_source
from embedstore.store.datasets import Dataset
from embedstore.store.publishing import publish

CHECKED_IMAGES = 32


def relocate(dataset: Dataset, source: str) -> Dataset | None:
    """Checks a sample of the images at the new place. None if another writer added a version first."""
    if dataset.source is None:
        cure = (
            f"; relocate '{dataset.selected_from}', or if its queries moved, draw it again"
            if dataset.selected_from
            else ""
        )
        raise InputError(f"The dataset '{dataset.name}' has no source of its own{cure}.")
    if pattern := split_pattern(source):
        root = pattern[0]
    else:
        is_list = dataset.source != dataset.root and split_pattern(dataset.source) is None
        root = places.split(source)[0] if is_list else source
        if is_list:
            plan_source(source)  # its images may be where they were, whatever the address
    moved = replace(dataset, source=source, root=root)
    for row in evenly(len(moved), CHECKED_IMAGES).tolist():
        try:
            moved.image_bytes(row)
        except UnreadableImageError as error:
            raise InputError(
                f"{source} is no copy of '{dataset.name}' ({moved.column('key')[row]}: {error}); "
                "check the address, or embed it under another name."
            ) from None
    return publish(moved, dataset)
