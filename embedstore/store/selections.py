"""Datasets whose rows were chosen from others, such as transfer sets. Their vectors are already there."""

from collections.abc import Sequence

import pyarrow as pa

from embedstore.errors import DamagedStoreError, InputError
from embedstore.spaces import Space
from embedstore.store.datasets import BLOCK_ROWS, TRANSFER_COLUMNS, Dataset, check_name, find_dataset
from embedstore.store.layout import Layout
from embedstore.store.publishing import drafted, publish_draft


def check_selection_name(layout: Layout, name: str, is_transfer_set: bool) -> Dataset | None:
    """The selection that has this name, if any. Another kind of dataset may not be replaced."""
    earlier = find_dataset(layout, check_name(name))
    if earlier is not None and (earlier.selected_from is None or earlier.is_transfer_set != is_transfer_set):
        raise InputError(f"There is a dataset '{name}' already, of another kind; choose another --name.")
    return earlier


def publish_selection(parent: Dataset, name: str, table: pa.Table, spaces: Sequence[Space]) -> Dataset:
    """Paths in `table` are relative to the parent's root, or are addresses."""
    layout, dataset = parent.layout, None
    with drafted(table.schema, map(pa.table, table.to_batches(BLOCK_ROWS))) as draft:
        while dataset is None:
            dataset = publish_draft(
                layout,
                name,
                draft,
                after=check_selection_name(layout, name, set(table.column_names) >= TRANSFER_COLUMNS),
                source=None,
                root=parent.root,
                spaces=spaces,
                selected_from=parent.selected_from or parent.name,
            )
    if any(map(dataset.count_missing, spaces)):
        raise DamagedStoreError(f"Vectors of '{parent.name}' were removed meanwhile; run this again.")
    return dataset
