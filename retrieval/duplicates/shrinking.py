"""From an image to a small square, and from that to a vector of its layout."""

import numpy as np
from PIL import Image

SIDE, LAYOUT_SIDE = 48, 12
LUMA = (0.3, 0.59, 0.11)


def sketch(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def layouts(sketches: np.ndarray) -> np.ndarray:
    """Vectors whose cosine is the correlation of the sketches' coarse shapes."""
    step = SIDE // LAYOUT_SIDE
    bands = sketches.reshape(-1, step, 3 * SIDE).sum(axis=1, dtype=np.uint16)
    cells = bands.reshape(-1, 3 * step) @ np.tile(np.array(LUMA, np.float32) / step**2, step)
    coarse = cells.reshape(-1, LAYOUT_SIDE**2)
    return coarse - coarse.mean(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
