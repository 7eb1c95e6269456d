"""Kernel ridge regression on a matrix: the intercept, and the ridge by leave-one-out."""

from typing import NamedTuple

import numpy as np

from widelimit.core.checks import Array
from widelimit.solvers.cholesky import Cholesky
from widelimit.solvers.spectrum import Spectrum, noise_level


class RidgeFit(NamedTuple):
    coef: Array
    intercept: Array
    ridge: float


def fit_ridge(matrix: Array, y: Array, ridge: float | None, intercept: bool, precision: float) -> RidgeFit:
    """Overwrites `matrix`. A ridge of None is chosen by leave-one-out."""
    count, scale = len(y), float(matrix.diagonal().mean()) or 1.0
    noise = noise_level(matrix.diagonal(), precision) or 1e-14
    means, offset = np.zeros(count), np.zeros(y.shape[1])
    if intercept:
        means, offset = matrix.mean(axis=0), y.mean(axis=0)
        matrix -= means
        matrix -= (means - means.mean() - scale / count)[:, None]
    centred = y - offset
    if ridge is None:
        spectrum = Spectrum.of(matrix, noise)
        lowest, squares = max(4 * spectrum.noise, 1e-10 * scale), spectrum.vectors**2

        def error(ridge: float) -> float:
            inverse = spectrum.inverse_values(ridge)
            leverage = squares @ inverse - intercept / (count * (scale + ridge))
            return float(np.mean((spectrum.apply(inverse, centred) / leverage[:, None]) ** 2))

        ridge = float(min(np.geomspace(lowest, 1e3 * scale, 50), key=error)) if count > 1 else scale
        coef = spectrum.apply(spectrum.inverse_values(ridge), centred)
    else:
        coef, _ = Cholesky()._solve(matrix, centred, ridge, noise)
    if intercept:
        coef -= coef.mean(axis=0)
    return RidgeFit(coef, offset - means @ coef, ridge)
