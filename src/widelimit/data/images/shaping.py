"""Bringing images to one size and one number of channels. Saved models depend on how."""

import logging
import math
import numbers
from collections.abc import Iterable, Sequence
from statistics import median_low

import numpy as np
from PIL import Image

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, whole_number
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import budget, require
from widelimit.data.limits import MOST_PIXELS, at_most

_log = logging.getLogger(__name__)
_MOST_PIXELS_KEPT, _PIXELS_WHEN_SHRUNK = 40 * 40, 32 * 32
_SHORTEST_SIDE = 8
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)

Size = tuple[int, int]  # height, width


def checked_size(size: object) -> Size | None:
    if size is None:
        return None
    sides = (size, size) if isinstance(size, numbers.Number) else size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise WidelimitError(f"size must be a number of pixels, or a pair (height, width), not {size!r}.")
    height, width = (whole_number("size", side) for side in sides)
    at_most(MOST_PIXELS, height * width, "pixels", "An image of that size", "Choose a smaller size.")
    return height, width


def common_size(sizes: Sequence[Size], wanted: Size | None, shrink: bool) -> Size:
    """`wanted`, or else the median. That is shrunk if it is large, and either `shrink` is set or the sizes differ."""
    mixed = len(set(sizes)) > 1
    height, width = size = wanted or (median_low(size[0] for size in sizes), median_low(size[1] for size in sizes))
    large = not wanted and (shrink or mixed) and height * width > _MOST_PIXELS_KEPT
    if large:
        factor = math.sqrt(_PIXELS_WHEN_SHRUNK / (height * width))
        height, width = (max(round(side * factor), min(side, _SHORTEST_SIDE)) for side in size)
    if mixed or (height, width) != sizes[0]:
        before = "mixed sizes" if mixed else "{}×{} pixels".format(*sizes[0])
        reason = ", since a kernel's cost grows as the square of the pixels" if large else ""
        remedy = "" if wanted else f" {argument('size')} chooses another size."
        _log.log(
            logging.INFO if wanted else logging.WARNING,
            f"Resizing images of {before} to {height}×{width}{reason}.{remedy}",
        )
    return height, width


def resized(image: Array, size: Size) -> Array:
    """The whole of an image (height, width, channels), stretched if its proportions differ."""
    if image.shape[:2] == size:
        return image
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), -1, 0)
    return np.dstack([np.asarray(Image.fromarray(one).resize(size[::-1], Image.Resampling.BILINEAR)) for one in planes])


def stacked(images: Iterable[Array], count: int, size: Size) -> Array:
    """Grey images become colour if any is."""
    stack = np.empty((0, *size, 0), bool)
    for at, image in enumerate(resized(image, size) for image in images):
        channels, dtype = max(image.shape[2], stack.shape[3]), np.result_type(image, stack)
        if at and {image.shape[2], stack.shape[3]} - {1, channels}:
            raise WidelimitError(
                f"Image {at} has {image.shape[2]} channels, and earlier ones {stack.shape[3]}. Give all the same ones."
            )
        if (channels, dtype) != (stack.shape[3], stack.dtype):
            needed = count * math.prod(size) * channels * dtype.itemsize
            job = f"Holding {count:,} images of {size[0]}×{size[1]}"
            require(needed, budget(None), job, f"Shrink them with {argument('size')}.")
            earlier, stack = stack[:at], np.empty((count, *size, channels), dtype)
            if at:
                stack[:at] = earlier
        stack[at] = image
    return stack


def with_channels(images: Array, channels: int) -> Array:
    """Colour as grey, or grey as colour. Other images stay as they are."""
    if (images.shape[3], channels) == (3, 1):
        return (images @ _LUMINANCE)[..., None]
    return np.repeat(images, 3, axis=3) if (images.shape[3], channels) == (1, 3) else images
