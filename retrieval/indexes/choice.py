"""Which index suits a number of rows and an amount of memory."""

import math
import os
import re
from dataclasses import dataclass

from embedstore import InputError

FEWEST_ROWS = 20_000  # exact search of fewer takes a few milliseconds, and they are too few to train on
MOST_LISTS = 32_768
TRAINING_ROWS_PER_LIST = 40
ID_BYTES = 8
BLOCK_ROWS = 32  # FastScan rounds each list up to this many
# The number of dimensions that share a 4-bit code.
COARSENESS = (2, 4, 8, 16)

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


@dataclass(frozen=True)
class Choice:
    """`factory` is in FAISS's own notation."""

    factory: str
    lists: int
    code_bytes: int

    def size(self, rows: int, width: int) -> int:
        rotation_and_centroids = 4 * (width + 32) * (width + self.lists + 16)
        return (self.code_bytes + ID_BYTES) * (rows + BLOCK_ROWS * self.lists) + rotation_and_centroids


def choose(rows: int, width: int, memory: int, gpu: bool) -> Choice:
    """The finest codes that fit. A GPU cannot scan 4-bit codes, so it is offered 8-bit ones first."""
    lists = min(MOST_LISTS, 2 ** round(math.log2(2 * math.sqrt(rows))))
    choices = [Choice(f"IVF{lists},SQ8", lists, width)] if gpu else []
    for together in COARSENESS:
        codes = 2 * math.ceil(width / (2 * together))
        choices.append(Choice(f"RR{codes * together},IVF{lists},PQ{codes}x4fsr", lists, codes // 2))
    for choice in choices:
        if choice.size(rows, width) <= memory:
            return choice
    smallest = math.ceil(choices[-1].size(rows, width) / 1e6)
    raise InputError(f"The smallest index of {rows:,} rows takes {smallest:,} MB; raise --memory to that.")


def parse_memory(memory: str | int | None) -> int:
    """Bytes, from such as 500MB or 4G. The default is half of this machine's."""
    if memory is None:
        return (
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
            if hasattr(os, "sysconf")
            else 8 * 10**9
        )
    if not (match := re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?\s*", str(memory).lower())):
        raise InputError(f"Write --memory as a size such as 500MB or 4GB, not '{memory}'.")
    return int(float(match[1]) * _UNITS[match[2]])
