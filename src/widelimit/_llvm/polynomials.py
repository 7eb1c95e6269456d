"""Short polynomials for functions that LLVM has no vector instruction for."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Protocol, Self, TypeVar

from numpy.polynomial import Chebyshev, Polynomial

ARCSIN_SERIES = tuple(math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in range(60))  # arcsin(x) / x, in x²
ARTANH_SERIES = tuple(1 / (2 * k + 1) for k in range(20))  # artanh(x) / x, in x²
EXPM1_SERIES = tuple(1 / math.factorial(k + 1) for k in range(24))  # expm1(x) / x

_LONGEST_CHAIN = 7


class Ring(Protocol):
    def __add__(self, other: Self | float, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...


Value = TypeVar("Value", bound=Ring)


@cache
def shortened(series: tuple[float, ...], low: float, high: float, degree: int) -> tuple[float, ...]:
    """A near-minimax polynomial for a Taylor series: its Chebyshev expansion on [low, high], cut short."""
    expansion = Polynomial(series).convert(domain=[low, high], kind=Chebyshev)
    return tuple(map(float, expansion.cutdeg(degree).convert(kind=Polynomial).coef.real))


def horner(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """Lowest power first."""
    if len(coefficients) > _LONGEST_CHAIN:  # even and odd terms do not wait for each other
        square = x * x
        return horner(square, coefficients[1::2]) * x + horner(square, coefficients[::2])
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result
