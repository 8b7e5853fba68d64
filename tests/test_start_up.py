"""Commands on cached vectors leave the libraries that take seconds to import alone, and answer the same."""

import json
import subprocess
import sys

import numpy as np
import pytest

from retrieval.indexes import choice

COMMAND = """
import atexit, sys
from cli.main import main
heavy = {"torch", "open_clip", "timm", "sklearn", "faiss", "zarr"}
atexit.register(lambda: print(*sorted(heavy & set(sys.modules))))
main()
"""


def in_a_new_process(*arguments):
    """What it printed, and the heavy libraries that it imported."""
    output = subprocess.check_output([sys.executable, "-c", COMMAND, *arguments, "--json"], text=True)
    printed, _, imported = output[:-1].rpartition("\n")
    return json.loads(printed), imported.split()


def assert_same_hits(first, second):
    assert [hit["key"] for hit in first["hits"]] == [hit["key"] for hit in second["hits"]]
    assert [hit["score"] for hit in first["hits"]] == pytest.approx(
        [hit["score"] for hit in second["hits"]], abs=1e-5
    )


def test_a_text_search_needs_no_torch_and_discovery_no_backbone(cli, store, photos, tiny_clip):
    for file in list(photos.rglob("*.png")):  # folder names would be scored, by scikit-learn
        file.rename(photos / file.name)
    store.embed(photos, tiny_clip, name="shots")
    found, imported = in_a_new_process(*(search := ("search", "shots", "--text", "a red wall")))
    assert imported == ["zarr"]  # which writes the new text's vector
    assert_same_hits(found, cli.json(*search))
    assert in_a_new_process("discover", "shots", "-k", "3", "--out", "run")[1] == ["torch", "zarr"]
    assert in_a_new_process("predict", "run", "shots", "--out", "labels.csv")[1] == ["torch"]
    assert in_a_new_process("organize", "run", "--out", "sorted")[1] == []


def test_an_index_needs_only_faiss_and_duplicates_by_vectors_none(cli, store, monkeypatch):
    monkeypatch.setattr(choice, "FEWEST_ROWS", 1000)
    rng = np.random.default_rng(0)
    np.save("rows.npy", rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 32)))
    store.import_vectors("rows.npy", name="rows", space="made")
    cli.json("index", "rows")
    found, imported = in_a_new_process(*(search := ("search", "rows", "--key", "7", "-k", "3")))
    assert (found["method"], imported) == ("index", ["faiss"])
    assert_same_hits(found, cli.json(*search))
    found, imported = in_a_new_process(*(dedup := ("dedup", "rows", "--threshold", "0.995")))
    assert imported == [] and found["groups"] == cli.json(*dedup)["groups"] != []
