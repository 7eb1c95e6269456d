"""The base class of activations, and how a user's own becomes formulas for the engines.

Throughout, (u, v) is centred Gaussian with covariance `cov`, and `first` and `second` are the summaries of the
two variances. A summary is computed once per input, and the expectations once per pair. In compiled
code, the settings that are floats are traced values too, so a formula may compute with them but not branch on them.
"""

import hashlib
import math
import numbers
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import AccuracyError, ArchitectureError
from widelimit.networks.derivatives import derivative
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import Signal
from widelimit.networks.maths import NUMPY, FiniteMaths, Maths, NumpyMaths, Summary, Term
from widelimit.networks.namespace import IN_EXPECTATIONS, IN_VALUES, Namespace, checked_formula
from widelimit.networks.plan import Pointwise, Slopes, Step, walk
from widelimit.networks.quadrature import ACCURACY, Integrand, gaussian_expectation, gaussian_gradient

PROBE = np.sinh(np.linspace(-12, 12, 601))  # Python code has no lasting name, so it is known by its values here

NUDGE = 1e-3  # far above the rounding error of any expectation
_FINEST_NUDGE = 2.0**-48  # a few roundings
_VARIANCES = np.array([0.01, 0.2, 1.0, 3.0])  # at which stated expectations are checked
_COSINES = np.array([-1, -0.6, 0, 0.3, 0.9, 1])


class _SmoothMaths(NumpyMaths):
    def arc_cosine(self, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        raise ArchitectureError(
            "An activation that uses arc_cosine has a kink, so it must state `_kinked` and `_slopes`."
        )


def like(cov: Term, term: Term) -> Term:
    """A plain number as a value of the same kind as `cov`."""
    return cov - cov + term if isinstance(term, numbers.Real) else term


class Activation(Layer):
    """The base class of activations. For your own, state `value`, and `expectations` if you know them.

    An activation keeps the shape, and needs Gaussian input, such as a `Dense` or a `Conv` gives. Annotated attributes
    of a subclass are its settings, as in a frozen dataclass. A network that holds your own cannot be saved.

    Examples:
        >>> import widelimit as wl
        >>> class Square(wl.Activation):
        ...     def value(self, xp, z):
        ...         return z * z
        >>> net = wl.Serial(wl.Dense(512), Square(), wl.Dense(1))
        >>> wl.Kernel(net, kind="nngp")([[1.0]]).round(6)  # E z⁴
        array([[3.]])
    """

    _kinked: ClassVar[bool] = False  # its derivative jumps, so E σ'σ' has infinite slope at parallel inputs
    _jumps: ClassVar[bool] = False  # its value does, so E σσ has
    _homogeneous: ClassVar[bool] = False  # σ(cz) = c σ(z) for c > 0
    _integrated: ClassVar[bool] = False  # its expectations have no formula
    _expands: ClassVar[bool] = False  # the compiled engines try its Hermite series, from `_hermite` or by integration
    _interleaves: ClassVar[bool] = False  # however long its summary, each term of that costs a pair little
    _mixes_channels: ClassVar[bool] = False  # its value uses `root_mean_square`

    def value(self, xp: Term, z: Term) -> Term:
        """Override it with σ(z), from `+ - * /`, whole powers, numbers and the functions of `xp`.

        Args:
            xp: The functions that it may use: `abs`, `sqrt`, `exp`, `expm1`, `maximum`, `minimum`, `reciprocal`,
                `log`, `log1p`, `sin`, `cos`, `tanh`, `erf`, `sigmoid` and `softplus`.
            z: The input. The formula may not compare it or branch on it.

        Returns:
            σ(z), value by value.
        """
        raise ArchitectureError(f"{type(self).__name__} must define value(self, xp, z), which returns σ(z).")

    def expectations(self, xp: Term, cov: Term, var1: Term, var2: Term) -> tuple[Term, Term]:
        """Override it with E σ(u) σ(v) and E σ'(u) σ'(v), for centred Gaussians, if they have a closed form.

        They are checked against integration of `value`, at variances up to 3.

        Args:
            xp: The functions that it may use: `abs`, `sqrt`, `exp`, `expm1`, `maximum`, `minimum`, `reciprocal`
                and `arcsin`.
            cov: The covariance of u and v.
            var1: The variance of u, which may be 0.
            var2: That of v.

        Returns:
            The two expectations, in that order.
        """
        raise ArchitectureError(f"{type(self).__name__} does not define expectations(self, xp, cov, var1, var2).")

    def _defines(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Activation, name) for name in names)

    def _formulas(self) -> "Activation":
        """What the engines run."""
        if self._defines("_expectations") and not self._defines("value", "expectations"):
            return self
        return _formulas_of(self, self._probed())

    def _probed(self) -> str:
        """The hash of a user's formulas at many points. It refuses those that not every engine could run."""
        name = type(self).__name__
        if self._defines("_value", "_expectations"):
            raise ArchitectureError(f"{name} must derive from Activation itself, and define value(self, xp, z).")
        try:
            hash(self)
        except TypeError as error:
            raise ArchitectureError(f"{name}'s settings must be numbers, text or tuples ({error}).") from None
        found = checked_formula(f"{name}.value", IN_VALUES, 1, self.value, PROBE)
        if not np.isfinite(near := found[0][np.abs(PROBE) < 3]).all():
            place = PROBE[np.abs(PROBE) < 3][~np.isfinite(near)][-1]
            raise ArchitectureError(f"{name}.value is not finite at {place:.3g}. Define it for all real numbers.")
        if self._defines("expectations"):
            pairs = _pairs(np.r_[0, _VARIANCES, 30, 1e3, 1e6])
            found += checked_formula(f"{name}.expectations", IN_EXPECTATIONS, 2, self.expectations, *pairs)
        return hashlib.sha256(np.nan_to_num(np.concatenate(found)).tobytes()).hexdigest()

    def _lower(self, signal: Signal) -> None:
        signal.bend(Pointwise(self._formulas()))

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return like(z, self.value(Namespace(xp, IN_VALUES), z))

    def _summarize(self, xp: Maths, var: Term) -> Summary:
        return (var,)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        """E σ(u) σ(v) and E σ'(u) σ'(v)."""
        raise NotImplementedError

    def _covariance(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> Term:
        return self._expectations(xp, cov, first, second)[0]

    def _slopes(self, var: Array) -> Slopes:
        summary, nudged = self._summarize(NUMPY, var), self._summarize(NUMPY, larger := var * (1 + NUDGE))
        value, derivative = self._expectations(_SmoothMaths(), var, summary, summary)
        inverse = NUMPY.reciprocal(value)
        change = np.abs(self._covariance(NUMPY, larger, nudged, nudged) - value) * inverse
        return Slopes(value, derivative * var * inverse, np.log1p(change) / math.log1p(NUDGE), self._bend(var))

    def _bend(self, var: Array) -> Term:
        """About var · E σ''² / E σ'², and no less. This one holds for features of σ whose width is about 1."""
        return 1 + var

    def _hermite(self, std: Array, orders: int) -> Array:
        """The Hermite coefficients of z ↦ σ'(std · z), as (orders, stds). E σ must not be negative."""
        raise NotImplementedError

    def _sampled(self) -> bytes | None:
        """What tells it from an equal one whose functions now read other values, or None, which rules out a series."""
        return b""


class Integrated(Activation):
    """An activation with no closed form, which is integrated numerically in NumPy."""

    _integrated = True

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _derivative(self, order: int, z: Array) -> Array:
        return derivative(self._value, order, z)

    def _integrand(self, order: int) -> Integrand:
        role = ("function", "derivative", "second derivative")[order]
        return Integrand(partial(self._derivative, order), self._name, role)

    def _expectation(self, xp: Maths, order: int, *pair: Term) -> Term:
        integrand, slope = self._integrand(order), self._integrand(order + 1)
        expectation = partial(gaussian_expectation, integrand, integrand)
        return xp.in_numpy(expectation, partial(gaussian_gradient, integrand, slope), *pair)

    def _covariance(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> Term:
        return self._expectation(xp, 0, cov, *first, *second)

    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        slopes = self._expectation(xp, 1, cov, *first, *second)
        return self._covariance(xp, cov, first, second), slopes


def is_own_value(step: object) -> bool:
    """Whether it is a user's activation that states no expectations."""
    return isinstance(step, Pointwise) and isinstance(step.activation, _ValueOnly)


def integrated_name(steps: Iterable[Step]) -> str | None:
    """Of the first activation that has no closed form."""
    activations = (step.activation for step in walk(steps) if isinstance(step, Pointwise))
    return next((one._name for one in activations if isinstance(one, Integrated)), None)


class _Own(Activation):
    """A user's activation. Its settings become part of the code, so its formulas may treat them as plain numbers."""

    own: Activation
    probed: str  # so that no cache outlives a change in what the formulas read

    def _value(self, xp: FiniteMaths, z: Term) -> Term:
        return self.own._value(xp, z)


class _ValueOnly(_Own, Integrated):
    _expands = True

    @property
    def _name(self) -> str:
        return type(self.own).__name__


class _Stated(_Own):
    def _expectations(self, xp: Maths, cov: Term, first: Summary, second: Summary) -> tuple[Term, Term]:
        value, slopes = self.own.expectations(Namespace(xp, IN_EXPECTATIONS), cov, *first, *second)
        return like(cov, value), like(cov, slopes)

    def _bend(self, var: Array) -> Term:
        """Measured so close to parallel inputs that a kink shows as a steep slope, which gets more digits."""
        at, near = (self._expectations(NUMPY, var * cosine, (var,), (var,))[1] for cosine in (1, 1 - _FINEST_NUDGE))
        return np.maximum(1 + var, np.abs(at - near) * NUMPY.reciprocal(at) / _FINEST_NUDGE)


def _pairs(variances: Array) -> tuple[Array, Array, Array]:
    cosine, var1, var2 = (axis.ravel() for axis in np.meshgrid(_COSINES, variances, variances))
    return cosine * np.sqrt(var1 * var2), var1, var2


@lru_cache(maxsize=64)
def _formulas_of(own: Activation, probed: str) -> Activation:
    if not own._defines("expectations"):
        return _ValueOnly(own, probed)
    _compare(stated := _Stated(own, probed), _ValueOnly(own, probed))
    return stated


def _compare(stated: _Stated, integrated: _ValueOnly) -> None:
    """Up to the first variance at which the value cannot be integrated."""
    for count in range(1, len(_VARIANCES) + 1):
        cov, var1, var2 = _pairs(_VARIANCES[:count])
        with np.errstate(all="ignore"):
            found = np.array(stated._expectations(NUMPY, cov, (var1,), (var2,)))
            try:
                expected = np.array(integrated._expectations(NUMPY, cov, (var1,), (var2,)))
            except AccuracyError:
                return
        if len(wrong := np.argwhere(~(np.abs(found - expected) <= 10 * ACCURACY * np.abs(expected).max(1)[:, None]))):
            which, at = wrong[0]
            term = ("E σ(u) σ(v)", "E σ'(u) σ'(v)")[which]
            raise ArchitectureError(
                f"{integrated._name}.expectations gives {found[which, at]:.7g} for {term} at cov={cov[at]:.4g}, "
                f"var1={var1[at]:g} and var2={var2[at]:g}, but its value integrates to {expected[which, at]:.7g}. "
                "Correct the formula, or leave expectations out."
            )
