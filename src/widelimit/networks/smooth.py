"""The logistic function and its relatives, and Elu.

The logistic function is (1 + tanh(z / 2)) / 2, so Tanh's sum of Erfs makes it a mean of normal distribution functions.
Silu is then a mean of Gelus, and Softplus one of Relus of z plus noise. Unlike a series, these hold at any variance.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from widelimit._util.checks import Array
from widelimit.networks.activations import Tanh, gated_expectations
from widelimit.networks.hermite import antiderivative
from widelimit.networks.interface import Activation, Integrated
from widelimit.networks.maths import FiniteMaths, Maths, Summary, Term

# The logistic function is Σ weight · Φ(z / noise).
_WEIGHTS, _NOISES = zip(*((weight, math.sqrt(2) / rate) for weight, rate in Tanh._terms), strict=True)


def _term_pairs() -> Iterator[tuple[float, int, int]]:
    return ((_WEIGHTS[i] * _WEIGHTS[j], i, j) for i, j in itertools.product(range(len(_WEIGHTS)), repeat=2))


class Sigmoid(Activation):
    """σ(z) = 1 / (1 + e^(−z)), the logistic function.

    Its expectations rest on `Tanh`'s sum of six Erfs, and are within 2e-6 of the true ones, as a share of their norms.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Sigmoid(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp", engine="reference")([[1.0]]).round(4)
        array([[0.2934]])
    """

    _expands = True

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.sigmoid(z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return Tanh()._summarize(xp, var / 4)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value, derivative = Tanh()._expectations(xp, cov / 4, first, second)
        return (value + 1) / 4, derivative / 16

    def _hermite(self, std: Array, orders: int) -> Array:
        return Tanh()._hermite(std / 2, orders) / 4

    def _bend(self, var: Array) -> Term:
        return Tanh()._bend(var / 4)


class Silu(Activation):
    """σ(z) = z / (1 + e^(−z)), also called swish.

    Its expectations rest on `Tanh`'s sum of six Erfs, and are within 2e-6 of the true ones, as a share of their norms.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Silu(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp", engine="reference")([[1.0]]).round(4)
        array([[0.3558]])
    """

    _expands = True

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z * xp.sigmoid(z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        scaled = [var / noise / noise for noise in _NOISES]  # as Σ is divided, which matters with more digits
        shrinks = [1 / xp.sqrt(one + 1) for one in scaled]
        return *shrinks, *(one * shrink for one, shrink in zip(scaled, shrinks, strict=True))

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value: Term = 0.0
        derivative: Term = 0.0
        for weight, i, j in _term_pairs():
            scaled = cov / _NOISES[i] / _NOISES[j]
            one, slope = gated_expectations(xp, scaled, first[i :: len(_NOISES)], second[j :: len(_NOISES)])
            value, derivative = value + weight * _NOISES[i] * _NOISES[j] * one, derivative + weight * slope
        return value, derivative

    def _hermite(self, std: Array, orders: int) -> Array:
        """Its derivative is the logistic function plus z times the derivative of that."""
        bell, roots = Sigmoid()._hermite(std, orders + 1), np.sqrt(np.arange(orders + 1))[:, None]
        stretched = roots[1:] * bell[1:] + roots[:-1] * np.roll(bell, 1, axis=0)[:-1]
        return Softplus()._hermite(std, orders) + std * stretched

    def _bend(self, var: Array) -> Term:
        return np.minimum(var, np.sqrt(var))


class Softplus(Activation):
    """σ(z) = log(1 + e^z).

    Its expectations rest on `Tanh`'s sum of six Erfs, and are within 2e-6 of the true ones, as a share of their norms.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Softplus(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp", engine="reference")([[1.0]]).round(4)
        array([[0.9212]])
    """

    _expands = True

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.softplus(z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        norms = [xp.sqrt(var + noise**2) for noise in _NOISES]
        return *norms, *(1 / norm for norm in norms)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        angles: Term = 0.0
        sines: Term = 0.0
        for weight, i, j in _term_pairs():
            (norm1, inverse1), (norm2, inverse2) = first[i :: len(_NOISES)], second[j :: len(_NOISES)]
            cosine = cov * inverse1 * inverse2
            angles = angles + weight * xp.arcsin(cosine)
            sines = sines + weight * norm1 * norm2 * xp.sqrt(xp.cosine_squared(cosine))
        both_pass = angles / (2 * math.pi) + sum(_WEIGHTS) ** 2 / 4
        return cov * both_pass + sines / (2 * math.pi), both_pass

    def _hermite(self, std: Array, orders: int) -> Array:
        return antiderivative(Sigmoid()._hermite(std, orders), std, sum(_WEIGHTS) / 2)

    def _bend(self, var: Array) -> Term:
        return np.minimum(var, np.sqrt(var)) / 4


class Elu(Integrated):
    """σ(z) = z for z > 0, and e^z − 1 otherwise.

    It has no closed form, so its kernel is integrated numerically, to 1e-7 a layer. That is slow.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Elu(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.6449]])
    """

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.maximum(z, 0.0) + xp.expm1(xp.minimum(z, 0.0))

    def _derivative(self, order: int, z: Array) -> Array:
        return np.exp(np.minimum(z, 0)) if order == 1 else super()._derivative(order, z)  # at a fraction of the cost

    def _bend(self, var: Array) -> Term:
        return np.minimum(var, np.sqrt(var))
