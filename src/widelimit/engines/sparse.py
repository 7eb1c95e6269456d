"""Sparse samples for any engine: as sparse blocks if it takes those, and otherwise a dense block at a time.

An evaluator that sets `takes_sparse` gets float64 `csr_array`s in `prepare`, for both sides of a tile. Its
`working_bytes(side, values)` is then told the stored values of a sample, on average over the fullest possible block.
"""

from typing import Any

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.rows import SparseRows

_FULLEST_SPARSE = 1 / 32  # beyond this share of stored values, BLAS on dense blocks is faster


def for_samples(evaluator: Any, x1: Array, x2: Array | None) -> Any:
    sets: list[Any] = [x1] if x2 is None else [x1, x2]
    if not any(isinstance(x, SparseRows) for x in sets):
        return evaluator
    if getattr(evaluator, "takes_sparse", False):
        counts = [_value_counts(x) for x in sets]
        if max(count.mean() for count in counts) <= _FULLEST_SPARSE * x1.shape[1]:
            return _SparseBlocks(evaluator, np.concatenate(counts))
    return _DenseBlocks(evaluator, x1.shape[1])


def _value_counts(x: Any) -> Array:
    return np.diff(x.matrix.indptr) if isinstance(x, SparseRows) else np.array([np.count_nonzero(row) for row in x])


class _Blocks:
    def __init__(self, inner: Any) -> None:
        self._inner, self.largest_tile, self.tile = inner, inner.largest_tile, inner.tile


class _DenseBlocks(_Blocks):
    def __init__(self, inner: Any, width: int) -> None:
        super().__init__(inner)
        self._width = width

    def working_bytes(self, side: int) -> int:
        return self._inner.working_bytes(side) + 28 * side * self._width  # two blocks, and the sparse slice of one

    def prepare(self, x: Any) -> Any:
        return self._inner.prepare(np.asarray(x))


class _SparseBlocks(_Blocks):
    def __init__(self, inner: Any, counts: Array) -> None:
        super().__init__(inner)
        self._most_values = np.cumsum(np.sort(counts)[::-1])

    def working_bytes(self, side: int) -> int:
        return self._inner.working_bytes(side, self._most_values[:side][-1] / side)

    def prepare(self, x: Any) -> Any:
        if not isinstance(x, SparseRows):
            x = SparseRows.of("x", x if x.dtype.itemsize > 2 else x.astype(np.float32))  # SciPy has no float16
        return self._inner.prepare(x.matrix)
