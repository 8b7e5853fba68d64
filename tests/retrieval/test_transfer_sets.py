import io
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from embedstore import InputError
from embedstore.arrays import unit_length
from embedstore.views import spread_crops
from layouts import picture, write_files, write_gallery
from retrieval import transfer_set
from retrieval.transfer import gallery, selection

AXES = np.eye(64)


def imported(store, name, rows):
    np.save("rows.npy", rows)
    return store.import_vectors("rows.npy", name=name, space="net")


@pytest.fixture
def two_groups(store):
    """Rows 0 to 299 lie near the first query, 300 to 399 less near the second, and the rest anywhere."""
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 0.05, (1000, 64))
    rows[:300] += AXES[0]
    rows[300:400] += AXES[1] / 2
    imported(store, "web", rows)
    imported(store, "task", AXES[:2])
    return rows


def groups_of(result):
    return Counter(np.digitize(list(map(int, result.dataset.keys)), [300, 400]).tolist())


def test_best_matches_serves_one_query_and_balanced_serves_both(two_groups):
    assert groups_of(transfer_set("task", "web", 100, "set", method="best")) == {0: 100}
    assert groups_of(transfer_set("task", "web", 100, "set")) == {0: 50, 1: 50}
    drawn = [transfer_set("task", "web", 100, "set", method="random", seed=seed) for seed in (0, 0, 1)]
    assert (
        drawn[0].dataset.keys == drawn[1].dataset.keys != drawn[2].dataset.keys
        and groups_of(drawn[0])[2] > 40
    )


@pytest.mark.parametrize("method", ["balanced", "best", "random"])
def test_rows_carry_their_vectors_queries_and_distances(store, two_groups, method):
    transfer_set("task", "web", 77, "set", method=method, include_queries=True)
    dataset = store.dataset("set")
    table, vectors = dataset.table.to_pydict(), dataset.vectors()[:]
    assert table["origin"] == ["gallery"] * 77 + ["query"] * 2 and len(set(table["key"])) == 79
    np.testing.assert_array_equal(vectors[:77], two_groups[list(map(int, table["key"][:77]))])
    distances = np.linalg.norm(unit_length(vectors) - AXES[list(map(int, table["query"]))], axis=1)
    np.testing.assert_allclose(table["distance"], distances, atol=1e-3)
    store.remove("web")
    np.testing.assert_array_equal(store.dataset("set").vectors(), vectors)


def test_balanced_is_the_union_of_each_query_s_k_nearest(store):
    rng = np.random.default_rng(0)
    queries, rows = rng.normal(1, 1, (30, 16)), rng.normal(size=(2000, 16))
    result = transfer_set(imported(store, "task", queries), imported(store, "web", rows), 400, "set")
    nearest = np.argsort(-unit_length(queries) @ unit_length(rows).T)
    k = next(k for k in range(1, 2000) if len(np.unique(nearest[:, :k])) >= 400)
    assert set(nearest[:, : k - 1].flat) <= set(map(int, result.dataset.keys)) <= set(nearest[:, :k].flat)
    assert len(result.dataset) == 400


@pytest.mark.parametrize("most_hits", [10**6, 100])
def test_duplicates_are_passed_over_and_a_gallery_can_run_out(store, two_groups, monkeypatch, most_hits):
    monkeypatch.setattr(selection, "MOST_HITS", most_hits)
    imported(store, "copies", np.vstack([two_groups, two_groups[:50], two_groups[[7] * 60]]))
    result = transfer_set("task", "copies", 5000, "set")
    assert (len(result.dataset), result.duplicates) == (1000, 110) and "ran out" in result.notes[0]


def test_copies_of_included_queries_are_passed_over(store):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(5, 16))
    rows = np.vstack([queries[:2], queries[2:] + 0.01, rng.normal(size=(20, 16))])
    task, web = imported(store, "task", queries), imported(store, "web", rows)
    result = transfer_set(task, web, 99, "set", include_queries=True)
    assert (result.retrieved, result.duplicates, len(result.dataset)) == (20, 5, 25)
    with pytest.raises(InputError, match="only copies of the queries"):
        transfer_set(task, task, 99, "set", include_queries=True)


@pytest.fixture
def images():
    write_gallery("web", tars=2, each=20)
    write_files("task", {"a/1.jpg": picture(3), "b/2.jpg": picture(1004)})
    write_files("test", {"same.jpg": picture(3), "resaved.png": picture(1005, "PNG")})


def test_an_evaluation_image_and_its_crops_never_get_in(cli, store, images, tiny_vit):
    arguments = ["--queries", "task", "--gallery", "web", "-m", tiny_vit, "--name", "set", "--size", 999]
    arguments += ["--exclude", "test", "--exclude-above", 0.995, "--include-queries"]
    result = cli.json("transfer-set", *arguments, "--crops", 3, "--out", "out")
    dataset = store.dataset("set")
    parents = {key.partition("#")[0] for key in dataset.keys}
    assert not parents & {"000.tar/3.jpg", "001.tar/5.jpg", "a/1.jpg"} and "b/2.jpg" in parents
    assert result["excluded"] >= 2 and len(dataset) > 60 and store.verify().ok

    copied = store.embed("out", tiny_vit)  # the files that were written are the crops that were ranked
    assert copied.column("source_key").to_pylist() == dataset.keys
    assert np.vecdot(unit_length(copied.vectors()[:]), unit_length(dataset.vectors()[:])).min() > 0.99


def test_crops_are_computed_once(store, images, tiny_vit, forward_passes):
    transfer_set("task", "web", 10, "set", crops=4, model=tiny_vit)
    forward_passes.clear()
    transfer_set("task", "web", 20, "set", crops=2, model=tiny_vit, seed=5)
    assert not forward_passes and len(set(spread_crops(100, gallery.CROP_AREAS))) == 100


def test_a_set_is_a_dataset_and_can_be_written_as_tars(cli, store, images, tiny_vit):
    transfer_set(
        "task",
        "web",
        12,
        "set",
        model=tiny_vit,
        include_queries=True,
        where="key~000.tar",
        out="out",
        tars=True,
    )
    dataset, packed = store.dataset("set"), store.embed("out", tiny_vit)
    assert len(dataset) == 14 and "000.tar/3.jpg" not in dataset.keys and packed.counts.computed == 0
    assert packed.column("query").equals(dataset.column("query"))
    assert cli.json("discover", "set", "-k", 2, "--out", "run")["images"] == 14
    shutil.move("web", "moved")
    store.relocate("web", "moved")
    assert cli.json("organize", "run", "--out", "sorted")["images"] == 14


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--name web", "of another kind"),
        ("--name set --method good", "no method"),
        ("--name set --crops 2", "no images"),
        ("--name set --out out", "no images"),
        ("--name set --tars", "goes with --out"),
        ("--name set --exclude web", "Nothing in 'web' is left"),
    ],
)
def test_bad_input_gets_one_sentence(cli, two_groups, arguments, cause):
    assert cause in cli.refused(
        "transfer-set", "--queries", "task", "--gallery", "web", "--size", 5, *arguments.split()
    )


def test_a_copy_whose_vector_has_moved_is_excluded_by_its_pixels(images, tiny_vit):
    Image.open(io.BytesIO(picture(7))).crop((2, 3, 38, 48)).save("test/cropped.png")
    settings = {"exclude": "test", "exclude_above": 0.9999, "model": tiny_vit}
    by_vectors, by_pixels = (
        transfer_set("task", "web", 99, "set", vectors_only=only, **settings) for only in (True, False)
    )
    assert by_vectors.excluded < by_pixels.excluded == 3


def test_crops_leave_the_gallery_as_it_is(store, images, tiny_vit):
    store.embed("web", tiny_vit, name="mine")
    Path("web/001.tar").unlink()
    with pytest.raises(InputError, match="Cannot crop 001"):
        transfer_set("task", "mine", 5, "set", crops=2)
    assert len(store.dataset("mine")) == 40
