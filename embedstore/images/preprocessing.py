"""An image to the uint8 array that a backbone takes. Normalisation happens later, on the device."""

import numpy as np
from PIL import Image, ImageOps

from embedstore.images.decoding import decode_image
from embedstore.spaces import Preprocessing
from embedstore.views import WHOLE_IMAGE, View


def replay(image: Image.Image, view: View) -> Image.Image:
    if view == WHOLE_IMAGE:
        return image
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(view.box, image.size * 2, strict=True)
    )
    left, top = min(left, image.width - 1), min(top, image.height - 1)
    crop = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return ImageOps.mirror(crop) if view.mirror else crop


def decode_view(data: bytes, view: View, enough: int | None) -> Image.Image:
    return replay(decode_image(data, enough=enough and int(enough / view.shorter_side)), view)


def preprocess(image: Image.Image, recipe: Preprocessing) -> np.ndarray:
    """(height, width, 3). The geometry is that of torchvision's Resize and CenterCrop, to the pixel."""
    resample = Image.Resampling[recipe.interpolation.upper()]
    height, width = recipe.size
    resized_height, resized_width = resized_shape(image.height, image.width, recipe)

    if resized_height < height or resized_width < width:
        canvas = Image.new("RGB", (width, height), recipe.fill)
        corner = (width - resized_width) // 2, (height - resized_height) // 2
        canvas.paste(image.resize((resized_width, resized_height), resample), corner)
        return np.asarray(canvas)

    # Resampling only the part that survives the crop is faster, and keeps a 1 x 50,000 strip small.
    left, top = round((resized_width - width) / 2), round((resized_height - height) / 2)
    box = (
        left * image.width / resized_width,
        top * image.height / resized_height,
        (left + width) * image.width / resized_width,
        (top + height) * image.height / resized_height,
    )
    return np.asarray(image.resize((width, height), resample, box))


def resized_shape(height: int, width: int, recipe: Preprocessing) -> tuple[int, int]:
    target_height, target_width = recipe.resize
    if recipe.fit == "squash":
        return recipe.resize
    if recipe.fit == "inside":
        scale = min(target_height / height, target_width / width)
        return max(1, round(height * scale)), max(1, round(width * scale))
    if target_height * width >= target_width * height:
        return target_height, target_height * width // height
    return target_width * height // width, target_width
