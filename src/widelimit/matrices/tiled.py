"""A Gram matrix as tiles, which a keeper holds in memory, holds on disk, or computes again."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.progress import Advance, Progress
from widelimit._util.threads import run_all, thread_count
from widelimit.matrices import on_card
from widelimit.matrices.base import Gram
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.indexing import BlockPlaces
from widelimit.matrices.on_card import CardTiles
from widelimit.matrices.products import MOST_COMPILED_VECTORS, tile_products
from widelimit.matrices.source import Source, SourceGram

_SMALLEST_PARALLEL_BYTES = 20_000_000
Result = TypeVar("Result")


class Keeper(Protocol):
    readers: int  # the threads that may call `ready` at once

    @property
    def precision(self) -> float: ...

    def keeps(self, region: Region) -> bool: ...

    def ready(self, region: Region) -> Array | None:
        """A tile that needs no computing. It is valid until this thread asks for the next."""

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        """Its values, which the caller must not change. `advance` counts its entries, however they are obtained."""


class InMemory:
    """Keeps as many tiles as fit in `limit` bytes. The others are computed each time."""

    def __init__(self, source: Source, grid: Grid, limit: int, dtype: type = np.float64) -> None:
        self._source, self.precision = source, source.kernel.precision
        self.readers, self._dtype = thread_count(), dtype
        self._kept: dict[Region, Array | None] = {}
        for region in grid:
            limit -= region.bytes * np.dtype(dtype).itemsize // 8
            if limit < 0:
                break
            self._kept[region] = None

    def keeps(self, region: Region) -> bool:
        return region in self._kept

    def ready(self, region: Region) -> Array | None:
        values = self._kept.get(region)
        return None if values is None else values.astype(np.float64, copy=False)

    def tile(self, region: Region, advance: Advance | None = None) -> Array:
        values = self.ready(region)
        if values is None:
            values = self._source.tile(region, advance)
            if self.keeps(region):
                kept: Array = values.astype(self._dtype, copy=False)
                self._kept[region] = kept
                values = kept.astype(np.float64, copy=False)
        elif advance:
            advance(region.entries)
        return values


class TiledGram(SourceGram):
    def __init__(self, source: Source, grid: Grid, keeper: Keeper, spare_bytes: int) -> None:
        super().__init__(source, spare_bytes)
        self._grid, self._keeper, self._keeps_all = grid, keeper, all(map(keeper.keeps, grid))
        self._products = 0
        self._card: CardTiles | None = None

    @property
    def precision(self) -> float:
        return self._keeper.precision

    def _compute(self, progress: Progress, others: Sequence[Gram] = ()) -> None:
        kept = [region for region in self._grid if self._keeper.keeps(region)]
        if not kept:
            super()._compute(progress)
            return
        with self._source.tracked(progress, sum(region.entries for region in kept)) as advance:
            for region in kept:
                self._keeper.tile(region, advance)

    def _compute_diagonal(self) -> Array:
        tiles = (self._keeper.tile(region) for region in self._grid if region.triangular)
        return np.concatenate([tile.diagonal().copy() for tile in tiles])

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        card = self._card_for_products()
        regions = [region for region in self._grid if not card or region not in card.tiles]
        result = card.times(vectors, self.shape[0]) if card else np.zeros((self.shape[0], vectors.shape[1]))

        def multiply(region: Region, tile: Array) -> list[tuple[int, Array]]:
            if card:
                card.offer(region, tile)
            return tile_products(region, tile, vectors, self._symmetric)

        def add(products: list[tuple[int, Array]]) -> None:
            for top, values in products:
                result[top : top + len(values)] += values

        if regions:
            self._visit(regions, multiply, add, progress, vectors.shape[1] <= MOST_COMPILED_VECTORS and not card)
        return result

    def _card_for_products(self) -> CardTiles | None:
        """A second product means a solver, which will ask for many more."""
        self._products += 1
        if self._products == 2 and self._source.kernel._allows_card and self._grid.bytes >= on_card.SMALLEST_BYTES:
            self._card = CardTiles.if_possible(self._symmetric)
        return self._card

    def _visit(
        self,
        regions: list[Region],
        use: Callable[[Region, Array], Result],
        collect: Callable[[Result], object],
        progress: Progress,
        parallel: bool = True,
    ) -> None:
        """`use` tiles that are ready on several threads, and `collect` the results in order, so sums are repeatable.

        The other tiles are computed in this thread, where the kernel has all cores and Ctrl-C can stop it.
        """
        with self._source.tracked(progress, sum(region.entries for region in regions)) as advance:

            def try_ready(region: Region) -> tuple[Region, list[Result]]:
                tile = self._keeper.ready(region)
                return region, [] if tile is None else [use(region, tile)]

            def finish(attempt: tuple[Region, list[Result]]) -> None:
                region, results = attempt
                collect(results[0] if results else use(region, self._keeper.tile(region, advance)))
                advance(region.entries * len(results))

            threads = self._keeper.readers if parallel and self._grid.bytes > _SMALLEST_PARALLEL_BYTES else 1
            if threads > 1:
                run_all(try_ready, regions, threads=threads, finished=finish)
            else:
                for region in regions:
                    finish((region, []))

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        scattered = sum(len(rows) * len(columns) for rows, columns in requests) < self._grid.entries // 2
        if scattered and not self._keeps_all:  # cheaper than computing every tile that they touch
            return [self._source.block(rows, columns) for rows, columns in requests]
        blocks = [np.empty((len(rows), len(columns))) for rows, columns in requests]
        places = BlockPlaces(requests, self._grid)

        def copy(region: Region, tile: Array) -> None:
            for cut in places.cuts(region):
                cut.paste(cut.taken_from(tile), blocks)

        self._visit([region for region in self._grid if any(places.cuts(region))], copy, lambda _: None, None)
        return blocks
