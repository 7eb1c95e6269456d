"""Samples as small pictures that a page can hold."""

import base64
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from widelimit._util.checks import Array
from widelimit.auto.recipes import SMALLEST_IMAGE

_LARGEST_SIDE = 96


def are_pictures(shape: tuple[int, ...]) -> bool:
    """Whether samples of this shape are images. A grey one may lack its axis of channels."""
    return len(shape) == 3 or (len(shape) == 2 and min(shape) >= SMALLEST_IMAGE)


def painter(*batches: Array) -> Callable[[Array], str]:
    """A function from a sample to a data URL. All share one scale, from the batches' least value to their greatest."""
    low, high = min(float(batch.min()) for batch in batches), max(float(batch.max()) for batch in batches)

    def paint(sample: Array) -> str:
        pixels = np.atleast_3d(255 * (sample.astype(np.float64) - low) / (high - low or 1))
        pixels = pixels if pixels.shape[2] == 3 else pixels.mean(axis=2)
        picture, file = Image.fromarray(pixels.round().astype(np.uint8)), io.BytesIO()
        if (zoom := _LARGEST_SIDE // max(picture.size)) > 1:  # or a viewer would blur the few pixels
            picture = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
        picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        picture.save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    return paint
