"""The images that an adaptation learns from, and those that it is scored on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from embedstore import InputError
from embedstore.io.files import user_path
from embedstore.io.user_tables import check_table_file
from embedstore.store.keys import ItemSet
from embedstore.store.store import Data
from transfer_engine.examples.classes import classified
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.gathering import Gathering

SHOWN_IMAGES = 1000


@dataclass(frozen=True)
class Sources:
    """`tests` are by the distribution that they are of: unlabelled, labelled or unseen."""

    unlabelled: Data
    labelled: Data | None
    labels: str | Path | None
    tests: dict[str, Data]

    def check(self, method: str) -> None:
        if method == "proxymix" and (self.labelled is not None or self.labels is not None):
            raise InputError(
                "ProxyMix uses no labels; leave out --labelled and --labels, or give --method ssfa."
            )
        if method != "proxymix" and self.labelled is None:
            raise InputError(f"--method {method} learns from some labels too; give them as --labelled.")
        if self.labels is not None:
            check_table_file(user_path(self.labels))


@dataclass(frozen=True)
class Inputs:
    """`unlabelled` has no truth, whatever its folders are called. `scored` are called `scored_on`."""

    unlabelled: Examples
    labelled: Examples | None
    tests: dict[str, Examples]
    scored: Examples
    scored_on: str

    @classmethod
    def gather(cls, sources: Sources, classes: list[str], data: Gathering) -> Self:
        unlabelled, labelled = data.still_there(data.load(sources.unlabelled)), None
        tests = {
            role: classified(data.load(test), None, classes, "the model")
            for role, test in sources.tests.items()
        }
        if sources.labelled is not None:
            table = None if sources.labels is None else user_path(sources.labels)
            labelled = classified(data.load(sources.labelled), table, classes, "the model")
            for test in tests.values():
                labelled = data.without_leaks(labelled, "labelled set", test)
            data.decide_on_mirroring(labelled)
        seen = ItemSet(unlabelled.items())
        if count := sum(int(seen.contains(test.items()).sum()) for test in tests.values()):
            data.notes.append(f"It was adapted to {count:,} of the test images, without their labels.")
        if "unlabelled" in tests:
            return cls(unlabelled, labelled, tests, tests["unlabelled"], "test images")
        if scored := _by_their_folders(unlabelled, labelled, classes, data):
            return cls(
                unlabelled, labelled, tests, scored, "unlabelled images, by labels that training never read"
            )
        data.notes.append("There are no labels to measure accuracy in the new domain; give --test for that.")
        return cls(unlabelled, labelled, tests, unlabelled.sample(SHOWN_IMAGES), "unlabelled images")


def _by_their_folders(
    unlabelled: Examples, labelled: Examples | None, classes: list[str], data: Gathering
) -> Examples | None:
    """Those that can be scored, if all their own labels are the model's classes."""
    if not set() < set(unlabelled.dataset.labels) - {None} <= set(classes):
        return None
    known = classified(unlabelled.dataset, None, classes)
    scored = replace(known, rows=np.intersect1d(known.rows, unlabelled.rows))
    return scored if labelled is None else scored[~data.copies(scored, labelled)]
