import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstore import InputError
from embedstore.io import places
from embedstore.sources import loose
from embedstore.sources.lists import read_list
from embedstore.sources.patterns import expand
from layouts import picture, write_files

ROWS = [
    {"file_name": "x/2.jpg", "label": "dog", "text": "a dog, asleep", "year": 2020},
    {"file_name": "x/1.jpg", "label": "cat", "text": None, "year": 2021},
]
EXPECTED = {"x/2.jpg": ("dog", "a dog, asleep", 2020), "x/1.jpg": ("cat", None, 2021)}


@pytest.fixture(autouse=True)
def images():
    write_files("set", {f"x/{n}.jpg": picture(n) for n in (1, 2, 3)})


def described(dataset):
    return {row["key"]: (row["label"], row["caption"], row["year"]) for row in dataset.table.to_pylist()}


@pytest.mark.parametrize(
    "text",
    [
        'path,label,caption,year\nx/2.jpg,dog,"a dog, asleep",2020\nx/1.jpg,cat,,2021\n',
        "Path\tClass\tCaption\tyear\r\nx\\2.jpg\tdog\ta dog, asleep\t2020\r\n\r\n./x/1.jpg\tcat\t\t2021",
        "\ufeffMy pets;;;\n;;;\nLABEL;File Name;text;year\n"
        "dog ;x/2.jpg;a dog, asleep;2020\n;;;\ncat;x/1.jpg;;2021\n",
    ],
)
def test_a_list_as_people_save_it(store, tiny_vit, text):
    Path("set/list.csv").write_text(text, encoding="utf-8")
    dataset = store.embed("set/list.csv", tiny_vit)
    assert (described(dataset), dataset.image_bytes(0)) == (EXPECTED, picture(2))


def test_a_parquet_list_and_a_bare_one(store, tiny_vit, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), "set/list.parquet")
    assert described(store.embed("set/list.parquet", tiny_vit)) == EXPECTED
    Path("bare.txt").write_text(f"{tmp_path}/set/x/3.jpg\nset/x/1.jpg\nset/x/9.jpg\n")
    dataset = store.embed("bare.txt", tiny_vit)
    assert [dataset.image_bytes(row) for row in (0, 1)] == [picture(3), picture(1)]
    assert [failure.key for failure in dataset.failures] == ["set/x/9.jpg"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_an_imagefolder_s_metadata_replaces_folder_labels(store, tiny_vit, kind):
    rows = [*ROWS, ROWS[0] | {"file_name": "x/gone.jpg"}]
    if kind == "jsonl":
        Path("set/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    else:
        from pyarrow.csv import write_csv

        (write_csv if kind == "csv" else pq.write_table)(pa.Table.from_pylist(rows), f"set/metadata.{kind}")
    dataset = store.embed("set", tiny_vit)
    assert described(dataset) == EXPECTED | {"x/3.jpg": (None, None, None)}
    assert [failure.key for failure in dataset.failures] == ["x/gone.jpg"]


def test_edited_labels_and_captions_are_noticed_without_a_forward_pass(store, tiny_vit, monkeypatch):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    for word in ("cat", "dog"):
        write_files("set", {"metadata.csv": f"file_name,label\nx/1.jpg,{word}\n", "x/2.txt": word})
        dataset = store.embed("set", tiny_vit)
        assert (dataset.labels[0], dataset.column("caption")[1].as_py()) == (word, word)
    assert dataset.counts.computed == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "call that column 'path'"),
        ("", "call that column 'path'"),
        ("path,label\nx/1.jpg,big, red\n", "line 2"),
        ("path,label,Label\nx/1.jpg,a,b\n", "mean the same"),
        ('path\n"x/1.jpg\n', "quotation marks"),
        ('path\ttext\nx/1.jpg\t"Big cat\nx/2.jpg\ta print, 12"\n', "line 2"),
        ("path\nftp://host/1.jpg\n", "must start with"),
    ],
)
def test_an_ambiguous_list_names_the_cause(cli, tiny_vit, text, cause):
    Path("set/list.csv").write_text(text)
    assert cause in cli.refused("embed", "set/list.csv", "-m", tiny_vit)


def test_a_remote_list_cannot_name_local_files(store, tiny_vit, web, tmp_path):
    Path("set/list.csv").write_text(f"path\n{tmp_path}/set/x/1.jpg\n")
    with pytest.raises(InputError, match="no path within its folder"):
        store.embed(f"{web.url}/set/list.csv", tiny_vit)


def test_braces_expand_as_in_a_shell():
    assert expand("{a,b}-{08..10}") == ["a-08", "a-09", "a-10", "b-08", "b-09", "b-10"]


@given(st.integers(0, 19_999))
def test_removing_a_file_leaves_most_runs_as_they_were(gone):
    names = [f"{number:06}.jpg" for number in range(20_000)]
    before, after = dict(loose.runs(names, str)), dict(loose.runs(names[:gone] + names[gone + 1 :], str))
    assert [name for run in before.values() for name in run] == names
    assert sum(before.get(name) != run for name, run in after.items()) <= 3


def test_a_tsv_with_bare_quotation_marks(store, tiny_vit):
    Path("set/list.tsv").write_text('path\tcaption\nx/1.jpg\t"Tom" the cat\n')
    assert store.embed("set/list.tsv", tiny_vit).column("caption").to_pylist() == ['"Tom" the cat']
    with pytest.raises(InputError, match="does not exist"):
        store.relocate("list", "set/other.tsv")


def test_metadata_that_cannot_be_joined_is_named(store, tiny_vit):
    Path("set/metadata.csv").write_text("id,label\n1,cat\n")
    assert [failure.key for failure in store.embed("set", tiny_vit).failures] == ["metadata.csv"]
    Path("set/metadata.csv").write_text("file_name,label\nx/1.jpg,cat\nx/1.jpg,dog\n")
    with pytest.raises(InputError, match=r"more than one row for x/1\.jpg"):
        store.embed("set", tiny_vit)


def test_numbers_survive_exponents_and_gaps():
    text = "path,score,width,code\na.jpg,5E-01,NA,12e4\nb.jpg,#DIV/0!,7,3\n"
    columns = read_list("list.csv", 0, data=text.encode()).columns.to_pydict()
    assert columns == {"score": [0.5, None], "width": [None, 7], "code": ["12e4", "3"]}


def test_a_caption_is_not_taken_for_the_header():
    listed = read_list("list.tsv", 0, data=b"path\tcaption\na.jpg\tstock, image, cat\n")
    assert listed.columns.to_pydict() == {"caption": ["stock, image, cat"]}


def test_json_lines_with_paths_for_fields_are_refused():
    text = "\n".join(json.dumps({f"{number}.jpg": "cat"}) for number in range(2000))
    with pytest.raises(InputError, match="do not share their fields"):
        read_list("list.jsonl", 0, data=text.encode())
