"""Whatever a parser is given, it reads it or names the cause."""

import csv
import io
import json
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from embedstore import InputError
from embedstore.exchange.vector_files import open_vectors
from embedstore.extraction.shares import Shard
from embedstore.io.name_lists import NAME_HEADINGS, read_column
from embedstore.sources.lists import read_list
from embedstore.sources.parts import Scan
from embedstore.sources.patterns import expand
from embedstore.sources.plan import plan_source
from layouts import write_tar

MEMBERS = {
    "cat/é.jpg": b"one" * 9,
    "cat/é.json": b'{"n": 1}',
    "metadata.csv": b"file_name,label\nb.jpg,dog\n",
    "b.jpg": b"two",
}
COLUMNS = ["key", "path", "label", "Label", "text", "embedding", "image", "jpg", "status", "hash", "url", ""]
VALUES = [
    pa.array(values, kind)
    for values, kind in [
        (["a.jpg", "b.jpg"], pa.string()),
        (["a.jpg", None], pa.large_string()),
        (["a.jpg", ""], pa.string_view()),
        (["a.jpg", "a.jpg"], pa.dictionary(pa.int8(), pa.string())),
        ([None, None], pa.null()),
        ([1, 2**64 - 1], pa.uint64()),
        ([True, None], pa.bool_()),
        ([0.5, float("nan")], pa.float16()),
        ([1, 2**62], pa.timestamp("ms")),
        ([1, 2], pa.duration("ns")),
        ([b"\xff", None], pa.binary()),
        ([b"\xff" * 16] * 2, pa.uuid()),
        ([[1.0], [2.0]], pa.list_(pa.float32())),
        ([[1.0], [2.0]], pa.list_(pa.float16(), 1)),
        ([["a"], []], pa.list_(pa.string())),
        ([{"bytes": b"x", "path": "a.jpg"}, None], None),
        ([{"bytes": "x"}, {"bytes": None}], None),
    ]
]

harms = st.lists(st.tuples(st.integers(0, 2**16), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a.jpg", "", "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=2,
)


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=14).map("".join)


def harmed(data, changes):
    data = bytearray(data)
    for place, junk in changes:
        data[place % len(data) : place % len(data) + len(junk)] = junk
    return bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("any-input")


def scanned(path):
    """The rows of a source, without decoding its images."""
    scans = [Scan(part, part.stamps(), None) for part in plan_source(str(path)).parts]
    return [
        row
        for scan in scans
        for _ in [list(scan)]
        for row in scan.table().select(["key", "failure"]).to_pylist()
    ]


@given(
    header=st.integers(0, 5),
    size=st.sampled_from([-(2**40), -1024, -512, -1, 0, 1, 700, 2**40, 2**80]),
    kind=st.sampled_from([b"0", b"1", b"2", b"5", b"x", b"g", b"L", b"K", b"S", b"?"]),
)
@example(header=1, size=-512, kind=b"0")
@example(header=0, size=2**40, kind=b"x")
def test_a_tar_header_with_any_size_and_kind(folder, header, size, kind):
    data = bytearray(write_tar(folder / "a.tar", MEMBERS).read_bytes())
    forged = tarfile.TarInfo("c.jpg")
    forged.size, forged.type = size, kind
    data[1024 * header : 1024 * header + 512] = forged.tobuf(tarfile.GNU_FORMAT)
    (folder / "a.tar").write_bytes(data)
    with suppress(InputError):
        assert len(scanned(folder / "a.tar")) <= len(MEMBERS)


@given(
    records=st.dictionaries(
        st.sampled_from(
            ["size", "path", "linkpath", "mtime", "GNU.sparse.map", "GNU.sparse.size", "hdrcharset"]
        ),
        st.sampled_from(["", "x", "-1536", "-1", "9" * 30, "1,2", "a\0.jpg", "\udcff.jpg", "nan"]),
    )
)
def test_a_tar_with_any_extended_header(folder, records):
    forged = tarfile.TarInfo("c.jpg")
    forged.pax_headers = records
    sound = write_tar(folder / "a.tar", {"a.jpg": b"x"}).read_bytes()
    (folder / "a.tar").write_bytes(sound[:1024] + forged.tobuf() + sound)
    assert scanned(folder / "a.tar")[0] == {"key": "a.jpg", "failure": None}


@given(changes=harms)
@example(changes=[(-22 - 51 + 6, b"\xff")])  # the version that the last member needs
def test_a_zip_with_any_damage(folder, changes):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name, content in MEMBERS.items():
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    (folder / "a.zip").write_bytes(harmed(data.getvalue(), changes))
    with suppress(InputError):
        scanned(folder / "a.zip")


@given(pattern=texts_of("{", "}", ",", "..", "0", "12", "9" * 18, "a", "/", "٣"))
def test_any_pattern(pattern):
    with suppress(InputError):
        assert expand(pattern)


@given(text=texts_of("/", "0", "7", "9" * 9, "-", " ", "²", "٣"))
def test_any_shard(text):
    with suppress(InputError):
        assert Shard.parse(text).shares([]) == []


@given(
    text=texts_of(
        "path", "label", "name", "a.jpg", "1", "1e+999", "NA", "s3://", "http://[", "..", *",;\t\n\r\"' \\\0"
    ),
    top=st.sampled_from(["", "path,label,n\n", "a.jpg\n"]),
    suffix=st.sampled_from(["csv", "txt"]),
)
def test_any_text_as_a_list_or_as_names(folder, top, text, suffix):
    (path := folder / f"list.{suffix}").write_text(top + text)
    with suppress(InputError):
        plan_source(str(path))
    with suppress(InputError):
        assert all(read_column(path, "name", NAME_HEADINGS))


@given(
    captions=st.lists(texts_of("a", "é", "path", *',;|\t\n" ').map(lambda text: f"x{text}x"), min_size=1),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_well_formed_list_is_read_as_written(captions, separator, quoting):
    rows = [("path", "caption"), *((f"{n}.jpg", caption) for n, caption in enumerate(captions))]
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)
    assert read_list("list.csv", 0, data=text.getvalue().encode()).columns["caption"].to_pylist() == captions


@given(records=st.lists(st.dictionaries(st.sampled_from(COLUMNS), json_values), max_size=3))
def test_any_json_as_a_list_or_as_sidecars(folder, records):
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, records)))
    with suppress(InputError):
        plan_source(str(folder / "list.jsonl"))
    members = {}
    for number, record in enumerate(records):
        members |= {f"{number}.jpg": b"x", f"{number}.json": json.dumps(record)}
    assert len(scanned(write_tar(folder / "a.tar", members))) == len(records)


@given(columns=st.lists(st.tuples(st.sampled_from(COLUMNS), st.sampled_from(VALUES)), min_size=1, max_size=3))
def test_parquet_with_any_columns(folder, columns):
    names, values = zip(*columns, strict=True)
    pq.write_table(pa.table(list(values), list(names)), path := folder / "a.parquet")
    with suppress(InputError):
        scanned(path)
    with suppress(InputError):
        read_column(path, "name", NAME_HEADINGS)
    with suppress(InputError):
        list(open_vectors(path, None).blocks())


@given(changes=harms, suffix=st.sampled_from(["npy", "parquet"]))
def test_vectors_with_any_damage(folder, changes, suffix):
    np.save(folder / "v.npy", np.eye(2))
    pq.write_table(pa.table({"key": ["a.jpg", "b.jpg"], "embedding": list(np.eye(2))}), folder / "v.parquet")
    path = folder / f"v.{suffix}"
    path.write_bytes(harmed(path.read_bytes(), changes))
    with suppress(InputError):
        file = open_vectors(path, None)
        assert sum(map(len, file.blocks())) == len(file.table)
