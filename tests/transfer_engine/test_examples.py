"""What training must not be shown: copies of test images, and mirror images of another class."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from transfer_engine import Bundle
from transfer_engine.examples import augmentations


def draw_flags(folder, count, seed, *, handed):
    """A pole with a flag. If `handed`, its side is the class; otherwise its height is."""
    rng = np.random.default_rng(seed)
    for number in range(2 * count):
        kind, other = number % 2, number // 2 % 2
        side, low = (kind, 0) if handed else (other, kind)
        image = Image.fromarray(rng.integers(0, 60, (32, 32, 3), np.uint8))
        pen, top = ImageDraw.Draw(image), 4 + 14 * low + rng.integers(3)
        pen.rectangle((15, 2, 16, 30), "white")
        pen.rectangle((3 + 13 * side, top, 15 + 13 * side, top + 8), "white")
        (path := Path(folder, "ab"[kind], f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


@pytest.mark.parametrize("handed", [True, False])
def test_images_are_mirrored_only_if_that_keeps_their_class(cli, store, tiny_vit, handed):
    draw_flags("flags", 8, 0, handed=handed)
    cli.json("tune", "--labelled", "flags", "-m", tiny_vit, "--method", "linear", "--views", 4, "--out", "m")
    views = "".join(file.read_text() for file in Path(store.address, "views").iterdir())
    assert ("true" not in views) == handed
    assert any("a 'a' looks like a 'b'" in note for note in Bundle.open("m").notes) == handed


def test_a_probe_on_cached_vectors_needs_no_file_for_the_check_of_mirroring(cli, store, tiny_vit):
    draw_flags("flags", 8, 0, handed=False)
    store.embed("flags", tiny_vit, name="kept")
    Path("flags/a/0.png").unlink()
    result = cli.json("tune", "--labelled", "kept", "-m", tiny_vit, "--method", "linear", "--out", "m")
    assert result["data"]["labelled"]["images"] == 16


def test_adaptation_does_not_mirror_what_its_source_could_not(cli, tiny_vit, monkeypatch):
    draw_flags("flags", 8, 0, handed=True), draw_flags("new", 8, 1, handed=True)
    cli.json("tune", "--labelled", "flags", "-m", tiny_vit, "--method", "linear", "--out", "m")
    sides, cropped = [], augmentations.cropped

    def watched(images, size, mirror):
        ramp = torch.arange(images.shape[2]).view(1, 1, -1, 1).expand(images.shape)
        sides.extend(cropped(ramp, size, mirror)[:, 0, :2, 0].diff().flatten().tolist())
        return cropped(images, size, mirror)

    monkeypatch.setattr("transfer_engine.adaptation.proxymix.cropped", watched)
    cli.json("adapt", "m", "--unlabelled", "new", "--on", "pixels", "--epochs", 1, "--out", "adapted")
    assert set(sides) == {1}


def test_on_pixels_a_saved_again_test_image_is_not_trained_on(cli, task, tiny_resnet):
    cli.json("tune", "--labelled", "labelled", "-m", tiny_resnet, "--method", "linear", "--out", "m")
    colours = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(colours).resize((96, 96)).save("test/red/field.png")
    Image.fromarray(colours).resize((80, 80)).save("labelled/red/again.jpg", quality=85)
    arguments = "--unlabelled", "photos", "--labelled", "labelled", "--test", "test", "--epochs", 1
    result = cli.json("adapt", "m", *arguments, "--method", "fixmatch", "--out", "adapted")
    assert result["data"]["labelled"]["images"] == 9 and "such as red/again.jpg" in result["notes"][0]
