"""Stores that earlier releases wrote. Never write these again: add one for each new format version."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from embedstore import Store, View

STORES = Path(__file__).parent / "stores"


@pytest.fixture
def store():
    shutil.unpack_archive(STORES / "version-1.tar.gz", "old", filter="data")
    return Store("old/store")


def test_version_1_opens_whole(store):
    assert store.verify().ok and [dataset.name for dataset in store.datasets()] == ["imported", "tiles"]
    expected, imported, tiles = np.load("old/expected.npz"), store.dataset("imported"), store.dataset("tiles")
    np.testing.assert_array_equal(imported.vectors("mine"), np.arange(12.0).reshape(4, 3), strict=True)
    np.testing.assert_array_equal(tiles.vectors("dinov2-s"), expected["whole"], strict=True)
    np.testing.assert_array_equal(tiles.vectors(view=View((0, 0, 0.5, 1), True)), expected["left"])
    assert (tiles.keys, tiles.labels) == (["a/0.jpg", "b/1.jpg", "b/2.jpg"], ["a", "b", "b"])
    assert tiles.column("caption").to_pylist() == ["first", None, None]
    assert [failure.key for failure in tiles.failures] == ["b/empty.jpg"]
    assert store.dataset("tiles", 1).keys == ["a/0.jpg"]


def test_version_1_is_still_a_cache_and_can_be_maintained(store):
    assert store.relocate("tiles", "old/tiles.tar").image_bytes("b/2.jpg")[:2] == b"\xff\xd8"
    assert store.embed("old/tiles.tar", "dinov2-s").counts.computed == 0
    assert store.remove("imported").fewer_vectors == 4 and store.verify().ok
