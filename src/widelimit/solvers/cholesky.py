"""The direct solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from widelimit.core.checks import Array, spans
from widelimit.core.memory import require
from widelimit.solvers.spectrum import Spectrum, eigh_bytes
from widelimit.solvers.system import Attempt, Solver, System


@dataclass(frozen=True)
class Cholesky(Solver):
    """Factor K + λI in float64. If it is singular at the precision of K, warn and use the pseudo-inverse."""

    def _solve(self, system: System, y: Array) -> Attempt:
        inverse = factorize(system)
        return Attempt(inverse.solve(y), [], inverse.singular)


class Inverse(NamedTuple):
    solve: Callable[[Array], Array]
    singular: bool


def _strip_height(size: int) -> int:
    return min(1024, max(128, size // 8))


def cholesky_bytes(size: int) -> int:
    return 4 * size * (size + 5 * min(size, _strip_height(size)))


def factorize(system: System) -> Inverse:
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
    """L in K + λI = L Lᵀ, as strips of rows. One LAPACK call could overflow 32-bit indices, and ignores Ctrl-C."""

    def __init__(self, strips: list[tuple[slice, Array]]) -> None:
        self._strips = strips

    @classmethod
    def of(cls, system: System) -> "_Factor | None":
        strips: list[tuple[slice, Array]] = []
        for rows in spans(system.size, _strip_height(system.size)):
            strip = system.gram._block(np.arange(rows.start, rows.stop), np.arange(rows.stop))
            for columns, above in strips:
                strip[:, columns] -= strip[:, : columns.start] @ above[:, : columns.start].T
                strip[:, columns] = solve_triangular(above[:, columns], strip[:, columns].T, lower=True).T
            corner = strip[:, rows] - strip[:, : rows.start] @ strip[:, : rows.start].T
            corner[np.diag_indices_from(corner)] += system.ridge
            try:
                strip[:, rows] = np.linalg.cholesky(corner)
            except np.linalg.LinAlgError:
                return None
            strips.append((rows, strip))
            system.report((rows.stop / system.size) ** 3)
        return cls(strips)

    def solve(self, y: Array) -> Array:
        x = y.copy()
        for rows, strip in self._strips:
            x[rows] = solve_triangular(strip[:, rows], x[rows] - strip[:, : rows.start] @ x[: rows.start], lower=True)
        for rows, strip in reversed(self._strips):
            x[rows] = solve_triangular(strip[:, rows], x[rows], lower=True, trans="T")
            x[: rows.start] -= strip[:, : rows.start].T @ x[rows]
        return x

    def smallest_eigenvalue(self) -> float:
        """By inverse iteration. A factorization can succeed on a singular matrix, by the luck of rounding."""
        probe = np.random.default_rng(0).standard_normal((self._strips[-1][0].stop, 1))
        for _ in range(4):
            probe = self.solve(probe / np.abs(probe).max())
        return float(1 / np.abs(probe).max())
