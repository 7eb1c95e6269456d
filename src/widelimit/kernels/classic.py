"""The linear and Gaussian kernels. Both treat each sample as one flat vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from widelimit._util.checks import Array, real_number, samples, spans
from widelimit._util.errors import AccuracyError
from widelimit._util.memory import Memory
from widelimit._util.progress import Advance
from widelimit._util.rows import SparseRows, is_sparse
from widelimit.engines.evaluator import Evaluator
from widelimit.kernels.tiled import TiledKernel

if TYPE_CHECKING:
    from torch import Tensor

# ‖x‖² + ‖x'‖² − 2 x·x' loses as many digits as the norms, in units of sigma, have, and more in a long sum.
_HARMLESS_LOSS = 6000  # the norms times a sum's terms, where the other roundings count as 24 terms
_SMALLEST_SQUARED = 1e-140  # squares of differences on a smaller scale underflow
_VALUES_IN_CACHE = 1 << 17
# Equal terms, as in a flat image, all round the same way, so longer sums are taken in parts.
_LONGEST_SUM, _LONGEST_SPARSE_SUM = 4096, 512


class _FlatKernel(TiledKernel):
    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return True


@dataclass(frozen=True)
class Linear(_FlatKernel):
    """The linear kernel, k(x, x') = x·x'.

    Each sample counts as one flat vector, and (n, d) may be a sparse matrix.

    Examples:
        >>> import widelimit as wl
        >>> wl.Linear()([[1, 2]], [[3, 4], [1, 0]])
        array([[11.,  1.]])
    """

    def transform(self, x: ArrayLike) -> Array:
        """The columns whose inner product this kernel is.

        Args:
            x: n samples of d values each, in any shape.

        Returns:
            Each sample as one float64 row, so (n, d). It is sparse if `x` is.
        """
        self._check_samples("x", checked := samples("x", x))
        return _flat(checked)

    def _column_groups(self, x: Array, memory: int) -> list[Array]:
        return [_flat(x)] if type(self).transform is Linear.transform else super()._column_groups(x, memory)

    def _torch(self, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> "Tensor":
        from widelimit.kernels.in_torch import linear

        return linear(self, x1, x2, settings, memory)

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        return _Products(math.prod(input_shape))


@dataclass(frozen=True)
class Rbf(_FlatKernel):
    """The Gaussian kernel, k(x, x') = exp(−‖x − x'‖² / 2σ²).

    Each sample counts as one flat vector, and (n, d) may be a sparse matrix.

    Args:
        sigma: The length scale σ, above 0.

    Examples:
        >>> import widelimit as wl
        >>> wl.Rbf(1.0)([[0.0]], [[1.0]]).round(4)  # e^(−½)
        array([[0.6065]])
        >>> (2 * wl.Rbf(1.0) + wl.Linear())([[3.0]])  # kernels add, multiply and take a positive factor
        array([[11.]])
    """

    sigma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigma", real_number("sigma", self.sigma, positive=True))

    @property
    def settings(self) -> dict[str, float]:
        """The one continuous setting, `sigma`."""
        return {"sigma": self.sigma}

    def _changed(self, values: Mapping[str, float]) -> "Rbf":
        return replace(self, **values)

    def _torch(self, x1: Any, x2: Any, settings: Mapping[str, Any] | None, memory: Memory) -> "Tensor":
        from widelimit.kernels.in_torch import gaussian

        return gaussian(self, x1, x2, settings, memory)

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        return _Gaussians(math.prod(input_shape), self.sigma)


def _flat(x: Array) -> Array:
    return x.plain if isinstance(x, SparseRows) else np.asarray(x, np.float64).reshape(len(x), -1)


def check_underflow(sides: list[Array], squared_norms: list[Array]) -> None:
    """Refuse inner products that are all too small for float64 to hold their digits."""
    if max(norms.max() for norms in squared_norms) < 1e-300 and all(abs(side).max() for side in sides):
        raise AccuracyError("The kernel underflows float64, since all values are below 1e-150. Scale the inputs up.")


class _Rows(NamedTuple):
    x: Any  # an array, or a sparse one
    diagonal: Array


def _squared_norms(x: Any) -> Array:
    if is_sparse(x):
        return x.multiply(x).sum(axis=1)
    return np.sum([np.vecdot(x[:, at], x[:, at]) for at in spans(x.shape[1], _LONGEST_SUM)], axis=0)


def _multiply(x1: Any, x2: Any, out: Array) -> None:
    if is_sparse(x1):
        out[:] = _sparse_products(x1, x2)
        return
    first, *others = spans(x1.shape[1], _LONGEST_SUM)
    np.matmul(x1[:, first], x2[:, first].T, out=out)
    for at in others:
        out += x1[:, at] @ x2[:, at].T


def _sparse_products(x1: Any, x2: Any) -> Array:
    products = (x1 @ x2.T).toarray()
    long1, long2 = (np.flatnonzero(np.diff(x.indptr) > _LONGEST_SPARSE_SUM) for x in (x1, x2))
    if len(long1) and len(long2):
        x1, x2 = x1[long1], x2[long2]
        parts = int(np.diff(x1.indptr).max()) // _LONGEST_SPARSE_SUM + 1
        edges = np.quantile(x1.indices, np.linspace(0, 1, parts + 1)).astype(int)
        edges[-1] += 1
        runs = map(slice, edges, edges[1:])
        products[np.ix_(long1, long2)] = sum((x1[:, at] @ x2[:, at].T).toarray() for at in runs)
    return products


@dataclass
class _Products(Evaluator[_Rows]):
    width: int

    takes_sparse = True
    largest_tile = 2048

    def working_bytes(self, side: int, values: float | None = None) -> int:
        if values is None:
            return 20 * side * side + 48 * side * self.width
        # A sparse product has indices and a dense copy, and its transposed factor an offset for every column.
        return 44 * side * side + int(128 * side * values) + 16 * self.width

    def prepare(self, x: Any) -> _Rows:
        rows = x if is_sparse(x) else np.ascontiguousarray(x, np.float64).reshape(len(x), -1)
        return _Rows(rows, self._diagonal(rows))

    def tile(self, first: _Rows, second: _Rows, wanted: Array, advance: Advance, out: Array) -> None:
        self._fill(first.x, second.x, wanted, out)
        check_underflow([first.x, second.x], [first.diagonal, second.diagonal])
        advance(int(np.count_nonzero(wanted)))

    def _diagonal(self, x: Any) -> Array:
        return _squared_norms(x)

    def _fill(self, x1: Any, x2: Any, wanted: Array, out: Array) -> None:
        _multiply(x1, x2, out)


@dataclass
class _Gaussians(_Products):
    sigma: float

    def _diagonal(self, x: Any) -> Array:
        return np.ones(x.shape[0])

    def _fill(self, x1: Any, x2: Any, wanted: Array, out: Array) -> None:
        """Exponents from one matrix product, and from differences for the pairs where its cancellation would show."""
        norms = self._exponents_by_product(x1, x2, out)
        harmless = _HARMLESS_LOSS / min(self.width + 24, 512)  # longer sums are taken in parts
        if not norms <= harmless:
            # An entry is off by itself times the rounding of the norms, so those far below the largest may stay.
            least = out.max() - np.log(norms / harmless) - 1e-12 * norms
            self._exponents_by_differences(x1, x2, wanted & ~(out < least), out)
        np.exp(np.minimum(out, 0, out=out), out=out)

    def _exponents_by_product(self, x1: Any, x2: Any, out: Array) -> float:
        """It returns the largest sum of two squared norms that went into them."""
        centre = None if is_sparse(x1) else x1.mean(axis=0)
        a = self._in_sigmas(x1.copy() if centre is None else x1 - centre)
        b = a if x2 is x1 else self._in_sigmas(x2.copy() if centre is None else x2 - centre)
        norms1, norms2 = _squared_norms(a), _squared_norms(b)
        _multiply(a, b, out)
        out -= norms1[:, None] / 2
        out -= norms2 / 2
        return norms1.max() + norms2.max()

    def _exponents_by_differences(self, x1: Any, x2: Any, chosen: Array, out: Array) -> None:
        if not is_sparse(x1) and self.sigma > _SMALLEST_SQUARED and np.count_nonzero(chosen) > chosen.size / 8:
            out[:] = 0
            for at in spans(self.width, _LONGEST_SUM // 4):
                out += cdist(x1[:, at], x2[:, at], "sqeuclidean")
            out /= -2 * self.sigma**2
            return
        rows, columns = np.divmod(np.flatnonzero(chosen), chosen.shape[1])
        longest = max(np.diff(x.indptr).max() for x in (x1, x2)) if is_sparse(x1) else self.width
        held = max(out.size // 8, min(x1.size, x2.size) // 2)  # within what the product has just freed
        for at in spans(len(rows), max(1, min(held, _VALUES_IN_CACHE) // max(longest, 1))):
            out[rows[at], columns[at]] = _squared_norms(self._in_sigmas(x1[rows[at]] - x2[columns[at]])) / -2

    def _in_sigmas(self, x: Any) -> Any:
        """In place. SciPy's own division multiplies by the inverse, which can overflow."""
        values = x.data if is_sparse(x) else x
        values /= self.sigma
        return x
