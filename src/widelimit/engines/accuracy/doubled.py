"""Arrays of 31 digits, each number the unevaluated sum of two float64 (Dekker 1971), and their maths namespace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce

import numpy as np

from widelimit._llvm.machine import host
from widelimit._util.checks import Array, spans
from widelimit.engines.accuracy.fused import Lanes
from widelimit.engines.arc_cosine import float32_arc_cosine, float64_arc_cosine
from widelimit.networks.maths import NUMPY, PARALLEL_ROUNDINGS, Maths, Summary, Term

DOT_TERMS = 7
_LEAST_DOUBLINGS = -1075  # where float64 reaches 0
_DOUBLINGS = np.array([*(2.0**power for power in range(_LEAST_DOUBLINGS, 1024)), np.inf])
_STEPS = 256  # of the tables, for each doubling and for a right angle
_WASTED_PRODUCTS = 16  # for each one needed, up to which a whole matrix product is faster


def _halves(x: Term) -> tuple[Term, Term]:
    """Two numbers of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    head = scaled - (scaled - x)
    return head, x - head


def _exact_product(x: Term, y: Term) -> tuple[Term, Term]:
    if isinstance(x, Lanes) and "+fma" in host().features.split(","):
        return (product := x * y), x.multiplied_and_added(y, -product)
    (x1, x2), (y1, y2), product = _halves(x), _halves(y), x * y
    return product, x1 * y1 - product + x1 * y2 + x2 * y1 + x2 * y2


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """In place, which is twice as fast as NumPy's."""
    result = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result *= x
        result += coefficient
    return result


def _nearest_whole(x: Term) -> Term:
    return (x + 1.5 * 2.0**52) - 1.5 * 2.0**52


def _taken(table: Array, at: Term) -> Term:
    """An index beyond either end takes that end, and NaN the first."""
    at = np.minimum(np.where(at > 0, at, 0), len(table) - 1)
    return at.taken_from(table) if isinstance(at, Lanes) else table[at.astype(int)]


def _tidied(high: Term, low: Term) -> Doubled:
    total = high + low
    return Doubled(total, low - (total - high))


class Doubled:
    __array_ufunc__ = None  # NumPy then leaves `array * self` to the operators here

    def __init__(self, high: Term, low: Term) -> None:
        self.high, self.low = high, low

    @property
    def ndim(self) -> int:
        return self.high.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    def each(self, exact: Callable[[Term], Term]) -> Doubled:
        """A linear function that does not round."""
        return Doubled(exact(self.high), exact(self.low))

    def __getitem__(self, index: object) -> Doubled:
        return Doubled(self.high[index], self.low[index])

    @property
    def mT(self) -> Doubled:
        return self.each(lambda part: part.mT)

    def reshape(self, *shape: int) -> Doubled:
        return self.each(lambda part: part.reshape(shape))

    def __matmul__(self, other: Doubled) -> Doubled:
        return reduce(operator.add, (self[..., k, None] * other[..., None, k, :] for k in range(self.shape[-1])))

    def __neg__(self) -> Doubled:
        return Doubled(-self.high, -self.low)

    def __add__(self, other: Term) -> Doubled:
        high, low = (other.high, self.low + other.low) if isinstance(other, Doubled) else (other, self.low)
        total = self.high + high
        taken = total - self.high
        return _tidied(total, (self.high - (total - taken)) + (high - taken) + low)

    def __sub__(self, other: Term) -> Doubled:
        return self + -other

    def __rsub__(self, other: Term) -> Doubled:
        return -self + other

    def __mul__(self, other: Term) -> Doubled:
        if not isinstance(other, Doubled):
            product, error = _exact_product(self.high, other)
            return _tidied(product, error + self.low * other)
        product, error = _exact_product(self.high, other.high)
        return _tidied(product, error + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: Term) -> Doubled:
        other = other if isinstance(other, Doubled) else Doubled(float(other), 0.0)
        guess = self.high / other.high
        return _tidied(guess, (self - other * guess).high / other.high)

    def __rtruediv__(self, other: float) -> Doubled:
        return Doubled(float(other), 0.0) / self

    def __pow__(self, exponent: int) -> Doubled:
        return self if exponent == 1 else self * self ** (exponent - 1)

    __radd__ = __add__
    __rmul__ = __mul__

    def last_axis_sum(self) -> Doubled:
        terms, unpaired = self, []
        while (half := terms.shape[-1] // 2) > 0:
            unpaired += [terms[..., -1]] * (terms.shape[-1] % 2)
            terms = terms[..., :half] + terms[..., half : 2 * half]
        return sum(unpaired, terms[..., 0])

    def mean(self, axis: tuple[int, ...]) -> Doubled:
        """Over the last axes."""
        flat = self.reshape(*self.shape[: axis[0]], -1)
        return flat.last_axis_sum() / flat.shape[-1]


def _where(mask: Array, then: Doubled, otherwise: Doubled) -> Doubled:
    return Doubled(np.where(mask, then.high, otherwise.high), np.where(mask, then.low, otherwise.low))


def _slices(x: Array) -> tuple[list[Array], list[Array]]:
    """Each row as three parts with so few bits that BLAS rounds none of their dot products (Ozaki et al. 2012).

    Also what is left of it after none, one, two and all of them.
    """
    bits = (53 - (x.shape[1] - 1).bit_length()) // 2
    rounder = np.ldexp(1.5, np.frexp(np.abs(x).max(axis=1, keepdims=True))[1] + 52 - bits)
    parts, rests = [], [x]
    for turn in range(3):
        parts.append(rests[-1] + (shift := rounder / 2.0 ** (bits * turn)) - shift)
        rests.append(rests[-1] - parts[-1])
    return parts, rests


def dot_terms(a: Array, b: Array, dot: Callable[[Array, Array], Array]) -> Iterator[Array]:
    """The terms of the exact dot products, smallest first."""
    (parts1, rests1), (parts2, rests2) = _slices(a), _slices(b)
    yield sum((dot(parts1[i], rests2[3 - i]) for i in range(3)), dot(rests1[3], b))
    yield from (dot(parts1[i], parts2[level - i]) for level in (2, 1, 0) for i in range(level + 1))


def _looked_up(name: str, at: Term) -> Doubled:
    return _tables()[name].each(lambda table: _taken(table, at))


@cache
def _tables() -> dict[str, Doubled]:
    import mpmath

    maths = mpmath.mp.clone()
    maths.dps = 40
    shares = [maths.mpf(step) / _STEPS for step in range(_STEPS + 1)]
    columns = {
        "logarithms": [share * maths.ln2 for share in shares],
        "powers": [2**share for share in shares],
        "angles": [share * maths.pi / 2 for share in shares],
        "sines": [maths.sinpi(share / 2) for share in shares],
    }
    return {
        name: Doubled(np.array(values, float), np.array([value - float(value) for value in values], float))
        for name, values in columns.items()
    }


class DoubledMaths(Maths):
    rounding = 1e-31
    most_work = math.inf

    def exact(self, x: Term) -> Doubled:
        return Doubled(x, np.zeros_like(x))

    def rounded(self, x: Term) -> Array:
        return x.high

    def like(self, values: Array, other: Doubled) -> Doubled:
        return self.exact(values)

    def concatenate(self, parts: list[Term]) -> Doubled:
        return Doubled(np.concatenate([part.high for part in parts]), np.concatenate([part.low for part in parts]))

    def zeros_like(self, x: Doubled) -> Doubled:
        return x.each(np.zeros_like)

    def pad(self, x: Doubled, axes: Sequence[int], before: int, after: int, circular: bool) -> Doubled:
        return x.each(lambda part: NUMPY.pad(part, axes, before, after, circular))

    def einsum(self, pattern: str, x: Doubled, y: Doubled | None = None) -> Doubled:
        """Only the engine's own patterns: a diagonal, and the products over channels of equal positions."""
        if y is None:
            return x.each(lambda part: np.einsum(pattern, part))
        return Doubled(*_exact_product(x.high, y.high)).last_axis_sum()  # samples have no low part

    def dots(self, a: Array, rows: Array, b: Array, columns: Array) -> Doubled:
        """Each a[row] · b[column]."""

        def dot(x: Array, y: Array) -> Array:
            if len(x) * len(y) <= _WASTED_PRODUCTS * len(rows):
                return (x @ y.T)[rows, columns]
            return np.concatenate([np.vecdot(x[rows[at]], y[columns[at]]) for at in spans(len(rows), len(x) + len(y))])

        terms: Iterator[Term] = dot_terms(a, b, dot)
        return sum(terms, self.exact(next(terms)))

    def abs(self, x: Doubled) -> Doubled:
        return self.copysign(x, Doubled(1.0, 0.0))

    def copysign(self, size: Doubled, sign: Doubled) -> Doubled:
        factor = np.copysign(1.0, size.high) * np.copysign(1.0, sign.high)
        return size.each(lambda part: part * factor)

    def maximum(self, x: Doubled, y: Term) -> Doubled:
        y = y if isinstance(y, Doubled) else Doubled(float(y), 0.0)
        return _where((x.high - y.high) + (x.low - y.low) < 0, y, x)

    def sqrt(self, x: Doubled) -> Doubled:
        root = np.sqrt(x.high)
        square, error = _exact_product(root, root)
        return _tidied(root, (x.high - square - error + x.low) * NUMPY.reciprocal(2 * root))

    def reciprocal(self, x: Doubled) -> Doubled:
        return _where(x.high == 0, x, 1 / x)

    def cosine(self, cov: Doubled, inverse1: Doubled, inverse2: Doubled) -> Doubled:
        cosine = cov * inverse1 * inverse2
        pole = self.copysign(Doubled(1.0, 0.0), cosine)
        return _where((1 - self.abs(cosine)).high < PARALLEL_ROUNDINGS * self.rounding, pole, cosine)

    def exp(self, x: Doubled) -> Doubled:
        power, rest = self._exp_parts(x)
        return power * rest + power

    def expm1(self, x: Doubled) -> Doubled:
        power, rest = self._exp_parts(x)
        return power * rest + (power - 1)

    def _exp_parts(self, x: Doubled) -> tuple[Doubled, Doubled]:
        """2^(n / 256) and expm1(r), where x = n ln 2 / 256 + r."""
        x, step = self.maximum(x, -800), _tables()["logarithms"][1]
        n = _nearest_whole(x.high / step.high)
        r, doublings = x - step * n, _nearest_whole((n + 0.5) / _STEPS - 0.5)
        scale = _taken(_DOUBLINGS, doublings - _LEAST_DOUBLINGS)
        tail = _polynomial(r.high, [1 / math.factorial(k) for k in range(5, 10)]) * 24 * r.high
        rest = r + r * r * (12 + r * (4 + r * (self.exact(tail) + 1))) / 24
        return _looked_up("powers", n - _STEPS * doublings).each(lambda part: part * scale), rest

    def arcsin(self, x: Doubled) -> Doubled:
        sine, q = -self.maximum(-self.abs(x), -1), float32_arc_cosine(tangent=True)[1]
        at = _nearest_whole(_STEPS - 2 * _STEPS * np.sqrt(1 - sine.high) * _polynomial(1 - sine.high, q))
        # The sine of what remains after the nearest angle of the table.
        z = sine * _looked_up("sines", _STEPS - at) - self.sqrt((1 - sine) * (1 + sine)) * _looked_up("sines", at)
        square = z * z
        tail = _polynomial(square.high, [15 / 336, 105 / 3456, 945 / 42240, 10395 / 599040]) * 120 * square.high
        angle = _looked_up("angles", at) + z + z * square * (20 + square * (self.exact(tail) + 9)) / 120
        return self.copysign(angle, x)

    def arc_cosine(self, cov: Doubled, first: Summary, second: Summary) -> tuple[Doubled, Array]:
        """Only the gap needs the digits. What follows from it is as small as it is, and may be rounded."""
        (norm1, inverse1), (norm2, inverse2), (p, q) = first, second, float64_arc_cosine()
        gap = np.abs((norm1 * norm2 - self.abs(cov)).high)
        u = gap * inverse1.high * inverse2.high
        root = np.sqrt(u)
        angle = root * _polynomial(u, q)
        return self.maximum(cov, 0) + gap * root * _polynomial(u, p), np.where(cov.high < 0, angle, 1 - angle)
