"""With real FAISS, on images whose vectors come from a tiny model, and on imported ones."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedstore import Store
from layouts import picture, write_tar
from retrieval import Searcher, build_index, search
from retrieval.indexes import building, choice

ROWS = 21_000


def curved(count, seed, width=50):
    """Few dimensions, bent through many, as real vectors are."""
    bend = np.random.default_rng(0).normal(size=(6, width))
    return np.sin(np.random.default_rng(seed).normal(size=(count, 6)) @ bend / 2).astype(np.float32)


def recall(searcher, queries, k=10):
    found, truth = (searcher.nearest(queries, k, exact=exact) for exact in (False, True))
    assert (found.rows >= 0).all() and all(len(set(hits)) == len(hits) for hits in found.rows.tolist())
    return np.mean(found.scores >= truth.scores[:, -1:] - 1e-5)


@pytest.fixture
def rows(store):
    table = pa.table({"embedding": list(curved(ROWS, 1)), "number": np.arange(ROWS)})
    pq.write_table(table, "web.parquet")
    return store.import_vectors("web.parquet", name="web", space="net")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_printed_recall_holds_for_new_queries_and_no_edge_of_faiss_shows(cli, rows, device):
    summary = cli.json("index", "web", "--device", device)
    searcher, queries = Searcher("web", store=Store(device=device)), curved(500, 2)
    assert "IVF" in summary["kind"] and summary["recall"] >= 0.95 and searcher.effort("image", 10)
    assert recall(searcher, queries) == pytest.approx(summary["recall"], abs=0.015)
    assert recall(searcher, queries, 100) >= 0.94 and recall(searcher, queries, 1) >= 0.94
    assert recall(searcher, queries[:2], 3000) == 1
    assert searcher.nearest(queries[:1], 10**6).rows.shape == (1, ROWS)
    hits = cli.json("search", "web", "--key", 7, "--where", "number>=20997", "--device", device)["hits"]
    assert {hit["key"] for hit in hits} == {"20997", "20998", "20999"}
    assert cli.json("search", "web", "--key", 7)["method"] == "index"
    assert cli.json("index", "web", "--device", device)["action"] == "kept"


def test_copies_beyond_the_true_neighbours_count_as_hits(store):
    np.save("copies.npy", np.tile(curved(ROWS // 300, 1), (300, 1)))
    summary = build_index(store.import_vectors("copies.npy", name="copies", space="net"), store=store)
    assert [(effort.k, effort.recall >= 0.95) for effort in summary.efforts] == [(10, True), (100, True)]


def test_memory_and_recall_are_kept_to(cli, rows):
    roomy, tight = (cli.json("index", "web", *flags) for flags in (["--recall", 0.99], ["--memory", "0.5MB"]))
    assert tight["bytes"] <= 500_000 < roomy["bytes"] and min(tight["recall"], roomy["recall"]) >= 0.985
    assert "raise --memory" in cli.refused("index", "web", "--memory", "10kB")
    assert "such as 500MB" in cli.refused("index", "web", "--memory", "lots")
    assert "between 0 and 1" in cli.refused("index", "web", "--recall", 95)


def test_an_index_in_parts_tuned_on_given_queries(store, rows, monkeypatch):
    monkeypatch.setattr(building, "PART_BYTES", 150_000)
    np.save("asked.npy", curved(600, 3) + 0.3)
    store.import_vectors("asked.npy", name="asked", space="net")
    build_index("web", queries="asked", recall=0.9)
    assert len(list(Path(store.address).rglob("*.faiss"))) > 3
    assert recall(Searcher("web"), curved(500, 4) + 0.3) >= 0.89


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 50)])
def test_a_damaged_index_is_passed_over_and_built_again(store, rows, harm):
    build_index("web")
    harm(max(Path(store.address).rglob("*.faiss"), key=lambda path: path.stat().st_size))
    result = search("web", key="7")
    assert (result.method, result.hits["key"][0].as_py(), "damaged" in result.notes[0]) == (
        "exact",
        "7",
        True,
    )
    assert build_index("web").action == "built" and len(list(Path(store.address).rglob("*.faiss"))) == 2
    store.remove("web")
    assert not list(Path(store.address).rglob("*.faiss"))


def test_too_few_rows_to_train_on(cli, photos, tiny_vit):
    summary = cli.json("index", photos, "-m", tiny_vit)
    assert (summary["kind"], summary["recall"]) == ("exact", 1)


def test_an_index_is_never_stale_and_follows_its_dataset(store, tiny_clip, monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 500)

    def add(tar, seeds):
        write_tar(f"gallery/{tar}.tar", {f"{n}.jpg": picture(seed) for n, seed in enumerate(seeds)})

    def nearest(seed):
        Path("query.jpg").write_bytes(picture(seed))
        result = search("gallery", image="query.jpg", model=tiny_clip, k=1)
        return result.method, result.hits["key"][0].as_py() if result.hits["score"][
            0
        ].as_py() > 0.9999 else None

    add("m", range(1500))
    add("n", range(2000, 2050))
    summary = build_index("gallery", tiny_clip, recall=0.9)
    assert 0.85 < summary.text_recall <= 1 and nearest(2003) == ("index", "n.tar/3.jpg")

    for tar, first in (("a", 3000), ("b", 4000)):  # these come first, and shift every row
        add(tar, range(first, first + 200))
        add("n", range(first + 500, first + 520))
        assert nearest(first + 5) == ("exact", f"{tar}.tar/5.jpg")
        assert build_index("gallery", tiny_clip).action == "extended"
        expected = [f"{tar}.tar/5.jpg", "m.tar/9.jpg", "n.tar/3.jpg", None]
        assert [nearest(seed) for seed in (first + 5, 9, first + 503, 2003)] == [
            ("index", key) for key in expected
        ]

    shutil.move("gallery/a.tar", "a.tar")
    assert build_index("gallery", tiny_clip).action == "built"


def test_an_index_in_a_bucket(s3, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_HOME", s3.bucket)
    np.save("rows.npy", curved(ROWS, 1))
    Store().import_vectors("rows.npy", name="web", space="net")
    build_index("web")
    shutil.rmtree("cache")
    assert search("web", key="7").method == "index"


def test_verify_finds_changed_bytes_in_an_index(store, rows):
    build_index("web")
    assert store.verify().ok
    with max(Path(store.address).rglob("*.faiss"), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(100_000)
        file.write(b"junk")
    assert not store.verify().ok and store.verify(repair=True).ok and search("web", key="7").method == "exact"
