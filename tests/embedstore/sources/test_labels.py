"""An image gets the label that its user meant, or none and a reason."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedstore import InputError
from embedstore.io import places
from embedstore.io.name_lists import read_numbered_names
from embedstore.sources import loose, parquet
from layouts import picture, write_files, write_tar
from transfer_engine.examples.classes import classified


def pictures(*names):
    return {f"{name}.jpg": picture(0) for name in names}


def labels(dataset):
    return {Path(key).stem: label for key, label in zip(dataset.keys, dataset.labels, strict=True)}


def reasons(dataset):
    return {failure.key: failure.reason for failure in dataset.failures}


@pytest.mark.parametrize(("write", "source"), [(write_files, "set"), (write_tar, "set.tar")])
def test_a_bad_sidecar_is_named_and_its_image_gets_no_wrong_label(store, tiny_vit, write, source):
    bad = {
        "x/a.json": (json.dumps({"label": "dog", "pad": " " * 2**20}), "limit of 1 MB"),
        "x/b.json": ('{"label":"dog",}', "not valid JSON"),
        "x/c.cls": ("bébé".encode("latin-1"), "not UTF-8"),
        "x/d.txt": (b"\xff", "not UTF-8"),
        "y/f.json": ("{", "not valid JSON"),
    }
    files = pictures("x/a", "x/b", "x/c", "x/d", "x/e", "y/f", "y/g") | {n: v[0] for n, v in bad.items()}
    files |= {"x/c.json": '{"label": "dog"}', "x/e.json": "[1]", "y/f.cls": "cat", "x/readme.txt": b"\xff"}
    dataset = store.embed(write(source, files), tiny_vit)
    assert labels(dataset) == dict.fromkeys("abcg") | {"d": "x", "e": "x", "f": "cat"}
    assert reasons(dataset).keys() == bad.keys()
    assert all(bad[key][1] in reason for key, reason in reasons(dataset).items())
    assert dataset.column("json")[4].as_py() == "[1]"


def test_a_folder_is_no_class_if_a_sidecar_in_any_run_says_so(store, tiny_vit, monkeypatch):
    monkeypatch.setattr(loose, "SHORTEST_RUN", 1)
    files = pictures("a/cat/1", "a/cat/2", "a/cat/3", *(f"b/cat/{n}" for n in range(4, 10)))
    write_files("set", files | {"a/cat/1.cls": "cat", "b/cat/9.cls": "dog"})
    Path("set/a/cat/3.cls").symlink_to("gone")
    dataset = store.embed("set", tiny_vit)
    assert dataset.labels == ["cat", "cat", *[None] * 6, "dog"]
    assert "cannot be read" in reasons(dataset)["a/cat/3.cls"]


def test_a_wide_sidecar_costs_no_label_or_caption(store, tiny_vit):
    wide = json.dumps({"label": "cat"} | dict.fromkeys(map(str, range(201)), 0))
    files = pictures("x/a", "x/b") | {
        "x/a.json": wide,
        "x/b.json": '{"label": "dog", "text": "b", "url": "u"}',
    }
    table = store.embed(write_files("set", files), tiny_vit).table.to_pydict()
    assert (table["label"], table["caption"], table["url"]) == (["cat", "dog"], [None, "b"], [None, "u"])
    assert table["json"][0] == wide


def test_a_number_as_a_json_label_keeps_its_spelling(store, tiny_vit):
    spelt = zip("abcde", ["1.10", "1.1", "2.0", "2", "NaN"], strict=True)
    records = {f"{n}.json": f'{{"path": "{n}.jpg", "label": {label}, "score": 0.50}}' for n, label in spelt}
    write_files("set", pictures(*"abcde") | records | {"list.jsonl": "\n".join(records.values())})
    for source in ("set", "set/list.jsonl"):
        dataset = store.embed(source, tiny_vit)
        assert (dataset.labels, dataset.column("score")[0].as_py()) == (["1.10", "1.1", "2", "2", None], 0.5)


def test_metadata_rows_without_an_image_are_named_in_and_beside_archives(store, tiny_vit):
    metadata = {"metadata.csv": "file_name,label\na.jpg,cat\nb.jpg,dog\ngone.jpg,cat\n"}
    write_tar("set/in.tar", pictures("a", "b") | metadata)
    for name in "ab":
        shutil.make_archive(f"set/é/{name}", "zip", write_files(name, pictures(name)))
    write_files("set/é", metadata)
    dataset = store.embed("set", tiny_vit)
    assert dataset.labels == ["cat", "dog"] * 2
    assert reasons(dataset).keys() == {"e\u0301/gone.jpg"}  # the tar might share its table with others
    assert reasons(store.embed("set/in.tar", tiny_vit)).keys() == {"gone.jpg"}


def test_huge_parquet_cells_are_skipped_and_read_singly(store, tiny_vit, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_FILE_BYTES", 2**20)
    batches, cells = [], parquet.image_cells
    monkeypatch.setattr(parquet, "image_cells", lambda batch: batches.append(len(batch)) or cells(batch))
    images = [{"bytes": data} for data in (bytes(2**21), bytes(2**21), picture(0))]
    pq.write_table(pa.table({"image": images, "label": list("abc")}), "set.parquet")
    dataset = store.embed("set.parquet", tiny_vit)
    assert (dataset.labels, batches) == (["c"], [1, 1, 1])
    assert ["limit of 1 MB" in failure.reason for failure in dataset.failures] == [True, True]


def test_a_scan_by_other_rules_is_redone_without_reading_images(store, tiny_vit, monkeypatch):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    store.embed(write_files("set", pictures("x/a") | {"x/a.cls": "cat"}), tiny_vit)
    [path] = Path("store/scans").rglob("*.parquet")
    scan = pq.read_table(path)
    scan = scan.drop_columns(["label", "label_folder"]).append_column("label", [["wrong"]])
    path.unlink()
    pq.write_table(scan.replace_schema_metadata({"stamp": scan.schema.metadata[b"stamp"]}), path)
    read, original = [], places.read
    monkeypatch.setattr(places, "read", lambda at, limit: read.append(Path(at).name) or original(at, limit))
    assert store.embed("set", tiny_vit).labels == ["cat"]
    assert "a.cls" in read and "a.jpg" not in read


def test_classes_that_look_alike_are_refused_unless_they_are_folders(store, tiny_vit):
    folders = store.embed(write_tar("set.tar", pictures("Cat/a", "NA/b", "cat/c")), tiny_vit)
    assert classified(folders).truth.names == ["Cat", "NA", "cat"]
    for label, cause in (("Cat", r"'Cat' .* a\.jpg .* differ only in case"), ("NA", "a gap or a class")):
        write_files(".", pictures("a", "b") | {"list.csv": f"path,label\na.jpg,{label}\nb.jpg,cat\n"})
        with pytest.raises(InputError, match=cause):
            classified(store.embed("list.csv", tiny_vit))


@pytest.mark.parametrize("name", ["classes.txt", "classes.csv"])
def test_a_blank_between_numbered_names_is_refused(name):
    (path := Path(name)).write_text("\nname\n\nsky\nroad\n\n\n")
    assert read_numbered_names(path) == {0: "sky", 1: "road"}
    path.write_text("sky\n \n\nroad\n")
    with pytest.raises(InputError, match=r"no name in line 2 .* 'road'"):
        read_numbered_names(path)


def test_a_nameless_row_among_numbered_names_is_refused():
    Path("classes.csv").write_text("name,colour\n,black\nsky,blue\n")
    pq.write_table(pa.table({"name": ["sky", None, "road"]}), "classes.parquet")
    for name, place in (("classes.csv", "line 2"), ("classes.parquet", "row 2")):
        with pytest.raises(InputError, match=f"no name in {place}"):
            read_numbered_names(Path(name))
