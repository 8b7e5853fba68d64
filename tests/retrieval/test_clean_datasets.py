"""The dataset that `dedup --name` makes is as good as any other."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from turtle_engine import Run


@pytest.fixture(autouse=True)
def clean(cli, photos, tiny_vit, tiny_clip):
    shutil.copy(photos / "red/r00.png", photos / "red/r00 copy.png")
    cli.json("embed", photos, "-m", tiny_clip, "-m", tiny_vit)
    assert cli.json("dedup", "photos", "-m", tiny_vit, "--name", "clean")["groups"] == [
        ["red/r00.png", "red/r00 copy.png"]
    ]


def test_it_keeps_every_space_and_takes_more(cli, store, tiny_vit):
    assert store.dataset("clean").spaces == store.dataset("photos").spaces
    assert store.dataset("clean").keys == [key for key in store.dataset("photos").keys if "copy" not in key]
    cli.json("discover", "clean", "-m", f"{tiny_vit}@pool=mean", "-k", 3, "--out", "run")
    assert cli.json("evaluate", "run")["accuracy"] == 1


def test_a_copy_that_was_left_out_passes_its_label_on_or_is_named(cli, photos, tiny_vit):
    Image.open(photos / "green/g00.png").save(photos / "small.webp", lossless=True)
    groups = cli.json("dedup", photos, "-m", tiny_vit, "--name", "clean")["groups"]
    resaved = next(group[1] for group in groups if "small.webp" in group)
    discover = "discover", "clean", "-k", 3, "--labels", "known.csv", "--out", "run"

    Path("known.csv").write_text(f"r00 copy.png,rose\nb01.png,sky\n{resaved},leaf\n")
    assert f"left out, such as {resaved}" in cli(*discover).err
    assert Run.open("run").known_labels() == {"red/r00.png": "rose", "blue/b01.png": "sky"}
    Path("known.csv").write_text("key,label\nr00.png,poppy\nr00 copy.png,rose\n")
    cli.json(*discover)
    assert Run.open("run").known_labels() == {"red/r00.png": "poppy"}

    Path("known.csv").write_text(f"key,label\n{resaved},leaf\n")
    assert "that 'clean' left out" in cli.refused(*discover)
    Path("known.csv").write_text("key,label\nzz.png,rose\n")
    assert "is no image of 'clean'" in cli.refused(*discover)


def test_of_identical_files_a_labelled_one_is_kept(cli, photos, tiny_vit):
    shutil.copy(photos / "red/r01.png", photos / "a.png")
    assert ["red/r01.png", "a.png"] in cli.json("dedup", photos, "-m", tiny_vit)["groups"]


def test_its_name_goes_to_no_other_collection_and_old_versions_keep_their_images(cli, store, paint, tiny_vit):
    for number in range(3):
        paint(f"others/{number}.png", "red", 50 + number)
    assert "holds the images of" in cli.refused("dedup", "others", "-m", tiny_vit, "--name", "clean")

    for gallery in ("clean", "others"):
        cli.json("transfer-set", "--queries", "clean", "--gallery", gallery, "--size", 2, "--name", "drawn")
    assert store.dataset("drawn", 1).image_bytes(0) != store.dataset("drawn", 2).image_bytes(0)


def test_it_is_not_organized_into_its_own_source(cli, photos):
    cli.json("discover", "clean", "-k", 3, "--out", "run")
    assert f"source {photos}" in cli.refused("organize", "run", "--out", photos / "sorted")


def test_it_is_a_gallery_that_follows_its_source_and_replaces_no_transfer_set(cli, store, photos, paint):
    paint("queries/0.png", "red", 50)
    draw = "transfer-set", "--queries", "queries", "--gallery", "clean", "--size", 5, "--name"
    cli.json(*draw, "drawn")
    assert "of another kind" in cli.refused(*draw, "clean")
    assert "of another kind" in cli.refused("dedup", "photos", "--name", "drawn")
    cli.json("relocate", "photos", shutil.move(photos, "moved"))
    assert store.dataset("drawn").image_bytes(0)
