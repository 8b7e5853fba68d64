"""Choosing what does the arithmetic: a device, its fastest precision, and NumPy or torch.

Importing torch takes longer than a small job does, so this module waits with it.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from embedstore.arrays import unit_length
from embedstore.errors import InputError

if TYPE_CHECKING:
    import torch

# NumPy is through this many in about the time that torch takes to load.
NUMPY_OPERATIONS = 2 * 10**11
OPERATIONS_PER_VALUE_READ = 400  # NumPy widens float16 one value at a time

Array = Any  # of an ArrayLibrary

_operations_so_far = 0


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or the best one present."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None or name == "auto":
        return torch.device("cpu" if accelerator is None else accelerator.type)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"'{name}' is not a device; use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return device
    present = accelerator is not None and accelerator.type == device.type
    if not present or (device.index or 0) >= torch.accelerator.device_count():
        raise InputError(f"This machine has no device '{name}'; leave it out to use the best one present.")
    return device


def resolve_devices(name: str | None = None) -> list[torch.device]:
    """Every GPU, unless one is named by its number."""
    import torch

    device = resolve_device(name)
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Half precision where the hardware multiplies in it. Emulated, it is slower than float32."""
    import torch

    if device.type != "cpu":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("amx_bf16") or capabilities.get("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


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
        return self.array(values).float()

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
