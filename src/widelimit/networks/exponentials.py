"""Activations that are exponentials of z or of z², whose expectations are Gaussian integrals."""

import numpy as np

from widelimit._util.checks import Array, real_number
from widelimit._util.errors import ArchitectureError
from widelimit.networks.interface import Activation
from widelimit.networks.maths import FiniteMaths, Maths, Summary, Term
from widelimit.networks.plan import Slopes


def _determinant(xp: Maths, b: Term, cov: Term, var1: Term, var2: Term) -> Term:
    """1 / (E e^(b (u² + v²)))². In this form nothing cancels at an input paired with itself."""
    return 4 * b * b * xp.maximum(var1 * var2 - cov * cov, 0) - 2 * b * (var1 + var2) + 1


class Exp(Activation):
    """σ(z) = a e^(bz).

    Args:
        a: The value at 0.
        b: The rate of growth.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = a² e^(2b²).

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Exp(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[7.3891]])
    """

    a: float = 1.0
    b: float = 1.0

    def __post_init__(self) -> None:
        self._set(a=real_number("Exp's a", self.a), b=real_number("Exp's b", self.b))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return self.a * xp.exp(self.b * z)

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return (self.a * xp.exp(self.b * self.b * var / 2),)  # the mean

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value = first[0] * second[0] * xp.exp(self.b * self.b * cov)
        return value, self.b * self.b * value

    def _slopes(self, var: Array) -> Slopes:
        exponent = 2 * self.b**2 * var  # half of it is the variances', whose rounding counts as much as that of Σ
        after = self.a**2 * np.exp(exponent)
        return Slopes(after, exponent, exponent * np.isfinite(after), exponent)  # an overflow has its own error


class Gaussian(Activation):
    """σ(z) = a e^(bz²). With b > 0, the variance of z must stay below 1 / 4b.

    Args:
        a: The value at 0.
        b: The factor of z². One below 0 gives a bell.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = a² / √(1 − 4b).

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Gaussian(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.4472]])
    """

    a: float = 1.0
    b: float = -1.0

    def __post_init__(self) -> None:
        self._set(a=real_number("Gaussian's a", self.a), b=real_number("Gaussian's b", self.b))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return self.a * xp.exp(self.b * z * z)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        inverse = 1 / _determinant(xp, self.b, cov, first[0], second[0])
        value = self.a * self.a * xp.sqrt(inverse)
        return value, 4 * self.b * self.b * cov * inverse * value

    def _slopes(self, var: Array) -> Slopes:
        if np.any((determinant := 1 - 4 * self.b * var) <= 0):
            raise ArchitectureError(
                f"{self!r} has no limit at a variance of {1 / (4 * self.b):.4g} or more, and its input has "
                f"{np.nanmax(var):.4g}. Lower b, w_std or b_std, or scale the inputs down."
            )
        own = np.abs(2 * self.b * var) / determinant
        steepness = own * (np.abs(2 * self.b * var) + (self.b > 0))  # near the limit the determinant itself cancels
        return Slopes(self.a**2 / np.sqrt(determinant), steepness, own, 1 + 3 * steepness)


class Gabor(Activation):
    """σ(z) = e^(−z²) sin z.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (1 − e^(−2/5)) / (2 √5).

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Gabor(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.0737]])
    """

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.exp(-(z * z)) * xp.sin(z)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        # The envelope leaves a narrower Gaussian, under which this is Sin. E σ'σ' is the slope in cov (Price 1958).
        inverse = 1 / _determinant(xp, -1.0, cov, first[0], second[0])
        narrowed, share = cov * inverse, (first[0] + second[0] + 1) * inverse
        size, rise = xp.exp((share - 1) / 2 - narrowed) * xp.sqrt(inverse) / 2, xp.expm1(2 * narrowed)
        return size * rise, size * (4 * rise * narrowed * (share + 1) + (rise + 2) * (8 * narrowed**2 + inverse))

    def _bend(self, var: Array) -> Term:
        return var * np.minimum(50 * var, 4)
