import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

SHADES = {0: (220, 30, 30), 3: (30, 200, 40), 7: (30, 40, 220), 255: (0, 0, 0)}


@pytest.fixture
def task(photos, paint):
    """Beside the 36 `photos`, three labelled and four test images of each colour."""
    for colour in ("red", "green", "blue"):
        for number in range(3):
            paint(f"labelled/{colour}/{number}.png", colour, 100 + number)
        for number in range(4):
            paint(f"test/{colour}/{number}.png", colour, 200 + number)


@pytest.fixture
def quick(tiny_vit):
    """The arguments of a distillation that takes a second."""
    return [
        "--model",
        tiny_vit,
        "--student",
        "test_resnet",
        "--no-pretrained",
        "--image-size",
        32,
        "--batch-size",
        12,
    ]


@pytest.fixture
def scenes():
    """Images whose left and right parts each have the colour of their value in the mask."""

    def scenes(folder, count, seed):
        rng = np.random.default_rng(seed)
        for part in ("images", "masks"):
            Path(folder, part).mkdir(parents=True)
        for number in range(count):
            mask = np.empty((48, 64), np.uint8)
            edge = rng.integers(24, 40)
            mask[:, :edge], mask[:, edge:] = np.roll([0, 3, 7], number)[:2]
            mask[:2] = 255
            pixels = np.array([SHADES.get(value, (0, 0, 0)) for value in range(256)])[mask] + rng.normal(
                0, 15, (48, 64, 3)
            )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                f"{folder}/images/{number}.jpg", quality=95
            )
            Image.fromarray(mask).save(f"{folder}/masks/{number}.png")

    return scenes


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """A convolutional network with batch norms and seeded random weights, as a local model folder."""
    folder, shape = tmp_path_factory.mktemp("tiny-resnet"), {"output_stride": 8, "zero_init_last": False}
    torch.manual_seed(0)
    save_file(
        timm.create_model("test_resnet", num_classes=0, **shape).state_dict(), folder / "model.safetensors"
    )
    record = {"input_size": [3, 32, 32], "num_classes": 0}
    config = {"architecture": "test_resnet", "model_args": shape, "pretrained_cfg": record}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
