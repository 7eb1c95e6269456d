"""A short Hermite series of a smooth activation, as a formula that any engine can run.

With eₙ(s) the n-th Hermite coefficient of z ↦ σ'(sz), divided by √(n + 1), and P(ρ) = Σ eₙ(s₁) eₙ(s₂) ρⁿ:

    E σ(u) σ(v) = E σ(u) E σ(v) + cov · P(ρ),    E σ'(u) σ'(v) = P(ρ) + ρ P'(ρ).

A few weighted orders stand for all. Each coefficient is a Chebyshev series in s = √var, so a sample's summary is
arithmetic too, and a pair costs one sparse polynomial. The series *reaches* the variances at which it is accurate.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array, spans
from widelimit.networks.interface import Activation
from widelimit.networks.maths import NUMPY, Maths, Summary, Term
from widelimit.networks.plan import Pointwise, Slopes, Step

_LONGEST_CHAIN = 8  # of terms that wait for each other


class Errors(NamedTuple):
    """Of the two expectations, as shares of their Cauchy–Schwarz bounds."""

    value: float
    slope: float


@dataclass(frozen=True, eq=False)
class Table:
    source: Activation
    errors: Errors
    reach: float  # in s
    orders: tuple[int, ...]
    signs: tuple[int, ...]  # of their weights
    rows: Array  # of each eₙ times the root of its weight, and then of (E σ − σ(0)) / s unless E σ is 0
    unit: float  # of the rows
    floor: float  # a size that no row can tell from 0
    origin: float  # σ(0)
    least: float = 0.0  # s, or 0 if it holds at 0 too
    slopes: Array | None = None  # rows of s, the root of the new variance, and the slopes of Σ and of the variance


class _Sum(NamedTuple):
    """Of some terms, each times ρⁿ, with n counted from the lowest `order`."""

    order: int
    value: Term
    stretched: Term = 0.0  # each term times n too


class Series(Activation):
    """Its summary is NaN beyond the reach, and so is the kernel of such a sample with itself."""

    table: Table
    _interleaves = True

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        table, std, count = self.table, xp.sqrt(var), len(self.table.orders)
        room = xp.maximum((table.reach - std) * (std - table.least if table.least else 1.0), 0)
        basis = [one := room / room, _unscaled((3 * std / (std + table.reach / 2) - 1) * one)]
        twice = basis[1] + basis[1]
        while len(basis) < table.rows.shape[1]:
            basis.append(twice * basis[-1] - basis[-2])
        rows = _all_combined(table.rows, basis) if xp is NUMPY else [_combined(row, basis) for row in table.rows]
        # The floor keeps them in the range that the engines ask of float32.
        terms = (_unscaled(xp.copysign(xp.maximum(xp.abs(row), table.floor), row)) for row in rows[:count])
        return xp.reciprocal(std), *terms, *(row * std + table.origin / table.unit for row in rows[count:])

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        table, cosine = self.table, _unscaled(cov * first[0] * second[0])
        power, terms = _powers_of(cosine, table.errors.value / 1e6), zip(first[1:], second[1:], strict=True)
        # The floor is fused with the product, which leaves Horner's rule one instruction to wait for, and not two.
        # It is half of the least product, so that the two cannot cancel, which would lead to subnormal numbers.
        sums = [
            _Sum(order, sign * (one * other + table.floor**2 / 2))
            for order, sign, (one, other) in zip(table.orders, table.signs, terms, strict=False)
        ]
        value: Term = 0.0
        slope: Term = 0.0
        for parity in (0, 1):
            if part := [one for one in sums if one.order % 2 == parity]:
                whole = _horner([_horner(part[span], power) for span in spans(len(part), _LONGEST_CHAIN)], power)
                factor = cosine if parity else 1.0
                value = whole.value * factor + value
                slope = ((1 + parity) * whole.value + whole.stretched) * factor + slope
        return (cov * value + sum(one * other for one, other in terms)) * table.unit**2, slope * table.unit**2

    def _slopes(self, var: Array) -> Slopes:
        table = self.table
        if table.slopes is None:
            return super()._slopes(var)
        norm, cov, variance = (np.interp(np.sqrt(var), table.slopes[0], row) for row in table.slopes[1:])
        errors = (0.0, 0.0) if table.source._integrated else table.errors  # `precision` states those of integration
        return Slopes(norm**2, cov, variance, table.source._bend(var), errors=errors)


def std_at(positions: Array, reach: float) -> Array:
    """The Chebyshev series' variable is in [−1, 1], with more room for a small s, where coefficients change fastest."""
    return reach * (positions + 1) / (4 - 2 * positions)


def original(step: Step) -> Step:
    """The one that it stands in for, if it holds a series."""
    if isinstance(step, Pointwise) and isinstance(step.activation, Series):
        return Pointwise(step.activation.table.source)
    return step


def _unscaled(x: Term) -> Term:
    """Traced code puts off constant factors, except here. Unequal ones would cost a product in every term."""
    return x if isinstance(x, np.ndarray) else -(0.0 - x)


def _combined(row: Array, basis: list[Term]) -> Term:
    terms = (one * size for one, size in zip(basis, row.tolist(), strict=True) if size)
    return reduce(operator.add, terms, basis[0] - basis[0])  # a plain 0 could not be stored as a field


def _all_combined(rows: Array, basis: list[Array]) -> Array:
    """In products too small to wake BLAS's threads, which on a busy machine costs a hundred times the arithmetic."""
    flat, result = np.reshape(basis, (len(basis), -1)), np.empty((len(rows), basis[0].size))
    for span in spans(basis[0].size, 64):
        np.matmul(rows, flat[:, span], out=result[:, span])
    return result.reshape(len(rows), *basis[0].shape)


def _powers_of(cosine: Term, floor: float) -> Callable[[int], Term]:
    """Even ones. The floor keeps them from becoming subnormal numbers, which are slow."""

    @cache
    def power(exponent: int) -> Term:
        if exponent == 1:
            return cosine
        lowest = exponent & -exponent
        part = lowest if lowest < exponent else exponent // 2
        return power(part) * power(exponent - part) + floor

    return power


def _horner(sums: Sequence[_Sum], power: Callable[[int], Term]) -> _Sum:
    def joined(upper: _Sum, lower: _Sum) -> _Sum:
        step = upper.order - lower.order
        stretched = (step * upper.value + upper.stretched) * power(step) + lower.stretched
        return _Sum(lower.order, upper.value * power(step) + lower.value, stretched)

    return reduce(joined, reversed(sums))
