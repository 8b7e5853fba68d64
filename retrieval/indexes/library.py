"""Loading FAISS, which only indexes need."""

import os
from functools import cache
from typing import Any

import torch

_KERNELS = {"AVX512": "SkylakeX", "AVX2": "Haswell"}


@cache
def load_faiss() -> Any:
    """Its wheels bundle an old OpenBLAS, which takes a recent processor for one four times slower."""
    kernel = (
        None if "OPENBLAS_CORETYPE" in os.environ else _KERNELS.get(torch.backends.cpu.get_cpu_capability())
    )
    os.environ.update({"OPENBLAS_CORETYPE": kernel} if kernel else {})
    try:
        import faiss
    finally:
        if kernel:
            del os.environ["OPENBLAS_CORETYPE"]
    return faiss


def has_gpu(device: str | None) -> bool:
    return device != "cpu" and torch.cuda.is_available() and load_faiss().get_num_gpus() > 0
