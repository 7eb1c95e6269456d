"""Checks of what the figures are given."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit._util.checks import Array, real_array
from widelimit._util.errors import WidelimitError

Drawn = TypeVar("Drawn")


def column(name: str, values: ArrayLike, count: int | None = None) -> Array:
    """One number for each sample, from an array of shape (n,) or (n, 1)."""
    array = real_array(name, values).astype(np.float64)
    if array.size != len(array):
        raise WidelimitError(f"{name} must have one number for each sample, not shape {array.shape}. Pick a column.")
    if count is not None and len(array) != count:
        raise WidelimitError(f"{name} must have {count:,} values, not {len(array):,}.")
    return array.ravel()


def table(name: str, values: ArrayLike, shape: tuple[int | None, int | None] = (None, None)) -> Array:
    """An array with two axes. None in `shape` allows any length."""
    array = real_array(name, values).astype(np.float64)
    if array.ndim != 2 or any(wanted not in (None, found) for wanted, found in zip(shape, array.shape, strict=True)):
        rows, columns = (wanted or letter for wanted, letter in zip(shape, "nm", strict=True))
        raise WidelimitError(f"{name} must have shape ({rows}, {columns}), not {array.shape}.")
    return array


def named(name: str, values: Drawn | Mapping[str, Drawn], usual_name: str) -> Mapping[str, Drawn]:
    """A dictionary from the legend's names, or else the one thing that is drawn."""
    if isinstance(values, Mapping) and not values:
        raise WidelimitError(f"{name} is empty. Give at least one.")
    return values if isinstance(values, Mapping) else {usual_name: values}
