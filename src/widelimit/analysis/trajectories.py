"""The coefficients α_t of kernel gradient descent, f_t = f₀ + Θ α_t, with α' = −∇C(f_t) and α₀ = 0."""

import math

import numpy as np
from scipy.integrate import solve_ivp

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit.analysis.losses import Cost
from widelimit.solvers.spectrum import Spectrum

_LARGEST_STIFF_SYSTEM = 2000  # an implicit solver holds and factors a dense Jacobian
_TOLERANCE = 1e-9


def gains(spectrum: Spectrum, duration: float) -> Array:
    """The eigenvalues of Θ⁻¹(I − e^(−duration · Θ)), for the squared loss."""
    inverse = spectrum.inverse_values(0)
    if duration == math.inf:
        return inverse
    # A null direction changes no prediction, until its growing coefficient magnifies rounding error.
    null = duration if duration * spectrum.noise < 1e-2 else 0
    return np.where(inverse > 0, -np.expm1(-duration * spectrum.values) * inverse, null)


def decays(spectrum: Spectrum, duration: float) -> Array:
    """The eigenvalues of e^(−duration · Θ)."""
    live = spectrum.inverse_values(0) > 0
    return np.where(live, np.exp(-duration * np.where(live, spectrum.values, 1)), 1)


def integrated(theta: Array, start: Array, y: Array, cost: Cost, durations: Array) -> Array:
    """For any cost. `start` is f₀, with one row for each of `theta`, and the result has one such array per duration."""
    if np.isinf(durations).any():
        raise WidelimitError("Only the squared loss has a closed form at infinite time. Give a finite time.")

    def slope(_: float, coef: Array) -> Array:
        return -cost((start + theta @ coef.reshape(start.shape)).reshape(y.shape), y)[1].ravel()

    ordered, places = np.unique(durations, return_inverse=True)
    if not ordered[-1]:
        return np.zeros((len(durations), *start.shape))
    zero = np.zeros(start.size)
    scale = (np.abs(slope(0, zero)).max() or 1) * min(ordered[-1], 1 / (theta.diagonal().max() or 1))
    method = "LSODA" if start.size <= _LARGEST_STIFF_SYSTEM else "DOP853"
    with np.errstate(over="ignore", invalid="ignore"):
        path = solve_ivp(slope, (0, ordered[-1]), zero, method, ordered, rtol=_TOLERANCE, atol=_TOLERANCE * scale)
    if not path.success or not np.isfinite(path.y).all():
        raise AccuracyError(f"The descent could not be followed: {path.message} Check the loss, or use a shorter time.")
    return path.y.T[places].reshape(len(durations), *start.shape)
