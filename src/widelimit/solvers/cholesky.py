"""The direct solver."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from widelimit.core.checks import Array, spans
from widelimit.core.errors import SingularMatrixWarning
from widelimit.solvers.spectrum import Spectrum

_TILE = 1024


@dataclass(frozen=True)
class Cholesky:
    """Factor K + λI in float64. If it is singular at the precision of K, warn and use the pseudo-inverse."""

    def _solve(self, matrix: Array, y: Array, ridge: float, noise: float) -> tuple[Array, bool]:
        factor = _Factor.of(matrix, ridge)
        if factor and (ridge > 2 * noise or factor.smallest_eigenvalue() > 2 * noise):
            return factor.solve(y), False
        del factor
        spectrum = Spectrum.of(matrix, noise)
        inverse = spectrum.inverse_values(ridge)
        if dropped := int(np.count_nonzero(inverse == 0)):
            warnings.warn(
                f"The kernel matrix is singular at its precision ({dropped} of {len(y)} directions), so the result is "
                f"the pseudo-inverse's. A ridge above {2 * spectrum.noise:.1e} would avoid that.",
                SingularMatrixWarning,
                stacklevel=4,
            )
        return spectrum.apply(inverse, y), dropped > 0


class _Factor:
    """L in K + λI = L Lᵀ, as strips of rows. One LAPACK call could overflow 32-bit indices, and ignores Ctrl-C."""

    def __init__(self, strips: list[tuple[slice, Array]]) -> None:
        self._strips = strips

    @classmethod
    def of(cls, matrix: Array, ridge: float) -> "_Factor | None":
        strips: list[tuple[slice, Array]] = []
        for rows in spans(len(matrix), _TILE):
            strip = matrix[rows, : rows.stop].copy()
            for columns, above in strips:
                strip[:, columns] -= strip[:, : columns.start] @ above[:, : columns.start].T
                strip[:, columns] = solve_triangular(above[:, columns], strip[:, columns].T, lower=True).T
            corner = strip[:, rows] - strip[:, : rows.start] @ strip[:, : rows.start].T
            corner[np.diag_indices_from(corner)] += ridge
            try:
                strip[:, rows] = np.linalg.cholesky(corner)
            except np.linalg.LinAlgError:
                return None
            strips.append((rows, strip))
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
