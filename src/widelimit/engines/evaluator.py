"""What an engine gives to `tiling`, and how any engine takes sparse samples."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeAlias, TypeVar

import numpy as np
from scipy.sparse import csr_array

from widelimit._util.checks import Array
from widelimit._util.progress import Advance
from widelimit._util.rows import SparseRows
from widelimit.engines.propagation import values_per_pair
from widelimit.networks.plan import Plan

TILE_BYTES = 200_000_000  # larger tiles are no faster, so the working memory stays small even when more is free
_FULLEST_SPARSE = 1 / 32  # beyond this share of stored values, BLAS on dense blocks is faster

Block: TypeAlias = Array | csr_array


class Prepared(Protocol):
    """A block of samples, with whatever an engine computes once per sample."""

    @property
    def diagonal(self) -> Array: ...


Ready = TypeVar("Ready", bound=Prepared)


class Evaluator(ABC, Generic[Ready]):
    """One kernel, for one input shape, on one engine."""

    largest_tile: int  # the most samples on a side of a tile that still lets Ctrl-C and progress through
    tile_bytes = TILE_BYTES
    mends_overflow = False  # if so, a tile's entries are finite wherever its samples' diagonals all are
    takes_sparse = False  # if so, `prepare` may get float64 `csr_array`s, for both sides of a tile

    @abstractmethod
    def working_bytes(self, side: int, values: float | None = None) -> int:
        """The memory of a tile of side × side entries. `values` is the mean count that sparse samples store."""

    @abstractmethod
    def prepare(self, x: Block) -> Ready: ...

    @abstractmethod
    def tile(self, first: Ready, second: Ready, wanted: Array, advance: Advance, out: Array) -> list[Array] | None:
        """Fill `out` for two prepared blocks. Only the `wanted` entries need be right, and `advance` counts those.

        A compiled engine returns which entries each of its generated programs made, so that a card can be checked.
        """


class BatchedEvaluator(Evaluator[Ready]):
    """It holds whole tensors of pairs, so it can also pair its samples with those of the same network's other plans."""

    plan: Plan
    sample_bytes: int  # for each prepared one

    @abstractmethod
    def batch_bytes(self, side: int, per_pair: int) -> int:
        """The rest of a tile's memory, where a pair has so many values."""

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return self.batch_bytes(side, values_per_pair(self.plan)) + 2 * side * self.sample_bytes


class Wrapping(Evaluator[Ready]):
    def __init__(self, inner: Evaluator[Ready]) -> None:
        self.inner, self.largest_tile, self.tile_bytes = inner, inner.largest_tile, inner.tile_bytes
        self.mends_overflow = inner.mends_overflow

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return self.inner.working_bytes(side)

    def prepare(self, x: Block) -> Ready:
        return self.inner.prepare(x)

    def tile(self, first: Ready, second: Ready, wanted: Array, advance: Advance, out: Array) -> list[Array] | None:
        return self.inner.tile(first, second, wanted, advance, out)


def for_samples(evaluator: Evaluator[Ready], *sets: Array) -> Evaluator[Ready]:
    """Sparse samples go to it as sparse blocks if it takes those, and otherwise a dense block at a time."""
    if not any(isinstance(x, SparseRows) for x in sets):
        return evaluator
    if evaluator.takes_sparse:
        counts = [_value_counts(x) for x in sets]
        if max(count.mean() for count in counts) <= _FULLEST_SPARSE * sets[0].shape[1]:
            return _SparseBlocks(evaluator, np.concatenate(counts))
    return _DenseBlocks(evaluator, sets[0].shape[1])


def _value_counts(x: Array | SparseRows) -> Array:
    return np.diff(x.matrix.indptr) if isinstance(x, SparseRows) else np.array([np.count_nonzero(row) for row in x])


class _DenseBlocks(Wrapping[Ready]):
    def __init__(self, inner: Evaluator[Ready], width: int) -> None:
        super().__init__(inner)
        self._width = width

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return self.inner.working_bytes(side) + 28 * side * self._width  # two blocks, and the sparse slice of one

    def prepare(self, x: Block) -> Ready:
        return self.inner.prepare(np.asarray(x))


class _SparseBlocks(Wrapping[Ready]):
    def __init__(self, inner: Evaluator[Ready], counts: Array) -> None:
        super().__init__(inner)
        self._most_values = np.cumsum(np.sort(counts)[::-1])

    def working_bytes(self, side: int, values: float | None = None) -> int:
        return self.inner.working_bytes(side, self._most_values[:side][-1] / side)

    def prepare(self, x: Block | SparseRows) -> Ready:
        if not isinstance(x, SparseRows):
            x = SparseRows.of("x", x if x.dtype.itemsize > 2 else x.astype(np.float32))  # SciPy has no float16
        return self.inner.prepare(x.matrix)
