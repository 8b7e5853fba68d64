"""Small real models, small real images, and a way to run the real command."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
from hypothesis import settings
from PIL import Image
from playwright.sync_api import sync_playwright
from safetensors.torch import save_file

from cli.main import main
from embedstore import Store
from embedstore.backbones.encoder import Encoder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

pytest_plugins = ["servers", "processes", "serving"]

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220)}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_HOME", str(tmp_path / "store"))
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store():
    return Store()


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A two-block timm ViT with seeded random weights, as a local model folder."""
    folder = tmp_path_factory.mktemp("tiny-vit")
    torch.manual_seed(0)
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "init_values": 0.7}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    save_file(model.state_dict(), folder / "model.safetensors")
    record = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape, "pretrained_cfg": record}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The same for open_clip, with a text tower."""
    folder = tmp_path_factory.mktemp("tiny-clip")
    torch.manual_seed(0)
    config = {
        "embed_dim": 24,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2},
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


@pytest.fixture(scope="session")
def paint():
    """Saves noisy, non-square images of one colour."""

    def paint(path, colour="red", seed=0):
        rng = np.random.default_rng([seed, *COLOURS[colour]])
        pixels = rng.normal(COLOURS[colour], 25, (*rng.integers(36, 60, 2), 3))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, "PNG")
        return Path(path)

    return paint


@pytest.fixture
def photos(tmp_path, paint):
    """36 images, in a folder for each of three colours."""
    for colour in COLOURS:
        for number in range(12):
            paint(tmp_path / "photos" / colour / f"{colour[0]}{number:02}.png", colour, number)
    return tmp_path / "photos"


@pytest.fixture
def forward_passes(monkeypatch):
    """The size of each batch that goes through an image network."""
    sizes, encode = [], Encoder.__call__
    monkeypatch.setattr(
        Encoder, "__call__", lambda self, images: sizes.append(len(images)) or encode(self, images)
    )
    return sizes


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Command:
    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def __call__(self, *arguments):
        self._monkeypatch.setattr(sys, "argv", ["embedstore", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *self._capsys.readouterr())

    def json(self, *arguments):
        outcome = self(*arguments, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def refused(self, *arguments):
        """The one line that a fault in the input gets."""
        outcome = self(*arguments)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
        return outcome.err


@pytest.fixture
def cli(capsys, monkeypatch):
    return Command(capsys, monkeypatch)


@pytest.fixture(scope="session")
def sample_images(tmp_path_factory):
    """Unpacks one of the public sample sets, where those lie beside the checkout."""

    def unpack(name):
        archive = Path(__file__).parents[2] / "shared" / "data" / "images" / f"{name}.tar"
        if not archive.is_file():
            pytest.skip(f"the sample set {archive.name} is not beside the checkout")
        folder = tmp_path_factory.mktemp(name)
        shutil.unpack_archive(archive, folder, filter="data")
        return folder / name

    return unpack


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
