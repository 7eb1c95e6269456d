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

    def tile(self, first: _Rows, second: _Rows, wanted: Array, advance: Advance, out: Array) -> None:
        self._fill(first.x, second.x, out)
        advance(int(np.count_nonzero(wanted)))

    def _diagonal(self, x: Array) -> Array:
        return np.vecdot(x, x)

    def _fill(self, x1: Array, x2: Array, out: Array) -> None:
        np.matmul(x1, x2.T, out=out)


@dataclass
class _Gaussians(_Products):
    sigma: float

    def _diagonal(self, x: Array) -> Array:
        return np.ones(len(x))

    def _fill(self, x1: Array, x2: Array, out: Array) -> None:
        centre = x1.mean(axis=0)
        a = (x1 - centre) / self.sigma
        b = a if x2 is x1 else (x2 - centre) / self.sigma  # NumPy then multiplies one triangle
        norms1, norms2 = np.vecdot(a, a), np.vecdot(b, b)
        if max(norms1.max(), norms2.max()) <= _LARGEST_SQUARED_NORM:
            np.matmul(a, b.T, out=out)
            out -= norms1[:, None] / 2
            out -= norms2 / 2
        else:
            np.divide(cdist(x1, x2, "sqeuclidean"), self.sigma, out=out)
            out /= -2 * self.sigma
        np.exp(np.minimum(out, 0, out=out), out=out)
