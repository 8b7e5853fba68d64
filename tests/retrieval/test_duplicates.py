import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images

from retrieval import dedup
from retrieval.duplicates import pairs

CHINA, FLOWER = map(Image.fromarray, load_sample_images().images)


def imported(store, name, rows):
    np.save("rows.npy", rows)
    return store.import_vectors("rows.npy", name=name, space="net")


def test_a_real_model_finds_copies_and_keeps_the_best(cli):
    Path("in").mkdir()
    for name, image in {"china": CHINA, "flower": FLOWER}.items():
        image.save(f"in/{name}-original.png")
        image.save(f"in/{name}-again.jpg", quality=50)
        image.resize((213, 142)).save(f"in/{name}-a-small.jpg")
        image.crop((40, 10, 620, 400)).save(f"in/{name}-cropped.jpg")
    CHINA.crop((0, 0, 380, 427)).save("in/another-view.jpg")
    shutil.copy("in/china-again.jpg", "in/china-copy.jpg")
    groups = cli.json("dedup", "in", "-m", "dinov2-s", "--out", "found")["groups"]
    assert [group[0] for group in groups] == ["china-original.png", "flower-original.png"]
    assert [sorted(group) for group in groups] == [
        sorted(p.name for p in Path("in").glob(f"{n}*")) for n in ("china", "flower")
    ]
    assert len(list(csv.DictReader(Path("found/duplicates.csv").read_text().splitlines()))) == 7


def test_look_alikes_are_no_copies_and_leaks_are_listed(cli, photos, tiny_vit, paint):
    assert len(cli.json("dedup", photos, "-m", tiny_vit, "--vectors-only")["groups"]) >= 3
    assert cli.json("dedup", photos, "-m", tiny_vit, "--out", "none")["groups"] == []
    paint("test/fresh.png", "red", 99)
    shutil.copy(photos / "red/r01.png", "test/same.png")
    Image.open(photos / "blue/b02.png").save("test/saved.bmp")
    leaks = cli.json("dedup", photos, "-m", tiny_vit, "--against", "test", "--out", "leaks")["groups"]
    assert leaks == [["same.png", "red/r01.png"], ["saved.bmp", "blue/b02.png"]]


def test_a_chain_is_not_a_group(store):
    angles = np.radians([0, 12, 25, 37, 90])  # each is within 0.95 of the next, and not of the one after
    imported(store, "chain", np.column_stack([np.cos(angles), np.sin(angles)]))
    assert dedup("chain").groups == [["0", "1"], ["2", "3"]]


@pytest.mark.parametrize("exact_pairs", [10**9, 0], ids=["all pairs", "in cells"])
def test_planted_vectors_large_groups_and_leaks(store, monkeypatch, exact_pairs):
    monkeypatch.setattr(pairs, "EXACT_PAIRS", exact_pairs)
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(2000, 32))
    copied = np.concatenate([np.arange(100), np.full(70, 500)])
    copies = originals[copied] + rng.normal(0, 0.03, (170, 32))
    expected = [["500", *map(str, range(2100, 2170))], *([str(n), str(2000 + n)] for n in range(100))]
    assert dedup(imported(store, "all", np.vstack([originals, copies]))).groups == expected
    leaks = dedup(imported(store, "train", copies), imported(store, "test", originals)).table
    assert dict(zip(leaks["key"].to_pylist(), leaks["copy_of"].to_pylist(), strict=True)) == {
        str(row): str(original) for row, original in enumerate(copied)
    }


def test_bad_input_gets_one_sentence(cli, store, photos, tiny_vit):
    store.embed(photos, tiny_vit, name="mine")
    assert "same dataset" in cli.refused("dedup", "mine", "--against", "mine")
    assert "between 0 and 1" in cli.refused("dedup", "mine", "--threshold", 95)
    shutil.rmtree(photos)
    assert "--vectors-only" in cli.refused("dedup", "mine")


def test_two_things_of_one_outline_are_no_copies(tiny_vit):
    Path("in").mkdir()
    for name, colour in {
        "black.png": "black",
        "black.jpg": "black",
        "blue.png": "navy",
        "grey.png": "grey",
    }.items():
        ImageDraw.Draw(image := Image.new("RGB", (200, 200), "white")).ellipse((20, 80, 180, 120), colour)
        image.save(f"in/{name}")
    assert list(map(sorted, dedup("in", model=tiny_vit).groups)) == [["black.jpg", "black.png"]]


def test_two_crowds_of_one_image_are_one_group(store):
    rng = np.random.default_rng(0)
    crowds = np.repeat(rng.normal(size=32) + rng.normal(0, 0.1, (3, 32)), 12, axis=0)
    assert list(
        map(len, dedup(imported(store, "web", crowds + rng.normal(0, 1e-3, crowds.shape))).groups)
    ) == [36]
