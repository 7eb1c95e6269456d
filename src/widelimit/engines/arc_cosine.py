"""The arc-cosine kernel as two polynomials, P and Q.

With u = 1 − cos θ:  θ / π = √u · Q(u),  and  (sin θ − θ cos θ) / π = u^1.5 · P(u), its integral.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import polynomial

from widelimit._llvm.polynomials import ARCSIN_SERIES, Value, shortened

ArcCosine: TypeAlias = tuple[Sequence[float], Sequence[float]]

_Q_SERIES = tuple(math.sqrt(2) / math.pi * term / 2**k for k, term in enumerate(ARCSIN_SERIES))
_P_SERIES = tuple(term / (k + 1.5) for k, term in enumerate(_Q_SERIES))


def float64_arc_cosine(fewer_terms: int = 0) -> ArcCosine:
    """Each term that is left out multiplies the error by six."""
    return shortened(_P_SERIES, 0, 1, 15 - fewer_terms), shortened(_Q_SERIES, 0, 1, 17 - fewer_terms)


def float32_arc_cosine(*, tangent: bool) -> ArcCosine:
    """Errors of 1e-7 in the NNGP. The NTK's factor has 2e-6, so there P can be a degree lower, with 8e-7.

    The errors vanish at parallel inputs, where kernels are most sensitive. Images use these polynomials in float64
    too: an error that is the same smooth function on and off the diagonal does not disturb small eigenvalues.
    """
    return _fitted(_P_SERIES, 1.5, 3 if tangent else 4), _fitted(_Q_SERIES, 0.5, 4)


class Quartic(NamedTuple):
    """The NNGP's P as ((v + a)² + b)² + c v + d, where √v takes the place of √u and v = `stretch` · u.

    Beside Horner's rule, that has an addition for one of the multiplications, and fewer steps that wait for each other.
    """

    stretch: float
    a: float
    b: float
    c: float
    d: float

    def of(self, v: Value) -> Value:
        shifted = v + self.a
        square = shifted * shifted + self.b
        return square * square + (v * self.c + self.d)


@cache
def float32_quartic() -> Quartic:
    p = _fitted(_P_SERIES, 1.5, 4)
    stretch = p[4] ** (1 / 4.5)
    monic = polynomial.Polynomial([term / stretch ** (power + 0.5) for power, term in enumerate(p)])
    a = np.float32(monic.coef[3] / 4)
    b = np.float32(monic.coef[2] / 2 - 3 * a**2)
    d, c = (monic - (polynomial.Polynomial([a, 1]) ** 2 + b) ** 2).coef[:2].astype(np.float32)
    return Quartic(stretch, *map(float, (a, b, c, d)))


@cache
def _fitted(series: tuple[float, ...], power: float, degree: int) -> tuple[float, ...]:
    """A float32 polynomial for a series on [0, 1], with the least error after multiplying by u^power."""
    u = (1 - np.cos(np.linspace(0, np.pi, 200))) / 2
    fit = polynomial.polyfit(u, polynomial.polyval(u, series), degree, w=u**power + 1e-2)
    return tuple(fit.astype(np.float32).tolist())
