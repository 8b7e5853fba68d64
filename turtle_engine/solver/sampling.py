"""The bounded sample of distinct rows on which the search runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from embedstore.arrays import Rows, places_in_groups
from turtle_engine.solver.inputs import BLOCK_ROWS, UNKNOWN, read_rows

NEAR_COPY = 0.98  # a cosine, after centring; different photographs of one thing seldom reach 0.9
SKETCH_WIDTH, SKETCH_ROWS = 32, 256


@dataclass(frozen=True)
class Sample:
    rows: np.ndarray  # where each sampled row lies in the whole data
    spaces: list[torch.Tensor]
    complete: bool  # whether every distinct row is here


def draw_sample(
    spaces: Sequence[Rows], size: int, known: np.ndarray, rng: np.random.Generator, device: torch.device
) -> Sample:
    """Up to `size` rows at random, rows of known class first.

    Copies are left out, since they would be each other's only neighbours. Reading goes on until the
    sample is full, so a short one holds every distinct row that there is.
    """
    order = _reading_order(known, size // 2, rng)
    seen: set[int] = set()
    numbers, blocks = [], []
    start = 0
    while len(seen) < size and start < len(order):
        chunk = order[start : start + BLOCK_ROWS]
        start += len(chunk)
        ascending = np.argsort(chunk)
        block = read_rows(spaces, chunk[ascending], device)
        fingerprints = _fingerprints(block)
        fresh = []
        for position in np.argsort(ascending):
            if len(seen) < size and fingerprints[position] not in seen:
                seen.add(fingerprints[position])
                fresh.append(position)
        numbers.append(chunk[ascending][fresh])
        blocks.append([rows[fresh] for rows in block])
    joined = [torch.cat(parts) for parts in zip(*blocks, strict=True)]
    return Sample(np.concatenate(numbers), joined, complete=len(seen) < size or size == len(order))


def without_near_copies(
    sample: Sample, features: torch.Tensor, known: np.ndarray, n_clusters: int, rng: np.random.Generator
) -> Sample:
    """Keeps one of each burst of nearly equal rows, which like copies would be each other's only neighbours.

    Rows of known class stay, and so do groups large enough to be classes.
    """
    mixing = torch.from_numpy(rng.standard_normal((features.shape[1], SKETCH_WIDTH), np.float32))
    sketch, copies = F.normalize(features @ mixing.to(features.device)), []
    largest_burst = len(sketch) / max(4 * n_clusters, 20)
    for start in range(0, len(sketch), SKETCH_ROWS):
        block = sketch[start : start + SKETCH_ROWS]
        to_earlier = (block @ sketch[: start + len(block)].T).tril_(start - 1)
        repeats = (to_earlier.amax(1) > NEAR_COPY).nonzero()[:, 0]
        copies.append(start + repeats[(block[repeats] @ sketch.T > NEAR_COPY).sum(1) <= largest_burst])
    kept = np.ones(len(sketch), bool)
    kept[torch.cat(copies).cpu().numpy()] = False
    kept |= known[sample.rows] != UNKNOWN
    if kept.all() or kept.sum() < 10 * max(n_clusters, 10):  # then the groups are all that there is
        return sample
    return Sample(sample.rows[kept], [rows[kept] for rows in sample.spaces], sample.complete)


def _reading_order(known: np.ndarray, most_known: int, rng: np.random.Generator) -> np.ndarray:
    """A shuffle that begins with rows of known class, the classes taking turns."""
    shuffled = rng.permutation(len(known))
    labelled = shuffled[known[shuffled] != UNKNOWN]
    first = labelled[np.lexsort((known[labelled], places_in_groups(known[labelled])))][:most_known]
    return np.concatenate([first, shuffled[~np.isin(shuffled, first)]])


def _fingerprints(block: Sequence[torch.Tensor]) -> list[int]:
    """A 64-bit hash of each row."""
    rows = torch.cat(list(block), dim=1).add_(0.0).cpu().numpy()  # adding zero turns -0 into 0
    return [hash(row.tobytes()) for row in rows]
