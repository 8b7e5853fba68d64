"""Deciding whether two rows that lie close together are copies."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from embedstore import Dataset, InputError
from embedstore.images.decoding import UnreadableImageError, pixel_count
from embedstore.parallel import map_ahead, usable_cores
from embedstore.progress import OnProgress, Progress
from embedstore.sources.rows import Failure
from retrieval.duplicates import pixels

SAME_PIXELS = 0.9
BLOCK_PAIRS = 8192


class Quality(NamedTuple):
    pixels: int
    bytes: int


class Sketches:
    """Small copies of the images that are asked for, each read once. `skipped` have changed or gone."""

    def __init__(self, dataset: Dataset, on_progress: OnProgress) -> None:
        self._dataset, self._on_progress = dataset, on_progress
        self._sketches: dict[int, np.ndarray] = {}
        self.quality: dict[int, Quality] = {}
        self.skipped: list[Failure] = []

    def read(self, rows: Iterable[int]) -> None:
        wanted = sorted(set(rows) - self._sketches.keys())
        with ThreadPoolExecutor(workers := 2 * usable_cores(), "sketch") as pool:
            for done, _ in enumerate(map_ahead(pool, self._read, wanted, 4 * workers), 1):
                self._on_progress(Progress("Reading close images", done, len(wanted)))
        if self.skipped and not self.quality:
            key, reason, *_ = self.skipped[0]
            raise InputError(
                f"The images of '{self._dataset.name}' cannot be compared ({key}: {reason}); "
                "run `embedstore relocate` if they moved, or add --vectors-only."
            )

    def __getitem__(self, rows: Iterable[int]) -> np.ndarray:
        return np.array([self._sketches[row] for row in rows])

    def _read(self, row: int) -> None:
        try:
            self._sketches[row] = pixels.sketch(self._dataset.image(row, enough=2 * pixels.SIDE))
            data = self._dataset.image_bytes(row)
            self.quality[row] = Quality(pixel_count(data), len(data))
        except UnreadableImageError as error:
            self._sketches[row] = np.zeros((pixels.SIDE, pixels.SIDE), np.uint8)  # which is like nothing
            self.skipped.append(Failure(self._dataset.column("key")[row].as_py(), str(error)))


def same_pixels(
    first: Sketches,
    first_rows: np.ndarray,
    second: Sketches,
    second_rows: np.ndarray,
    on_progress: OnProgress,
) -> np.ndarray:
    first.read(first_rows.tolist())
    second.read(second_rows.tolist())
    same = np.zeros(len(first_rows), bool)
    for block in (slice(start, start + BLOCK_PAIRS) for start in range(0, len(same), BLOCK_PAIRS)):
        same[block] = (
            pixels.likeness(first[first_rows[block].tolist()], second[second_rows[block].tolist()])
            >= SAME_PIXELS
        )
        on_progress(Progress("Comparing pixels", min(block.stop, len(same)), len(same)))
    return same
