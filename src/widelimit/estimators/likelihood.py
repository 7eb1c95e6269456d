"""The Gaussian process's marginal likelihood, at the best scale for each target, and its slopes.

With A = K + λ / weights, the intercept's flat prior turns A⁻¹ into P = A⁻¹ − A⁻¹11ᵀA⁻¹ / 1ᵀA⁻¹1, and takes one from
the degrees of freedom m. Then s² = yᵀPy / m, and twice the log likelihood is −m log 2πes² − log det A − log 1ᵀA⁻¹1.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from widelimit._util.checks import Array
from widelimit._util.threads import interruptible
from widelimit.estimators.regression import Regression
from widelimit.solvers.spectrum import Spectrum


def _log_likelihood(log_misfits: Array, log_volume: Array | float, freedom: int) -> Array:
    """The misfits yᵀPy have the targets on their last axis. The volume is det A, times 1ᵀA⁻¹1 with an intercept."""
    each = freedom * (log_misfits + math.log(2 * math.pi * math.e / freedom))
    return -(each.sum(axis=-1) + log_misfits.shape[-1] * log_volume) / 2


def of_fit(
    regression: Regression, ridge: float, log_det: float | None, targets: Array, coef: Array, spread: Array
) -> float | None:
    """From a solved system and its determinant. `spread` is what the mean of its copies took from each target."""
    gram, units = regression.gram, np.maximum(np.abs(targets).max(axis=0), np.abs(spread).max(axis=0))
    if log_det is None or not (varies := units > 0).any():
        return None
    targets, coef, spread = (part[:, varies] / units[varies] for part in (targets, coef, spread))  # to stay in range
    misfits = np.sum(targets * coef, axis=0)
    if spread.any():
        misfits += np.resize(gram.weights, len(targets)) @ np.resize(spread, targets.shape) ** 2 / ridge
    # The system is scaled by the weights, and has the intercept's direction as an eigenvector.
    volume = log_det - np.log(gram.weights).sum() + gram.centred * math.log(gram.weights.sum() / (gram.lift + ridge))
    return float(_log_likelihood(np.log(misfits) + 2 * np.log(units[varies]), volume, len(targets) - gram.centred))


class Solved(NamedTuple):
    log_likelihood: float
    factor: Array  # of A
    coef: Array  # Py / s
    intercept: Array  # the column q in P = A⁻¹ − qqᵀ


@dataclass(frozen=True)
class Observed:
    """Targets that vary, for dense matrices. Products go through SciPy: NumPy's BLAS would fight it for the cores."""

    y: Array
    weights: Array
    centred: bool

    @classmethod
    def of(cls, y: Array, weights: Array, offset: bool, centred: bool) -> "Observed | None":
        y = y - offset * (y[0] + np.average(y - y[0], 0, weights))  # exact for a constant target
        units = np.abs(y).max(axis=0)
        return cls(y[:, units > 0] / units[units > 0], weights, centred) if units.any() else None

    @property
    def _freedom(self) -> int:
        return len(self.y) - self.centred

    @property
    def of_noise(self) -> float:
        """The log likelihood with no kernel, for targets that have lost their mean if there is an intercept."""
        volume = self.centred * math.log(self.weights.sum()) - np.log(self.weights).sum()
        return float(_log_likelihood(np.log(self.weights @ self.y**2), volume, self._freedom))

    def by_ridge(self, entries: Array, ridges: Array) -> Array:
        """The log likelihood at each ridge, from one eigendecomposition."""
        roots = np.sqrt(self.weights)[:, None]
        spectrum = Spectrum.of(roots * entries * roots.T, 0)
        y, ones = spectrum.vectors.T @ (roots * self.y), spectrum.vectors.T @ roots
        inverses = 1 / (spectrum.values + ridges[:, None])
        misfits, volumes = inverses @ y**2, -np.log(inverses).sum(axis=1) - np.log(self.weights).sum()
        if self.centred:
            misfits -= (inverses @ (ones * y)) ** 2 / (totals := inverses @ ones**2)
            volumes += np.log(totals[:, 0])
        return _log_likelihood(np.log(np.where(misfits > 0, misfits, np.inf)), volumes, self._freedom)

    def factored(self, entries: Array, ridge: float) -> Solved | None:
        """None if rounding leaves the matrix indefinite."""
        matrix = entries.copy().T  # in LAPACK's order
        matrix[np.diag_indices_from(matrix)] += ridge / self.weights
        factor, failed = interruptible(
            lambda: lapack.dpotrf(matrix, lower=True, overwrite_a=True), quick=len(matrix) < 4000
        )
        if failed:
            return None
        solved = lapack.dpotrs(factor, np.column_stack([np.ones(len(factor)), self.y]), lower=True)[0]
        total = solved[:, 0].sum() if self.centred else 1.0
        intercept = solved[:, :1] * self.centred / math.sqrt(total)
        coef = solved[:, 1:] - intercept * np.sum(intercept * self.y, axis=0)
        if (misfits := np.sum(coef * self.y, axis=0)).min() <= 0:
            return None
        value = _log_likelihood(np.log(misfits), 2 * np.log(factor.diagonal()).sum() + math.log(total), self._freedom)
        return Solved(float(value), factor, coef * np.sqrt(self._freedom / misfits), intercept)

    def slopes(self, at: Solved, ridge: float, changes: Iterable[Array]) -> tuple[Array, Array]:
        """The gradient in the ridge's logarithm and along each change of K, and the curvature. It spoils the factor.

        The curvature is the average information (Gilmour et al. 1995), which needs no product of two matrices.
        """
        inverse, _ = interruptible(
            lambda: lapack.dpotri(at.factor, lower=True, overwrite_c=True), quick=len(at.factor) < 4000
        )
        noises, both = ridge / self.weights, np.column_stack([at.intercept, at.coef])
        traces, moved = [np.sum(inverse.diagonal() * noises)], [noises[:, None] * both]
        for change in changes:  # the inverse is 0 above its diagonal
            traces.append(2 * np.einsum("ij,ij", inverse.T, change) - np.sum(inverse.diagonal() * change.diagonal()))
            moved.append(blas.dgemm(1.0, change.T, both))
        forms = np.einsum("knc,nc->kc", moved, both)
        gradient = (forms[:, 1:].sum(axis=1) - self.y.shape[1] * (traces - forms[:, 0])) / 2
        pushed = np.array(moved)[..., 1:]
        solved = np.array([blas.dsymm(1.0, inverse, one, lower=True) for one in pushed])
        absorbed = np.hstack([np.einsum("knc,n->kc", pushed, at.intercept[:, 0]), forms[:, 1:] / self._freedom**0.5])
        return gradient, (np.einsum("inc,jnc->ij", pushed, solved) - absorbed @ absorbed.T) / 2
