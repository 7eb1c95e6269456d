"""Stray numbers: a few that lie far from all the others in their column, as typing errors and sentinels do."""

import numpy as np
import pandas as pd

from widelimit._util.arguments import argument
from widelimit._util.checks import Array

_ROWS_PER_STRAY = 20  # on each side. More of them are a population of their own.
_GAP = 2  # times the range of the numbers before it
_ANYWHERE = [[-np.inf], [np.inf]]


def stray_remedy() -> str:
    return f"Check for typing errors. A fit with {argument('preprocess', 'standard')} keeps them."


def usual_ranges(columns: Array) -> Array:
    """The least and the largest number of each column, without its strays. Infinite if there is no telling."""
    ranges = np.full((2, columns.shape[1]), _ANYWHERE)
    for at, column in enumerate(columns.T):
        ordered = np.sort(column[~np.isnan(column)])
        most = len(ordered) // _ROWS_PER_STRAY
        if most and ordered[most] < ordered[-most - 1]:
            ranges[:, at] = -_before_the_gap(-ordered[::-1], most), _before_the_gap(ordered, most)
    return ranges


def believable_ranges(columns: Array, targets: Array) -> Array | None:
    """The usual ranges, but a column keeps its strays if most have a target unlike those of the other rows.

    None for a table with no other strays, whose far values to come deserve belief too.
    `targets` are classes, of shape (n,), or numbers, of shape (n, c).
    """
    ranges = usual_ranges(columns)
    strays = _are_stray(columns, *ranges)
    ordinary = targets[~strays.any(axis=1)]
    if not len(ordinary):
        return ranges
    if targets.ndim == 1:
        unlike = ~pd.Index(targets).isin(ordinary)
    else:
        margin = np.ptp(ordinary, axis=0) / 4
        unlike = np.any((targets < ordinary.min(axis=0) - margin) | (targets > ordinary.max(axis=0) + margin), axis=1)
    kept = 2 * strays[unlike].sum(axis=0) > strays.sum(axis=0)
    return np.where(kept, _ANYWHERE, ranges) if strays[:, ~kept].any() else None


def pulled_in(columns: Array, ranges: Array) -> Array:
    """With each stray at the nearer end of its column's usual range. A number somewhat beyond that range is kept."""
    return np.where(_are_stray(columns, *ranges), np.clip(columns, *ranges), columns)


def _are_stray(values: Array, low: Array | float, high: Array | float) -> Array:
    return np.maximum(low - values, values - high) > _GAP * (high - low)


def _before_the_gap(ordered: Array, most: int) -> float:
    tail = ordered[-most - 1 :]
    return tail[np.argmax(np.append(np.diff(tail) > _GAP * (tail[:-1] - ordered[most]), True))]
