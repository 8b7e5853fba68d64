from pathlib import Path

import numpy as np
import pytest

import workers
from embedstore import InputError, Store
from embedstore.io import places
from layouts import picture, write_gallery, write_tar
from processes import command, start


def exit_codes(processes):
    for process in processes:
        process.join(240)
    return [process.exitcode for process in processes]


def test_eight_writers_beside_readers_and_maintenance_lose_nothing(store):
    store.layout.create()
    others = [start(workers.keep_reading) for _ in range(3)] + [start(workers.keep_tidying)]
    # Neighbours import some of the same arrays, at the same time.
    writers = [start(workers.import_arrays, range(3 * number, 3 * number + 5)) for number in range(8)]
    assert exit_codes(writers) == [0] * 8
    Path("stop").touch()
    assert exit_codes(others) == [0] * 4
    assert workers.check_imports() == 26 and store.verify().ok
    result = store.compact()
    assert (result.segments, result.vectors) == (1, 26 * workers.ROWS)


@pytest.mark.parametrize("shards", [[f"--shard={number}/8" for number in range(8)], [None] * 4])
def test_processes_that_embed_one_source_make_one_dataset(store, tiny_vit, shards):
    write_gallery("gallery", tars=11, each=10)
    arguments = ["embed", "gallery", "-m", tiny_vit]
    assert set(exit_codes([start(command, [*arguments, *filter(None, [shard])]) for shard in shards])) == {0}
    [dataset], alone = store.datasets(), Store("alone").embed("gallery", tiny_vit)
    assert dataset.complete and dataset.table.equals(alone.table) and store.verify().ok
    np.testing.assert_allclose(dataset.vectors(), alone.vectors(), atol=0.05)
    assert shards[0] is None or store.usage()[0].vectors == 110


@pytest.mark.parametrize("count", [2, 5])
def test_shards_in_turn_share_the_work_and_the_last_completes_the_dataset(cli, photos, tiny_vit, count):
    (photos / "bad.jpg").write_text("no image")
    results = [cli.json("embed", photos, "-m", tiny_vit, "--shard", f"{n}/{count}") for n in range(count)]
    assert [result["complete"] for result in results] == [False] * (count - 1) + [True]
    assert [sum(result[name] for result in results) for name in ("computed", "failed")] == [36, 1]
    assert max(result["computed"] for result in results) < 30 and results[-1]["rows"] == 36


def test_using_a_dataset_completes_what_its_shards_left(store, photos, tiny_vit):
    assert len(store.embed(photos, tiny_vit, shard=(0, 2))) < 36
    assert len(store.load("dataset:photos")) == 36


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "0/0"])
def test_a_bad_shard_is_refused(store, photos, shard):
    with pytest.raises(InputError, match="shard"):
        store.embed(photos, shard=shard)


def test_a_shard_does_not_vouch_for_another_s_tar_that_has_changed(store, tiny_vit, monkeypatch):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    store.embed(write_gallery("gallery", tars=2), tiny_vit)
    write_tar("gallery/001.tar", {"new.jpg": picture(77)})
    results = [store.embed("gallery", tiny_vit, shard=(number, 2)) for number in range(2)]
    assert [(len(dataset), dataset.complete) for dataset in results] == [(8, False), (9, True)]
