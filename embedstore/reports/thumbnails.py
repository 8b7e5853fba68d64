"""Small copies of images, as data URLs."""

import base64
import io
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from PIL import Image

from embedstore import Dataset, InputError
from embedstore.parallel import usable_cores

SIDE = 112
QUALITY = 70


def thumbnails(dataset: Dataset, rows: Iterable[int]) -> dict[int, str | None]:
    distinct = sorted(set(rows))  # in order, each row group of a Parquet source is read once
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        made = pool.map(lambda row: thumbnail(partial(dataset.image, row, enough=SIDE)), distinct)
        return dict(zip(distinct, made, strict=True))


def thumbnail(load: Callable[[], Image.Image]) -> str | None:
    """None where there is no image, or its file has changed or gone."""
    try:
        image = load()
    except InputError:
        return None
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return data_url(square)


def data_url(image: Image.Image) -> str:
    image.info.clear()  # the report gets shared, and a photograph's metadata can say where it was taken
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=QUALITY, method=2)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
