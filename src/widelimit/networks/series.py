"""The Hermite series of an activation with no closed form, as a formula that any engine can run.

With eₖ(s) the k-th Hermite coefficient of z ↦ σ'(sz), divided by √(k + 1), and P(ρ) = Σ eₖ(s₁) eₖ(s₂) ρᵏ:

    E σ(u) σ(v) = E σ(u) E σ(v) + cov · P(ρ),    E σ'(u) σ'(v) = P(ρ) + ρ P'(ρ).

Each coefficient is a Chebyshev series in s = √var, so a sample's summary is arithmetic too, and a pair costs one
polynomial. The series *reaches* the variances at which it is within the accuracy even for parallel inputs.
"""

import operator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError
from widelimit.networks.interface import Activation, Integrated
from widelimit.networks.maths import NUMPY, Maths, Summary, Term
from widelimit.networks.quadrature import ACCURACY, hermite_moments

_MOST_TERMS = 96  # that are not 0, as every other one is for an odd or even σ'
_NODES = 48  # of the Chebyshev series
_REACHES = 2.0 ** (np.arange(20, 0, -1) / 4)  # in s
_TAIL, _FIT = ACCURACY / 4, ACCURACY / 8  # of the kernel and of a coefficient, as shares of the norms
_LARGEST_LEAST = 0.1
_NEGLIGIBLE = _FIT / 300
_SMALL = np.geomspace(1e-3, 1e-150, 50)  # values of s, at which a σ' that is 0 at 0 needs more than the table has


@dataclass(frozen=True, eq=False)
class _Table:
    rows: tuple[Array, ...]  # of (E σ − σ(0)) / s, then of the even eₖ, then of the odd ones
    evens: int
    origin: float  # σ(0)
    least: float  # s, or 0 if it holds at 0 too
    reach: float


class _Exact(NamedTuple):
    """At some values of s, which is the last axis."""

    mean: Array
    coefficients: Array  # of σ'
    norm: Array  # of σ
    slope_norm: Array


class Series(Activation):
    """Its summary is NaN beyond the reach, and so is the kernel of such a sample with itself."""

    table: _Table

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        table, std = self.table, xp.sqrt(var)
        room = xp.maximum((table.reach - std) * (std - table.least if table.least else 1.0), 0)
        basis = [one := room / room, (std * (2 / table.reach) - 1) * one]
        while len(basis) < max(map(len, table.rows)):
            basis.append(2 * basis[1] * basis[-1] - basis[-2])
        terms = np.array(basis) if xp is NUMPY else basis
        mean, *coefficients = (_combined(row, terms) for row in table.rows)
        return xp.reciprocal(std), mean * std + table.origin, *coefficients

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        (inverse1, mean1, *terms1), (inverse2, mean2, *terms2), evens = first, second, self.table.evens
        cosine = cov * inverse1 * inverse2
        square = cosine * cosine
        even, even_slope = _horner(square, terms1[:evens], terms2[:evens])
        odd, odd_slope = _horner(square, terms1[evens:], terms2[evens:])
        value = mean1 * mean2 + cov * (even + cosine * odd)
        return value, even + 2 * (square * even_slope + cosine * (odd + square * odd_slope))


def _combined(row: Array, basis: Term) -> Term:
    if isinstance(basis, np.ndarray):
        return np.tensordot(row, basis[: len(row)], 1)
    return reduce(operator.add, map(operator.mul, basis, row.tolist()))


def _horner(x: Term, first: list[Term], second: list[Term]) -> tuple[Term, Term]:
    """A polynomial whose coefficients are products, and its slope."""
    value: Term = 0.0
    slope: Term = 0.0
    for one, other in zip(first[::-1], second[::-1], strict=True):
        value, slope = one * other + value * x, slope * x + value
    return value, slope


@lru_cache(maxsize=64)
def series_of(activation: Integrated) -> Series | None:
    """The one of the largest reach, or None if none reaches beyond variance 1."""
    for reach in _REACHES.tolist():
        try:
            with np.errstate(all="ignore"):
                if table := _fitted(activation, reach):
                    return Series(table)
        except AccuracyError:  # the function overflows there
            continue
    return None


def _integrated(activation: Integrated, std: Array, rule: int) -> _Exact:
    (mean,), norm = hermite_moments(activation._integrand(0), std, 1, rule)
    coefficients, slope_norm = hermite_moments(activation._integrand(1), std, 2 * _MOST_TERMS, rule)
    return _Exact(mean, coefficients, norm, slope_norm)


def _orders(exact: _Exact) -> list[Array] | None:
    """The fewest even and odd orders whose tail is small enough."""
    shares = (exact.coefficients * NUMPY.reciprocal(exact.slope_norm)) ** 2
    if not np.all(shares.sum(axis=0) >= (1 - _TAIL / 3) * (exact.slope_norm > 0)):
        return None
    tails = (np.cumsum(shares[parity::2][::-1], axis=0).max(axis=1) for parity in (0, 1))
    counts = [np.count_nonzero(tail > _TAIL / 3) for tail in tails]
    return (
        [2 * np.arange(count) + parity for parity, count in enumerate(counts)] if sum(counts) <= _MOST_TERMS else None
    )


def _fitted(activation: Integrated, reach: float) -> _Table | None:
    if not _orders(_integrated(activation, np.array([reach]), 1)):  # the usual failure, at little cost
        return None
    nodes = chebyshev.chebpts1(_NODES)
    exact = _integrated(activation, std := reach * (1 + nodes) / 2, 1)
    if not (orders := _orders(exact)):
        return None
    kept, origin = np.concatenate(orders), float(activation._integrand(0)(np.zeros(1))[0])
    values = np.vstack([(exact.mean - origin) / std, exact.coefficients[kept] / np.sqrt(kept + 1)[:, None]])
    floor = _NEGLIGIBLE * min(exact.slope_norm.min(), (exact.norm / std).min())
    fits = chebyshev.chebfit(nodes, values.T, _NODES - 1).T
    # A row of zeros would be a plain number, which generated code cannot store as a field.
    rows = tuple(row if row.any() else np.array([1e-300]) for row in (chebyshev.chebtrim(fit, floor) for fit in fits))
    table = _Table(rows, len(orders[0]), origin, 0.0, reach)

    # The check is between the nodes, and by the other rule of integration.
    std = np.concatenate([reach * (1 + chebyshev.chebpts2(_NODES + 1)[1:]) / 2, _SMALL])
    if not len(wrong := std[~_holds(table, kept, std, _integrated(activation, std, 0))]):
        return table
    least = float(std[std > wrong.max()].min(initial=reach))
    return replace(table, least=least) if least < _LARGEST_LEAST else None


def _holds(table: _Table, kept: Array, std: Array, exact: _Exact) -> Array:
    """At each s, whether both the fit and the tail are close enough, for σ and for σ'."""
    mean, *terms = (chebyshev.chebval(2 * std / table.reach - 1, row) for row in table.rows)
    roots, slope = np.sqrt(kept + 1)[:, None], exact.coefficients[kept]
    errors = np.reshape(terms, slope.shape) * roots - slope
    value = np.vstack([exact.mean, std * slope / roots])
    value_errors = np.vstack([mean * std + table.origin - exact.mean, std * errors / roots])

    def close(coefficients: Array, error: Array, norm: Array) -> Array:
        tail = np.abs(norm**2 - (coefficients**2).sum(axis=0))
        return (np.linalg.norm(error, axis=0) <= _FIT * norm) & (tail <= 2 * _TAIL * norm**2)

    return close(value, value_errors, exact.norm) & close(slope, errors, exact.slope_norm)
