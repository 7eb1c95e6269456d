"""Cutting a space into cells with about the same number of samples, each of which gets a model of its own."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from widelimit._util.checks import Array

_POWER_STEPS = 4
_CLEAR_GAP = 1e-9  # of the values' size, so that rounding cannot carry a sample across a cut


class Cuts(NamedTuple):
    """A binary tree of planes, with its root first. The fields are part of the file format."""

    directions: Array
    thresholds: Array
    children: Array  # below and above each plane: the number of another, or −1 less that of a cell

    @classmethod
    def halving(cls, z: Array, most: int) -> Self:
        """Each cut is across the widest direction, until a cell has at `most` so many rows, or only equal ones."""
        directions, thresholds, nodes, parts = list[Array](), list[float](), list[int](), [np.arange(len(z))]
        for rows in parts:  # which grows
            if len(rows) <= most or not (cut := _middle_cut(z[rows])):
                nodes.append(len(thresholds) - len(nodes) - 1)
                continue
            nodes.append(len(thresholds))
            directions.append(cut[0])
            thresholds.append(cut[1])
            above = z[rows] @ cut[0] > cut[1]
            parts += [rows[~above], rows[above]]
        return cls(np.reshape(directions, (-1, z.shape[1])), np.array(thresholds), np.array(nodes)[1:].reshape(-1, 2))

    @property
    def cells(self) -> int:
        return len(self.thresholds) + 1

    def __call__(self, z: Array) -> Array:
        """Each row's cell."""
        nodes = np.full(len(z), 0 if self.cells > 1 else -1)
        while len(rows := np.flatnonzero(nodes >= 0)):
            at = nodes[rows]
            nodes[rows] = self.children[at, 1 * (np.vecdot(z[rows], self.directions[at]) > self.thresholds[at])]
        return ~nodes


def by_cell(cells: Array) -> Iterator[tuple[int, Array]]:
    """Each cell that occurs, and its places in their order."""
    order = np.argsort(cells, kind="stable")
    numbers, starts = np.unique(cells[order], return_index=True)
    return zip(numbers.tolist(), np.split(order, starts[1:]), strict=False)


def _middle_cut(z: Array) -> tuple[Array, float] | None:
    centred = z - z.mean(axis=0)
    direction = centred[np.argmax(np.vecdot(centred, centred))]
    for _ in range(_POWER_STEPS):
        direction = centred.T @ (centred @ direction)
        direction /= np.linalg.norm(direction) or 1
    values = np.sort(z @ direction)
    gaps = np.flatnonzero(np.diff(values) > _CLEAR_GAP * np.abs(z).max())
    if not len(gaps):
        return None
    at = gaps[np.argmin(np.abs(gaps + 1 - len(z) / 2))]
    return direction, (values[at] + values[at + 1]) / 2
