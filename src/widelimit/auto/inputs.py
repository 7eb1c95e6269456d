"""What the automatic estimators take: a table, an array, or images of any sizes."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from widelimit._util.arguments import argument
from widelimit._util.checks import Array, real_array, samples
from widelimit._util.errors import WidelimitError
from widelimit._util.ragged import Graph, Ragged
from widelimit._util.rows import dense, is_sparse
from widelimit.auto.recipes import SMALLEST_IMAGE
from widelimit.data.images.decoding import pixels_of
from widelimit.data.images.shaping import Size, common_size, stacked, with_channels
from widelimit.data.request import listed

_log = logging.getLogger(__name__)
_LARGEST_RESCALING = 50
_MOST_DENSE_COLUMNS, _MOST_DENSE_CELLS = 1000, 20_000_000  # a sparse matrix up to both is an ordinary table


def gathered(X: Any, size: Size | None, *, unequal: bool = False) -> Any:
    """A data frame, an array of at least two axes, the rows of a large sparse matrix, or graphs. Images get one size.

    With `unequal`, tokens, sequences and volumes keep their own.
    """
    column = X.iloc[:, 0] if isinstance(X, pd.DataFrame) and X.shape[1] == 1 else X
    if isinstance(column, pd.Series | np.ndarray) and column.ndim == 1 and len(column):
        X = list(column) if isinstance(next(iter(column)), Image.Image | np.ndarray | list | Graph) else X
    if isinstance(X, Graph) or (isinstance(X, list | tuple) and X and _keep_their_sizes(X, unequal and not size)):
        return samples("X", X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return pd.DataFrame(X)
    if is_sparse(X):
        if X.ndim == 2 and (X.shape[1] > _MOST_DENSE_COLUMNS or math.prod(X.shape) > _MOST_DENSE_CELLS):
            return samples("X", X)
        X = dense(X, "An automatic model")
    if np.ma.is_masked(X):
        real_array("X", X)  # refuses it, with the remedy
    if hasattr(X, "to_pandas"):  # Arrow and Polars
        return X.to_pandas()
    if isinstance(X, list | tuple) and X and all(map(_is_picture, X)) and _are_not_alike(X):
        images = [pixels_of(one) if isinstance(one, Image.Image) else np.atleast_3d(one) for one in X]
        return stacked(images, len(images), common_size([image.shape[:2] for image in images], size, False))  # type: ignore[misc]
    try:
        array = np.asarray(X)
    except ValueError:
        raise WidelimitError(
            "X must be a data frame, images, or rows that all have the same length. Samples of unequal size need a "
            f"network that takes them, such as {argument('net', 'transformer2')}."
        ) from None
    if array.dtype.kind in "US" and not isinstance(X, np.ndarray):
        array = np.asarray(X, object)  # or its numbers would turn into text
    return array[:, None] if array.ndim == 1 else array


def plain_labels(y: Any) -> Any:
    """pandas' own types of column as NumPy's."""
    if not isinstance(y, pd.Series | pd.Categorical | list) or np.ndim(y) != 1:
        return y
    if (missing := pd.Series(y, dtype=object).isna().to_numpy()).any():
        raise WidelimitError(f"y has no class for sample {missing.argmax()} (counting from 0). Remove such samples.")
    labels = [str(label) if isinstance(label, pd.Interval) else label for label in y]
    return np.array(labels, object if len({isinstance(label, str) for label in labels}) > 1 else None)


def _keep_their_sizes(items: list[Any] | tuple[Any, ...], may_differ: bool) -> bool:
    """Arrays of two axes are sequences if they share their channels, and otherwise grey images."""
    if any(isinstance(one, Graph) for one in items):
        return True
    if not may_differ or any(isinstance(one, Image.Image) for one in items):
        return False
    try:
        shapes = {np.shape(one) for one in items}
    except ValueError:
        return True  # the checks name the sample
    axes = {len(shape) for shape in shapes}
    return len(shapes) > 1 and (len({shape[-1] for shape in shapes}) == 1 if axes == {2} else not axes <= {2, 3})


def token_array(x: Any, names: Sequence[str] = ()) -> Array:
    """A data frame has a column for each position. One with the `names` of a fit may hold others too."""
    if isinstance(x, pd.DataFrame):
        if missing := [name for name in names if name not in x]:
            raise WidelimitError(f"X lacks the columns {listed(missing)}, which held tokens when the model was fitted.")
        x = x[list(names)] if len(names) else x
        if others := [name for name, kind in x.dtypes.items() if kind.kind not in "biuf"]:
            raise WidelimitError(
                f"This network takes tokens, but these columns hold no numbers: {listed(others)}. Leave them out, or "
                "turn their text into token numbers first."
            )
        x = x.to_numpy(float, na_value=np.nan)
    return samples("X", x)


def _is_picture(value: object) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim in (2, 3))


def _are_not_alike(pictures: list[Any] | tuple[Any, ...]) -> bool:
    return any(isinstance(one, Image.Image) for one in pictures) or len({one.shape for one in pictures}) > 1


def training_array(x: Array, size: Size | None, *, may_be_grey: bool, shrink: bool) -> Array:
    x = samples("X", x)
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        _log.warning("Channels come last, so these images have %d. If not, use x.transpose(0, 2, 3, 1).", x.shape[3])
    if x.ndim == 3 and (size or (may_be_grey and min(x.shape[1:]) >= SMALLEST_IMAGE)):
        x = x[..., None]
    return _at_size(x, common_size([x.shape[1:3]], size, shrink)) if x.ndim == 4 else x  # type: ignore[list-item]


def array_like_training(x: Array, training: Array) -> Array:
    """Images get the training images' size and channels. The estimator refuses any other difference."""
    x, shape = samples("X", x), training.shape[1:]
    if isinstance(x, Ragged):
        return x
    if len(shape) == 2 and x.shape[1:] == (*shape, 1):
        return x[..., 0]
    if len(shape) != 3 or x.ndim < 3:
        return x
    if x.shape[1:] == (shape[2], *shape[:2]) != shape or (x.ndim == 3 and x.shape[2] < SMALLEST_IMAGE):
        return x  # channels first, or one image with no axis of samples
    x = x[..., None] if x.ndim == 3 else x
    old, new = (float(np.abs(images[:100], dtype=np.float64).max()) for images in (training, x))
    if not old / _LARGEST_RESCALING <= new <= old * _LARGEST_RESCALING:
        _log.warning("These pixels reach %.3g, and the training images' %.3g. Are their scales the same?", new, old)
    return with_channels(_at_size(x, common_size([x.shape[1:3]], shape[:2], False)), shape[2])  # type: ignore[list-item, arg-type]


def _at_size(images: Array, size: Size) -> Array:
    return images if images.shape[1:3] == size else stacked(images, len(images), size)
