"""The linear and Gaussian kernels. Both treat each sample as one flat vector."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from widelimit.core.checks import Array, real_number, samples
from widelimit.core.progress import Advance
from widelimit.engines.tiling import Evaluator
from widelimit.kernels.base import TiledKernel

# ‖x‖² + ‖x'‖² − 2 x·x' loses as many digits as the norms, in units of sigma, have.
_LARGEST_SQUARED_NORM = 1e3


class _FlatKernel(TiledKernel):
    def _ignores_mirroring(self, input_shape: tuple[int, ...]) -> bool:
        return True


@dataclass(frozen=True)
class Linear(_FlatKernel):
    """k(x, x') = x·x'."""

    def transform(self, x: ArrayLike) -> Array:
        """The columns whose inner product this kernel is: each sample as one float64 row."""
        checked = samples("x", x)
        return np.asarray(checked, np.float64).reshape(len(checked), -1)

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        return _Products(math.prod(input_shape))


@dataclass(frozen=True)
class Rbf(_FlatKernel):
    """k(x, x') = exp(−‖x − x'‖² / 2σ²).

    >>> Rbf(1.0)([[0.0]], [[1.0]]).round(4)
    array([[0.6065]])
    """

    sigma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigma", real_number("sigma", self.sigma, positive=True))

    def _evaluator(self, input_shape: tuple[int, ...]) -> Evaluator:
        return _Gaussians(math.prod(input_shape), self.sigma)


class _Rows(NamedTuple):
    x: Array
    diagonal: Array


@dataclass
class _Products:
    width: int

    @property
    def largest_tile(self) -> int:
        return 2048

    def working_bytes(self, side: int) -> int:
        return 20 * side * side + 48 * side * self.width

    def prepare(self, x: Array) -> _Rows:
        rows = np.ascontiguousarray(x, np.float64).reshape(len(x), -1)
        return _Rows(rows, self._diagonal(rows))

    def tile(self, first: _Rows, second: _Rows, wanted: Array, advance: Advance) -> Array:
        entries = self._entries(first.x, second.x)
        advance(int(np.count_nonzero(wanted)))
        return entries

    def _diagonal(self, x: Array) -> Array:
        return np.vecdot(x, x)

    def _entries(self, x1: Array, x2: Array) -> Array:
        return x1 @ x2.T


@dataclass
class _Gaussians(_Products):
    sigma: float

    def _diagonal(self, x: Array) -> Array:
        return np.ones(len(x))

    def _entries(self, x1: Array, x2: Array) -> Array:
        centre = x1.mean(axis=0)
        a, b = (x1 - centre) / self.sigma, (x2 - centre) / self.sigma
        norms1, norms2 = np.vecdot(a, a), np.vecdot(b, b)
        if max(norms1.max(), norms2.max()) <= _LARGEST_SQUARED_NORM:
            exponent = a @ b.T
            exponent -= norms1[:, None] / 2
            exponent -= norms2 / 2
        else:
            exponent = cdist(x1, x2, "sqeuclidean")
            exponent /= self.sigma
            exponent /= -2 * self.sigma
        return np.exp(np.minimum(exponent, 0, out=exponent), out=exponent)
