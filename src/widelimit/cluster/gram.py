"""A Gram matrix whose tiles stay on the workers, or in a store that they share."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.lazy import lazy_property
from widelimit._util.progress import Progress
from widelimit.cluster.operations import Blocks, Diagonal, Product
from widelimit.cluster.shards import Shards
from widelimit.matrices.base import Gram
from widelimit.matrices.grid import Grid, Region
from widelimit.matrices.indexing import BlockPlaces
from widelimit.matrices.on_disk import OnDisk
from widelimit.matrices.source import Source


class ClusterGram(Gram):
    def __init__(self, source: Source, grid: Grid, shards: Shards, stored: OnDisk | None, spare_bytes: int) -> None:
        self._source, self._grid, self._shards, self._stored = source, grid, shards, stored
        self.shape, self._symmetric = source.shape, grid.symmetric
        self._features, self._spare_bytes = source.features, spare_bytes

    @property
    def precision(self) -> float:
        return self._stored.precision if self._stored else self._source.kernel.precision

    def compute(self, *, progress: Progress = None) -> Self:
        self._shards.claim_room()
        if not (shards := self._shards.unfinished(self._shards.all)):
            return super().compute(progress=progress)
        with self._source.tracked(progress, sum(shard.units for shard in shards)) as advance:
            self._shards.compute(shards, advance if progress else None)
        return self

    def _prepare_features(self) -> None:
        if self._source.unprepared:  # plain samples are preprocessed on the workers
            self._source.prepare()

    @lazy_property
    def _known_diagonal(self) -> Array:
        self._prepare_features()
        return self._shards.stacked(Diagonal(), self.shape[:1], None)

    def _diagonal(self) -> Array:
        return self._known_diagonal

    def _product(self, vectors: Array, progress: Progress = None) -> Array:
        with self._source.tracked(progress, self._grid.entries) as advance:
            operation, shape = Product(vectors, self._symmetric), (self.shape[0], vectors.shape[1])
            return self._shards.stacked(operation, shape, advance if progress else None)

    def _blocks(self, requests: Sequence[tuple[Array, Array]]) -> list[Array]:
        blocks = [np.empty((len(rows), len(columns))) for rows, columns in requests]
        places = BlockPlaces(requests, self._grid)
        cuts: dict[Region, list[Any]] = {}

        def paste(key: tuple[Region, int], values: Array) -> None:
            region, number = key
            if region not in cuts:  # a tile's results arrive together
                cuts.clear()
                cuts[region] = list(places.cuts(region))
            cuts[region][number].paste(values, blocks)

        self._prepare_features()
        self._shards.apply(Blocks(places), paste)
        return blocks
