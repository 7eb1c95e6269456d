"""How much each column of a table matters, by the marginal likelihood of a Matérn kernel with a scale for each."""

import math

import numpy as np
from scipy.linalg import blas, lapack
from scipy.optimize import minimize

from widelimit._util.checks import Array

# Priors on logarithms. They keep a small table from switching columns off by chance.
_SPREAD_OF_COLUMNS, SPREAD_OF_SCALE, SPREAD_OF_NOISE = 0.5, 1.5, 3.0
USUAL_NOISE = 0.1
_STEPS = 15


def even_weights(groups: Array) -> Array:
    return np.full(len(groups), 1 / math.sqrt(groups.max() + 1))


def column_weights(x: Array, targets: Array, groups: Array, sample_weights: Array) -> Array:
    """Weights under which samples a distance 1 apart are about 70% correlated. Columns of a group share theirs."""
    y, even = np.asfortranarray(targets - np.average(targets, 0, sample_weights)), even_weights(groups) / 2
    noises = USUAL_NOISE * sample_weights.mean() / sample_weights
    freedom = np.linalg.matrix_rank(y)
    if not freedom:
        return even

    def weights_at(point: Array) -> Array:
        return even * np.exp(SPREAD_OF_SCALE * point[1] + _SPREAD_OF_COLUMNS * point[2:][groups])

    def cost(point: Array) -> tuple[float, Array]:
        noise = noises * math.exp(SPREAD_OF_NOISE * point[0])
        value, by_noise, by_z = evidence(z := x * weights_at(point), y, noise, freedom)
        by_group = np.bincount(groups, np.sum(z * by_z, axis=0))
        slope = np.r_[SPREAD_OF_NOISE * by_noise, SPREAD_OF_SCALE * by_group.sum(), _SPREAD_OF_COLUMNS * by_group]
        return (value + point @ point / 2) / len(x), (slope + point) / len(x)

    bounds = [(-4, 3), (-3, 3), *[(-6, 6)] * (groups.max() + 1)]
    options = {"maxiter": _STEPS, "maxfun": 2 * _STEPS, "ftol": 1e-5}
    return weights_at(
        minimize(cost, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    )


def distances_among(z: Array) -> Array:
    squares, result = np.vecdot(z, z), blas.dgemm(-2.0, z, z, trans_b=True)
    result += squares
    result += squares[:, None]
    return np.sqrt(np.maximum(result, 0, out=result), out=result)


def evidence(z: Array, y: Array, noise: Array, freedom: float) -> tuple[float, float, Array]:
    """The negative log likelihood at the best amplitude, and its slopes in log noise and in `z`.

    Products go through SciPy, as the factorization does. NumPy has a BLAS of its own, and their threads would fight.
    """
    matrix = distances_among(z)
    decay = np.exp(-matrix)
    matrix += 1
    matrix *= decay
    np.fill_diagonal(matrix, 1 + noise + 1e-8 * np.vecdot(z, z).max())
    factor = lapack.dpotrf(matrix, lower=True, overwrite_a=True)[0]
    half_log_det = np.log(factor.diagonal()).sum()
    inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    coef = blas.dsymm(1.0, inverse, y, lower=True)  # from here on, only lower triangles are right
    misfit = np.sum(coef * y) or 1.0
    value = freedom * (len(z) / 2 * math.log(misfit) + half_log_det)
    by_entry = blas.dsyrk(-freedom * len(z) / (2 * misfit), coef, freedom / 2, inverse, lower=True, overwrite_c=True)
    pull = np.multiply(by_entry, decay, out=decay)  # an entry's slope in one of its rows is −decay · their difference
    sums = blas.dsymm(2.0, pull, np.column_stack([z, np.ones(len(z))]), lower=True)
    return value, np.sum(noise * by_entry.diagonal()), sums[:, :-1] - sums[:, -1:] * z
