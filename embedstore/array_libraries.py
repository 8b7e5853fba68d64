"""NumPy or torch behind one face, as importing torch takes longer than a small job does."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from embedstore.arrays import unit_length
from embedstore.devices import resolve_device

if TYPE_CHECKING:
    import torch

# NumPy is through this many in about the time that torch takes to load.
NUMPY_OPERATIONS = 2 * 10**11
OPERATIONS_PER_VALUE_READ = 400  # NumPy widens float16 one value at a time

Array = Any  # of an ArrayLibrary

_operations_so_far = 0


def array_library(device: str | None, operations: int) -> ArrayLibrary:
    """For a job of so many floating-point operations: NumPy, until torch is loaded or worth loading."""
    global _operations_so_far
    _operations_so_far += operations
    is_small = _operations_so_far < NUMPY_OPERATIONS and device in (None, "auto", "cpu")
    return ArrayLibrary() if is_small and "torch" not in sys.modules else Torch(resolve_device(device))


class ArrayLibrary:
    """NumPy. Code that keeps to operators, these methods and what both have in `module` runs in torch too."""

    module: Any = np
    is_cpu = True

    def array(self, values: np.ndarray) -> Array:
        """Not to be written to."""
        return values

    def floats(self, values: np.ndarray) -> Array:
        """float32, and not to be written to."""
        return np.asarray(values, np.float32)

    def unit_rows(self, values: np.ndarray) -> Array:
        return unit_length(values)

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def largest(self, rows: Array, k: int) -> tuple[Array, Array]:
        """The `k` largest values of each row, in no order, and their places."""
        places = np.argpartition(rows, -k, axis=1)[:, -k:]
        return self.gather(rows, places), places

    def gather(self, rows: Array, places: Array) -> Array:
        return np.take_along_axis(rows, places, 1)

    def erf(self, array: Array) -> Array:
        from scipy.special import erf

        return erf(array)


class Torch(ArrayLibrary):
    def __init__(self, device: torch.device) -> None:
        import torch

        self.module, self.device, self.is_cpu = torch, device, device.type == "cpu"

    def array(self, values: np.ndarray) -> Array:
        return self.module.tensor(np.ascontiguousarray(values), device=self.device)

    def floats(self, values: np.ndarray) -> Array:
        narrow = values.astype(np.float32) if values.dtype == np.float64 else values  # MPS has no float64
        return self.array(narrow).float()

    def unit_rows(self, values: np.ndarray) -> Array:
        rows = self.floats(values)
        lengths = self.module.linalg.vector_norm(rows, dim=-1, keepdim=True)
        return rows.mul_(lengths.clamp_min_(1e-20).reciprocal_())

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.cpu().numpy()

    def largest(self, rows: Array, k: int) -> tuple[Array, Array]:
        return rows.topk(k, sorted=False)

    def gather(self, rows: Array, places: Array) -> Array:
        return rows.gather(1, places)

    def erf(self, array: Array) -> Array:
        return array.erf()
