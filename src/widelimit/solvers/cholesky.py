"""The direct solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from widelimit._util.checks import Array, spans
from widelimit._util.memory import require
from widelimit.solvers.primal import primal_inverse, primal_width
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import Attempt, Solver, System

_LARGEST_TILE, _SMALLEST_TILE = 1536, 192


@dataclass(frozen=True)
class Cholesky(Solver):
    """Factor K + λI in float64. If it is singular at the precision of K, warn and use the pseudo-inverse.

    With far fewer features than samples, it solves the primal problem instead.
    """

    def _solve(self, system: System, y: Array) -> Attempt:
        inverse = factorize(system)
        return Attempt(inverse.solve(y), [], inverse.singular)


class Inverse(NamedTuple):
    solve: Callable[[Array], Array]
    singular: bool


def _bytes_with_tiles(size: int, side: int) -> int:
    return 4 * size * (size + side) + 8 * side**2


def cholesky_bytes(size: int) -> int:
    """The least that a factorization needs."""
    return _bytes_with_tiles(size, min(size, _SMALLEST_TILE))


def _tile_side(system: System) -> int:
    side = _LARGEST_TILE
    while side > _SMALLEST_TILE and _bytes_with_tiles(system.size, min(system.size, side)) > system.memory:
        side //= 2
    return -(-system.size // -(-system.size // side))


def factorize(system: System) -> Inverse:
    if primal_width(system):
        return Inverse(*primal_inverse(system))
    job = f"Factoring a matrix of {system.size:,} rows"
    require(cholesky_bytes(system.size), system.memory, job, "Allow more memory, or use conjugate gradients.")
    factor = _Factor.of(system)
    if factor and (not system.may_be_singular or factor.smallest_eigenvalue() > 2 * system.noise):
        return Inverse(factor.solve, singular=False)
    del factor
    job = f"The pseudo-inverse of a singular matrix of {system.size:,} rows"
    require(
        eigh_bytes(system.size), system.memory, job, f"Allow more memory, or use a ridge above {2 * system.noise:.1e}."
    )
    spectrum = Spectrum.of(system.dense_kernel(), system.noise)
    values = spectrum.inverse_values(system.ridge)
    return Inverse(lambda y: spectrum.apply(values, y), singular=not values.all())


class _Factor:
    """L in K + λI = L Lᵀ, as tiles. One LAPACK call could overflow 32-bit indices, and would ignore Ctrl-C.

    All arithmetic goes through SciPy. NumPy has a BLAS of its own, and their idle threads would fight for the cores.
    """

    def __init__(self, size: int, side: int) -> None:
        self._size, self._spans = size, list(spans(size, side))
        self._tiles: list[list[Array]] = []

    @classmethod
    def of(cls, system: System) -> "_Factor | None":
        factor, indices = cls(system.size, _tile_side(system)), np.arange(system.size)
        for i, rows in enumerate(factor._spans):
            # The transposes of the tiles above the diagonal are in the column order that BLAS overwrites in place.
            wanted = [(indices[at], indices[rows]) for at in factor._spans[: i + 1]]
            row = [tile.T for tile in system.gram._blocks(wanted)]
            for j, above in enumerate(factor._tiles):
                for k in range(j):
                    row[j] = blas.dgemm(-1.0, row[k], above[k], 1.0, row[j], trans_b=True, overwrite_c=True)
                row[j] = blas.dtrsm(1.0, above[j], row[j], side=1, lower=True, trans_a=True, overwrite_b=True)
                row[i] = blas.dsyrk(-1.0, row[j], 1.0, row[i], lower=True, overwrite_c=True)
            row[i][np.diag_indices_from(row[i])] += system.ridge
            row[i], failed = lapack.dpotrf(row[i], lower=True, clean=False, overwrite_a=True)
            if failed:
                return None
            factor._tiles.append(row)
            system.report((rows.stop / system.size) ** 3)
        return factor

    def solve(self, y: Array) -> Array:
        parts = [y[rows] for rows in self._spans]
        for i, row in enumerate(self._tiles):
            for j in range(i):
                parts[i] = blas.dgemm(-1.0, row[j], parts[j], 1.0, parts[i])
            parts[i] = blas.dtrsm(1.0, row[i], parts[i], lower=True)
        for i, row in reversed(list(enumerate(self._tiles))):
            parts[i] = blas.dtrsm(1.0, row[i], parts[i], lower=True, trans_a=True)
            for j in range(i):
                parts[j] = blas.dgemm(-1.0, row[j], parts[i], 1.0, parts[j], trans_a=True)
        return np.concatenate(parts)

    def smallest_eigenvalue(self) -> float:
        """By inverse iteration. A factorization can succeed on a singular matrix, by the luck of rounding."""
        probe = np.random.default_rng(0).standard_normal((self._size, 1))
        for _ in range(4):
            probe = self.solve(probe / np.abs(probe).max())
        return float(1 / np.abs(probe).max())
