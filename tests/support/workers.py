"""What the processes of the concurrency tests do. An assertion that fails there is a non-zero exit."""

import os
from pathlib import Path

import numpy as np

from embedstore import Store, arrays
from embedstore.store import segments, writer
from processes import command

ROWS = 40
IMAGES_BEFORE_SIGNAL = 100


def array(number):
    return np.random.default_rng(number).normal(size=(ROWS, 8)).astype(np.float32)


def import_arrays(numbers):
    arrays.BLOCK_VALUES, writer.COMMIT_SECONDS, writer.MERGE_WIDTH = 64, 0, 3  # many commits and merges
    for number in numbers:
        np.save(file := f"{os.getpid()}.npy", array(number))
        Store().import_vectors(file, name=f"set{number}", space="shared")


def check_imports():
    found = [dataset for dataset in Store().datasets() if dataset.name.startswith("set")]
    for dataset in found:
        np.testing.assert_array_equal(dataset.vectors(), array(int(dataset.name.removeprefix("set"))))
    return len(found)


def keep_reading():
    while not Path("stop").exists():
        check_imports()
        assert Store().verify().problems == []


def keep_tidying():
    segments.RECORD_GRACE_SECONDS = 1
    np.save("spare.npy", array(0))
    while not Path("stop").exists():
        Store().import_vectors("spare.npy", name="spare", space="shared")
        Store().compact()
        Store().remove("spare")


def command_that_signals_itself(number, arguments, settings):
    """A real signal, at a point that does not depend on the machine's speed."""
    add, added = writer.Writer.add, []

    def add_and_count(self, keys, vectors):
        add(self, keys, vectors)
        added.append(len(keys))
        if sum(added) >= IMAGES_BEFORE_SIGNAL:
            os.kill(os.getpid(), number)

    writer.Writer.add = add_and_count
    command(arguments, settings)
