"""Decoding and resizing plain JPEGs on a GPU, with torchcodec. All other images are left to Pillow."""

import importlib.util
import io
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import ExifTags, JpegImagePlugin

from embedstore.images.preprocessing import resized_shape
from embedstore.spaces import Preprocessing

DEVICE_TYPES = ("cuda",)
MAX_PIXELS = 2**20  # larger ones gain more from Pillow's scaled decoding, and would crowd the device
MAX_ASPECT = 4

_START, _END = b"\xff\xd8", b"\xff\xd9"


def is_available(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and importlib.util.find_spec("torchcodec") is not None


def suits(data: bytes, recipes: Sequence[Preprocessing]) -> bool:
    """Whether this is a whole, upright JPEG of modest size whose colours need no conversion."""
    if not (data.startswith(_START) and data.endswith(_END)) or not all(map(_is_plain, recipes)):
        return False
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # Pillow's own attempt will name the fault
        return False
    modest = image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_ASPECT * min(image.size)
    return upright and modest and image.mode in ("RGB", "L") and "icc_profile" not in image.info


def decode(files: list[bytes], recipes: Sequence[Preprocessing], device: torch.device) -> list[torch.Tensor]:
    """For each recipe, (images, height, width, 3) bytes on the device."""
    from torchcodec.decoders import decode_jpeg

    images = decode_jpeg(files, device=device)
    by_shape = defaultdict(list)
    for row, image in enumerate(images):
        by_shape[image.shape].append(row)
    in_order = torch.tensor([row for rows in by_shape.values() for row in rows]).argsort().to(device)
    stacks = [torch.stack([images[row] for row in rows]) for rows in by_shape.values()]
    return [torch.cat([_fit(stack, recipe) for stack in stacks])[in_order] for recipe in recipes]


def _fit(images: torch.Tensor, recipe: Preprocessing) -> torch.Tensor:
    shape, (height, width) = resized_shape(images.shape[2], images.shape[3], recipe), recipe.size
    resized = F.interpolate(images.float(), shape, mode=recipe.interpolation, antialias=True)
    top, left = round((shape[0] - height) / 2), round((shape[1] - width) / 2)
    cropped = resized[:, :, top : top + height, left : left + width]
    return cropped.round().clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _is_plain(recipe: Preprocessing) -> bool:
    fills = recipe.fit != "inside" and all(r >= s for r, s in zip(recipe.resize, recipe.size, strict=True))
    return fills and recipe.interpolation in ("bicubic", "bilinear")
