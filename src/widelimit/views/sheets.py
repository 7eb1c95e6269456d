"""Many images as one picture."""

import math

import numpy as np
from PIL import Image

from widelimit._util.checks import Array
from widelimit.auto.recipes import SMALLEST_IMAGE

_GAP = 2  # pixels around each image
_SIDE, _MOST_COLUMNS = 96, 10
_CLIPPED = 0.005  # at each end, or a few extreme pixels would leave the rest grey


def are_pictures(shape: tuple[int, ...]) -> bool:
    """Whether samples of this shape are images. A grey one may lack its axis of channels."""
    return len(shape) == 3 or (len(shape) == 2 and None not in shape and min(shape) >= SMALLEST_IMAGE)


def sheet(images: Array, classes: int | None) -> Image.Image:
    """Each on its own scale. Images that are in the order of their `classes` get a column for each class."""
    images = images.reshape(*images.shape[:3], -1).astype(np.float64)
    images = images if images.shape[3] == 3 else images.mean(axis=3, keepdims=True)
    zoom = max(1, _SIDE // max(images.shape[1:3]))  # or a viewer would blur the few pixels
    height, width = (zoom * side + 2 * _GAP for side in images.shape[1:3])
    columns = classes or min(len(images), max(_MOST_COLUMNS, math.isqrt(len(images))))
    rows = math.ceil(len(images) / columns)
    pixels = np.full((rows, height, columns, width, 3), 255, np.uint8)
    for at, image in enumerate(images):
        low, high = np.quantile(image, [_CLIPPED, 1 - _CLIPPED])
        shades = (255 * (image - low) / (high - low or 1)).clip(0, 255).round()
        row, column = divmod(at, rows)[::-1] if classes else divmod(at, columns)
        pixels[row, _GAP:-_GAP, column, _GAP:-_GAP] = shades.repeat(zoom, axis=0).repeat(zoom, axis=1)
    return Image.fromarray(pixels.reshape(rows * height, columns * width, 3))
