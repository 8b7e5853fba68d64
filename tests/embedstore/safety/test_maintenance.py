import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import workers
from embedstore import DamagedStoreError, InputError
from embedstore.store import segments
from layouts import picture, write_files


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[40] ^= 1
    path.write_bytes(data)


def shorten(path):
    os.truncate(path, 20)


HARMS = [flip_a_bit, shorten, Path.unlink]


def first(store, pattern):
    return min(Path(store.address).rglob(pattern))


def import_array(store, number):
    np.save("in.npy", workers.array(number))
    return store.import_vectors("in.npy", name=f"set{number}", space="shared")


@pytest.fixture
def two_segments(store, tiny_vit):
    """Five images in the first, and three in the second."""
    for count in (5, 8):
        dataset = store.embed(write_files("in", {f"{n}.jpg": picture(n) for n in range(count)}), tiny_vit)
    return np.array(dataset.vectors())


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    ("pattern", "recomputed"),
    [("c/0/0", 5), ("keys.arrow", 5), ("commits/*.json", 5), ("zarr.json", 0), ("space.json", 0),
     ("rows-*.parquet", 0), ("00000002.json", 0)],
)  # fmt: skip
def test_repair_drops_the_damage_and_the_next_run_redoes_just_that(
    cli, store, tiny_vit, two_segments, pattern, recomputed, harm
):
    harm(first(store, pattern))
    assert cli("verify").status == 1
    assert cli.json("verify", "--repair")["repairs"] and cli.json("verify")["ok"]
    dataset = store.embed("in", tiny_vit)
    assert dataset.counts.computed == recomputed and store.verify().ok
    np.testing.assert_allclose(dataset.vectors(), two_segments, atol=0.05)


def test_a_repaired_dataset_fills_itself_when_it_is_next_used(store, two_segments):
    first(store, "c/0/0").unlink()
    store.verify(repair=True)
    assert (len(store.dataset("in")), len(store.load("dataset:in"))) == (3, 8)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["c/0/0", "keys.arrow", "commits/*.json", "rows-*.parquet"])
def test_imported_vectors_are_dropped_only_when_asked(cli, store, pattern, harm):
    import_array(store, 0)
    harm(first(store, pattern))
    files = {path: path.read_bytes() for path in Path(store.address).rglob("[!.]*") if path.is_file()}
    outcome = cli("verify", "--repair")
    assert outcome.status == 1 and "--drop-imported" in outcome.err
    cli("compact")
    assert all(path.read_bytes() == data for path, data in files.items())

    assert cli.json("verify", "--repair", "--drop-imported")["ok"]
    np.testing.assert_array_equal(import_array(store, 0).vectors(), workers.array(0))


def test_vectors_whose_record_is_lost_are_not_swept_as_orphans(store, monkeypatch):
    monkeypatch.setattr(segments, "ORPHAN_SECONDS", 1)
    import_array(store, 0)
    first(store, "commits/*.json").unlink()
    import_array(store, 1)
    for path in Path(store.address).rglob("*"):
        os.utime(path, (0, 0))
    store.compact()
    assert len(list(Path(store.address).rglob("c/0/0"))) == 2


def test_compact_never_gives_damage_a_new_checksum(store, two_segments):
    flip_a_bit(first(store, "c/0/0"))
    with pytest.raises(DamagedStoreError, match="checksum"):
        store.compact()
    assert not store.verify().ok


def test_compact_merges_and_clears_up_under_an_open_reader(cli, store, two_segments):
    vectors = store.dataset("in").vectors()
    segment = first(store, "keys.arrow").parent
    old, fresh = (shutil.copytree(segment, segment.with_name(name)) for name in ("old", "fresh"))
    for path in old.rglob("*"):
        os.utime(path, (0, 0))
    result = cli.json("compact")
    assert (result["segments"], result["vectors"], old.exists(), fresh.exists()) == (1, 8, False, True)
    np.testing.assert_array_equal(vectors, two_segments)
    np.testing.assert_array_equal(store.dataset("in").vectors(), two_segments)


def test_rm_frees_what_no_other_dataset_names(cli, store, tiny_vit, two_segments):
    store.embed(write_files("other", {f"{n}.jpg": picture(n) for n in (3, 4, 5, 20)}), tiny_vit)
    result = cli.json("rm", "in")
    assert (result["fewer_vectors"], result["vectors"]) == (5, 4) and result["freed_bytes"] > 0
    assert [dataset.name for dataset in store.datasets()] == ["other"] and store.verify().ok
    np.testing.assert_array_equal(store.dataset("other").vectors()[1:], two_segments[3:6])
    assert len(list(Path("in").iterdir())) == 8
    assert "no dataset" in cli.refused("rm", "in") and "one thing" in cli.refused("rm")


def test_rm_of_a_space(cli, store, tiny_vit, tiny_clip, two_segments):
    assert "only space" in cli.refused("rm", "-m", tiny_vit)
    store.embed("in", tiny_clip)
    assert cli.json("rm", "-m", tiny_vit)["fewer_vectors"] == 8
    assert [space.name for space in store.dataset("in").spaces] == [tiny_clip] and store.verify().ok
    assert store.embed("in", tiny_vit).counts.computed == 8


def test_a_run_that_relied_on_vectors_which_rm_takes_computes_them(store, tiny_vit, two_segments):
    shutil.copytree("in", "copy")
    waiting = [lambda: type(store)().remove("in")]
    store.on_progress = lambda _: waiting and waiting.pop()()
    dataset = store.embed("copy", tiny_vit)
    assert not waiting and dataset.counts.computed == 8
    np.testing.assert_allclose(dataset.vectors(), two_segments, atol=0.05)


def test_an_import_that_relied_on_vectors_which_rm_takes_writes_them(store):
    import_array(store, 0)
    waiting = [lambda: type(store)().remove("set0")]
    store.on_progress = lambda _: waiting and waiting.pop()()
    np.testing.assert_array_equal(import_array(store, 0).vectors(), workers.array(0))


def test_an_import_that_never_finished_can_be_removed(cli, store):
    import_array(store, 0)
    np.save("other.npy", workers.array(7))
    with pytest.raises(ZeroDivisionError):
        type(store)(on_progress=lambda _: 1 / 0).import_vectors("other.npy", name="set1", space="shared")
    with pytest.raises(InputError, match="rm --unused"):
        import_array(store, 1)
    assert cli.json("rm", "--unused")["fewer_vectors"] == workers.ROWS
    import_array(store, 1)
    assert workers.check_imports() == 2


def test_a_damaged_import_is_not_exported_and_can_be_removed(cli, store):
    import_array(store, 0)
    flip_a_bit(first(store, "c/0/0"))
    Path(store.address, "datasets/Thumbs.db").touch()
    assert "checksum" in cli("export", "set0", "--out", "out.npy").err
    assert cli.json("rm", "set0")["vectors"] == 0 and cli.json("verify")["ok"]
