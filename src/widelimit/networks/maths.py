"""The small maths namespace over which activations state their formulas, and its NumPy form."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from widelimit._util.checks import Array

Term: TypeAlias = Any  # an array, or a value in generated code; it supports + - * /
Summary: TypeAlias = tuple[Term, ...]  # what a formula needs to know about one input's variance

# In float64, a cosine this close to ±1 is rounding error on parallel inputs. The NTK's factor has infinite
# slope there, and would turn 1e-16 into 1e-8.
PARALLEL_ROUNDINGS = 16
PARALLEL_GAP = PARALLEL_ROUNDINGS * 2 * float(np.finfo(np.float64).eps)


class Maths(Protocol):
    """The operations of the two Gaussian expectations. Each engine's subclass supplies its own best form."""

    def abs(self, x: Term, /) -> Term: ...
    def sqrt(self, x: Term, /) -> Term: ...
    def exp(self, x: Term, /) -> Term: ...
    def expm1(self, x: Term, /) -> Term: ...
    def maximum(self, x: Term, y: Term, /) -> Term: ...
    def copysign(self, size: Term, sign: Term, /) -> Term: ...

    def minimum(self, x: Term, y: Term, /) -> Term:
        return -self.maximum(-x, -y)

    def arcsin(self, x: Term) -> Term:
        """With x clipped to [−1, 1]."""

    def cosine_squared(self, sine: Term) -> Term:
        """1 − sine², at least 0, from the very number that `arcsin` takes."""
        return self.maximum((1 - sine) * (1 + sine), 0)

    def reciprocal(self, x: Term) -> Term:
        """1 / x for x > 0, and 0 for x = 0."""

    def cosine(self, cov: Term, inverse1: Term, inverse2: Term) -> Term:
        """Their product, and exactly ±1 where it differs from that by no more than rounding error."""

    def in_numpy(self, function: Callable[..., Array], gradient: Callable[..., Sequence[Array]], *terms: Term) -> Term:
        """A function of NumPy's arrays, for the engines that have such. `gradient` gives its slope in each term."""
        return function(*terms)

    def arc_cosine(self, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        """s (sin θ + (π − θ) cos θ) / π and (π − θ) / π, where cos θ = cov / s. A summary is (norm, 1 / norm)."""

    def closeness(self, cosine: Term, gamma: Term) -> Term:
        """exp(γ (cosine − 1)), for a cosine in [−1, 1]."""
        return self.exp(gamma * (cosine - 1))


class ArrayMaths(Maths, Protocol):
    """What the reference engine needs besides."""

    def einsum(self, pattern: str, /, *operands: Term) -> Term: ...
    def zeros_like(self, x: Term, /) -> Term: ...
    def pad(self, x: Term, axes: Sequence[int], before: int, after: int, circular: bool) -> Term: ...

    def rounded(self, x: Term) -> Array:
        """As NumPy's float64."""

    def like(self, values: Array, other: Term) -> Term:
        """NumPy's values in the form of `other`."""


class FiniteMaths(Maths, Protocol):
    """What layers need at finite width. The values themselves have the methods of PyTorch's tensors."""

    def sin(self, x: Term, /) -> Term: ...
    def cos(self, x: Term, /) -> Term: ...
    def tanh(self, x: Term, /) -> Term: ...
    def erf(self, x: Term, /) -> Term: ...
    def sign(self, x: Term, /) -> Term: ...
    def log(self, x: Term, /) -> Term: ...
    def log1p(self, x: Term, /) -> Term: ...
    def sigmoid(self, x: Term, /) -> Term: ...
    def softplus(self, x: Term, /) -> Term: ...
    def leaky_relu(self, x: Term, slope: float, /) -> Term: ...
    def root_mean_square(self, x: Term, /) -> Term:
        """Over the channels of an activation's input."""

    def window_means(self, x: Term, size: int | tuple[int, ...], stride: int | tuple[int, ...]) -> Term: ...


class NumpyMaths(Maths):
    rounding = 2 * float(np.finfo(np.float64).eps)  # of one step, as a share of the variance

    abs = staticmethod(np.abs)
    sqrt = staticmethod(np.sqrt)
    exp = staticmethod(np.exp)
    expm1 = staticmethod(np.expm1)
    maximum = staticmethod(np.maximum)
    copysign = staticmethod(np.copysign)
    einsum = staticmethod(np.einsum)
    zeros_like = staticmethod(np.zeros_like)

    def rounded(self, x: Term) -> Array:
        return x

    def like(self, values: Array, other: Term) -> Term:
        return values

    def pad(self, x: Term, axes: Sequence[int], before: int, after: int, circular: bool) -> Term:
        widths = [(before, after) if axis in axes else (0, 0) for axis in range(x.ndim)]
        return np.pad(x, widths, mode="wrap") if circular else np.pad(x, widths)

    def arcsin(self, x: Term) -> Term:
        return np.arcsin(np.clip(x, -1, 1))

    def reciprocal(self, x: Term) -> Term:
        return 1 / np.where(x == 0, np.inf, x)

    def cosine(self, cov: Term, inverse1: Term, inverse2: Term) -> Term:
        cosine = cov * inverse1 * inverse2
        return np.where(np.abs(cosine) > 1 - PARALLEL_GAP, np.sign(cosine), cosine)

    def arc_cosine(self, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        (norm1, inverse1), (norm2, inverse2) = first, second
        cosine = self.cosine(cov, inverse1, inverse2)
        sine = np.sqrt((1 - cosine) * (1 + cosine))
        rest = np.arccos(-cosine) / np.pi
        return norm1 * norm2 * (sine / np.pi + rest * cosine), rest


NUMPY = NumpyMaths()
