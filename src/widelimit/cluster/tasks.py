"""The tasks. Each takes its own settings, then a function that counts finished units, then other tasks' results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from widelimit._util.errors import ResourceError
from widelimit._util.progress import Advance, forwarding
from widelimit.cluster.job import Arrays, Job
from widelimit.cluster.operations import Operation
from widelimit.matrices.grid import Region
from widelimit.matrices.store import MatrixFolder


@dataclass(frozen=True, eq=False)
class Shard:
    """One task's share: a panel of neighbouring tiles, or a strip of features."""

    number: int
    regions: tuple[Region, ...]
    side: int | None = None  # as in `Arrays`

    @property
    def units(self) -> int:
        return sum(region.entries for region in self.regions)

    @property
    def bytes(self) -> int:
        return sum(region.bytes for region in self.regions) // (1 if self.side is None else 2)


class MissingTile(ResourceError):
    pass


def own_copy(advance: Advance, job: Job) -> Job:
    return job


def keep(shard: Shard, advance: Advance, job: Job, *strips: Arrays) -> Arrays:
    source = job.source(strips)
    if shard.side is None:
        return Arrays({region: source.tile(region, advance) for region in shard.regions})
    (region,) = shard.regions
    values = source.table(shard.side, region.rows)[0].gathered(np.float32, forwarding(advance, shard.units))
    return Arrays({region: values}, shard.side)


def store(shard: Shard, advance: Advance, job: Job, *strips: Arrays) -> None:
    source = job.source(strips)
    if shard.side is None:
        source.store(shard.regions, advance)
    else:
        source.table(shard.side, shard.regions[0].rows)[0].store(forwarding(advance, shard.units))


def use_kept(advance: Advance, operation: Operation, *kept: Arrays) -> Arrays:
    result = Arrays({})
    for region, values in (part for shard in kept for part in shard.parts.items()):
        for key, part in operation.apply(region, values) if operation.needs(region) else ():
            result.add(key, part)
    return result


def use_afresh(shard: Shard, advance: Advance, operation: Operation, job: Job, *strips: Arrays) -> Arrays:
    result, source = Arrays({}), job.source(strips)
    for region in filter(operation.needs, shard.regions):
        for key, part in operation.afresh(region, source, shard.side, advance):
            result.add(key, part)
    return result


def use_stored(
    shards: Sequence[Shard], folder: MatrixFolder, precision: float, advance: Advance, operation: Operation
) -> Arrays:
    """It needs no samples, so a solver's steps never move them."""
    result, buffer = Arrays({}), folder.new_buffer()
    for region in (region for shard in shards for region in shard.regions if operation.needs(region)):
        if (stored := folder.usable(region, precision, buffer)) is None:
            raise MissingTile(
                f"A worker cannot read a tile that was just written to {folder.path}. A cluster's store must be on a "
                "shared file system, at the same path on every machine."
            )
        for key, part in operation.apply(region, stored):
            result.add(key, part)
    return result


def add_up(advance: Advance, *results: Arrays) -> Arrays:
    total = Arrays({})
    for key, part in (part for result in results for part in result.parts.items()):
        total.add(key, part)
    return total
