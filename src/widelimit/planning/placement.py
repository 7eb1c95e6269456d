"""Where a matrix lives, and in which form. It is a pure function of sizes and memory."""

import math
from typing import Literal, NamedTuple

from widelimit._util.memory import require
from widelimit.matrices.grid import LARGEST_SIDE, Grid, smallest_side

_KEPT_SHARE = 0.7  # of the memory; a solver needs the rest
_HELD_SHARE_BESIDE_ENTRIES = 0.5  # for features that cannot stand for their matrix
_GATHERED_PER_SAMPLE, _GATHERED_ANYWAY = 12_000, 40_000_000  # bytes: a preconditioner of rank 1,000
_LARGEST_FLOAT64_OF_FEATURES = 4_000_000_000  # bytes of entries, unless one pass over features must add to them all
_ENOUGH_SPARE_PER_SAMPLE = 5000  # bytes; a solver's further steps cost less than entries that are computed again
_TILES_WHILE_GROWING = 3  # the old one, the new one, and the old one scaled
_SHORTEST_STEP = 4096

Home = Literal["memory", "store", "cluster", "caller"]


class MatrixSizes(NamedTuple):
    shape: tuple[int, int]
    symmetric: bool
    home: Home
    input_bytes: int  # of the preprocessed samples, or of what is copied from the caller's matrix
    reused: bool = True  # otherwise no entry is kept in memory
    features: int = 0  # in float32, if the entries come from them
    widest_block: int = 0  # of the features that are computed together
    finished: bool = False  # the entries are a function of the features' inner products, and not those themselves
    grows: bool = False  # features are added to stored entries, and dropped
    known: bool = False  # the features of the columns' samples are in memory already
    columns: int = 0  # in float64, if the kernel can also give its entries as their inner products
    whole_squares: bool = False  # the kernel cannot compute just a triangle
    stored_grid: Grid | None = None  # a matrix that is in the store already keeps its own
    threads: int = 1

    @property
    def description(self) -> str:
        return f"A {self.shape[0]:,} × {self.shape[1]:,} kernel matrix"

    @property
    def samples(self) -> int:
        return self.shape[0] if self.symmetric else sum(self.shape)


class Placement(NamedTuple):
    form: Literal["entries", "features", "columns"]
    working_bytes: int  # for the kernel's own work
    spare_bytes: int  # for a solver
    holds: tuple[bool, bool] = (False, False)  # in memory: the features of the rows' and of the columns' samples
    held_bytes: int = 0  # of those, or of the columns
    grid: Grid | None = None  # of the entries, on this machine
    kept_bytes: int = 0  # of the entries, in memory
    in_float32: bool = False  # those entries
    readers: int = 0  # the threads that each hold a tile in float64, from a store or from float32
    step: int = 0  # the features that are added to a stored matrix at a time
    lost_share: float = 0  # of the matrix, which every pass computes again
    most_gathered: int | None = None  # on a cluster: the bytes of entries that a solver may hold here unasked


def place(sizes: MatrixSizes, memory: int) -> Placement:
    free = memory - sizes.input_bytes
    if sizes.home == "caller":
        return Placement("entries", 0, free)
    if sizes.home == "cluster":
        # A few explicit columns, such as `Linear`'s, take less room here than their matrix would anywhere.
        return _as_columns(sizes, free) or _on_cluster(sizes, memory)
    if sizes.features:
        _require(sizes, 0, memory)
    if sizes.grows and sizes.stored_grid:
        _require(sizes, _TILES_WHILE_GROWING * sizes.stored_grid.largest_tile_bytes + 8 * sizes.samples, memory)
        return _growing(sizes, sizes.stored_grid, free)
    holds, held = _held_features(sizes, free)
    placement = _as_features(sizes, all(holds), free - held)
    if placement is None and sizes.stored_grid:
        _require(sizes, 3 * sizes.stored_grid.largest_tile_bytes, memory)
        placement = _in_store(sizes.stored_grid, free - held, sizes.threads)
    elif placement is None:
        _require(sizes, 256 * smallest_side(sizes.shape) ** 2, memory)
        placement = _as_columns(sizes, free) or _in_memory(sizes, free - held, all(holds))
    return placement._replace(holds=holds, held_bytes=placement.held_bytes + held)


def _require(sizes: MatrixSizes, tile_bytes: int, memory: int) -> None:
    require(sizes.input_bytes + tile_bytes, memory, sizes.description, "Allow more memory, or use fewer samples.")


def _held_features(sizes: MatrixSizes, free: int) -> tuple[tuple[bool, bool], int]:
    """Those of the columns' samples come first, since a model needs them again."""
    room = int(free * (_HELD_SHARE_BESIDE_ENTRIES if sizes.finished else _KEPT_SHARE))
    first, second = (4 * count * sizes.features for count in sizes.shape)
    held = second if second <= room and not sizes.known else 0
    holds_second = sizes.known or held > 0
    if sizes.symmetric:
        return (holds_second, holds_second), held
    holds_first = 0 < first <= room - held
    return (holds_first, holds_second), held + first * holds_first


def _as_features(sizes: MatrixSizes, held: bool, free: int) -> Placement | None:
    """Where they are the smaller form, or the entries would not fit either."""
    if not sizes.features or sizes.finished:
        return None
    stored = sizes.home == "store"
    if sizes.reused and not ((held or stored) and sizes.features < min(sizes.shape)):
        entry_bytes = Grid.even(sizes.shape, sizes.symmetric, LARGEST_SIDE, fine=False).bytes
        if stored or entry_bytes <= _KEPT_SHARE * free:
            return None
    working = free // (3 if sizes.reused else 2)
    return Placement("features", working, free - working, lost_share=sizes.reused and not (held or stored))


def _as_columns(sizes: MatrixSizes, free: int) -> Placement | None:
    size = 8 * sizes.columns * sizes.samples
    if not 0 < 2 * sizes.columns <= max(sizes.shape) or size > _KEPT_SHARE * free:
        return None
    working = (free - size) // 4
    return Placement("columns", working, free - size - working, held_bytes=size)


def _on_cluster(sizes: MatrixSizes, memory: int) -> Placement:
    gathered = _GATHERED_PER_SAMPLE * max(sizes.shape) + _GATHERED_ANYWAY
    if not sizes.features or sizes.finished or (sizes.reused and sizes.features >= min(sizes.shape)):
        return Placement("entries", 0, memory, most_gathered=gathered)
    working = min(memory // 3, gathered)
    return Placement("features", working, memory - working, most_gathered=gathered)


def _in_store(grid: Grid, free: int, threads: int) -> Placement:
    tile = grid.largest_tile_bytes
    readers = max(1, min(threads, free // (6 * tile)))
    working, spare = min(free // 2, free - 2 * tile), free - (readers + 1) * tile
    return Placement("entries", working, spare, grid=grid, readers=readers)


def _growing(sizes: MatrixSizes, grid: Grid, free: int) -> Placement:
    """Each step writes every tile, so it should be long. But a crash loses its features."""
    room = (free - _TILES_WHILE_GROWING * grid.largest_tile_bytes) // 2
    wanted = math.ceil(max(_SHORTEST_STEP, max(sizes.shape) / 2) / sizes.widest_block) * sizes.widest_block
    step = max(1, min(wanted, sizes.features, room // (4 * sizes.samples)))
    return _in_store(grid, free, sizes.threads)._replace(working_bytes=room, step=step)


def _in_memory(sizes: MatrixSizes, free: int, features_held: bool) -> Placement:
    side = min(LARGEST_SIDE, math.isqrt(free // 256))
    # A kernel that computes the whole square of a diagonal tile needs those to be small.
    grid = Grid.even(sizes.shape, sizes.symmetric, side, fine=sizes.symmetric and sizes.whole_squares)
    kept = grid.bytes * sizes.reused
    if kept <= _KEPT_SHARE * free and not (features_held and kept > _LARGEST_FLOAT64_OF_FEATURES):
        return Placement("entries", free - kept, free - kept, grid=grid, kept_bytes=kept)
    half = kept // 2  # entries from features are no finer than float32 anyway
    spare = free - half - 2 * sizes.threads * grid.largest_tile_bytes
    if sizes.features and (half <= _KEPT_SHARE * free or spare >= _ENOUGH_SPARE_PER_SAMPLE * sizes.samples):
        return Placement("entries", spare, spare, grid=grid, kept_bytes=half, in_float32=True, readers=sizes.threads)
    return Placement("entries", free // 6, free // 3, grid=grid, kept_bytes=free // 2, lost_share=1 - free // 2 / kept)
