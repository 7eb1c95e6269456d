"""The maths namespace for generated code. LLVM has no vector exp or arcsin, so they are polynomials here."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, polynomial

from widelimit._llvm.vectors import Variable, Vec
from widelimit.networks.maths import PARALLEL_GAP, Maths, Summary

ArcCosine: TypeAlias = tuple[Sequence[float], Sequence[float]]

_ARCSIN_SERIES = tuple(math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in range(60))  # arcsin(x) / x, in x²
_EXPM1_SERIES = tuple(1 / math.factorial(k + 1) for k in range(24))  # expm1(x) / x

# With u = 1 − cos θ:  θ / π = √u · Q(u),  and  (sin θ − θ cos θ) / π = u^1.5 · P(u), its integral.
_Q_SERIES = tuple(math.sqrt(2) / math.pi * term / 2**k for k, term in enumerate(_ARCSIN_SERIES))
_P_SERIES = tuple(term / (k + 1.5) for k, term in enumerate(_Q_SERIES))

_LONGEST_CHAIN = 7
_LN2_HEAD = 0.693359375  # few bits, so that its multiples are exact
_LN2_REST = -2.1219444005469058e-4


@cache
def _shortened(series: tuple[float, ...], low: float, high: float, degree: int) -> tuple[float, ...]:
    """A near-minimax polynomial for a Taylor series: its Chebyshev expansion on [low, high], cut short."""
    expansion = Polynomial(series).convert(domain=[low, high], kind=Chebyshev)
    return tuple(map(float, expansion.cutdeg(degree).convert(kind=Polynomial).coef.real))


@cache
def _fitted(series: tuple[float, ...], power: float, degree: int) -> tuple[float, ...]:
    """A float32 polynomial for a series on [0, 1], with the least error after multiplying by u^power."""
    u = (1 - np.cos(np.linspace(0, np.pi, 200))) / 2
    fit = polynomial.polyfit(u, polynomial.polyval(u, series), degree, w=u**power + 1e-2)
    return tuple(fit.astype(np.float32).tolist())


def float64_arc_cosine() -> ArcCosine:
    return _shortened(_P_SERIES, 0, 1, 15), _shortened(_Q_SERIES, 0, 1, 17)


def float32_arc_cosine(*, tangent: bool) -> ArcCosine:
    """Errors of 1e-7 in the NNGP. The NTK's factor has 2e-6, so there P can be a degree lower, with 8e-7.

    The errors vanish at parallel inputs, where kernels are most sensitive. Images use these polynomials in float64
    too: an error that is the same smooth function on and off the diagonal does not disturb small eigenvalues.
    """
    return _fitted(_P_SERIES, 1.5, 3 if tangent else 4), _fitted(_Q_SERIES, 0.5, 4)


def _horner(x: Vec, coefficients: Sequence[float]) -> Vec:
    x = x.at_scale()
    if len(coefficients) > _LONGEST_CHAIN:  # even and odd terms do not wait for each other
        square = x * x
        return _horner(square, coefficients[1::2]) * x + _horner(square, coefficients[::2])
    result = x.constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _known_nonnegative(x: Vec) -> Vec:
    return replace(x, nonnegative=True)


class VectorMaths(Maths):
    """`arc_cosine` holds the coefficients of P and Q. `smallest_gap` receives the least 1 − |cos θ| of each lane.

    A caller that discards nearly parallel pairs need not have a gap of mere rounding error `snapped` to 0.
    """

    def __init__(self, arc_cosine: ArcCosine, smallest_gap: Variable | None = None, *, snapped: bool = True) -> None:
        self._p, self._q = arc_cosine
        self._smallest_gap, self._snapped = smallest_gap, snapped
        self.gap: Vec | None = None  # the last 1 − |cos θ|

    def abs(self, x: Vec) -> Vec:
        return x if x.nonnegative else replace(x.intrinsic("fabs"), scale=x.scale, nonnegative=True)

    def sqrt(self, x: Vec) -> Vec:
        return replace(x.intrinsic("sqrt"), scale=math.sqrt(x.scale), nonnegative=True)

    def maximum(self, x: Vec, y: Vec | float) -> Vec:
        # A NaN in x stays a NaN here and in `minimum`, so that an overflow cannot pass as a number.
        y = x.aligned(y)
        larger = x.where(x.each("fcmp olt {type} {0}, {1}", y), y)
        return replace(larger, nonnegative=x.nonnegative or y.nonnegative)

    def minimum(self, x: Vec, y: Vec | float) -> Vec:
        y = x.aligned(y)
        return x.where(x.each("fcmp ogt {type} {0}, {1}", y), y)

    def copysign(self, size: Vec, sign: Vec) -> Vec:
        return self.abs(size) if sign.nonnegative else replace(size.intrinsic("copysign", sign), scale=size.scale)

    def reciprocal(self, x: Vec) -> Vec:
        inverse = 1 / x
        return x.choose("oeq", 0, x.constant(0).like(inverse), inverse)

    def exp(self, x: Vec) -> Vec:
        power, rest = self._exp_parts(x)
        return _known_nonnegative(power * rest + power)

    def expm1(self, x: Vec) -> Vec:
        power, rest = self._exp_parts(x)
        return power * rest + (power - 1)

    def closeness(self, cosine: Vec, gamma: float) -> Vec:
        """Over so short a range, one polynomial is as accurate as `exp`, and half as long."""
        reach = gamma if cosine.nonnegative else 2 * gamma
        if cosine.format.bits == 64 or reach > 2:
            return super().closeness(cosine, gamma)
        series = _shortened(_EXPM1_SERIES, -reach, 0, 5 if reach <= 1 else 7)
        gap = cosine - 1  # the scale that it carries goes into the coefficients
        factor, raw = gamma * gap.scale, replace(gap, scale=1.0)
        slope = _horner(raw, [term * factor ** (power + 1) for power, term in enumerate(series)])
        return _known_nonnegative(slope * raw + 1)

    def _exp_parts(self, x: Vec) -> tuple[Vec, Vec]:
        """2ⁿ and expm1(r), where x = n ln 2 + r."""
        form, info = x.format, np.finfo(x.format.dtype)
        bias = info.maxexp - 1
        # At these ends the bits of 2ⁿ are those of 0 and of infinity.
        x = self.minimum(self.maximum(x.at_scale(), -bias * math.log(2)), (bias + 1) * math.log(2))
        rounder = 1.5 * 2**info.nmant + bias  # adding it leaves n + bias in the lowest bits
        rounded = x * x.constant(1 / math.log(2)) + rounder
        n = rounded - rounder
        r = x - n * x.constant(_LN2_HEAD) - n * x.constant(_LN2_REST)
        integers = f"<{form.lanes} x i{form.bits}>"
        power = (
            rounded.each(f"bitcast {{type}} {{0}} to {integers}")
            .each(f"shl {integers} {{0}}, splat (i{form.bits} {info.nmant})")
            .each(f"bitcast {integers} {{0}} to {{type}}")
        )
        return power, r * _horner(r, _shortened(_EXPM1_SERIES, -0.35, 0.35, 5 if form.bits == 32 else 11))

    def cosine_squared(self, sine: Vec) -> Vec:
        size = self.minimum(self.abs(sine).at_scale(), 1)  # which also keeps LLVM from fusing its rounding away
        return _known_nonnegative(1 - size) * (1 + size)

    def arcsin(self, x: Vec) -> Vec:
        size = self.minimum(self.abs(x).at_scale(), 1)
        # Beyond 1/2, arcsin x = π/2 − 2 arcsin √((1 − x) / 2).
        folded = size * size.constant(-0.5) + 0.5
        square = size.choose("ogt", 0.5, folded, size * size)
        series = _horner(square, _shortened(_ARCSIN_SERIES, 0, 0.25, 5 if x.format.bits == 32 else 12))
        far = self.sqrt(folded) * series * x.constant(-2) + math.pi / 2
        return self.copysign(_known_nonnegative(size.choose("ogt", 0.5, far, size * series)), x)

    def arc_cosine(self, cov: Vec, first: Summary, second: Summary) -> tuple[Vec, Vec]:
        (norm1, inverse1), (norm2, inverse2) = first, second
        # Rounding can make the gap slightly negative. Its absolute value is as accurate as 0, and cheaper.
        gap = self.abs(norm1 * norm2 - self.abs(cov))
        u = (gap * (inverse1 * inverse2)).at_scale()
        if cov.format.bits == 64 and self._snapped:
            u = u.choose("olt", PARALLEL_GAP, u.constant(0), u)
        if self._smallest_gap:
            for part in u.split():
                self._smallest_gap.set(self.minimum(self._smallest_gap.get(), part))
        self.gap, root = u, self.sqrt(u)
        value = gap * _horner(u, self._p) * root + (cov if cov.nonnegative else self.maximum(cov, 0))
        angle = root * _horner(u, self._q)
        rest = 1 - angle if cov.nonnegative else self.copysign(0.5 - angle, cov) + 0.5
        return _known_nonnegative(value), _known_nonnegative(rest)
