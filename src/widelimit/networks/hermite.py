"""An activation's Hermite coefficients, and the few orders that can stand for all of them.

By Mehler's formula, E f(u) f(v) = Σ aₙ(s₁) aₙ(s₂) ρⁿ, where aₙ(s) is the n-th coefficient of z ↦ f(sz). That takes
hundreds of terms at a variance of 10. But among the even n, and among the odd ones, a term is a smooth function of n.
So the sum is like an integral, and a quadrature with ever wider steps does it in a number that grows as log var.
"""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.networks.interface import Activation, Integrated
from widelimit.networks.maths import NUMPY
from widelimit.networks.quadrature import long_hermite_moments

_MOST_TERMS, _MOST_PLAIN_TERMS = 52, 96  # of one parity
_STEPS = sorted({size << shift for size in (1, 3) for shift in range(14)})  # each power costs one product
_SHAPES = [(0.0, 1.0), *itertools.product(np.geomspace(0.5, 0.02, 30).tolist(), (1.1, 1.3))]  # growths and exponents
_COSINES = 40
_STIFFNESS = 2  # against weights that cancel, which would magnify rounding error


class Spectrum(NamedTuple):
    """Of σ and of σ', at some values of s, which is the last axis."""

    coefficients: Array  # (2, orders, s)
    norms: Array  # (2, s)

    def tails(self) -> Array:
        """The share of the squared norm that lies beyond each order, as (orders, s), for σ or σ' if that is more."""
        shares = (self.coefficients * NUMPY.reciprocal(self.norms)[:, None]) ** 2
        missing = np.abs((self.norms > 0) - shares.sum(axis=1))
        return (np.cumsum(shares[:, ::-1], axis=1)[:, ::-1] - shares + missing[:, None]).max(axis=0)

    def expectations(self, cosines: Array, first: Array, second: Array) -> Array:
        """As (2, cosines, pairs), for pairs of places in s."""
        powers = _powers(cosines, np.arange(self.coefficients.shape[1]))
        parts = ((self.coefficients[..., first[at]], second[at]) for at in spans(len(first), 32))  # to save memory
        return np.concatenate([powers @ (one * self.coefficients[..., other]) for one, other in parts], axis=2)


def spectrum(activation: Activation, std: Array, orders: int, rule: int = 1) -> Spectrum:
    if isinstance(activation, Integrated):
        return Spectrum(*long_hermite_moments([activation._integrand(0), activation._integrand(1)], std, orders, rule))
    slope, summary = activation._hermite(std, orders), activation._summarize(NUMPY, std**2)
    mean = np.sqrt(activation._covariance(NUMPY, 0 * std, summary, summary))
    norms = np.sqrt(activation._expectations(NUMPY, std**2, summary, summary))
    return Spectrum(np.array([antiderivative(slope, std, mean), slope]), norms)


def antiderivative(coefficients: Array, std: Array, mean: Array | float) -> Array:
    return np.vstack([mean + 0 * std, std * coefficients[:-1] / np.sqrt(np.arange(1, len(coefficients)))[:, None]])


def _powers(cosines: Array, orders: Array) -> Array:
    powers = np.exp(np.maximum(np.outer(np.log(np.abs(cosines)), orders), -100))  # subnormal numbers are slow
    return np.where((cosines < 0)[:, None] & (orders % 2 == 1), -powers, powers)


def telling_cosines(count: int, orders: int) -> Array:
    """They crowd toward 1, where the high orders count."""
    return np.exp(-np.r_[0, np.geomspace(0.2 / orders, 3, count - 1)])


def telling_pairs(count: int) -> tuple[Array, Array]:
    """Each place with itself, with a near one and with a far one."""
    places = np.arange(count)
    return np.tile(places, 3), np.r_[places, (places + 1 + count // 8) % count, places[::-1]]


def quadrature(slope: Array, parity: int, errors: Array, *, plain: bool) -> tuple[Array, Array] | None:
    """The fewest orders of σ' of this parity, and their weights, that give its part of both expectations.

    `slope` is the coefficients of σ', as (orders, s). `errors` are those allowed, as shares of the norms.
    A `plain` one skips no order, so it also serves coefficients that swing fast.
    """
    every = np.arange(len(slope))
    first, second = telling_pairs(slope.shape[1])
    terms: list[Array] = []
    for coefficients, error in zip((slope / np.sqrt(every + 1)[:, None], slope), errors, strict=True):
        unit = (coefficients * NUMPY.reciprocal(np.linalg.norm(coefficients, axis=0)))[parity::2]
        terms.append(unit[:, first] * unit[:, second] / error)
    products, orders = np.hstack(terms), every[parity::2]  # (orders, pairs), in units of the error
    products[np.abs(products) < 1e-20] = 0
    powers = _powers(telling_cosines(_COSINES, len(slope)), orders)
    exact = (powers @ products).ravel()
    needed = int(np.count_nonzero(np.cumsum(np.abs(products[::-1]), axis=0).max(axis=1) > 0.5))

    def weighted(places: Array) -> Array | None:
        design = (powers[:, None, places] * products[places].T).reshape(len(exact), -1)
        sizes = np.abs(design).max(axis=0) + 1e-20
        weights = np.gradient(places) if len(places) > 1 else np.ones(1)  # the trapezoid rule, to be corrected
        stiff = np.vstack([design / sizes, np.eye(len(places)) * _STIFFNESS * errors[0]])
        system = np.column_stack([stiff, np.r_[exact - design @ weights, 0 * sizes]])
        triangle = np.asarray(np.linalg.qr(system, mode="r"))
        weights = weights + np.linalg.solve(triangle[:-1, :-1], triangle[:-1, -1]) / sizes
        return weights if np.abs(design @ weights - exact).max() <= 1 else None

    if plain or not needed:
        return (orders[:needed], np.ones(needed)) if needed <= _MOST_PLAIN_TERMS else None
    best: tuple[Array, Array] | None = None
    for candidate in sorted({_widening(needed, *shape) for shape in _SHAPES}, key=lambda one: (len(one), one)):
        if len(places := np.array(candidate)) > (len(best[0]) + 1 if best else _MOST_TERMS):
            break
        while len(places) and (weights := weighted(places)) is not None:
            best = best if best and len(best[0]) <= len(places) else (orders[places], weights)
            places = places[:-1]
    return best


def _widening(stop: int, growth: float, exponent: float) -> tuple[int, ...]:
    places = [0]
    while places[-1] < stop and len(places) <= _MOST_TERMS + 1:
        places.append(places[-1] + _STEPS[bisect.bisect(_STEPS, 1 + growth * places[-1] ** exponent) - 1])
    return tuple(places[:-1])
