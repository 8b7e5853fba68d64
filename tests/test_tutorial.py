"""docs/tutorial.md runs as it is printed, but with tiny default models and a short training."""

import csv
import re
import shlex
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from embedstore.backbones import catalogue
from serving import data_uri
from transfer_engine.distillation import recipe

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
FLOWERS = {"rose": "red", "fern": "green", "cornflower": "blue"}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def newcomer(monkeypatch, paint, tiny_clip, tiny_vit):
    monkeypatch.setitem(catalogue._document()["presets"], "default", [tiny_clip, tiny_vit])
    monkeypatch.setattr("transfer_engine.distillation.distill.DEFAULT_STUDENT", tiny_vit)
    budget = replace(
        recipe.BUDGETS["classification", True], batch_size=12, views=(2, 2), least_steps=60, shown_pixels=0
    )
    for is_cpu in (True, False):
        monkeypatch.setitem(recipe.BUDGETS, ("classification", is_cpu), budget)

    for number in range(36):
        flower, colour = list(FLOWERS.items())[number % 3]
        suffix = "jpg" if number < 3 else ("PNG", "webp", "tiff", "jpeg")[number % 4]
        (folder := Path("collection", f"trip {number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.open(paint("one.png", colour, number)).save(folder / f"IMG_{number + 1:04}.{suffix}")
        shaded = Image.open(file := paint(f"elsewhere/{number}.png", colour, 100 + number))
        shaded.paste("black", (0, 0, 60, 6 + number // 3))  # or it would pass for a copy of a query
        shaded.save(file)
        paint(f"new/{flower}-{number % 6}.png", colour, 200 + number)
    shutil.copy("collection/trip 0/IMG_0005.PNG", "collection/trip 1/IMG_0005 copy.PNG")
    Path("collection/broken.jpg").write_bytes(Path("collection/trip 0/IMG_0001.jpg").read_bytes()[:100])
    Path("collection/notes.docx").write_text("not an image")
    with tarfile.open("gallery.tar", "w") as tar:
        tar.add("elsewhere")
    Path("known.csv").write_text(*blocks("csv"))


def test_the_commands(cli, store, serve):
    *steps, serving = (shlex.split(block)[1:] for block in blocks("sh"))
    for step in steps:
        outcome = cli(*step)
        assert outcome.status == 0, outcome.err
        assert outcome.out.splitlines()[-1].startswith("Next: embedstore ")
        if step[0] == "transfer-set":
            assert f"Next: {blocks('sh')[4]}" in outcome.out
    assert (len(store.dataset("collection")), len(store.dataset("clean"))) == (37, 36)
    with Path("labels.csv").open() as file:
        assert [row["key"].split("-")[0] == row["name"] for row in csv.DictReader(file)] == [True] * 6

    server = serve(*serving[1:])
    [answer] = server.json("/v1/bundles/model/predict", {"images": [data_uri("new/fern-1.png")]})
    assert answer["name"] == "fern"
    assert {cluster["name"] for cluster in server.json("/v1/runs/run")["clusters"]} == set(FLOWERS)


def test_the_python():
    exec(*blocks("python"), names := {})
    labels = names["labels"].to_pydict()
    assert Path("labels.csv").is_file()
    assert np.array_equal([key.split("-")[0] for key in labels["key"]], labels["name"])
    assert "/v1/bundles/{bundle}/predict" in names["app"].openapi()["paths"]
