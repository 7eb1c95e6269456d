"""What activations need at finite width, in generated code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfc

from widelimit._llvm.polynomials import horner, shortened
from widelimit._llvm.vectors import Vec

_SINE_SERIES = tuple((-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(20))  # in turns²
_ERF_IS_ONE, _TANH_IS_ONE = 4, 10  # from here on, in float32
_ROUNDER = 1.5 * 2**52  # adding it drops a float64's fraction


@cache
def _erf_exponent() -> tuple[float, ...]:
    """p in erf t = 1 − exp(t p(t))."""
    fitted = Chebyshev.interpolate(lambda t: np.log(erfc(t)) / t, 12, (0, _ERF_IS_ONE))
    return tuple(map(float, fitted.convert(kind=Polynomial).coef))


def reciprocal(x: Vec) -> Vec:
    return x.choose("==", 0, 0, x.constant(1) / x)


@dataclass
class VectorMaths:
    """For one value. A NaN stays a NaN."""

    spread: Vec | None = None  # the root mean square of the channels at its position, where the activation needs it

    reciprocal: Callable[[Vec], Vec] = reciprocal
    abs = staticmethod(Vec.abs)
    sqrt = staticmethod(Vec.sqrt)
    exp = staticmethod(Vec.exp)
    expm1 = staticmethod(Vec.expm1)
    maximum = staticmethod(Vec.maximum)
    minimum = staticmethod(Vec.minimum)

    def root_mean_square(self, x: Vec) -> Vec:
        assert self.spread
        return self.spread

    def leaky_relu(self, x: Vec, slope: float) -> Vec:
        return x.choose("<", 0, x * slope if slope else 0, x)

    def sign(self, x: Vec) -> Vec:
        return x.choose(">", 0, 1, x.choose("<", 0, -1, x))

    def log(self, x: Vec) -> Vec:
        return x.widened().log().converted(x.format)

    def log1p(self, x: Vec) -> Vec:
        return x.widened().log(1).converted(x.format)

    def sigmoid(self, x: Vec) -> Vec:
        small = (-x.abs()).exp()
        return x.choose("<", 0, small, x.constant(1)) / (small + 1)

    def softplus(self, x: Vec) -> Vec:
        return x.maximum(0) + self.log1p((-x.abs()).exp())

    def tanh(self, x: Vec) -> Vec:
        rise = (x.abs().minimum(_TANH_IS_ONE) * 2).expm1()
        return (rise / (rise + 2)).copysign(x)

    def erf(self, x: Vec) -> Vec:
        size = x.abs().minimum(_ERF_IS_ONE)
        return (size * horner(size, _erf_exponent())).expm1().copysign(x)

    def sin(self, x: Vec, phase: float = 0) -> Vec:
        turns = x.widened() * (1 / math.tau) + phase
        rest = turns - (turns + _ROUNDER - _ROUNDER)
        return (rest * horner(rest * rest, shortened(_SINE_SERIES, 0, 0.25, 6))).converted(x.format)

    def cos(self, x: Vec) -> Vec:
        return self.sin(x, 0.25)
