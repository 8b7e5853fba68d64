"""Loading FAISS, which only indexes need."""

import os
from functools import cache
from typing import Any

import numpy as np

from embedstore.devices import resolve_device

# By NumPy's names for instruction sets, new and old, the best first.
_KERNELS = {"X86_V4": "SkylakeX", "AVX512_SKX": "SkylakeX", "X86_V3": "Haswell", "AVX2": "Haswell"}


@cache
def load_faiss() -> Any:
    """Its wheels bundle an old OpenBLAS, which takes a recent processor for one four times slower."""
    kernel = None if "OPENBLAS_CORETYPE" in os.environ else _best_kernel()
    os.environ.update({"OPENBLAS_CORETYPE": kernel} if kernel else {})
    try:
        import faiss
    finally:
        if kernel:
            del os.environ["OPENBLAS_CORETYPE"]
    return faiss


def has_gpu(device: str | None) -> bool:
    return device != "cpu" and load_faiss().get_num_gpus() > 0 and resolve_device().type == "cuda"


def _best_kernel() -> str | None:
    extensions: Any = np.show_config("dicts")["SIMD Extensions"]
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return next((kernel for name, kernel in _KERNELS.items() if name in present), None)
