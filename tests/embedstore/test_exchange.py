from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedstore import InputError
from embedstore.arrays import unit_length
from embedstore.exchange import exporting
from layouts import write_img2dataset

VECTORS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
KEYS = [f"={number}.jpg" for number in range(7)]


def write_clip_retrieval(rows_in_metadata=slice(None)):
    for folder in ("img_emb", "text_emb", "metadata"):
        Path("out", folder).mkdir(parents=True)
    for partition, rows in enumerate([slice(0, 4), slice(4, 7)]):
        np.save(f"out/img_emb/img_emb_{partition}.npy", VECTORS[rows].astype(np.float16))
        np.save(f"out/text_emb/text_emb_{partition}.npy", -VECTORS[rows].astype(np.float16))
        table = pa.table({"image_path": KEYS[rows], "caption": KEYS[rows]})[rows_in_metadata]
        pq.write_table(table, f"out/metadata/metadata_{partition}.parquet")


@pytest.mark.parametrize("out", ["out.npy", "out.parquet", "out"])
def test_what_is_exported_comes_back(store, tiny_vit, out, monkeypatch):
    monkeypatch.setattr(exporting, "PARTITION_ROWS", 4)
    there = store.embed(write_img2dataset("gallery", "webdataset"), tiny_vit)
    store.export("gallery", out)
    back = store.import_vectors(out, name="back", space="net")
    assert back.keys == there.keys
    expected = unit_length(there.vectors()[:]).astype(np.float16) if out == "out" else there.vectors()
    np.testing.assert_array_equal(back.vectors(), expected)
    for column in ("caption", "url") if out != "out.npy" else ():
        assert back.column(column).equals(there.column(column))


def test_a_clip_retrieval_folder_with_both_towers(cli, store):
    write_clip_retrieval()
    cli.json("import", "out", "--name", "web", "--space", "images")
    cli.json("import", "out", "--name", "web", "--space", "texts", "--column", "text_emb")
    dataset = store.dataset("web")
    assert dataset.keys == dataset.column("caption").to_pylist() == KEYS
    np.testing.assert_array_equal(dataset.vectors("images"), VECTORS.astype(np.float16), strict=True)
    np.testing.assert_array_equal(dataset.vectors("texts"), -dataset.vectors("images")[:])


def test_metadata_of_another_length_is_refused(cli):
    write_clip_retrieval(slice(0, 3))
    assert "has 4 rows" in cli.refused("import", "out", "--name", "web", "--space", "net")


def test_a_second_space_joins_by_key_not_by_position(store):
    for space, order in (("one", np.arange(7)), ("two", np.arange(7)[::-1])):
        pq.write_table(pa.table({"key": np.array(KEYS)[order], "emb": list(VECTORS[order])}), "in.parquet")
        dataset = store.import_vectors("in.parquet", name="mine", space=space)
    np.testing.assert_array_equal(dataset.vectors("two"), VECTORS)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"embedding": [[1.0, 2.0], [3.0]]}, "Not every row"),
        ({"embedding": [[1.0, 2.0], None]}, "Not every row"),
        ({"embedding": [[1.0, None]]}, "NaN"),
        ({"a": [[1.0]], "b": [[2.0]]}, "choose a or b with --column"),
        ({"key": ["a"]}, "list of floats"),
        ({"key": ["a", None], "embedding": [[1.0], [2.0]]}, "no key"),
    ],
)
def test_bad_parquet_is_refused_and_nothing_is_written(store, columns, cause):
    pq.write_table(pa.table(columns), "in.parquet")
    with pytest.raises(InputError, match=cause):
        store.import_vectors("in.parquet", name="mine", space="net")
    assert not Path(store.address).exists()


def test_parts_keep_their_order_and_a_later_import_brings_its_labels(store):
    Path("parts").mkdir()
    for number in range(12):
        pq.write_table(pa.table({"embedding": [[float(number)]]}), f"parts/part-{number}.parquet")
    assert store.import_vectors("parts", name="mine", space="one").vectors()[:, 0].tolist() == list(range(12))
    np.save("two.npy", np.eye(12))
    Path("two.keys.csv").write_text("key,label\n" + "".join(f"{n},c{n}\n" for n in reversed(range(12))))
    assert store.import_vectors("two.npy", name="mine", space="two").labels == [f"c{n}" for n in range(12)]


def test_a_keys_file_is_read_as_a_list_is(store):
    np.save("in.npy", np.eye(2))
    Path("in.keys.csv").write_text("key;label;width\n007;NaN;32\n8;sea  lion;200\n")
    dataset = store.import_vectors("in.npy", name="mine", space="net")
    assert (dataset.keys, dataset.labels) == (["007", "8"], [None, "sea lion"])
    assert dataset.column("width").to_pylist() == [32, 200]


def test_uuids_are_keys(store):
    key = UUID(int=2**127)
    pq.write_table(pa.table({"id": pa.array([key.bytes], pa.uuid()), "embedding": [[1.0]]}), "in.parquet")
    assert store.import_vectors("in.parquet", name="mine", space="net").keys == [str(key)]
