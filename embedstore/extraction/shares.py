"""Dividing a source among workers that never talk to each other."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from embedstore.errors import InputError
from embedstore.sources.parts import Part


@dataclass(frozen=True)
class Share:
    """One of `count` slices of a part's images."""

    part: Part
    index: int = 0
    count: int = 1

    def owns(self, items: np.ndarray) -> np.ndarray:
        return items[:, 1] % np.uint64(self.count) == self.index


@dataclass(frozen=True)
class Shard:
    """Worker `index`, from 0, of `count`."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise InputError(
                f"There is no shard {self.index}/{self.count}; of N shards, number them 0 to N-1."
            )

    @classmethod
    def parse(cls, shard: str | tuple[int, int] | None) -> Self:
        if not isinstance(shard, str):
            return cls(*shard or ())
        if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)):
            raise InputError(f"A shard is written I/N, as in 0/8, not '{shard}'.")
        return cls(int(match[1]), int(match[2]))

    def shares(self, parts: Sequence[Part]) -> list[Share]:
        """Whole parts are dealt in rounds. Those left over are sliced, and no worker reads two of them."""
        dealt = len(parts) - len(parts) % self.count
        shares = [Share(part) for part in parts[self.index : dealt : self.count]]
        if left := parts[dealt:]:
            index, place = divmod(self.index, len(left))
            shares.append(Share(left[place], index, len(range(place, self.count, len(left)))))
        return shares
