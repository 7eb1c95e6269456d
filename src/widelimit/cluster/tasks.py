"""What runs on a worker. An operation goes to where a tile or a strip of features lies, and only its result travels."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import ResourceError
from widelimit._util.progress import Advance, Progress, forwarding
from widelimit.cluster.job import SHARE_THE_STORE, Arrays, Job, WorkerSource
from widelimit.cluster.layout import Shard
from widelimit.matrices.feature_table import FeatureTable
from widelimit.matrices.grid import Region
from widelimit.matrices.indexing import BlockPlaces, as_slice
from widelimit.matrices.products import tile_products
from widelimit.matrices.store import MatrixFolder

Results = Iterable[tuple[Hashable, Array]]


class Operation:
    sums = False  # whether results share keys, and are to be added up

    def needs(self, region: Region) -> bool:
        return True

    def apply(self, region: Region, values: Array) -> Results:
        raise NotImplementedError

    def afresh(self, region: Region, source: WorkerSource, side: int | None, advance: Advance) -> Results:
        """For values that no worker keeps."""
        return self.apply(region, source.tile(region, advance))

    def __sizeof__(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


@dataclass
class Product(Operation):
    """Its keys are first rows."""

    vectors: Array
    symmetric: bool
    sums = True

    def apply(self, region: Region, values: Array) -> Results:
        return tile_products(region, values, self.vectors, self.symmetric)


class Diagonal(Operation):
    def needs(self, region: Region) -> bool:
        return region.triangular

    def apply(self, region: Region, values: Array) -> Results:
        yield region.top, values.diagonal().copy()


@dataclass
class Blocks(Operation):
    """Its keys are a tile and the number of one of its cuts."""

    places: BlockPlaces

    def needs(self, region: Region) -> bool:
        return any(self.places.cuts(region))

    def apply(self, region: Region, values: Array) -> Results:
        return (((region, at), np.array(cut.taken_from(values))) for at, cut in enumerate(self.places.cuts(region)))

    def afresh(self, region: Region, source: WorkerSource, side: int | None, advance: Advance) -> Results:
        down, across = np.arange(region.top, region.bottom), np.arange(region.left, region.right)
        wanted = [(down[cut.rows[1]], across[cut.columns[1]]) for cut in self.places.cuts(region)]
        if 2 * sum(len(rows) * len(columns) for rows, columns in wanted) > region.entries:
            return super().afresh(region, source, side, advance)
        report = forwarding(advance, region.entries)
        return (((region, at), source.block(rows, columns, report)) for at, (rows, columns) in enumerate(wanted))


class KernelDiagonal(Operation):
    """k(x, x) for a strip of samples."""

    def afresh(self, region: Region, source: WorkerSource, side: int | None, advance: Advance) -> Results:
        yield region.top, source.kernel._diagonal(source.rows.part(region.rows), None, source.working_bytes)


class _OnFeatures(Operation):
    def apply(self, region: Region, values: Array) -> Results:
        return self._on(region, FeatureTable(values), None)

    def afresh(self, region: Region, source: WorkerSource, side: int | None, advance: Advance) -> Results:
        return self._on(region, source.table(side or 0, region.rows)[0], forwarding(advance, region.entries))

    def _on(self, region: Region, table: FeatureTable, progress: Progress) -> Results:
        raise NotImplementedError


@dataclass
class Times(_OnFeatures):
    weights: Array

    def _on(self, region: Region, table: FeatureTable, progress: Progress) -> Results:
        yield region.top, table.times(self.weights, progress)


@dataclass
class TransposedTimes(_OnFeatures):
    vectors: Array
    sums = True

    def _on(self, region: Region, table: FeatureTable, progress: Progress) -> Results:
        yield 0, table.transposed_times(self.vectors[region.rows], progress)


class SquaredNorms(_OnFeatures):
    def _on(self, region: Region, table: FeatureTable, progress: Progress) -> Results:
        yield region.top, table.squared_norms(progress)


@dataclass
class Rows(_OnFeatures):
    """Its keys are strips."""

    numbers: Array
    columns: slice

    def inside(self, region: Region) -> Array:
        return (region.top <= self.numbers) & (self.numbers < region.bottom)

    def needs(self, region: Region) -> bool:
        return bool(self.inside(region).any())

    def _on(self, region: Region, table: FeatureTable, progress: Progress) -> Results:
        yield region, np.array(table.take(as_slice(self.numbers[self.inside(region)] - region.top), self.columns))


# The tasks. Each takes its own settings, then a function that counts finished units, then other tasks' results.


class MissingTile(ResourceError):
    pass


def own_copy(advance: Advance, job: Job) -> Job:
    return job


def keep(shard: Shard, advance: Advance, job: Job, *strips: Arrays) -> Arrays:
    source = job.source(strips)
    if shard.side is None:
        return Arrays({region: source.tile(region, advance) for region in shard.regions})
    (region,) = shard.regions
    values = source.table(shard.side, region.rows)[0].gathered(np.float32, forwarding(advance, region.entries))
    return Arrays({region: values}, shard.side)


def store(shard: Shard, advance: Advance, job: Job, *strips: Arrays) -> None:
    source = job.source(strips)
    if shard.side is None:
        source.store(shard.regions, advance)
    else:
        source.table(shard.side, shard.regions[0].rows)[0].store(forwarding(advance, shard.regions[0].entries))


def use_kept(advance: Advance, operation: Operation, *kept: Arrays) -> Arrays:
    parts = (part for shard in kept for part in shard.parts.items())
    return Arrays.summed(operation.apply(region, values) for region, values in parts if operation.needs(region))


def use_afresh(shard: Shard, advance: Advance, operation: Operation, job: Job, *strips: Arrays) -> Arrays:
    source, regions = job.source(strips), filter(operation.needs, shard.regions)
    return Arrays.summed(operation.afresh(region, source, shard.side, advance) for region in regions)


def use_stored(
    shards: Sequence[Shard], folder: MatrixFolder, precision: float, advance: Advance, operation: Operation
) -> Arrays:
    """It needs no samples, so a solver's steps never move them."""
    buffer = folder.new_buffer()

    def use(region: Region) -> Results:
        if (values := folder.usable(region, precision, buffer)) is None:
            raise MissingTile(f"A worker cannot read a tile that was just written to {folder.path}. {SHARE_THE_STORE}")
        return operation.apply(region, values)

    return Arrays.summed(use(region) for shard in shards for region in shard.regions if operation.needs(region))


def add_up(advance: Advance, *results: Arrays) -> Arrays:
    return Arrays.summed(result.parts.items() for result in results)
