"""The visual report of `dedup`."""

import numpy as np
import pyarrow as pa

from embedstore import Dataset
from embedstore.reports.thumbnails import thumbnails
from retrieval.duplicates.pairs import Pairs
from retrieval.sheets import MAX_STRIPS, MAX_TILES, Sheet, Strip, Tile

COPIES_SHOWN = MAX_TILES // MAX_STRIPS - 3


def duplicates_sheet(
    dataset: Dataset, against: Dataset | None, copies: Pairs, table: pa.Table, method: str
) -> Sheet:
    """Half of the groups shown are the largest, and half those whose vectors agree least."""
    _, starts, sizes = np.unique(table["group"].to_numpy(), return_index=True, return_counts=True)
    lowest = np.minimum.reduceat(copies.scores, starts) if len(starts) else starts
    ranked = [*range(min(len(starts), MAX_STRIPS // 2)), *np.argsort(lowest)[:MAX_STRIPS].tolist()]
    shown = list(dict.fromkeys(ranked))[:MAX_STRIPS]
    places = [slice(starts[group], starts[group] + min(sizes[group], COPIES_SHOWN)) for group in shown]
    pictures = thumbnails(dataset, (row for place in places for row in copies.first[place].tolist()))
    originals = thumbnails(dataset if against is None else against, copies.second[starts[shown]].tolist())

    strips = []
    for group, place in zip(shown, places, strict=True):
        rows = table[place].to_pylist()
        caption = "keep" if against is None else f"in {against.name}"
        lead = Tile(originals[int(copies.second[place.start])], rows[0]["copy_of"], caption)
        tiles = [
            Tile(pictures[row], about["key"], "same bytes" if about["identical"] else f"{about['score']:.3f}")
            for row, about in zip(copies.first[place].tolist(), rows, strict=True)
        ]
        strips.append(Strip(f"Group {group + 1:,}", lead, tiles, int(sizes[group]) - len(tiles)))
    figures = {
        "images": len(dataset),
        "spare copies" if against is None else "leaked": len(table),
        "of them byte for byte": int(table["identical"].to_numpy().sum()),
        "groups": len(starts),
    }
    return Sheet(
        "dedup",
        f"Duplicates in {dataset.name}"
        if against is None
        else f"What {dataset.name} shares with {against.name}",
        f"{method}. The largest groups come first, then the least certain.",
        strips,
        len(starts) - len(shown),
        {name: f"{count:,}" for name, count in figures.items()},
    )
