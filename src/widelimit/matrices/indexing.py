"""Copying blocks out of matrices quickly."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.matrices.grid import Grid, Region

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


class Cut(NamedTuple):
    """What one tile gives to one block. `rows` and `columns` hold the places in the block, and then in the tile."""

    block: int
    transposed: bool
    rows: tuple[Indices, Indices]
    columns: tuple[Indices, Indices]

    def taken_from(self, tile: Array) -> Array:
        return gathered(tile, self.rows[1], self.columns[1])

    def paste(self, values: Array, blocks: list[Array]) -> None:
        block = blocks[self.block]
        (block.T if self.transposed else block)[outer(self.rows[0], self.columns[0])] = values


class BlockPlaces:
    """Where the entries of several blocks, each given as (rows, columns), lie in a grid's tiles."""

    def __init__(self, requests: Sequence[tuple[Array, Array]], grid: Grid) -> None:
        self._places = [(_by_tile(rows, grid.row_edges), _by_tile(cols, grid.column_edges)) for rows, cols in requests]
        self._symmetric = grid.symmetric

    def cuts(self, region: Region) -> Iterator[Cut]:
        for block, (rows, columns) in enumerate(self._places):
            if region.top in rows and region.left in columns:
                yield Cut(block, False, rows[region.top], columns[region.left])
            if self._symmetric and not region.triangular and region.top in columns and region.left in rows:
                yield Cut(block, True, columns[region.top], rows[region.left])


def _by_tile(indices: Array, edges: tuple[int, ...]) -> dict[int, tuple[Indices, Indices]]:
    """By a tile's first index: where in `indices` its members stand, and where they are in the tile."""
    starts = np.array(edges)[np.searchsorted(edges, indices, side="right") - 1]
    order = np.argsort(starts, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(starts[order])) + 1)
    return {int(starts[at[0]]): (as_slice(at), as_slice(indices[at] - starts[at])) for at in groups}
