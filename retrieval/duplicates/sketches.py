"""Reading the images of a dataset, to compare their pixels."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embedstore import Dataset, InputError
from embedstore.images.decoding import UnreadableImageError, pixel_count
from embedstore.images.preprocessing import decode_view
from embedstore.parallel import map_ahead, usable_cores
from embedstore.progress import OnProgress, Progress, ignore_progress
from embedstore.sources.rows import Failure
from retrieval.duplicates.pairs import Pairs
from retrieval.duplicates.shrinking import LAYOUT_SIDE, SIDE, layouts, sketch

BLOCK_PAIRS = 8192


class Sketches:
    """A small copy of each row that was `read`, kept in a temporary file. `skipped` have changed or gone.

    As an array, it gives each row's rough layout, as a vector.
    """

    def __init__(self, dataset: Dataset, on_progress: OnProgress) -> None:
        self._on_progress, self._is_read = on_progress, np.zeros(len(dataset), bool)
        self._dataset, self.shape = dataset, (len(dataset), LAYOUT_SIDE**2)
        with tempfile.TemporaryFile() as file:  # a row that is not read stays black, which is like nothing
            self.images = np.memmap(file, np.uint8, "w+", shape=(max(1, len(dataset)), SIDE, SIDE, 3))
        self.pixels, self.bytes = np.zeros((2, len(dataset)), np.int64)
        self.skipped: list[Failure] = []

    def read(self, rows: np.ndarray) -> None:
        rows = rows[~self._is_read[rows]]
        self._is_read[rows] = True
        with ThreadPoolExecutor(workers := 2 * usable_cores(), "sketch") as pool:
            for done, _ in enumerate(map_ahead(pool, self._read, map(int, rows), 4 * workers), 1):
                self._on_progress(Progress("Reading images", done, len(rows)))
        if self.skipped and not self.pixels.any():
            key, reason, *_ = self.skipped[0]
            raise InputError(
                f"The images of '{self._dataset.name}' cannot be compared ({key}: {reason}); "
                "run `embedstore relocate` if they moved, or add --vectors-only."
            )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return layouts(self.images[: len(self)][rows])

    def _read(self, row: int) -> None:
        try:
            data = self._dataset.image_bytes(row)
            self.images[row] = sketch(decode_view(data, self._dataset.view(row), 2 * SIDE))
            self.pixels[row], self.bytes[row] = pixel_count(data), len(data)
        except UnreadableImageError as error:
            self.skipped.append(Failure(self._dataset.column("key")[row].as_py(), str(error)))


def same_pixels(
    first: Sketches, second: Sketches, pairs: Pairs, on_progress: OnProgress = ignore_progress
) -> np.ndarray:
    from retrieval.duplicates.pixels import are_copies  # work by vectors alone needs no torch

    same = np.zeros(len(pairs.first), bool)
    for block in (slice(start, start + BLOCK_PAIRS) for start in range(0, len(same), BLOCK_PAIRS)):
        ours, theirs = pairs.first[block], pairs.second[block]
        smaller = np.minimum(first.pixels[ours], second.pixels[theirs])
        same[block] = are_copies(first.images[ours], second.images[theirs], smaller)
        on_progress(Progress("Comparing pixels", min(block.stop, len(same)), len(same)))
    return same
