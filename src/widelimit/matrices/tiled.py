"""A Gram matrix as tiles, which a keeper holds in memory, holds on disk, or computes again."""

from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from widelimit.core.checks import Array, spans
from widelimit.core.kernel import precision_of
from widelimit.core.progress import Advance, Progress, tracked
from widelimit.matrices.base import Gram
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.source import Source

_STRIP_BYTES = 1 << 20


class Keeper(Protocol):
    @property
    def precision(self) -> float: ...

    def keeps(self, region: Region) -> bool: ...

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        """Its values, which the caller must not change. `advance` counts its entries, however they are obtained."""


class InMemory:
    """Keeps as many tiles as fit in `limit` bytes. The others are computed each time."""

    def __init__(self, source: Source, grid: Grid, limit: int) -> None:
        self._source, self.precision = source, precision_of(source.kernel)
        self._kept: dict[Region, Array | None] = {}
        for region in grid:
            limit -= region.bytes
            if limit < 0:
                break
            self._kept[region] = None

    def keeps(self, region: Region) -> bool:
        return region in self._kept

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        values = self._kept.get(region)
        if values is None:
            values = self._source.tile(region, advance)
            if self.keeps(region):
                self._kept[region] = values
        elif advance:
            advance(region.entries)
        return values


class TiledGram(Gram):
    def __init__(self, source: Source, grid: Grid, keeper: Keeper, spare_bytes: int) -> None:
        self._source, self._grid, self._keeper, self._spare_bytes = source, grid, keeper, spare_bytes
        self.shape, self._symmetric = source.shape, grid.symmetric
        self._keeps_all = all(map(keeper.keeps, grid))
        self._known_diagonal: Array | None = None

    @property
    def precision(self) -> float:
        return self._keeper.precision

    def compute(self, *, progress: Progress = None) -> Self:
        kept = [region for region in self._grid if self._keeper.keeps(region)]
        if not kept:
            return super().compute(progress=progress)
        with tracked(progress, sum(region.entries for region in kept)) as advance:
            for region in kept:
                self._keeper.tile(region, advance)
        return self

    def _diagonal(self) -> Array:
        if self._known_diagonal is None:
            tiles = (self._keeper.tile(region) for region in self._grid if region.triangular)
            self._known_diagonal = np.concatenate([tile.diagonal().copy() for tile in tiles])
        return self._known_diagonal

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        result = np.zeros((self.shape[0], vectors.shape[1]))
        with tracked(progress, self._grid.entries) as advance:
            for region in self._grid:
                tile, rows, columns = self._keeper.tile(region, advance), region.rows, region.columns
                if not self._symmetric or region.triangular:
                    result[rows] += tile @ vectors[columns]
                    continue
                # A strip is still in cache when its transpose is used.
                for strip in spans(len(tile), max(1, _STRIP_BYTES // tile[0].nbytes)):
                    result[rows][strip] += tile[strip] @ vectors[columns]
                    result[columns] += tile[strip].T @ vectors[rows][strip]
        return result

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        scattered = sum(len(rows) * len(columns) for rows, columns in requests) < self._grid.entries // 2
        if scattered and not self._keeps_all:  # cheaper than computing every tile that they touch
            return [self._source.block(rows, columns) for rows, columns in requests]
        blocks = [np.empty((len(rows), len(columns))) for rows, columns in requests]
        places = [
            (_by_tile(rows, self._grid.row_edges), _by_tile(cols, self._grid.column_edges)) for rows, cols in requests
        ]
        for region in self._grid:
            copies = [
                (block, rows.get(region.top), cols.get(region.left))
                for block, (rows, cols) in zip(blocks, places, strict=True)
            ]
            if self._symmetric and not region.triangular:
                copies += [
                    (block.T, cols.get(region.top), rows.get(region.left))
                    for block, (rows, cols) in zip(blocks, places, strict=True)
                ]
            tile = None
            for block, down, across in copies:
                if down and across:
                    tile = self._keeper.tile(region) if tile is None else tile
                    block[_outer(down[0], across[0])] = tile[_outer(down[1], across[1])]
        return blocks


def _by_tile(indices: Array, edges: tuple[int, ...]) -> dict[int, tuple[Array | slice, Array | slice]]:
    """By a tile's first index: where in `indices` its members stand, and where they are in the tile."""
    starts = np.array(edges)[np.searchsorted(edges, indices, side="right") - 1]
    order = np.argsort(starts, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(starts[order])) + 1)
    return {int(starts[at[0]]): (_as_slice(at), _as_slice(indices[at] - starts[at])) for at in groups}


def _as_slice(indices: Array) -> Array | slice:
    """Slices copy several times faster than index arrays."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def _outer(rows: Array | slice, columns: Array | slice) -> tuple[Array | slice, Array | slice]:
    return (rows, columns) if isinstance(rows, slice) or isinstance(columns, slice) else (rows[:, None], columns)
