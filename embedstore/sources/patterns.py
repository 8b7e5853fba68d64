"""Brace patterns, such as shards/{00000..00099}.tar."""

import itertools
import math
import re
from collections.abc import Sequence

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.io.remote import is_url

MAX_PATTERN_FILES = 1_000_000

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*,[^{}]*)\}")


def split_pattern(address: str) -> tuple[str, str] | None:
    """The folder, and the brace pattern within it."""
    root = address
    while _BRACES.search(root) and (is_url(root) or places.is_gone(root)):
        root, name = places.split(root)
        if not name or root.endswith(":/"):
            raise InputError(f"Braces may stand only in the path of {address}, after the bucket or host.")
    return None if root == address else (root, address[len(root) :].lstrip("/\\"))


def expand(pattern: str) -> list[str]:
    """As a shell does, for {000..123} and {train,val}."""
    choices: list[tuple[Sequence[str | int], int]] = []
    for position, piece in enumerate(_BRACES.split(pattern)):
        if position % 2 == 0 or "," in piece:
            choices.append((piece.split(",") if position % 2 else [piece], 0))
        else:
            first, last = sorted(piece.split(".."), key=int)
            choices.append((range(int(first), int(last) + 1), len(first)))
    if math.prod(len(values) for values, _ in choices) > MAX_PATTERN_FILES:
        raise InputError(f"{pattern} names more than the limit of {MAX_PATTERN_FILES:,} files.")
    spelt = ([str(value).zfill(width) for value in values] for values, width in choices)
    return sorted(set(map("".join, itertools.product(*spelt))))
