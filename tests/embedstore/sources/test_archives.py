import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedstore import InputError
from embedstore.images.decoding import UnreadableImageError
from embedstore.io import places
from embedstore.sources import archives
from layouts import picture, write_files, write_gallery, write_hugging_face, write_img2dataset, write_tar

PETS = {"cat/a.b.jpg": picture(0), "cat/猫.PNG": picture(1, "PNG"), "dog/a.b.jpg": picture(2)}
LITTER = {"__MACOSX/cat/._a.b.jpg": b"x", "cat/.hidden.jpg": b"x", "notes.md": b"x"}


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return path


def contents(dataset):
    return {key: dataset.image_bytes(key) for key in dataset.keys}


@pytest.mark.parametrize(
    "pack",
    [
        lambda members: write_tar("pets.tar", members),
        lambda members: write_tar("pets.TAR", {f"./{name}": data for name, data in members.items()}),
        lambda members: write_zip("pets.zip", members),
        lambda members: write_zip("pets.zip", members, zipfile.ZIP_STORED),
    ],
)
def test_an_archive_is_its_folder_and_costs_no_forward_pass(store, tiny_vit, pack):
    loose = store.embed(write_files("folder", PETS | LITTER), tiny_vit)
    packed = store.embed(pack(PETS | LITTER), tiny_vit)
    assert (packed.name, packed.counts.computed, packed.failures) == ("pets", 0, [])
    assert (contents(packed), packed.labels) == (PETS, ["cat", "cat", "dog"])
    np.testing.assert_array_equal(packed.vectors(), loose.vectors())


def test_the_same_member_name_in_two_tars_and_brace_patterns(store, tiny_vit):
    write_gallery("shards", tars=4, each=2)
    dataset = store.embed("shards/{001..002}.tar", tiny_vit)
    assert contents(dataset) == {f"00{t}.tar/{n}.jpg": picture(1000 * t + n) for t in (1, 2) for n in (0, 1)}
    assert store.embed("shards/{000,002}.tar", tiny_vit).counts.computed == 2
    assert len(store.embed("shards", tiny_vit)) == 8
    with pytest.raises(InputError, match=r"004\.tar does not exist"):
        store.embed("shards/{003..004}.tar", tiny_vit)
    with pytest.raises(InputError, match="limit of 1,000,000"):
        store.embed("shards/{0..99999}{0..99999}.tar", tiny_vit)


def test_webdataset_captions_classes_and_records_join_by_name(store, tiny_vit):
    members = {
        "v1.2/a.txt": "first",
        "v1.2/a.left.jpg": picture(0),
        "b.jpg": picture(1),
        "c.d.jpg": picture(2),
    }
    members |= {"c.d.txt": "=third", "c.d.cls": "7", "c.d.json": '{"score": 0.5, "hash": "x", "tags": [1]}'}
    table = store.embed(write_tar("one.tar", members), tiny_vit).table.to_pydict()
    assert (table["caption"], table["label"]) == (["first", None, "=third"], ["v1.2", None, "7"])
    assert [table[name][2] for name in ("score", "source_hash", "tags")] == [0.5, "x", "[1]"]


def test_repeated_names_links_and_joined_tars_lose_no_image(store, tiny_vit):
    first = write_tar("first.tar", [("a.jpg", picture(0)), ("a.jpg", picture(1))]).read_bytes()
    with tarfile.open(write_tar("second.tar", {"b.jpg": picture(2)}), "a") as tar:
        for name, target in (("c.jpg", "b.jpg"), ("d.jpg", "/etc/hostname")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
    Path("both.tar").write_bytes(first + Path("second.tar").read_bytes())
    dataset = store.embed("both.tar", tiny_vit)
    assert contents(dataset) == dict(
        zip(["a.jpg", "a.jpg#2", "b.jpg", "c.jpg"], map(picture, [0, 1, 2, 2]), strict=True)
    )
    assert [failure.key for failure in dataset.failures] == ["d.jpg"]


@pytest.mark.parametrize("harm", ["cut in a member", "cut between members", "a broken header"])
def test_a_damaged_tar_is_named_and_keeps_what_came_before(store, tiny_vit, harm):
    path = write_gallery("shards", tars=2, each=4) / "001.tar"
    with tarfile.open(path) as tar:
        third = tar.getmember("2.jpg")
    if harm == "a broken header":
        with path.open("r+b") as file:
            file.seek(third.offset)
            file.write(b"junk")
    else:
        os.truncate(path, third.offset if harm == "cut between members" else third.offset_data + 9)
    dataset = store.embed("shards", tiny_vit)
    assert len(dataset) == 6 and "damaged or cut short" in dataset.failures[0].reason
    assert dataset.failures[0].key.startswith("001.tar")


def test_archives_that_cannot_be_read_in_place_or_safely(store, tiny_vit, monkeypatch):
    Path("a.tar.gz").touch()
    with pytest.raises(InputError, match="decompress"):
        store.embed("a.tar.gz", tiny_vit)
    Path("junk.zip").write_text("no zip")
    with pytest.raises(InputError, match="damaged"):
        store.embed("junk.zip", tiny_vit)
    monkeypatch.setattr(archives, "MAX_FILE_BYTES", 2**20)
    dataset = store.embed(write_zip("bomb.zip", {"a.jpg": picture(0), "b.jpg": bytes(2**21)}), tiny_vit)
    assert dataset.keys == ["a.jpg"] and "limit of 1 MB" in dataset.failures[0].reason


@pytest.mark.parametrize("layout", ["files", "webdataset", "parquet"])
def test_img2dataset(store, tiny_vit, layout):
    dataset = store.embed(write_img2dataset("gallery", layout), tiny_vit)
    assert (len(dataset), dataset.failures, set(dataset.labels)) == (6, [], {None})
    for row in dataset.table.to_pylist():
        number = int(Path(row["key"]).stem)
        assert (row["caption"], row["url"][-9:], row["width"]) == (f"text {number}", f"{number:09}", 40)
        assert dataset.image_bytes(row["key"]) == picture(number)


def test_hugging_face_parquet(store, tiny_vit):
    write_hugging_face("set/data/train-00000-of-00001.parquet", [1, 0, -1, 1, 0])
    dataset = store.embed("set", tiny_vit)
    assert dataset.labels == ["dog", "cat", None, "dog", "cat"]
    assert dataset.keys[1] == "data/train-00000-of-00001.parquet/1.jpg"
    assert list(contents(dataset).values()) == list(map(picture, range(5)))


def test_an_unchanged_tar_is_not_opened_and_a_new_model_reads_it_in_place(
    store, tiny_vit, tiny_clip, monkeypatch
):
    monkeypatch.setattr(places, "SETTLE_SECONDS", 0)
    store.embed(write_gallery("shards"), tiny_vit)
    with monkeypatch.context() as patch:
        patch.setattr(places, "open_file", None)
        assert store.embed("shards", tiny_vit).counts.cached == 24
        assert store.embed("shards", tiny_clip).counts.computed == 24

    before = store.dataset("shards")
    write_tar("shards/001.tar", {"0.jpg": picture(99)})
    with pytest.raises(UnreadableImageError, match="changed"):
        before.image_bytes("001.tar/0.jpg")
    counts = store.embed("shards", tiny_vit).counts
    assert (counts.images, counts.computed) == (17, 1)


def test_a_moved_source_is_pointed_at_again(cli, store, tiny_vit):
    store.embed(write_gallery("shards"), tiny_vit)
    shutil.move("shards", "moved")
    write_gallery("other", tars=1)
    assert "no copy of 'shards'" in cli.refused("relocate", "shards", "other")
    cli.json("relocate", "shards", "moved")
    assert store.dataset("shards", 1).image_bytes("002.tar/1.jpg") == picture(2001)


def test_discover_and_organize_from_a_zip_whose_names_point_outside(cli, photos, tiny_vit):
    members = {f"../../{path.parent.name}/{path.name}": path.read_bytes() for path in photos.rglob("*.png")}
    run = cli.json("discover", write_zip("in.zip", members), "-k", 3, "-m", tiny_vit, "--out", "run")
    assert run["accuracy"] == 1 and "data:image" in Path("run/report.html").read_text()
    cli.json("organize", "run", "--out", "sorted")
    assert {path.read_bytes() for path in Path("sorted").glob("*/*.png")} == set(members.values())


def test_damage_anywhere_in_a_zip_gives_rows_or_a_message(store, tiny_vit):
    whole, rng = write_zip(io.BytesIO(), PETS).getvalue(), np.random.default_rng(0)
    store.embed(write_files("folder", PETS), tiny_vit)
    for trial, place in enumerate(
        [*rng.integers(0, 60, 10), *rng.integers(len(whole) - 200, len(whole), 50)]
    ):
        data = bytearray(whole)
        data[place] = rng.integers(256)
        Path(f"{trial}.zip").write_bytes(data)
        try:
            assert set(contents(store.embed(f"{trial}.zip", tiny_vit)).values()) <= set(PETS.values())
        except InputError as error:
            assert f"{trial}.zip" in str(error)


def test_each_copy_of_a_repeated_name_keeps_its_own_caption(store, tiny_vit):
    members = [("a.jpg", picture(0)), ("b.txt", "b"), ("a.txt", "second"), ("a.jpg", picture(1))]
    members += [("a.txt", "third"), ("a.jpg", picture(2)), ("b.jpg", picture(3)), ("inner.tar", "")]
    dataset = store.embed(write_tar("one.tar", members), tiny_vit)
    assert dataset.column("caption").to_pylist() == [None, "second", "third", "b"]
    assert [failure.key for failure in dataset.failures] == ["inner.tar"]


@pytest.mark.parametrize("inside", [True, False])
def test_an_imagefolder_s_metadata_inside_or_beside_a_zip(store, tiny_vit, inside):
    metadata = {"metadata.csv": "path,label,file_name\nx,tabby,train/é.jpg\n"}
    write_files("set/data", {"notes.md": ""} | ({} if inside else metadata))
    images = {"train/e\u0301.jpg": picture(0), "train/b.jpg": picture(1)}
    write_zip("set/data/images.zip", images | (metadata if inside else {}))
    dataset = store.embed("set", tiny_vit)
    assert (dataset.labels, dataset.failures) == (["tabby", None], [])


def test_parquet_from_other_writers_is_read_or_named(store, tiny_vit):
    write_tar("set/a.tar", {"cat/1.jpg": picture(0), "cat/1.json": '{"category": "Pets"}'})
    note = pa.array(["x"], pa.string_view())
    pq.write_table(pa.table({"image_bytes": [picture(1)], "note": note, "label": [np.nan]}), "set/a.parquet")
    pq.write_table(pa.table({"blob": [picture(2)]}), "set/b.parquet")
    dataset = store.embed("set", tiny_vit)
    assert (dataset.labels, dataset.column("note").to_pylist()) == (["cat", None], [None, "x"])
    assert "'blob'" in dataset.failures[0].reason
