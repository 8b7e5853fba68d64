import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstore import DamagedStoreError, Space
from embedstore.store import segments, writer
from embedstore.store.keys import Keys, KeyTable
from embedstore.store.layout import Layout
from embedstore.store.on_demand import VectorsOnDemand
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.writer import Writer

KEYS = Keys.of(np.random.default_rng(0).integers(0, 2**64, (300, 4), np.uint64))
VECTORS = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float16)


@pytest.fixture
def folder(tmp_path):
    return SpaceFolder(Layout(tmp_path / "store"), Space("test", (5,), imported_as="test"))


def on_disk(folder, name):
    return folder.layout.shelf.local(name)


def write_in_steps(folder, rows, step):
    with Writer(folder) as out:
        for start in range(0, len(rows), step):
            out.add(KEYS[rows[start : start + step]], VECTORS[rows[start : start + step]])
            out.flush()


def test_rows_on_demand_are_looked_up_as_they_are_read(store, monkeypatch):
    np.save("rows.npy", VECTORS)
    dataset, looked_up, locate = (
        store.import_vectors("rows.npy", name="rows", space="net"),
        [],
        Snapshot.locate,
    )
    monkeypatch.setattr(
        Snapshot, "locate", lambda self, keys: looked_up.append(len(keys)) or locate(self, keys)
    )
    vectors = VectorsOnDemand(dataset, dataset.space())
    for rows in (7, np.array([[3, -1], [3, 0]]), slice(5, 9), [1, 2]):
        np.testing.assert_array_equal(vectors[rows], VECTORS[rows], strict=True)
    assert looked_up == [1, 4, 300]


small_keys = st.tuples(*[st.integers(0, 2)] * 3)  # so few values that fingerprints collide all the time


@given(st.lists(small_keys, min_size=1, unique=True), st.lists(small_keys, min_size=1))
def test_lookup_agrees_with_a_dict(held, wanted):
    def as_keys(rows):
        array = np.array(rows, np.uint64)
        return Keys(array[:, [0, 1, 1, 1]], array[:, 2])

    wanted.sort(key=lambda key: key[0] ^ key[2])
    found, rows = KeyTable.build(as_keys(held)).find(as_keys(wanted), as_keys(wanted).fingerprints())
    expected = {position: held.index(key) for position, key in enumerate(wanted) if key in held}
    assert dict(zip(found.tolist(), rows.tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    "index",
    [7, -1, np.s_[:], np.s_[250:20:-7], np.s_[5:5], [3, 299, 3], np.arange(300) % 3 == 0,
     np.array([[1, 200]]), np.s_[4, 2], np.s_[:9, 1:3], np.s_[..., 0], np.s_[[1, 250], [0, 4]],
     np.s_[[1, 250], :2]],
)  # fmt: skip
def test_vectors_index_like_numpy(folder, index):
    for rows in np.split(np.random.default_rng(1).permutation(300), 3):
        folder.commit([(KEYS[rows], VECTORS[rows])])
    np.testing.assert_array_equal(Snapshot(folder).vectors(KEYS)[index], VECTORS[index], strict=True)


def test_the_earlier_of_two_segments_wins(folder):
    folder.commit([(KEYS[:10], VECTORS[:10])])
    folder.commit([(KEYS[:20], -VECTORS[:20])])
    np.testing.assert_array_equal(
        Snapshot(folder).vectors(KEYS[:20]), np.vstack([VECTORS[:10], -VECTORS[10:20]])
    )


def test_a_segment_without_its_record_does_not_exist(folder):
    on_disk(folder, folder.record_name(folder.commit([(KEYS, VECTORS)]).id)).unlink()
    assert not Snapshot(folder).holds(KEYS).any()
    with pytest.raises(DamagedStoreError, match="lacks 300 of 300"):
        Snapshot(folder).vectors(KEYS)


@pytest.mark.parametrize("name", ["vectors.zarr/c/0/0", "keys.arrow"])
def test_short_or_missing_data_is_an_error_never_zeros(folder, name):
    path = on_disk(folder, folder.segment_name(folder.commit([(KEYS, VECTORS)]).id)) / name
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DamagedStoreError, match="wrong size"):
        Snapshot(folder).vectors(KEYS)
    path.unlink()
    with pytest.raises(DamagedStoreError, match="missing"):
        Snapshot(folder).vectors(KEYS)


@pytest.mark.parametrize("grace", [0, 3600])
def test_a_writer_merges_its_segments_and_old_ones_outlive_the_grace_period(folder, monkeypatch, grace):
    monkeypatch.setattr(writer, "MERGE_WIDTH", 3)
    folder.layout.shelf.grace_seconds, path = grace, on_disk(folder, folder.name)
    write_in_steps(folder, np.arange(300), 20)
    assert [commit.rows for commit in folder.live_commits()] == [300]
    assert (len(list(path.glob("segments/*"))) > 15) == bool(grace)

    folder.layout.shelf.grace_seconds = 0
    monkeypatch.setattr(segments, "RECORD_GRACE_SECONDS", 0)
    folder.sweep()
    assert len(list(path.glob("segments/*"))) == len(list(path.glob("commits/*"))) == 1
    np.testing.assert_array_equal(Snapshot(folder).vectors(KEYS), VECTORS)


def test_a_reader_lists_again_when_a_merge_takes_a_file_away(folder, monkeypatch):
    old = folder.commit([(KEYS, VECTORS)])
    before = Snapshot(folder)
    mapped = before.vectors(KEYS)
    folder.commit([(KEYS, VECTORS)], replaces=[old])
    assert not on_disk(folder, folder.segment_name(old.id)).exists()
    np.testing.assert_array_equal(mapped, VECTORS)
    np.testing.assert_array_equal(before.vectors(KEYS), VECTORS)

    listings = iter([[old], folder.live_commits()])
    monkeypatch.setattr(folder, "live_commits", lambda: next(listings))
    assert Snapshot(folder).holds(KEYS).all()


def test_writers_need_no_lock(folder):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda rows: write_in_steps(folder, rows, 10), np.split(np.arange(300), 6)))
    np.testing.assert_array_equal(Snapshot(folder).vectors(KEYS), VECTORS)


def test_an_interrupt_keeps_what_was_added(folder):
    with pytest.raises(KeyboardInterrupt), Writer(folder) as out:
        out.add(KEYS, VECTORS)
        raise KeyboardInterrupt
    assert Snapshot(folder).holds(KEYS).all()


def test_space_ids_never_change(store):
    """Another id for the same model would orphan every user's cache."""
    spaces = store.spaces_of(["clip-vit-b32", "dinov2-s", "clip-vit-b32@fast", "dinov2-s@fast"])
    assert [space.id for space in spaces] == [
        "14d890919fa89d52",
        "b153b8dee8913ea1",
        "7cd752a29f46724f",
        "47fe24216005d431",
    ]
    assert [Space.from_json(json.loads(json.dumps(space.to_json()))) for space in spaces] == spaces
