"""Images with a class for each pixel: a folder `images`, and beside it `masks`, of PNGs of the same names."""

import hashlib
import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from embedstore import Dataset, InputError, View
from embedstore.images.decoding import MAX_PIXELS
from embedstore.images.preprocessing import replay
from embedstore.io import places
from embedstore.io.files import content_id, printable, user_path
from embedstore.io.name_lists import read_numbered_names
from embedstore.parallel import usable_cores
from embedstore.sources.parts import IMAGE_SUFFIXES, MAX_FILE_BYTES, suffix_of
from embedstore.sources.sidecars import SIDECAR_SUFFIXES
from transfer_engine.examples.examples import VOID, Examples
from transfer_engine.examples.reading import read_image

MOST_CLASSES = 1000


@dataclass(frozen=True)
class Masks:
    """Class c has the value `values[c]` in the files. Any other value is void."""

    names: list[str]
    values: list[int]
    files: dict[int, Path]  # by row
    identity: str

    def of(self, row: int, views: Sequence[View], size: tuple[int, int] | None) -> np.ndarray:
        numbers = np.full(2**16, VOID, np.int16)
        numbers[self.values] = range(len(self.values))
        mask = Image.fromarray(_read_mask(self.files[row]))
        crops = (replay(mask, view) for view in views)
        sized = (crop.resize(size[::-1], Image.Resampling.NEAREST) if size else crop for crop in crops)
        return numbers[np.stack(list(map(np.asarray, sized)))]


def split_folders(data: object) -> tuple[Path, Path] | None:
    """The folders of images and of masks, if `data` is a folder that holds both."""
    if not isinstance(data, str | Path) or not user_path(data).is_dir():
        return None
    inside = {path.name.casefold(): path for path in user_path(data).iterdir() if path.is_dir()}
    return (inside["images"], inside["masks"]) if {"images", "masks"} <= set(inside) else None


def read_class_names(path: Path) -> dict[int, str]:
    """By the value in the masks."""
    names = read_numbered_names(path)
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"{path} has the class '{twice[0]}' twice; give each value a name of its own.")
    return names


def segmented(
    dataset: Dataset, folder: Path, void: int | None, names: dict[int, str] | None, like: Masks | None = None
) -> Examples:
    """The rows with a mask, all checked. `names[v]` names the value v; `like`'s come first."""
    files = _match(dataset, folder)
    with ThreadPoolExecutor(usable_cores()) as pool:
        surveys = list(pool.map(lambda row: _survey(dataset, row, files[row]), files))
    found = {
        value: file for file, (values, _) in zip(files.values(), surveys, strict=True) for value in values
    }
    values = sorted(found.keys() - {void})
    if like is not None:
        if not values:
            raise InputError(f"Every pixel of the masks in {folder} is void; check --void.")
        unlearnt = sorted(set(values) - set(like.values))
        values = like.values + unlearnt
        classes = like.names + [(names or {}).get(value, str(value)) for value in unlearnt]
    elif not 2 <= len(values) <= MOST_CLASSES:
        cure = (
            f"if {void} is a class too, give --void none" if void in found else "each pixel holds its class"
        )
        raise InputError(
            f"The masks in {folder} hold {len(values):,} classes, where 2 to {MOST_CLASSES:,} are needed; "
            f"{cure}."
        )
    elif names is not None and (unnamed := [value for value in values if value not in names]):
        raise InputError(
            f"{found[unnamed[-1]]} has the value {unnamed[-1]}, to which --classes gives no name, or two; "
            "name it once, or give it as --void."
        )
    else:
        classes = [str(value) if names is None else names[value] for value in values]
    identity = content_id([classes, values, list(files), [digest for _, digest in surveys]])
    return Examples(dataset, np.array(list(files)), Masks(classes, values, files, identity))


def _match(dataset: Dataset, folder: Path) -> dict[int, Path]:
    rows = defaultdict(list)
    skipped = (failure.key for failure in dataset.failures if suffix_of(failure.key) not in SIDECAR_SUFFIXES)
    for row, key in enumerate([*dataset.keys, *skipped]):
        rows[_stem(key)].append(row)
    files: dict[int, Path] = {}
    for path in (path for path, _ in places.walk(str(folder)) if suffix_of(path) in IMAGE_SUFFIXES):
        matches = rows[_stem(printable(path))]
        if len(matches) != 1 or matches[0] in files:
            problem = "shares its name with another mask or image" if matches else "matches no image"
            raise InputError(f"The mask {folder / path} {problem}; give each mask the name of its own image.")
        if matches[0] < len(dataset):  # else its image is reported as skipped
            files[matches[0]] = folder / path
    if not files:
        raise InputError(f"{folder} holds no masks; give each labelled image a PNG of the same name there.")
    return dict(sorted(files.items()))


def _stem(path: str) -> str:
    return str(PurePosixPath(path).with_suffix("")).casefold()


def _survey(dataset: Dataset, row: int, file: Path) -> tuple[list[int], str]:
    """The values in a mask, and its checksum."""
    mask, image = _read_mask(file), read_image(dataset, row)
    if mask.shape[::-1] != image.size:
        raise InputError(
            f"The mask {file} is {mask.shape[1]}x{mask.shape[0]}, "
            f"but its image is {image.width}x{image.height}; "
            "save it at the image's size, with nearest-neighbour resizing."
        )
    return np.flatnonzero(np.bincount(mask.ravel())).tolist(), hashlib.sha256(mask.tobytes()).hexdigest()


def _read_mask(file: Path) -> np.ndarray:
    """A palette's indices, or grey levels. Nothing here may convert them as if they were colours."""
    try:
        image = Image.open(io.BytesIO(places.read(str(file), MAX_FILE_BYTES)), formats=("PNG", "BMP", "TIFF"))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        values = np.asarray(ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The mask {file} is damaged, huge, or in a lossy format that blurs classes; save it as a PNG."
        ) from error
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise InputError(
                f"The mask {file} is in colour; save each pixel's class as a grey level or a palette index."
            )
        values = values[..., 0]
    whole = (values != 0 if values.dtype == bool else values).astype(np.uint16)
    if (whole != values).any():
        raise InputError(f"The mask {file} holds values that are not whole numbers from 0 to 65,535.")
    return whole
