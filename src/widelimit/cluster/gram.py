"""Gram matrices and tables of features whose values stay on the workers, or in a store that they share."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from distributed import Future

from widelimit._util.checks import Array, spans
from widelimit._util.progress import Advance, Progress, tracked
from widelimit.cluster.layout import units
from widelimit.cluster.shards import Shards
from widelimit.cluster.tasks import Blocks, Diagonal, Operation, Product, Rows, SquaredNorms, Times, TransposedTimes
from widelimit.matrices.base import Gram
from widelimit.matrices.feature_source import FeatureGram
from widelimit.matrices.feature_table import FeatureTable, Recipe
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.indexing import BlockPlaces
from widelimit.matrices.on_disk import OnDisk
from widelimit.matrices.source import Source, SourceGram


class ClusterGram(SourceGram):
    def __init__(self, source: Source, grid: Grid, shards: Shards, stored: OnDisk | None, spare_bytes: int) -> None:
        super().__init__(source, spare_bytes)
        self._grid, self._shards, self._stored = grid, shards, stored

    @property
    def precision(self) -> float:
        return self._stored.precision if self._stored else super().precision

    def _compute(self, progress: Progress, others: Sequence[Gram] = ()) -> None:
        self._shards.claim_room()
        if not (shards := self._shards.unfinished(self._shards.all)):
            super()._compute(progress)
            return
        with self._source.tracked(progress, units(shards)) as advance:
            self._shards.compute(shards, advance if progress else None)

    def _prepare_features(self) -> None:
        if self._source.unprepared:  # plain samples are preprocessed on the workers
            self._source.prepare()

    def _compute_diagonal(self) -> Array:
        self._prepare_features()
        return self._shards.stacked(Diagonal(), self.shape[:1], None)

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        with self._source.tracked(progress, self._grid.entries) as advance:
            operation, shape = Product(vectors, self._symmetric), (self.shape[0], vectors.shape[1])
            return self._shards.stacked(operation, shape, advance if progress else None)

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        blocks = [np.empty((len(rows), len(columns))) for rows, columns in requests]
        places = BlockPlaces(requests, self._grid)
        cuts = lru_cache(1)(lambda region: list(places.cuts(region)))  # a tile's results arrive together

        def paste(key: tuple[Region, int], values: Array) -> None:
            region, number = key
            cuts(region)[number].paste(values, blocks)

        self._prepare_features()
        self._shards.apply(Blocks(places), paste)
        return blocks


class ClusterTable(FeatureTable):
    def __init__(self, recipe: Recipe, shards: Shards) -> None:
        super().__init__(recipe, holds=False)
        self.shards = shards

    @property
    def pending(self) -> int:
        return units(self.shards.unfinished(self.shards.all))

    def prepare(self, progress: Progress = None) -> None:
        if pending := self.pending:
            with tracked(progress, pending, "Features") as advance:
                self.shards.compute(self.shards.all, advance if progress else None)

    def kept_between(self, top: int, bottom: int) -> list[Future]:
        height = self.shards.all[0].regions[0].bottom
        return self.shards.futures(self.shards.all[top // height : -(-bottom // height)])

    def whole(self, memory: int) -> Array | None:
        available = len(self.shards.kept) == len(self.shards.all) or self.shards.stores
        fits = 8 * self.shape[0] * self.shape[1] <= memory
        return self.take(slice(None), slice(0, self.shape[1])) if available and fits else None

    def gathered(self, dtype: type, progress: Progress) -> Array:
        with tracked(progress, self.shape[0] * self.shape[1], "Features") as advance:
            return self._fetched(slice(None), slice(0, self.shape[1]), dtype, advance if progress else None)

    def take(self, rows: slice | Array, columns: slice) -> Array:
        return self._fetched(rows, columns, np.float32, None)

    def _fetched(self, rows: slice | Array, columns: slice, dtype: type, advance: Advance | None) -> Array:
        operation = Rows(np.arange(self.shape[0])[rows], columns)
        result: Array = np.empty((len(operation.numbers), columns.stop - columns.start), dtype)
        self.shards.apply(operation, lambda at, values: result.__setitem__(operation.inside(at), values), advance)
        return result

    def times(self, weights: Array, progress: Progress = None) -> Array:
        return self._stacked(Times(weights), (self.shape[0], *weights.shape[1:]), progress)

    def transposed_times(self, vectors: Array, progress: Progress = None) -> Array:
        return self._stacked(TransposedTimes(vectors), (self.shape[1], *vectors.shape[1:]), progress)

    def squared_norms(self, progress: Progress = None) -> Array:
        return self._stacked(SquaredNorms(), self.shape[:1], progress)

    def _stacked(self, operation: Operation, shape: tuple[int, ...], progress: Progress) -> Array:
        with tracked(progress, self.shape[0] * self.shape[1], "Features") as advance:
            return self.shards.stacked(operation, shape, advance if progress else None)


class ClusterFeatureGram(FeatureGram):
    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        """For whole rows, their features go to the strips. Otherwise both sides' features come here."""
        return [
            self._whole_rows(rows)[:, columns]
            if 2 * len(columns) > self.shape[1]
            else self._source.block(rows, columns)
            for rows, columns in requests
        ]

    def _whole_rows(self, rows: Array) -> Array:
        first, second = self._source.first, self._source.second
        assert isinstance(second, ClusterTable)
        result, width = np.empty((len(rows), self.shape[1])), first.shape[1]
        room = min(self._source.working_bytes, second.shards.cluster.task_bytes)
        for at in spans(len(rows), max(1, room // (16 * width))):
            result[at] = second.times(first.take(rows[at], slice(0, width)).T.astype(np.float64)).T
        return result
