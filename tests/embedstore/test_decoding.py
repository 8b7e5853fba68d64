import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

from embedstore.images.decoding import UnreadableImageError, decode_image
from embedstore.images.preprocessing import preprocess
from embedstore.sources.parts import IMAGE_SUFFIXES, suffix_of
from embedstore.spaces import Preprocessing

RAMP = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
PICTURE = Image.fromarray(np.dstack([RAMP, RAMP[::-1], 255 - RAMP]))


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_exactly_once(format, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(tagged)
    decoded = decode_image(saved(PICTURE, format, exif=tagged.getexif().tobytes()))
    assert decoded.size == upright.size
    assert distance(decoded, upright) < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_look_like_eight(format):
    decoded = decode_image(saved(Image.fromarray(RAMP.astype(np.uint16) * 257), format))
    assert distance(decoded.getchannel("G"), RAMP) == 0


def test_twelve_bits_in_sixteen_and_floats_are_not_black():
    for values in (RAMP.astype(np.uint16) * 16, RAMP.astype(np.float32) / 255):
        assert distance(decode_image(saved(Image.fromarray(values), "TIFF")).getchannel("G"), RAMP) < 1


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")]
)
def test_transparency_lies_on_white(mode, format):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 16, 32))
    decoded = decode_image(saved(image.convert(mode), format))
    assert max(decoded.getpixel((2, 2))) < 5
    assert decoded.getpixel((30, 30)) == (255, 255, 255)


def test_cmyk_palette_and_animation():
    assert distance(decode_image(saved(PICTURE.convert("CMYK"), "JPEG", quality=95)), PICTURE) < 2
    assert distance(decode_image(saved(PICTURE.quantize(), "PNG")), PICTURE) < 4
    frames = saved(PICTURE, "GIF", save_all=True, append_images=[ImageOps.invert(PICTURE)])
    assert distance(decode_image(frames), PICTURE) < 4


def test_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    decoded = decode_image(saved(PICTURE, "PNG", icc_profile=red_and_blue_swapped))
    assert distance(decoded, np.asarray(PICTURE)[..., ::-1]) < 1
    assert distance(decode_image(saved(PICTURE, "PNG", icc_profile=b"nonsense")), PICTURE) == 0


def png_claiming(width, height):
    data = saved(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (saved(PICTURE, "EPS"), "not an image"),
        (saved(PICTURE, "JPEG", quality=100)[:-300], "truncated"),
        (png_claiming(12_000, 12_000), "128 megapixels"),
        (png_claiming(90_000, 90_000), "128 megapixels"),
    ],
    ids=["empty", "html", "postscript", "truncated", "large", "bomb"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_files_are_refused_with_the_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode_image(data)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]),
    st.integers(0, 10_000),
    st.binary(min_size=1, max_size=4),
)
def test_corrupt_bytes_give_rgb_or_a_reason(format, position, noise):
    data = bytearray(saved(PICTURE, format))
    position %= len(data)
    data[position : position + len(noise)] = noise
    try:
        assert decode_image(bytes(data)).mode == "RGB"
    except UnreadableImageError as error:
        assert str(error)


@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from([32, 37]))
def test_preprocessing_lands_on_torchvision_s_pixels(width, height, resize):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    usual = transforms.CenterCrop(32)(transforms.Resize(resize, transforms.InterpolationMode.BICUBIC)(image))
    assert (
        distance(preprocess(image, Preprocessing((32, 32), (resize, resize), (0,) * 3, (1,) * 3)), usual)
        < 1  # rounding; a shift of one pixel gives over 10
    )


def test_public_awkward_files_all_decode(sample_images):
    folder = sample_images("formats")
    files = [path for path in folder.rglob("*.*") if suffix_of(path.name) in IMAGE_SUFFIXES]
    images = {path.relative_to(folder).as_posix(): decode_image(path.read_bytes()) for path in files}
    assert len(images) > 200
    for key, image in images.items():
        if key.startswith("exif-orientation"):
            assert distance(image, images["exif-orientation/Landscape_1.jpg"]) < 8, key
        elif key.startswith("pillow/hopper") and "gray" not in key:
            assert distance(image, images["pillow/hopper.png"]) < 8, key
