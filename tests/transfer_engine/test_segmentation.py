from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from embedstore import View
from transfer_engine import Bundle
from transfer_engine.examples.masks import segmented


def test_from_a_few_masks_to_new_ones(cli, scenes, quick, browser):
    for seed, (folder, count) in enumerate({"labelled": 6, "pool": 12, "test": 3}.items()):
        scenes(folder, count, seed)
    Path("classes.txt").write_text("Name\nroad\n1\n2\ntree\n4\n5\n6\nsky\n")
    data = ["--labelled", "labelled", "--transfer", "pool", "--test", "test", "--classes", "classes.txt"]
    settings = ["--image-size", 64, "--batch-size", 6, "--views", 2, "--epochs", 20, "--finetune-epochs", 3]
    outcome = cli("distill", *data, *quick, *settings, "--out", "model")
    assert outcome.status == 0 and "labelled set holds 2 test images" in outcome.err  # of like edges
    assert f"{(4 * 8 + 7 * 2 + 3) * 16 * 48 * 2 / 1e3:.1f} kB of disk" in outcome.err
    bundle = Bundle.open("model")
    assert (bundle.classes, bundle.mask_values) == (["road", "tree", "sky"], [0, 3, 7])
    assert bundle.metrics["mean_iou"] > 0.75 and bundle.metrics["teacher_mean_iou"] > 0.75

    assert "give --out a folder" in cli.refused("predict", "model", "test/images", "--out", "masks.csv")
    assert cli.json("predict", "model", "test", "--out", "drawn")["images"] == 3
    drawn, true = (
        np.array([Image.open(f"{folder}/{n}.png") for n in range(3)]) for folder in ("drawn", "test/masks")
    )
    ious = [
        ((drawn == v) & (true == v)).sum() / (((drawn == v) | (true == v)) & (true != 255)).sum()
        for v in (0, 3, 7)
    ]
    assert np.mean(ious) == pytest.approx(bundle.metrics["mean_iou"], abs=0.01)

    page = browser.new_page()
    page.goto(Path("model/report.html").absolute().as_uri())
    assert page.locator(".masks img").count() == 3 * 4


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "I;16"])
def test_masks_as_people_save_them(store, scenes, tiny_vit, mode):
    scenes("data", 3, 0)
    clean = Image.open("data/masks/1.png")
    saved = Image.fromarray(np.array(clean, np.uint16)) if mode == "I;16" else clean.convert(mode)
    if mode == "P":
        saved.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    saved.save("data/masks/1.PNG")
    Path("data/masks/1.png").unlink()
    truth = segmented(store.embed("data/images", tiny_vit), Path("data/masks"), 255, None).truth
    assert truth.values == [0, 3, 7]
    expected = np.select([np.array(clean) == value for value in truth.values], [0, 1, 2], -1)
    np.testing.assert_array_equal(truth.of(1, [View((0.5, 0, 1, 1), True)], None)[0], expected[:, :31:-1])


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("1.png", np.zeros((24, 32), np.uint8), "1.png is 32x24, but its image is 64x48"),
        ("9.png", np.zeros((48, 64), np.uint8), "9.png matches no image"),
        ("1.bmp", np.zeros((48, 64), np.uint8), "shares its name"),
        ("1.png", np.full((48, 64, 3), (9, 0, 0), np.uint8), "is in colour"),
        ("1.png", None, "save it as a PNG"),
    ],
)
def test_bad_masks(cli, scenes, quick, name, mask, message):
    scenes("data", 3, 0)
    Image.fromarray(np.zeros((48, 64), np.uint8) if mask is None else mask).save(
        f"data/masks/{name}", "JPEG" if mask is None else None
    )
    assert message in cli.refused(
        "distill", "--labelled", "data", "--transfer", "data", *quick, "--out", "model"
    )


def test_black_and_white_masks_are_not_taken_for_one_class_and_void(cli, scenes, quick):
    scenes("data", 3, 0)
    for path in Path("data/masks").iterdir():
        Image.open(path).point(lambda value: 255 * (value == 3)).save(path)
    arguments = ["distill", "--labelled", "data", "--transfer", "data", *quick, "--out", "model", "--dry-run"]
    assert "--void none" in cli.refused(*arguments)
    assert cli(*arguments, "--void", "none").status == 0
