"""The dataset that `dedup --name` makes is as good as any other."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def clean(cli, photos, tiny_vit, tiny_clip):
    shutil.copy(photos / "red/r00.png", photos / "red/z.png")
    cli.json("embed", photos, "-m", tiny_clip, "-m", tiny_vit)
    assert cli.json("dedup", "photos", "-m", tiny_vit, "--name", "clean")["groups"] == [
        ["red/r00.png", "red/z.png"]
    ]


def test_it_keeps_every_space_and_takes_more(cli, store, tiny_vit):
    assert store.dataset("clean").spaces == store.dataset("photos").spaces
    assert store.dataset("clean").keys == store.dataset("photos").keys[:-1]
    cli.json("discover", "clean", "-m", f"{tiny_vit}@pool=mean", "-k", 3, "--out", "run")
    assert cli.json("evaluate", "run")["accuracy"] == 1


def test_labels_may_name_a_copy_that_was_left_out(cli):
    Path("known.csv").write_text("key,label\nz.png,rose\nr01.png,rose\nb01.png,sky\n")
    cli.json(*(discover := ("discover", "clean", "-k", 3, "--labels", "known.csv", "--out", "run")))
    Path("known.csv").write_text("key,label\nzz.png,rose\n")
    assert "is no image of 'clean'" in cli.refused(*discover)


def test_it_is_a_gallery_that_follows_its_source_and_replaces_no_transfer_set(cli, store, photos, paint):
    paint("queries/0.png", "red", 50)
    draw = "transfer-set", "--queries", "queries", "--gallery", "clean", "--size", 5, "--name"
    cli.json(*draw, "drawn")
    assert "of another kind" in cli.refused(*draw, "clean")
    assert "of another kind" in cli.refused("dedup", "photos", "--name", "drawn")
    cli.json("relocate", "photos", shutil.move(photos, "moved"))
    assert store.dataset("drawn").image_bytes(0)
