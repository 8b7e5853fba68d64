import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from layouts import picture, write_files, write_img2dataset


def keys(result):
    return [hit["key"] for hit in result["hits"]]


def test_real_models_find_a_photograph_by_words_and_by_a_crop(cli, photos):
    for path in sorted(photos.rglob("*.png"))[3:]:
        path.unlink()
    for file in load_sample_images().filenames:
        shutil.copy(file, photos)
    Image.open(photos / "china.jpg").crop((0, 0, 400, 400)).save("crop.png")
    result = cli.json(
        "search", photos, "--text", "an orange flower", "--text", "a pagoda", "--image", "crop.png", "-k", 1
    )
    assert keys(result) == ["flower.jpg", "china.jpg", "china.jpg"]


def test_by_image_by_key_and_by_many(cli, photos, tiny_vit, forward_passes):
    cli.json("embed", photos, "-m", tiny_vit)
    forward_passes.clear()
    by_image = cli.json("search", "photos", "--image", photos / "red/r03.png", "-k", 12)
    assert keys(by_image)[0] == "red/r03.png" and {hit["label"] for hit in by_image["hits"]} == {"red"}
    assert by_image["hits"][0]["score"] == pytest.approx(1) and not forward_passes
    assert keys(cli.json("search", "photos", "--key", "red/r03.png", "-k", 12)) == keys(by_image)
    assert len(keys(cli.json("search", "photos", "--key", "red/r03.png", "-k", 5000))) == 36
    assert "red/r03.png" in cli("search", "photos", "--key", "red/r03.png").out

    cli.json("search", "photos", "--queries", photos / "blue", "-k", 2, "--out", "hits.parquet")
    hits = pq.read_table("hits.parquet").to_pydict()
    assert (
        hits["key"][::2] == [f"blue/{query}" for query in hits["query"][::2]] and hits["rank"] == [1, 2] * 12
    )


@pytest.mark.parametrize(
    ("file", "content"),
    [("texts.txt", "a cat, text\n\n=a dog\n"), ("texts.csv", "\ufeffid;Query\r\n1;a cat, text\r\n2;=a dog")],
)
def test_a_file_of_texts(cli, photos, tiny_clip, file, content):
    Path(file).write_text(content, encoding="utf-8")
    result = cli.json("search", photos, "-m", tiny_clip, "--texts", file, "-k", 1, "--out", "hits.csv")
    assert [hit["query"] for hit in result["hits"]] == ["a cat, text", "=a dog"]
    assert '"\'=a dog"' in Path("hits.csv").read_text()


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["label=cat"], "ab"),
        (["label = cat", "label=dog"], "abc"),
        (["label!=cat"], "cd"),
        (["year>=2021", "caption~BEACH"], "c"),
        (["year<2020.5"], "a"),
        (["label=.*"], ""),
    ],
)
def test_filters(cli, tiny_vit, conditions, expected):
    rows = "path,label,year,text\na.jpg,cat,2020,a beach\nb.jpg,cat,2021,\nc.jpg,dog,2022,Beaches\nd.jpg,,,\n"
    write_files("in", {"list.csv": rows} | {f"{name}.jpg": picture(n) for n, name in enumerate("abcd")})
    result = cli.json(
        "search", "in/list.csv", "-m", tiny_vit, "--key", "a.jpg", *(f"--where={c}" for c in conditions)
    )
    assert sorted(key[0] for key in keys(result)) == list(expected)


def test_numbers_that_were_read_as_text_are_not_ordered_as_text(cli, tiny_vit):
    rows = 'path,price\na.jpg,"1,200"\nb.jpg,900\n'
    write_files("in", {"list.csv": rows, "a.jpg": picture(0), "b.jpg": picture(1)})
    assert "does not suit" in cli.refused(
        "search", "in/list.csv", "-m", tiny_vit, "--key", "a.jpg", "--where", "price>=1000"
    )


def test_images_are_copied_out_of_their_tars_as_a_source(cli, store, tiny_vit):
    write_img2dataset("gallery", "webdataset")
    cli.json(
        "search", "gallery", "-m", tiny_vit, "--key", "00001.tar/000010002.jpg", "-k", 3, "--out", "found"
    )
    assert Path("found/1-000010002.jpg").read_bytes() == picture(10002)
    found = store.embed("found", tiny_vit)
    assert (len(found), found.counts.computed, found.column("caption")[0].as_py()) == (3, 0, "text 10002")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("photos", "Say what to look for"),
        ("photos --key nothing", "no image with the key"),
        ("photos --image nothing.jpg", "Cannot read"),
        ("photos --image rows.npy", "not an image"),
        ("photos --text cat", "no text tower"),
        ("photos --key red/r00.png --where size>1", "no column 'size'"),
        ("photos --key red/r00.png --where label", "Write a condition"),
        ("photos --key red/r00.png --where offset>big", "does not suit"),
        ("photos --key red/r00.png --out hits.xlsx", "must end in"),
        ("photos --queries rows", "has no vectors of"),
        ("rows --queries photos", "cannot embed images"),
        ("rows --image photos/red/r00.png", "cannot embed images"),
        ("rows --key 1 --out found", "has no images"),
    ],
)
def test_bad_input_gets_one_sentence(cli, store, photos, tiny_vit, arguments, cause):
    store.embed(photos, tiny_vit)
    np.save("rows.npy", np.eye(48))  # as wide as the model's, and still another space
    store.import_vectors("rows.npy", name="rows", space="net")
    assert cause in cli.refused("search", *arguments.split())
