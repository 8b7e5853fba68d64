"""The inputs of everything.py, drawn from a seed."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import open_clip
from PIL import Image
from safetensors.torch import save_file

import transfer_engine
from embedstore import Store
from harness import CLIP, tiny_model, write_folder

CLASSES = 20
WIDTHS = {"first": 512, "second": 384}
FACTORS = 32  # real features vary along far fewer directions than they have columns
COPIED_SHARE = 0.02
QUERIES = 1000
IMAGE_SIDE, STUDENT_SIDE = 128, 64


@dataclass(frozen=True)
class Inputs:
    """Those of one size, in `folder`. The models are in the folder above."""

    folder: Path
    rows: int

    @property
    def counts(self):
        """An index needs 20,000 rows, hence the larger gallery."""
        return {"images": self.rows // 10, "rows": self.rows, "gallery rows": 2 * self.rows}

    def __truediv__(self, name):
        return self.folder / name

    def model(self, name):
        return str(self.folder.parent / name)

    def image_files(self, name="images"):
        return sorted((self / name).iterdir())

    def write(self, rng):
        for name in ("images", "uploads"):
            write_folder(self / name, jpegs(self.counts["images"], rng))
        classes = rng.integers(0, CLASSES, self.rows)
        for space, width in WIDTHS.items():
            np.save(self / f"{space}.npy", features(classes, width, rng))
        (self / "labels.csv").write_text("key,label\n" + "".join(f"{n},{c}\n" for n, c in enumerate(classes)))

        count = self.counts["gallery rows"]
        gallery = features(rng.integers(0, 10 * CLASSES, QUERIES + count), WIDTHS["second"], rng)
        copies, originals = QUERIES + rng.permutation(count)[: 2 * int(COPIED_SHARE * count)].reshape(2, -1)
        gallery[copies] = gallery[originals] + rng.normal(scale=0.1, size=gallery[copies].shape)
        np.save(self / "queries.npy", gallery[:QUERIES])
        np.save(self / "gallery.npy", gallery[QUERIES:])


def features(classes, width, rng):
    centres = rng.standard_normal((classes.max() + 1, FACTORS), np.float32)
    factors = 0.8 * centres[classes] + rng.standard_normal((len(classes), FACTORS), np.float32)
    rows = factors @ rng.standard_normal((FACTORS, width), np.float32) / FACTORS**0.5
    return np.float16(rows + 0.5 * rng.standard_normal(rows.shape, np.float32))


def jpegs(count, rng):
    """Smooth fields of colour. A few come a second time, at another quality."""
    colours = None
    for _ in range(count):
        is_copy = colours is not None and rng.random() < COPIED_SHARE
        colours = colours if is_copy else rng.integers(0, 256, (6, 6, 3), np.uint8)
        image = Image.fromarray(colours).resize((IMAGE_SIDE, IMAGE_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 80)) if is_copy else 90)
        yield file.getvalue()


def write_models(folder):
    """With random weights: a tiny ViT, and a CLIP with a tiny image tower beside B/32's text tower."""
    tiny_model(folder)
    (clip := folder / "clip").mkdir()
    vision = {"image_size": 32, "patch_size": 16, "width": 64, "layers": 1}
    config = open_clip.get_model_config(CLIP.architecture) | {"quick_gelu": True, "vision_cfg": vision}
    save_file(open_clip.CLIP(**config).state_dict(), clip / CLIP.file)
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def write_bundle(folder, rng):
    """The default student, barely trained."""
    for name in "ab":
        write_folder(folder / "labelled" / name, jpegs(8, rng))
    transfer_engine.distill(
        folder / "bundle",
        labelled=folder / "labelled",
        models=folder / "tiny",
        recipe=transfer_engine.Recipe(method="scratch", image_size=STUDENT_SIDE, finetune_epochs=1),
        store=Store(folder / "training-store"),
    )
