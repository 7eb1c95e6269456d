"""Copying blocks out of matrices quickly."""

from typing import TypeAlias

import numpy as np

from widelimit.core.checks import Array

Indices: TypeAlias = Array | slice


def as_slice(indices: Array) -> Indices:
    """Slices copy several times faster than index arrays."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def outer(rows: Indices, columns: Indices) -> tuple[Indices, Indices]:
    return (rows, columns) if isinstance(rows, slice) or isinstance(columns, slice) else (rows[:, None], columns)


def gathered(matrix: Array, rows: Indices, columns: Indices) -> Array:
    """A view or a copy of matrix[rows × columns]."""
    if isinstance(rows, slice) or isinstance(columns, slice) or not matrix.flags.c_contiguous:
        return matrix[outer(rows, columns)]
    return matrix.take(rows[:, None] * matrix.shape[1] + columns)  # quicker than indexing two axes
