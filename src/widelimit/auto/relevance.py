"""How much each column of a table matters, by the marginal likelihood of a Matérn kernel with a scale for each."""

import math

import numpy as np
from scipy.linalg import blas, lapack
from scipy.optimize import minimize

from widelimit._util.checks import Array

# Priors on logarithms. They keep a small table from switching columns off by chance.
_SPREAD_OF_COLUMNS, _SPREAD_OF_SCALE, _SPREAD_OF_NOISE = 0.5, 1.5, 3.0
_USUAL_NOISE = 0.1
_STEPS = 15


def even_weights(groups: Array) -> Array:
    return np.full(len(groups), 1 / math.sqrt(groups.max() + 1))


def column_weights(x: Array, targets: Array, groups: Array, sample_weights: Array) -> Array:
    """Weights under which samples a distance 1 apart are about 70% correlated. Columns of a group share theirs."""
    y, even = np.asfortranarray(targets - np.average(targets, 0, sample_weights)), even_weights(groups) / 2
    noises = _USUAL_NOISE * sample_weights.mean() / sample_weights
    freedom = np.linalg.matrix_rank(y)
    if not freedom:
        return even

    def weights_at(point: Array) -> Array:
        return even * np.exp(_SPREAD_OF_SCALE * point[1] + _SPREAD_OF_COLUMNS * point[2:][groups])

    def cost(point: Array) -> tuple[float, Array]:
        noise = noises * math.exp(_SPREAD_OF_NOISE * point[0])
        value, by_noise, by_column = _evidence(x * weights_at(point), y, noise, freedom)
        by_group = np.bincount(groups, by_column)
        slope = np.r_[_SPREAD_OF_NOISE * by_noise, _SPREAD_OF_SCALE * by_group.sum(), _SPREAD_OF_COLUMNS * by_group]
        return (value + point @ point / 2) / len(x), (slope + point) / len(x)

    bounds = [(-4, 3), (-3, 3), *[(-6, 6)] * (groups.max() + 1)]
    options = {"maxiter": _STEPS, "maxfun": 2 * _STEPS, "ftol": 1e-5}
    return weights_at(
        minimize(cost, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    )


def _evidence(z: Array, y: Array, noise: Array, freedom: int) -> tuple[float, float, Array]:
    """The negative log likelihood at the best amplitude, and its slopes in log noise and each column's log weight.

    Products go through SciPy, as the factorization does. NumPy has a BLAS of its own, and their threads would fight.
    """
    squares = np.vecdot(z, z)
    distances = np.sqrt(np.maximum(blas.dgemm(-2.0, z, z, trans_b=True) + squares + squares[:, None], 0))
    decay = np.exp(-distances)
    matrix = (1 + distances) * decay
    np.fill_diagonal(matrix, 1 + noise + 1e-8 * squares.max())
    factor = lapack.dpotrf(matrix, lower=True, overwrite_a=True)[0]
    inverse = lapack.dpotri(factor, lower=True)[0]
    inverse += np.tril(inverse, -1).T
    coef = blas.dgemm(1.0, inverse, y)
    misfit = np.sum(coef * y)
    value = freedom * (len(z) / 2 * math.log(misfit) + np.log(factor.diagonal()).sum())
    by_entry = blas.dgemm(-freedom * len(z) / (2 * misfit), coef, coef, freedom / 2, inverse, trans_b=True)
    pull = by_entry * decay  # an entry's slope in a column's log weight is −decay · (its difference)²
    by_column = 2 * np.sum(z * (blas.dgemm(1.0, pull, z) - pull.sum(axis=1)[:, None] * z), axis=0)
    return value, np.sum(noise * by_entry.diagonal()), by_column
