"""Corruptions after Hendrycks and Dietterich (arXiv 1903.12261), for small grey images from 0 to 1.

The kinds are those of SSFA's benchmark, but for frost. The strengths are our own.
"""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def _displaced(image, shifts):
    return ndimage.map_coordinates(image, np.indices(image.shape) + shifts, order=1, mode="reflect")


def _streaked(image, rng, length):
    line = np.zeros((length, length))
    line[length // 2] = 1
    kernel = ndimage.rotate(line, rng.uniform(-45, 45), reshape=False, order=1)
    return ndimage.convolve(image, kernel / kernel.sum())


def _clouds(shape, rng):
    clouds = sum(width * ndimage.gaussian_filter(rng.normal(size=shape), width) for width in (1, 2, 4))
    return (clouds - clouds.min()) / np.ptp(clouds)


def _through_pillow(change):
    return lambda image, _: np.asarray(change(Image.fromarray(np.uint8(255 * image)))) / 255


def _jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=7)
    return Image.open(file)


def _zoomed(image, zoom):
    centre = np.array(image.shape)[:, None, None] / 2
    return _displaced(image, (np.indices(image.shape) - centre) * (1 / zoom - 1))


SEEN = {
    "gaussian noise": lambda image, rng: image + rng.normal(0, 0.25, image.shape),
    "shot noise": lambda image, rng: rng.poisson(5 * image) / 5,
    "impulse noise": lambda image, rng: np.where(
        rng.random(image.shape) < 0.2, rng.integers(2, size=image.shape), image
    ),
    "glass blur": lambda image, rng: ndimage.gaussian_filter(
        _displaced(image, rng.integers(-2, 3, (2, *image.shape))), 0.5
    ),
    "motion blur": lambda image, rng: _streaked(image, rng, 9),
    "fog": lambda image, rng: (image + 1.5 * _clouds(image.shape, rng)) / 2.5,
    "elastic": lambda image, rng: _displaced(
        image, 20 * ndimage.gaussian_filter(rng.normal(size=(2, *image.shape)), (0, 3, 3))
    ),
    "pixelate": _through_pillow(
        lambda image: image.resize((10, 10), Image.BOX).resize(image.size, Image.NEAREST)
    ),
    "jpeg": _through_pillow(_jpeg),
}
UNSEEN = {
    "defocus blur": lambda image, _: ndimage.uniform_filter(image, 5),
    "zoom blur": lambda image, _: np.mean([_zoomed(image, zoom) for zoom in np.linspace(1, 1.3, 8)], axis=0),
    "snow": lambda image, rng: (
        0.15 + 0.85 * image + 3 * _streaked(1.0 * (rng.random(image.shape) < 0.04), rng, 5)
    ),
    "brightness": lambda image, _: image + 0.4,
    "contrast": lambda image, _: image.mean() + 0.2 * (image - image.mean()),
}


def corrupted(image, kinds, rng):
    """Bytes in and out, by one of `kinds` drawn at random."""
    change = list(kinds.values())[rng.integers(len(kinds))]
    return np.uint8(255 * change(image / 255, rng).clip(0, 1))
