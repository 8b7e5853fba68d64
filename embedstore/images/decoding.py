"""Bytes to upright sRGB pixels, as a person sees the image in a viewer."""

import io
import math
import threading
import warnings
from functools import lru_cache

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from embedstore.errors import InputError

MAX_PIXELS = 128_000_000
BACKGROUND = "white"

# Only raster formats: left to itself, Pillow would hand an EPS file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Giant images take turns, so that peak memory does not grow with the number of threads.
_GIANT_PIXELS = 32_000_000
_giant_turn = threading.Lock()

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides instead
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # odd metadata, sound pixels


class UnreadableImageError(InputError):
    """The message says why, without naming the file."""


def decode_image(data: bytes, *, enough: int | None = None) -> Image.Image:
    """The first frame, in mode RGB, with transparency laid on white.

    A JPEG comes out smaller, and far sooner, if both its sides stay at least `enough` pixels.
    """
    if not data:
        raise UnreadableImageError("the file is empty")
    too_large = f"the image has more than {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        pixels = image.width * image.height
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        if enough and image.format in ("JPEG", "MPO"):
            image.draft(None, (enough, enough))
        if pixels <= _GIANT_PIXELS:
            return _as_seen(image)
        with _giant_turn:
            return _as_seen(image)
    except Image.DecompressionBombError:
        raise UnreadableImageError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("the file is not an image, or its header is damaged") from None
    except MemoryError:
        raise UnreadableImageError("there was not enough memory to decode the image") from None
    except Exception as error:  # the decoders raise anything from OSError to SyntaxError on bad bytes
        raise UnreadableImageError(f"the image is damaged: {' '.join(str(error).split())}") from error


def format_of(data: bytes) -> str:
    """A file suffix for an image that is known to decode."""
    return str(Image.open(io.BytesIO(data), formats=_FORMATS).format).lower().replace("jpeg2000", "jp2")


def pixel_count(data: bytes) -> int:
    """At its full size, from the header alone. Zero if that cannot be read."""
    try:
        return math.prod(Image.open(io.BytesIO(data), formats=_FORMATS).size)
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except Exception:  # as in decode_image, which names the cause
        return 0


def _as_seen(image: Image.Image) -> Image.Image:
    image.load()
    turn = _upright_turn(image)
    profile = image.info.get("icc_profile")

    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    elif image.mode == "P":
        image = image.convert("RGB")

    to_srgb = _srgb_transform(profile, image.mode) if profile else None
    if to_srgb is not None:
        image = to_srgb.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")

    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha)
    return image if turn is None else image.transpose(turn)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the metadata, and fails on tags that viewers skip.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError):
        return None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photograph white."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16") or image.format == "PPM":
        # Instruments save 8 to 12 bits in 16. At full range that would be a black square.
        black, white = 0.0, next(2.0**used - 1 for used in (8, 10, 12, 16) if values.max() < 2**used)
    else:  # 32-bit and floating-point files state no range
        black, white = min(0.0, float(values.min())), max(1.0, float(values.max()))
    grey = Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do. Like a viewer, this ignores a profile that it cannot use."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
