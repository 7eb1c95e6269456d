"""The common activations. Each states its value and its two Gaussian expectations once, for every engine."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

import numpy as np

from widelimit._util.checks import Array, real_number
from widelimit._util.errors import ArchitectureError, WidelimitError
from widelimit.networks.containers import leaves
from widelimit.networks.interface import NUDGE, PROBE, Integrated
from widelimit.networks.interface import Activation as Activation
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import Signal
from widelimit.networks.maths import NUMPY, FiniteMaths, Maths, Summary, Term
from widelimit.networks.plan import Slopes


class Identity(Activation):
    """σ(z) = z. It takes any input, so it also serves as a branch that skips.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Sum(wl.Identity(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[2.0]], [[3.0]]).round(4)  # x x' from each branch
        array([[12.]])
    """

    def _lower(self, signal: Signal) -> None:
        pass

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z


class _Homogeneous(Activation):
    """Its expectations depend on the two norms and the angle."""

    _homogeneous = True

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        norm = xp.sqrt(var)
        return norm, xp.reciprocal(norm)


class _TwoSlopes(_Homogeneous):
    """σ(z) = a z + (1 − a) max(z, 0)."""

    _kinked = True

    def _left_slope(self) -> float:
        raise NotImplementedError

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.leaky_relu(z, self._left_slope())

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        slope = self._left_slope()
        value, derivative = (term * ((1 - slope) * (1 - slope) / 2) for term in xp.arc_cosine(cov, first, second))
        return (value, derivative) if isinstance(self, Relu) else (value + slope * cov, derivative + slope)

    def _slopes(self, var: Array) -> Slopes:
        slope = self._left_slope()
        return Slopes(var * ((1 + slope**2) / 2), kink=(1 - slope) ** 2 / (1 + slope**2) / math.pi)


class Relu(_TwoSlopes):
    """σ(z) = max(z, 0).

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = ½.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Relu(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.5]])
    """

    def _left_slope(self) -> float:
        return 0.0


class Abs(_TwoSlopes):
    """σ(z) = |z|.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = 1.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Abs(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[1.]])
    """

    def _left_slope(self) -> float:
        return -1.0


class LeakyRelu(_TwoSlopes):
    """σ(z) = z for z > 0, and slope · z otherwise.

    Args:
        slope: The slope below 0. Any real number will do.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (1 + slope²) / 2.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.LeakyRelu(0.5), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.625]])
    """

    slope: float

    def __post_init__(self) -> None:
        self._set(slope=real_number("LeakyRelu's slope", self.slope))

    def _left_slope(self) -> float:
        return self.slope


class ABRelu(_Homogeneous):
    """σ(z) = a min(z, 0) + b max(z, 0).

    Args:
        a: The slope below 0.
        b: The slope above 0.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (a² + b²) / 2.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.ABRelu(1.0, 2.0), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[2.5]])
    """

    a: float
    b: float
    _kinked = True

    def __post_init__(self) -> None:
        self._set(a=real_number("ABRelu's a", self.a), b=real_number("ABRelu's b", self.b))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return self.a * xp.minimum(z, 0.0) + self.b * xp.maximum(z, 0.0)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        bent, straight = (self.b - self.a) * (self.b - self.a) / 2, self.a * self.b
        value, derivative = xp.arc_cosine(cov, first, second)
        return value * bent + straight * cov, derivative * bent + straight

    def _slopes(self, var: Array) -> Slopes:
        squares = self.a**2 + self.b**2
        return Slopes(var * (squares / 2), kink=(self.b - self.a) ** 2 / (squares or 1) / math.pi)


class _SumOfErfs(Activation):
    """σ(z) = Σ weight · erf(rate · z)."""

    _terms: ClassVar[tuple[tuple[float, float], ...]]

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return tuple(1 / xp.sqrt(var + 0.5 / rate**2) for _, rate in self._terms)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value: Term = 0.0
        derivative: Term = 0.0
        for (weight1, rate1), shrink1 in zip(self._terms, first, strict=True):
            for (weight2, rate2), shrink2 in zip(self._terms, second, strict=True):
                weight, shrink = 2 / math.pi * weight1 * weight2, shrink1 * shrink2
                sine = cov * shrink
                # The floor holds exactly, and keeps rounding at a huge variance from dividing by 0.
                cosine = xp.sqrt(xp.maximum(1 - sine * sine, shrink * (0.5 / (rate1 * rate2))))
                value = value + weight * xp.arcsin(sine)
                derivative = derivative + weight * shrink / cosine
        return value, derivative

    def _bend(self, var: Array) -> Term:
        return var * np.minimum(4 * var, 1)


class Erf(_SumOfErfs):
    """σ(z) = erf(z).

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (2 / π) arcsin(⅔).

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Erf(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.4646]])
    """

    _terms = ((1.0, 1.0),)

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.erf(z)


class Tanh(_SumOfErfs):
    """σ(z) = tanh(z). Its kernel is the exact one of a sum of six Erfs that is within 3e-7 of tanh.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)².

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Tanh(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp", engine="reference")([[1.0]]).round(4)
        array([[0.3943]])
    """

    _expands = True
    # A least-squares fit to tanh and its derivative, exact in the slope at 0 and the limit at infinity.
    _terms = (
        (0.011176748785, 0.387525844184),
        (0.122947891830, 0.529517991581),
        (0.331949551948, 0.717196611869),
        (0.364159869126, 0.966965947315),
        (0.154841854442, 1.295375002521),
        (0.014924083868, 1.742885629952),
    )

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.tanh(z)

    def _hermite(self, std: Array, orders: int) -> Array:
        halves, coefficients = np.arange((orders + 1) // 2), np.zeros((orders, len(std)))
        for weight, rate in self._terms:
            with np.errstate(divide="ignore", over="ignore"):
                decay = np.minimum(np.log1p(0.5 / (rate * std) ** 2), 100)
            coefficients[::2] += (
                weight / np.sqrt(std**2 + 0.5 / rate**2) * np.exp(-np.minimum(np.outer(halves, decay), 100))
            )
        coefficients[::2] *= np.cumprod(np.r_[math.sqrt(2 / math.pi), -np.sqrt(1 - 0.5 / halves[1:])])[:, None]
        return coefficients


def gated_expectations(xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
    """Those of z Φ(z). A summary is 1 / √(1 + var), and var times that."""
    (shrink1, size1), (shrink2, size2) = first, second
    shrink = shrink1 * shrink2
    sine = cov * shrink
    # At a large variance the cosine cancels the arcsine's steep part, so both must see the same rounded sine.
    cosine_squared = xp.cosine_squared(sine)
    divisor = xp.maximum(cosine_squared, shrink / 64)  # a floor that only a rounded 0 reaches
    factor = 1 / (2 * math.pi) / xp.sqrt(divisor)
    both_pass = 0.25 + xp.arcsin(sine) / (2 * math.pi)
    value = cov * both_pass + (sine * sine * shrink + size1 * size2 * cosine_squared) * factor
    bend = shrink1 * shrink1 + shrink2 * shrink2 + shrink * shrink / divisor
    return value, both_pass + sine * factor * bend


class Gelu(Activation):
    """σ(z) = z Φ(z), with Φ the standard normal distribution function.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = ⅓ + 1 / (2π √3).

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Gelu(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.4252]])
    """

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return z * (1 + xp.erf(z / math.sqrt(2))) / 2

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        shrink = 1 / xp.sqrt(1 + var)
        return shrink, var * shrink

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        return gated_expectations(xp, cov, first, second)

    def _bend(self, var: Array) -> Term:
        return np.minimum(2.6 * var, np.sqrt(var))


def _sine_and_cosine(xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
    """e^(−(var₁ + var₂) / 2) times sinh and cosh of cov, in a form that neither overflows nor cancels."""
    size = xp.abs(cov)
    larger = xp.exp(size - (first[0] + second[0]) / 2) / 2
    drop = xp.expm1(-2 * size)
    return xp.copysign(larger * -drop, cov), larger * (2 + drop)


class Sin(Activation):
    """σ(z) = sin(z).

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (1 − e⁻²) / 2.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Sin(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.4323]])
    """

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.sin(z)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        return _sine_and_cosine(xp, cov, first, second)


class Cos(Activation):
    """σ(z) = cos(z).

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (1 + e⁻²) / 2.

        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Cos(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(4)
        array([[0.5677]])
    """

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return xp.cos(z)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        sines, cosines = _sine_and_cosine(xp, cov, first, second)
        return cosines, sines


class Rff(Activation):
    """σ(z) = √2 sin(√γ z + π/4), the random Fourier feature: its kernel is exp(−γ E(u − v)² / 2).

    Args:
        gamma: γ, above 0. A larger one gives a narrower kernel.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Rff(2.0), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[0.0]], [[0.0], [1.0], [2.0]]).round(4)  # exp(−(x − x')²)
        array([[1.    , 0.3679, 0.0183]])
    """

    gamma: float = 1.0

    def __post_init__(self) -> None:
        self._set(gamma=real_number("Rff's gamma", self.gamma, positive=True))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return math.sqrt(2) * xp.sin(math.sqrt(self.gamma) * z + math.pi / 4)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value = xp.exp(self.gamma * (cov - (first[0] + second[0]) / 2))
        return value, self.gamma * value

    def _bend(self, var: Array) -> Term:
        return self.gamma * var


class NormalizedRff(_Homogeneous):
    """σ(z) = r · Rff(z / r), with r the RMS over channels: the Gaussian kernel of Shankar et al. (2020).

    Its kernel is s · exp(γ (ρ − 1)), where s is the product of the two standard deviations and ρ the correlation.

    Args:
        gamma: γ, above 0. A larger one gives a narrower kernel.

    Examples:
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.NormalizedRff(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]], [[3.0], [-1.0]]).round(4)  # 3, and e⁻²
        array([[3.    , 0.1353]])
    """

    gamma: float = 1.0
    _mixes_channels = True

    def __post_init__(self) -> None:
        self._set(gamma=real_number("NormalizedRff's gamma", self.gamma, positive=True))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        rms = xp.root_mean_square(z)
        return rms * Rff(self.gamma)._value(xp, z * xp.reciprocal(rms))

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        closeness = xp.closeness(cov * first[1] * second[1], self.gamma)
        return first[0] * second[0] * closeness, self.gamma * closeness

    def _slopes(self, var: Array) -> Slopes:
        return Slopes(var, cov=self.gamma, bend=self.gamma)


class Elementwise(Integrated):
    """Your own activation, from two NumPy functions, integrated numerically. A smooth one is then compiled.

    Each expectation is accurate to 1e-7 of its Cauchy–Schwarz bound, or an error is raised. The functions may have
    a kink or a jump at 0, and should be smooth elsewhere. A network that holds one cannot be saved.

    Args:
        function: σ, from an array to one of the same shape.
        derivative: σ', likewise.

    Examples:
        At the input 1, z is standard normal, and the NNGP is E σ(z)² = (1 − e⁻²) / 2.

        >>> import numpy as np
        >>> import widelimit as wl
        >>> net = wl.Serial(wl.Dense(512), wl.Elementwise(np.sin, np.cos), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp", engine="reference")([[1.0]]).round(4)
        array([[0.4323]])
    """

    function: Callable[[Array], Array]
    derivative: Callable[[Array], Array]
    _expands = True

    def __post_init__(self) -> None:
        if not (callable(self.function) and callable(self.derivative)):
            raise WidelimitError("Elementwise takes two functions of a NumPy array: the activation and its derivative.")

    def _derivative(self, order: int, z: Array) -> Array:
        return (self.function, self.derivative)[order](z)

    def _sampled(self) -> bytes | None:
        # Functions that raise so far out may still serve the data. If they do not, the integration names the cause.
        with np.errstate(all="ignore"), suppress(TypeError, ValueError, ArithmeticError):
            return b"".join(np.asarray(self._derivative(order, PROBE.copy())).tobytes() for order in (0, 1))
        return None

    def _slopes(self, var: Array) -> Slopes:
        """By a difference, since the function may jump."""
        value, apart = (self._covariance(NUMPY, var * cosine, (var,), (var,)) for cosine in (1, 1 - NUDGE))
        return Slopes(value, cov=np.abs(value - apart) * NUMPY.reciprocal(value) / NUDGE)


def own_values(net: Layer) -> list[object]:
    """What identifies the Python code of the user's own activations."""
    values: list[object] = []
    for layer in leaves(net):
        if isinstance(layer, Elementwise):
            with np.errstate(all="ignore"):
                values += (np.asarray(layer._derivative(order, PROBE.copy())).tolist() for order in (0, 1))
        elif isinstance(layer, Activation) and layer._defines("value"):
            values.append(layer._probed())
    return values


def refuse_elementwise(net: Layer, purpose: str) -> None:
    if any(isinstance(layer, Elementwise) for layer in leaves(net)):
        raise ArchitectureError(f"Elementwise holds NumPy functions, which {purpose} cannot run. Use a built-in one.")
