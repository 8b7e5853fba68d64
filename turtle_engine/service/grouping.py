"""A run's clusters as the user has corrected them. A value never changes, so undoing is going back to one."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np

from embedstore import InputError
from embedstore.arrays import evenly
from embedstore.io.user_tables import GAPS
from embedstore.service.limits import ConflictError, NotFoundError
from turtle_engine.runs.naming import unused_name

EXAMPLES = 20  # of each cluster that goes into a name
LONGEST_NAME = 100


class How(IntEnum):
    """How an image came by its name. From GIVEN on, a person labelled that very image."""

    UNTOUCHED = 0
    MEMBER = 1  # of a cluster that was named, merged or split
    EXAMPLE = 2  # a member that stands for its cluster in a refit
    GIVEN = 3  # in the run's --labels
    MOVED = 4


@dataclass(frozen=True)
class Grouping:
    """Row r is called `names[groups[r]]`, and came by that name as `how[r]` says."""

    names: list[str]
    groups: np.ndarray
    how: np.ndarray
    confidence: np.ndarray

    def sizes(self) -> np.ndarray:
        return np.bincount(self.groups, minlength=len(self.names))

    def overview(self, samples: int) -> list[tuple[int, int, list[int]]]:
        """Each cluster's number, its size and some of its surer rows, the largest first."""
        sizes, order = self.sizes(), np.lexsort((-self.confidence, self.groups))
        members = np.split(order, sizes.cumsum()[:-1])
        return [
            (
                n,
                int(sizes[n]),
                members[n][evenly(max(min(samples, sizes[n]), sizes[n] // 2), samples)].tolist(),
            )
            for n in np.argsort(-sizes, kind="stable").tolist()
            if sizes[n]
        ]

    def rows_of(self, name: str) -> np.ndarray:
        """The most certain first."""
        rows = np.flatnonzero(self.groups == (self.names.index(name) if name in self.names else -1))
        if not len(rows):
            raise NotFoundError(f"There is no cluster '{name}' now; someone may have renamed it, so reload.")
        return rows[np.lexsort((-self.confidence[rows], self.how[rows] < How.GIVEN))]

    def renamed(self, name: str, new_name: str) -> Self:
        if new_name != name and new_name in self._held():
            raise ConflictError(
                f"There is a cluster '{new_name}' already; merge them, or choose another name."
            )
        check_name(new_name, (other for other in self._held() if other != name))
        swapped = [{name: new_name, new_name: name}.get(other, other) for other in self.names]
        return replace(self._confirmed(name), names=swapped)

    def merged(self, name: str, into: str) -> Self:
        if name == into:
            raise InputError("A cluster cannot be merged into itself; choose another.")
        return self._confirmed(name)._confirmed(into)._assigned(self.rows_of(name), into)

    def moved(self, rows: np.ndarray, into: str) -> Self:
        """`into` may be new."""
        moved = (self._confirmed(into) if into in self._held() else self)._assigned(rows, into)
        return moved._marked(rows, How.MOVED)

    def split(self, name: str, leaving: np.ndarray, confidence: np.ndarray) -> Self:
        """`leaving` and `confidence` go with `rows_of(name)`. What the user moved there stays."""
        rows, new_name = self.rows_of(name), unused_name(name[: LONGEST_NAME - 8], self._held())
        free = self.how[rows] < How.GIVEN
        if not (free & leaving).any():
            raise ConflictError(f"'{name}' does not fall into two parts; move the images that do not belong.")
        sureness = self.confidence.copy()
        sureness[rows] = confidence
        parts = (
            replace(self, confidence=sureness)
            ._marked(rows[free], How.UNTOUCHED)
            ._assigned(rows[free & leaving], new_name)
        )
        return replace(parts._confirmed(name)._confirmed(new_name), confidence=self.confidence)

    def _confirmed(self, name: str) -> Self:
        """The user has vouched for this cluster, so its members keep its name and some stand for it."""
        rows = self.rows_of(name)
        if not len(rows := rows[self.how[rows] == How.UNTOUCHED]):
            return self
        surer = rows[: (len(rows) + 1) // 2]
        return self._marked(rows, How.MEMBER)._marked(surer[evenly(len(surer), EXAMPLES)], How.EXAMPLE)

    def _assigned(self, rows: np.ndarray, name: str) -> Self:
        if name not in (held := self._held()):
            check_name(name, held)
        names = self.names if name in self.names else [*self.names, name]
        groups = self.groups.copy()
        groups[rows] = names.index(name)
        return replace(self, names=names, groups=groups)

    def _marked(self, rows: np.ndarray, how: How) -> Self:
        marks = self.how.copy()
        marks[rows] = how
        return replace(self, how=marks)

    def _held(self) -> list[str]:
        return list(itertools.compress(self.names, self.sizes()))


def check_name(name: str, others: Iterable[str]) -> None:
    if not (name and name == name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise InputError(f"A name is 1 to {LONGEST_NAME} printable characters, with no space at either end.")
    if name == "NA" or name in GAPS:
        raise InputError(f"In a table of labels, '{name}' would be read as a gap; choose another name.")
    for other in others:
        if other.casefold() == name.casefold():
            raise ConflictError(f"'{name}' differs from '{other}' only in case; spell it alike, or apart.")
