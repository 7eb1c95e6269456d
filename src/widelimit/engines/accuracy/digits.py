"""The maths namespace with any number of digits: mpmath's numbers in NumPy's arrays of objects. It is very slow."""

import numpy as np

from widelimit._util.checks import Array
from widelimit.networks.maths import PARALLEL_ROUNDINGS, NumpyMaths, Summary, Term


class DigitsMaths(NumpyMaths):
    most_work = 300_000  # formulas in one tile: about half a minute
    concatenate = staticmethod(np.concatenate)

    def __init__(self, digits: int) -> None:
        import mpmath

        self._maths, self.rounding = mpmath.mp.clone(), 10.0**-digits
        self._maths.dps = digits + 2

    def _each(self, name: str, x: Array) -> Array:
        return np.frompyfunc(getattr(self._maths, name), 1, 1)(x)

    def exact(self, x: Array) -> Array:
        return self._each("mpf", x)

    def like(self, values: Array, other: Array) -> Array:
        return self.exact(values)

    def dots(self, a: Array, rows: Array, b: Array, columns: Array) -> Array:
        a, b = self.exact(a), self.exact(b)
        return np.array([self._maths.fdot(a[i], b[j]) for i, j in zip(rows, columns, strict=True)], object)

    def rounded(self, x: Array) -> Array:
        return x.astype(float)

    def sqrt(self, x: Array) -> Array:  # type: ignore[override]
        return self._each("sqrt", x)

    def exp(self, x: Array) -> Array:  # type: ignore[override]
        return self._each("exp", x)

    def expm1(self, x: Array) -> Array:  # type: ignore[override]
        return self._each("expm1", x)

    def copysign(self, size: Array, sign: Array) -> Array:  # type: ignore[override]
        return np.where(sign < 0, -np.abs(size), np.abs(size))

    def arcsin(self, x: Array) -> Array:
        return self._each("asin", np.clip(x, -1, 1))

    def cosine(self, cov: Array, inverse1: Array, inverse2: Array) -> Array:
        cosine = cov * inverse1 * inverse2
        return np.where(1 - np.abs(cosine) < PARALLEL_ROUNDINGS * self.rounding, self._each("sign", cosine), cosine)

    def arc_cosine(self, cov: Array, first: Summary, second: Summary) -> tuple[Term, Term]:
        (norm1, inverse1), (norm2, inverse2), pi = first, second, +self._maths.pi
        cosine = np.clip(cov * inverse1 * inverse2, -1, 1)
        rest = self._each("acos", -cosine) / pi
        return norm1 * norm2 * (self.sqrt((1 - cosine) * (1 + cosine)) / pi + rest * cosine), rest
