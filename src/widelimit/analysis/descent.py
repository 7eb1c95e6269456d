"""Gradient descent in continuous time: f_t = f₀ + Θ α_t, where mass · α'' + friction · α' = −∇C(f_t), from rest."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.integrate import solve_ivp

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit.analysis.losses import Cost
from widelimit.solvers.spectrum import Spectrum

_LARGEST_STIFF_SYSTEM = 2000  # an implicit solver holds and factors a dense Jacobian
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Descent:
    """A duration is rate · time / (1 − momentum). In those units the friction is 1."""

    mass: float

    def gains(self, spectrum: Spectrum, duration: float) -> Array:
        """For the squared loss, the eigenvalues of the map from y − f₀ to α. Without mass it is Θ⁻¹(I − e^(−tΘ))."""
        inverse = spectrum.inverse_values(0)
        if duration == math.inf:
            return inverse
        gains = self._response(np.where(inverse > 0, spectrum.values, 0), duration)[1]
        # A null direction changes no prediction, until its growing coefficient magnifies rounding error.
        return gains if duration * spectrum.noise < 1e-2 else gains * (inverse > 0)

    def decays(self, spectrum: Spectrum, duration: float) -> Array:
        """The share of y − f₀ that is left in each direction. Without mass, the eigenvalues of e^(−tΘ)."""
        live = spectrum.inverse_values(0) > 0
        return np.where(live, 0 if duration == math.inf else self._response(spectrum.values, duration)[0], 1)

    def _response(self, values: Array, duration: float) -> tuple[Array, Array]:
        """r and (1 − r) / λ for mass · r'' + r' + λ r = 0, in a form that holds at λ = 0 and at critical damping."""
        root = np.emath.sqrt(1 - 4 * self.mass * values)
        reach = 2 * duration / (1 + root)
        slow = -values * reach
        lag = _mean_exponential(-root * min(duration / self.mass, 1e200)) if self.mass else 0
        return (np.exp(slow) * (1 - slow * lag)).real, (reach * (_mean_exponential(slow) - np.exp(slow) * lag)).real

    def integrated(self, theta: Array, start: Array, y: Array, cost: Cost, durations: Array) -> Array:
        """α for any cost. `start` is f₀, with a row for each of `theta`. The result has such an array per duration."""
        if np.isinf(durations).any():
            raise WidelimitError("Only the squared loss has a closed form at infinite time. Give a finite time.")
        size = start.size

        def force(coef: Array) -> Array:
            return -cost((start + theta @ coef.reshape(start.shape)).reshape(y.shape), y)[1].ravel()

        def slope(_: float, state: Array) -> Array:
            """With mass, the state is α and then mass · α', which is the way still to coast."""
            if not self.mass:
                return force(state)
            speed = state[size:] / self.mass
            return np.concatenate([speed, force(state[:size]) - speed])

        ordered, places = np.unique(durations, return_inverse=True)
        if not ordered[-1]:
            return np.zeros((len(durations), *start.shape))
        zero = np.zeros(size * (2 if self.mass else 1))
        scale = (np.abs(force(zero[:size])).max() or 1) * min(ordered[-1], 1 / (theta.diagonal().max() or 1))
        method = "LSODA" if zero.size <= _LARGEST_STIFF_SYSTEM else "DOP853"
        with np.errstate(over="ignore", invalid="ignore"):
            path = solve_ivp(slope, (0, ordered[-1]), zero, method, ordered, rtol=_TOLERANCE, atol=_TOLERANCE * scale)
        if not path.success or not np.isfinite(path.y).all():
            raise AccuracyError(
                f"The descent could not be followed: {path.message} Check the loss, or use a shorter time."
            )
        return path.y[:size].T[places].reshape(len(durations), *start.shape)


def _mean_exponential(z: Array) -> Array:
    """(e^z − 1) / z."""
    tiny = np.abs(z) < 1e-100
    return np.where(tiny, 1, np.expm1(z) / np.where(tiny, 1, z))
