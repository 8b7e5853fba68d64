"""Pairs of copies: those that lie close, by vector or by layout, and whose pixels then agree.

Shrinking a small, plain image moves its vector far, which is why layouts propose pairs too.
"""

from dataclasses import dataclass

import numpy as np

from embedstore.arrays import Rows
from embedstore.progress import OnProgress
from retrieval.duplicates.pairs import Pairs, Subset, joined, pairs_between, pairs_within
from retrieval.duplicates.sketches import Sketches, same_pixels

# Cosines above which a pair is a copy, and above which its pixels are worth a look.
BY_VECTORS, WORTH_A_LOOK, LIKE_LAYOUT = 0.95, 0.6, 0.9
PARTNERS = 8


@dataclass(frozen=True)
class Side:
    """A dataset's vectors, and its sketches if pixels are to decide."""

    vectors: Rows
    sketches: Sketches | None


@dataclass(frozen=True)
class Matcher:
    threshold: float
    device: str | None
    on_progress: OnProgress

    def within(self, side: Side, rows: np.ndarray) -> Pairs:
        def close(values: Rows, above: float) -> Pairs:
            pairs = pairs_within(Subset(values, rows), above, PARTNERS, self.device, self.on_progress)
            return Pairs(rows[pairs.first], rows[pairs.second], pairs.scores)

        pairs = close(side.vectors, self.threshold)
        if side.sketches is None:
            return pairs
        side.sketches.read(rows)
        pairs = joined([pairs, close(side.sketches, LIKE_LAYOUT)])
        return pairs.where(same_pixels(side.sketches, side.sketches, pairs, self.on_progress))

    def between(self, side: Side, rows: np.ndarray, other: Side, among: np.ndarray | None = None) -> Pairs:
        """For each of these rows that has a copy in `other`, or `among` its rows, the nearest one."""
        theirs = np.arange(len(other.vectors)) if among is None else among

        def close(values: Rows, others: Rows, above: float) -> Pairs:
            pairs = pairs_between(
                Subset(values, rows), Subset(others, theirs), above, PARTNERS, self.device, self.on_progress
            )
            return Pairs(rows[pairs.first], theirs[pairs.second], pairs.scores)

        if side.sketches is None or other.sketches is None:
            pairs = close(side.vectors, other.vectors, self.threshold)
        else:
            side.sketches.read(rows)
            other.sketches.read(theirs)
            by_layout = close(side.sketches, other.sketches, LIKE_LAYOUT)
            pairs = joined([close(side.vectors, other.vectors, self.threshold), by_layout])
            pairs = pairs.where(same_pixels(side.sketches, other.sketches, pairs, self.on_progress))
        return pairs.where(np.unique(pairs.first, return_index=True)[1])
