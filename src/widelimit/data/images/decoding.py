"""Encoded pictures, as a viewer would show them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from widelimit._util.checks import Array
from widelimit._util.errors import FileFormatError, ResourceError, WidelimitError
from widelimit.data.images.shaping import Size
from widelimit.data.limits import MOST_PIXELS, at_most

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_TURNS = {  # that set each of EXIF's orientations upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def _opened(source: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        ignoring = warnings.catch_warnings(action="ignore")  # of a size that we check, and of damaged tags
        # Given a path, Pillow maps a TIFF into memory, and then scrambles a turned one.
        stream = source.open("rb") if isinstance(source, Path) else source
        with stream, ignoring, Image.open(stream, formats=_FORMATS) as image:
            at_most(MOST_PIXELS, image.width * image.height, "pixels", name, "Scale it down.")
            yield image
    except WidelimitError:
        raise
    except Image.DecompressionBombError:
        raise ResourceError(f"{name} has more pixels than the limit of {MOST_PIXELS:,}. Scale it down.") from None
    except UnidentifiedImageError:
        raise FileFormatError(
            f"{name} cannot be decoded: it is damaged, or no picture. Replace or remove it."
        ) from None
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise FileFormatError(f"{name} cannot be decoded ({error}). Replace or remove it.") from None


def is_picture(content: bytes) -> bool:
    try:
        size_of(io.BytesIO(content), "An image")
    except FileFormatError:
        return False
    return True


def size_of(source: Path | IO[bytes], name: str) -> Size:
    """From the file's header alone."""
    with _opened(source, name) as image:
        turned = image.format != "TIFF" and _orientation(image) >= 5  # a TIFF states its size as turned
        return image.size if turned else image.size[::-1]


def _orientation(image: Image.Image) -> int:
    """1, which is upright, if the tag is absent or damaged. Viewers ignore such a tag too."""
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own would decode the whole image
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return next((number for number in _TURNS if number == value), 1)


def decoded(source: Path | IO[bytes], name: str, enough: int | None = None) -> Array:
    """A large JPEG skips its finest detail, as long as `enough` pixels are left on each side."""
    with _opened(source, name) as image:
        if enough:
            image.draft(None, (enough, enough))
        return pixels_of(image)


def pixels_of(picture: Image.Image) -> Array:
    """(height, width, 1 or 3), upright, on a white ground. Sixteen bits are brought to the scale of bytes."""
    picture.load()  # which turns a TIFF, and finds a tag that follows a PNG's pixels
    # Pillow's exif_transpose writes all the tags again, and fails on any that has the wrong type.
    image = picture.transpose(_TURNS[turn]) if (turn := _orientation(picture)) in _TURNS else picture
    if image.mode.startswith("I"):
        sixteen = image.mode != "I" or picture.format in ("PNG", "PPM")
        return np.asarray(image, np.float32)[..., None] / (257 if sixteen else 1)
    mode = "F" if image.mode == "F" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))
