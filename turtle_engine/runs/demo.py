"""The main job on images that need no download: the handwritten digits that scikit-learn ships.

They are from the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak, 1998).
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from embedstore import InputError, Store
from embedstore.io.files import cache_folder, published
from embedstore.store.store import Model
from turtle_engine.runs.discovery import discover
from turtle_engine.runs.run import Run

DEMO_IMAGES = 600
INK_LEVELS = 16


def demo(
    out: str | Path = "demo-run",
    *,
    images: int = DEMO_IMAGES,
    models: Model | Sequence[Model] | None = None,
    seed: int = 0,
    store: Store | None = None,
) -> Run:
    """Saves the first `images` digits as files in the cache folder, and discovers ten categories in them."""
    store, digits = store or Store(), load_digits()
    if not 10 <= images <= len(digits.target):
        raise InputError(f"The demo takes from 10 to {len(digits.target):,} images, not {images:,}.")
    folder = cache_folder() / f"digits-{images}"
    for number, (ink, digit) in enumerate(zip(digits.images[:images], digits.target, strict=False)):
        if not (path := folder / str(digit) / f"{number:04}.png").exists():
            with published(path, replace=True) as draft:
                Image.fromarray((255 - ink * 255 / INK_LEVELS).astype(np.uint8)).save(draft, "PNG")
    # The built-in vocabulary is for photographs.
    return discover(folder, out, n_clusters=10, models=models, names=[], seed=seed, store=store)
