"""Encoded pictures, as a viewer would show them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from widelimit.core.checks import Array
from widelimit.core.errors import FileFormatError, ResourceError, WidelimitError
from widelimit.data.images.shaping import Size
from widelimit.data.limits import MOST_PIXELS, at_most

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"}
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations


@contextmanager
def _opened(source: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        ignoring = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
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
    except (OSError, ValueError, SyntaxError) as error:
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
        # PNG's own getexif would decode the whole image, and a TIFF states its size as turned.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return image.size if turned else image.size[::-1]


def decoded(source: Path | IO[bytes], name: str) -> Array:
    with _opened(source, name) as image:
        return pixels_of(image)


def pixels_of(picture: Image.Image) -> Array:
    """(height, width, 1 or 3), upright, on a white ground. Sixteen bits are brought to the scale of bytes."""
    image = ImageOps.exif_transpose(picture) or picture
    if image.mode.startswith("I"):
        sixteen = image.mode != "I" or picture.format in ("PNG", "PPM")
        return np.asarray(image, np.float32)[..., None] / (257 if sixteen else 1)
    mode = "F" if image.mode == "F" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))
