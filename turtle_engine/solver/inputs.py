"""Checking what the user passed, and reading rows from spaces that may not fit in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from embedstore.arrays import Rows
from embedstore.errors import InputError

UNKNOWN = -1
BLOCK_ROWS = 4096


def as_spaces(X: Any) -> list[Rows]:
    """One 2-D array or several, as a list of spaces of equal length. Reads no values of a lazy one."""
    several = isinstance(X, list | tuple) and len(X) > 0 and _dimensions(X[0]) == 2
    spaces = [_as_space(space) for space in (X if several else [X])]
    lengths = [len(space) for space in spaces]
    if len(set(lengths)) > 1:
        raise InputError(
            f"The spaces have unequal numbers of rows ({', '.join(map(str, lengths))}); "
            "pass the same items, in the same order, in each."
        )
    return spaces


def read_rows(spaces: Sequence[Rows], rows: slice | np.ndarray, device: torch.device) -> list[torch.Tensor]:
    """Those rows of each space in float32, checked to be finite."""
    blocks = []
    for number, space in enumerate(spaces):
        values = np.asarray(space[rows])
        # float16 crosses to the device as it is. The copy is needed: memory maps are read-only.
        dtype = np.float16 if values.dtype == np.float16 else np.float32
        block = torch.from_numpy(np.array(values, dtype, order="C")).to(device).float()
        finite = block.abs().amax(1).isfinite()
        if not finite.all():
            row = np.arange(len(space))[rows][int(finite.int().argmin())]
            raise InputError(f"Row {row} of space {number} holds NaN or infinity; drop or recompute it.")
        blocks.append(block)
    return blocks


def read_blocks(spaces: Sequence[Rows], device: torch.device) -> Iterator[list[torch.Tensor]]:
    """All rows in order, a block at a time."""
    for start in range(0, len(spaces[0]), BLOCK_ROWS):
        yield read_rows(spaces, slice(start, min(start + BLOCK_ROWS, len(spaces[0]))), device)


def as_known(known: Any, n_rows: int) -> np.ndarray:
    """One class number for each row, or UNKNOWN."""
    if known is None:
        return np.full(n_rows, UNKNOWN)
    classes = np.asarray(known)
    if classes.shape != (n_rows,) or classes.dtype.kind not in "iu":
        raise InputError(f"known must hold one integer for each of the {n_rows} rows; use -1 where unknown.")
    if classes.min() < UNKNOWN:
        raise InputError(f"known holds {classes.min()}; number the classes from 0, and use -1 where unknown.")
    present = np.unique(classes[classes != UNKNOWN])
    gaps = np.flatnonzero(present != np.arange(len(present)))
    if len(gaps):
        raise InputError(f"known has no row of class {gaps[0]}; number the classes from 0 without gaps.")
    return classes.astype(np.int64)


def _dimensions(space: Any) -> int:
    return len(space.shape) if hasattr(space, "shape") else np.asarray(space, dtype=object).ndim


def _as_space(space: Any) -> Rows:
    if hasattr(space, "toarray"):
        raise InputError("Sparse input is not supported; pass dense arrays, such as X.toarray().")
    if isinstance(space, torch.Tensor):
        space = space.detach().cpu().float().numpy()
    dtype, shape = getattr(space, "dtype", None), getattr(space, "shape", ())
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu" and len(shape) == 2 and 0 not in shape:
        return space
    from sklearn.utils import check_array  # `predict` would otherwise wait a second for it

    try:
        return check_array(space, dtype=np.float32, ensure_all_finite=False)
    except ValueError as error:
        raise InputError(str(error)) from None
