"""How a job is cut into tasks: enough to keep the workers busy, and few enough for the scheduler."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from widelimit._util.checks import spans
from widelimit.matrices.grid import LARGEST_SIDE, Grid, Region

MOST_SHARDS = 4096
_USUAL_SHARDS = 128  # so that workers who join later find work
_SHARDS_PER_THREAD = 16  # the last ones leave threads idle
_EFFICIENT_SIDE = 64  # a tile's work per sample is then a few per cent of its work per pair
_EFFICIENT_ROWS = 256  # of a strip, which makes its networks' weights again


@dataclass(frozen=True, eq=False)
class Shard:
    """One task's share: a panel of neighbouring tiles, or a strip of features."""

    number: int
    regions: tuple[Region, ...]
    side: int | None = None  # of features: 0 for the rows' samples, 1 for the columns'

    @property
    def bytes(self) -> int:
        return sum(region.bytes for region in self.regions) // (1 if self.side is None else 2)


def units(shards: Iterable[Shard]) -> int:
    """Of progress."""
    return sum(region.entries for shard in shards for region in shard.regions)


def tile_grid(shape: tuple[int, int], symmetric: bool, threads: int, largest_side: int, *, fine: bool) -> Grid:
    entries = Region(0, shape[0], 0, shape[1], symmetric).entries
    area = min(max(entries // _USUAL_SHARDS, _EFFICIENT_SIDE**2), entries // (_SHARDS_PER_THREAD * threads))
    side = max(1, math.isqrt(area), area // min(shape))
    return Grid.even(shape, symmetric, min(side, largest_side, LARGEST_SIDE), fine=fine)


def panels(grid: Grid) -> list[Shard]:
    """Squares of neighbouring tiles."""
    height, width = len(grid.row_edges) - 1, len(grid.column_edges) - 1

    def count(side: int) -> int:
        return Region(0, -(-height // side), 0, -(-width // side), grid.symmetric).entries

    side = next(side for side in itertools.count(1) if count(side) <= MOST_SHARDS)
    squares = (
        Grid(grid.row_edges[top : top + side + 1], grid.column_edges[left : left + side + 1], grid.symmetric)
        for top in range(0, height, side)
        for left in range(0, top + 1 if grid.symmetric else width, side)
    )
    return [Shard(number, tuple(square)) for number, square in enumerate(squares)]


def strips(shape: tuple[int, int], side: int, threads: int, task_bytes: int, multiple: int = 1) -> list[Shard]:
    """Of a table of features. Their height is a `multiple` of that of a store's pieces."""
    size, width = shape
    height = min(max(size // _USUAL_SHARDS, _EFFICIENT_ROWS), size // (4 * threads), task_bytes // (16 * width))
    height = max(height - height % multiple, -(-size // (MOST_SHARDS * multiple)) * multiple)
    return [
        Shard(number, (Region(rows.start, rows.stop, 0, width, False),), side)
        for number, rows in enumerate(spans(size, height))
    ]
