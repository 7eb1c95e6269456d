"""An activation's value as NumPy functions, with its derivatives by forward differentiation."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import NoReturn, cast

import numpy as np
from scipy import special

from widelimit._util.checks import Array
from widelimit.networks.maths import FiniteMaths, Term


class Dual:
    """A value and its slope, which may be such pairs themselves. It allows only what every engine's values allow."""

    __array_ufunc__ = None

    def __init__(self, value: Term, slope: Term) -> None:
        self.value, self.slope = value, slope

    def __neg__(self) -> Dual:
        return Dual(-self.value, -self.slope)

    def __add__(self, other: Term) -> Dual:
        value, slope = _parts(other)
        return Dual(self.value + value, self.slope + slope)

    def __sub__(self, other: Term) -> Dual:
        return self + -other

    def __rsub__(self, other: Term) -> Dual:
        return -self + other

    def __mul__(self, other: Term) -> Dual:
        value, slope = _parts(other)
        return Dual(self.value * value, self.slope * value + self.value * slope)

    def __truediv__(self, other: Term) -> Dual:
        value, slope = _parts(other)
        ratio = self.value / value
        return Dual(ratio, (self.slope - ratio * slope) / value)

    def __rtruediv__(self, other: Term) -> Dual:
        return Dual(other, 0.0) / self

    def __pow__(self, exponent: int) -> Dual:
        if not isinstance(exponent, numbers.Integral) or exponent < 1:
            raise TypeError(f"a power must be a whole number of at least 1, not {exponent!r}")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def _compared(self, *other: object) -> NoReturn:
        raise TypeError("it may not compare its arguments, or branch on them")

    __radd__, __rmul__ = __add__, __mul__
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared  # type: ignore[assignment]


def _parts(x: Term) -> tuple[Term, Term]:
    return (x.value, x.slope) if isinstance(x, Dual) else (x, 0.0)


def _plain(x: Term) -> Term:
    return _plain(x.value) if isinstance(x, Dual) else x


def _chosen(mask: Array, x: Term, y: Term) -> Term:
    if isinstance(x, Dual) or isinstance(y, Dual):
        return Dual(*(_chosen(mask, *pair) for pair in zip(_parts(x), _parts(y), strict=True)))
    return np.where(mask, x, y)


# Each function, and its slope from the argument x and the result y.
_RULES: dict[str, tuple[Callable[[Term], Term], Callable[[Term, Term], Term]]] = {
    "abs": (np.abs, lambda x, y: np.copysign(1.0, _plain(x))),
    "sqrt": (np.sqrt, lambda x, y: 0.5 / y),
    "exp": (np.exp, lambda x, y: y),
    "expm1": (np.expm1, lambda x, y: DUAL.exp(x)),
    "log": (np.log, lambda x, y: 1 / x),
    "log1p": (np.log1p, lambda x, y: 1 / (x + 1)),
    "sin": (np.sin, lambda x, y: DUAL.cos(x)),
    "cos": (np.cos, lambda x, y: -DUAL.sin(x)),
    "arcsin": (lambda x: np.arcsin(np.clip(x, -1, 1)), lambda x, y: 1 / DUAL.cos(y)),
    "tanh": (np.tanh, lambda x, y: 1 - y * y),
    "erf": (special.erf, lambda x, y: DUAL.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "sigmoid": (special.expit, lambda x, y: y * DUAL.sigmoid(-x)),
    "softplus": (partial(np.logaddexp, 0), lambda x, y: DUAL.sigmoid(x)),
    "reciprocal": (lambda x: 1 / np.where(x == 0, np.inf, x), lambda x, y: -y * y),
}


def _applied(name: str, x: Term) -> Term:
    function, slope = _RULES[name]
    if not isinstance(x, Dual):
        return function(x)
    return Dual(y := _applied(name, x.value), slope(x.value, y) * x.slope)


class _DualMaths:
    """It takes plain numbers and arrays too."""

    def __getattr__(self, name: str) -> Callable[[Term], Term]:
        if name not in _RULES:
            raise AttributeError(name)
        return partial(_applied, name)

    def maximum(self, x: Term, y: Term) -> Term:
        return _chosen(_plain(x) < _plain(y), y, x)

    def minimum(self, x: Term, y: Term) -> Term:
        return _chosen(_plain(x) >= _plain(y), y, x)


DUAL: _DualMaths = _DualMaths()


def derivative(value: Callable[[FiniteMaths, Term], Term], order: int, z: Array) -> Array:
    result: Term = z
    for _ in range(order):
        result = Dual(result, 1.0)
    with np.errstate(all="ignore"):
        result = value(cast(FiniteMaths, DUAL), result)
    for _ in range(order):
        result = _parts(result)[1]
    return np.broadcast_to(result, z.shape)
