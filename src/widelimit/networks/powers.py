"""Activations that are powers of z, on both sides of 0 or on one."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from widelimit._util.checks import Array, real_number, whole_number
from widelimit._util.errors import WidelimitError
from widelimit.networks.activations import Relu
from widelimit.networks.interface import Activation, like
from widelimit.networks.lowering import Signal
from widelimit.networks.maths import NUMPY, FiniteMaths, Maths, Summary, Term
from widelimit.networks.plan import Slopes

_HIGHEST_DEGREE = 20  # the variance is then 3e23 times that of the input to the 20th power
_JUMP_SLOPE = 4.0  # in square roots of the rounding: the angle up to which inputs count as parallel


def _degree(activation: "Monomial | Hermite | RectifiedMonomial") -> int:
    name = f"{type(activation).__name__}'s degree"
    if (degree := whole_number(name, activation.degree, minimum=0)) > _HIGHEST_DEGREE:
        raise WidelimitError(f"{name} must be at most {_HIGHEST_DEGREE}, not {degree}.")
    return degree


def _polynomial(x: Term, coefficients: Sequence[Term]) -> Term:
    """Lowest power first. With one coefficient it is that one, and with none 0."""
    *lower, result = coefficients or [0.0]
    for coefficient in reversed(lower):
        result = result * x if isinstance(coefficient, float) and not coefficient else result * x + coefficient
    return result


@lru_cache(maxsize=64)
def _mean_derivatives(weights: tuple[float, ...]) -> list[list[float]]:
    """For each order k, E σ⁽ᵏ⁾(z) / √k! as a polynomial in the variance less the base, with no zeros at its end."""
    rows = []
    for k in range(len(weights)):
        row = [w * math.perm(k + 2 * m, 2 * m) / (2**m * math.factorial(m)) for m, w in enumerate(weights[k::2])]
        while row and isinstance(row[-1], float) and not row[-1]:  # a tensor that is 0 still has a slope
            row.pop()
        rows.append([term * math.sqrt(math.factorial(k)) for term in row])
    return rows


class _Polynomial(Activation):
    """σ(z) = Σ weightₙ Pₙ(z), with Pₙ the monic polynomials that are orthogonal at the variance `_base`.

    Its Hermite series ends: E σ(u) σ(v) = Σ E σ⁽ᵏ⁾(u) E σ⁽ᵏ⁾(v) covᵏ / k!.
    """

    _base: ClassVar[float] = 0.0

    def _weights(self) -> tuple[float, ...]:
        raise NotImplementedError

    def _lower(self, signal: Signal) -> None:
        match self._weights():
            case (0, factor) if factor >= 0:  # it is linear, so it takes any input. A plan's Scale has no sign.
                signal.multiply(factor)
            case _:
                super()._lower(signal)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        *lower, highest = self._weights()
        result: Term = z * 0 + highest
        above: Term = 0.0
        for n, weight in reversed(list(enumerate(lower))):  # Clenshaw's recurrence
            result, above = result * z + weight - (n + 1) * self._base * above, result if self._base else 0.0
        return result

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return tuple(_polynomial(var - self._base, row) for row in _mean_derivatives(self._weights()) if len(row) > 1)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        varying = (one * other for one, other in zip(first, second, strict=True))
        terms = [next(varying) if len(row) > 1 else sum(row, 0.0) ** 2 for row in _mean_derivatives(self._weights())]
        slopes = [k * term for k, term in enumerate(terms[1:], 1)]
        return like(cov, _polynomial(cov, terms)), _polynomial(cov, slopes)

    def _slopes(self, var: Array) -> Slopes:
        found, rows = super()._slopes(var), _mean_derivatives(self._weights())
        # Where the terms of a mean cancel, they leave their rounding.
        sizes = [_polynomial(np.abs(var - self._base), [abs(term) for term in row]) ** 2 for row in rows]
        loss = np.sqrt(_polynomial(var, sizes) * NUMPY.reciprocal(found.var))
        steepness = np.maximum(found.variance, loss)  # the rounding of the variances counts in a pair too
        return found._replace(cov=np.maximum(found.cov, steepness), variance=steepness)

    def _bend(self, var: Array) -> Term:
        return max(len(self._weights()) - 2, 0)


class Polynomial(_Polynomial):
    """σ(z) = c₀ + c₁ z + c₂ z² + …, so the lowest power comes first.

    `Polynomial((0, c))` with c ≥ 0 is a constant factor. It takes any input, and a Gaussian one stays Gaussian.

    Args:
        coefficients: c₀, c₁, …: a list of 1 to 21 numbers.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = E (1 + z²)² = 1 + 2 + 3.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Polynomial((1, 0, 1)), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[6.]])
    """

    coefficients: Sequence[float]

    def __post_init__(self) -> None:
        given = self.coefficients.tolist() if isinstance(self.coefficients, np.ndarray) else self.coefficients
        if not isinstance(given, list | tuple | range) or not 0 < len(given) <= _HIGHEST_DEGREE + 1:
            raise WidelimitError(
                f"Polynomial's coefficients must be a list of 1 to {_HIGHEST_DEGREE + 1} numbers, lowest power first, "
                f"not {given!r:.80}."
            )
        self._set(coefficients=tuple(real_number("Each of Polynomial's coefficients", one) for one in given))

    def _weights(self) -> tuple[float, ...]:
        return tuple(self.coefficients)


class Monomial(_Polynomial):
    """σ(z) = z^degree.

    Args:
        degree: A whole number from 0 to 20.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = E z⁶ = 15.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Monomial(3), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[15.]])
    """

    degree: int

    def __post_init__(self) -> None:
        self._set(degree=_degree(self))

    def _weights(self) -> tuple[float, ...]:
        return (0.0,) * self.degree + (1.0,)


class Hermite(_Polynomial):
    """σ(z) = Heₙ(z) / √n!, with n the degree. At variance 1 it has unit norm, and its kernel is covⁿ.

    Args:
        degree: A whole number from 0 to 20.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Hermite(3), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1, 1, 1, 1]], [[1, 1, 1, -1]]).round(4)  # the covariance is ½
        array([[0.125]])
    """

    degree: int
    _base = 1.0

    def __post_init__(self) -> None:
        self._set(degree=_degree(self))

    def _weights(self) -> tuple[float, ...]:
        return (0.0,) * self.degree + (math.factorial(self.degree) ** -0.5,)


class Sign(Activation):
    """σ(z) = −1, 0 or 1, as z is negative, 0 or positive. Its derivative counts as 0.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Sign(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1, 0]], [[1, 1]]).round(4)  # 1 − 2θ / π, at an angle of π / 4
        array([[0.5]])
    """

    _jumps = True

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.sign(z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return (xp.reciprocal(xp.sqrt(var)),)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        return xp.arcsin(xp.cosine(cov, first[0], second[0])) * (2 / math.pi), 0.0

    def _slopes(self, var: Array) -> Slopes:
        return Slopes(1.0 * (var > 0), _JUMP_SLOPE, 0.0, jump=True)


class _Step(Sign):
    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return (xp.sign(z) + 1) / 2

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        return (super()._expectations(xp, cov, first, second)[0] + 1) / 4, 0.0

    def _slopes(self, var: Array) -> Slopes:
        return Slopes((1 + (var > 0)) / 4, _JUMP_SLOPE, 0.0, jump=True)


class RectifiedMonomial(Activation):
    """σ(z) = max(z, 0)^degree. Degree 0 is the step from 0 to 1, which is ½ at 0, and degree 1 is `Relu`.

    Args:
        degree: A whole number from 0 to 20.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = E z⁴ / 2.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.RectifiedMonomial(2), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[1.5]])
    """

    degree: int

    def __post_init__(self) -> None:
        self._set(degree=_degree(self))

    def _lower(self, signal: Signal) -> None:
        Activation._lower({0: _Step(), 1: Relu()}.get(self.degree, self), signal)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.leaky_relu(z, 0.0) ** self.degree if self.degree else _Step()._value(xp, z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        norm = xp.sqrt(var)
        return norm, xp.reciprocal(norm)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        """The arc-cosine kernels of Cho and Saul (2009), by their recurrence. From degree 2 on they have no kink."""
        size, cosine = first[0] * second[0], cov * first[1] * second[1]
        sine_squared, lower = xp.cosine_squared(cosine), xp.arcsin(cosine) / (2 * math.pi) + 0.25
        value = cosine * lower + xp.sqrt(sine_squared) / (2 * math.pi)
        for n in range(1, self.degree):
            lower, value = value, (2 * n + 1) * cosine * value + n * n * sine_squared * lower
        power = size ** (self.degree - 1)
        return power * size * value, power * lower * self.degree**2

    def _slopes(self, var: Array) -> Slopes:
        n = self.degree
        return Slopes(math.prod(range(1, 2 * n, 2)) / 2 * var**n, n, n, n - 1)
