"""The edge of chaos (Poole et al. 2016; Schoenholz et al. 2017)."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.optimize import brentq

from widelimit._util.checks import real_number
from widelimit._util.errors import AccuracyError, WidelimitError
from widelimit.engines.propagation import self_entries
from widelimit.networks.interface import Activation
from widelimit.networks.layers import Layer, check_layer
from widelimit.networks.lowering import lower_head
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Plan, Step

_TINY_VARIANCE, _HUGE_VARIANCE = 1e-12, 1e8


def critical_w_std(activation: Layer, b_std: float = 0.0) -> float:
    """The `w_std` at which gradients neither vanish nor explode in a deep stack of `Dense` and `activation`.

    There `w_std`² E σ'(u)² = 1, where u has the variance q = `w_std`² E σ(u)² + `b_std`², which the layers keep.

    Args:
        activation: σ, such as `Tanh()`. One that has no such edge of chaos is refused.
        b_std: That of every `Dense`.

    Returns:
        The `w_std` for every `Dense`.

    Examples:
        >>> import widelimit as wl
        >>> round(wl.critical_w_std(wl.Relu()) ** 2, 2)
        2.0
        >>> round(wl.critical_w_std(wl.Tanh(), b_std=0.05**0.5) ** 2, 2)
        1.76
    """
    check_layer("activation", activation)
    if not isinstance(activation, Activation):
        raise WidelimitError("critical_w_std takes an activation, such as Tanh(). For a network, use propagation.")
    if (w_var := critical_w_var(lower_head(activation), real_number("b_std", b_std, minimum=0) ** 2)) is None:
        raise WidelimitError(
            f"{activation!r:.80} has no edge of chaos at b_std={b_std:g}: wherever its variance holds steady, "
            "gradients vanish or explode. Use another b_std or activation, or add LayerNorm or Residual blocks."
        )
    return math.sqrt(w_var)


def critical_w_var(steps: Sequence[Step], b_var: float) -> float | None:
    """At the least variance q that has one. The w_std² that keeps q is (q − b_var) / E σ², so q is the only unknown."""
    plan = Plan((1, 1), 1, (), tuple(steps))

    def moments(variance: float) -> tuple[float, float]:
        """E σ² and E σ'²."""
        cov, ones = np.full((1, 1), variance), np.ones((1, 1))
        value, slope = (self_entries(NUMPY, plan, tangent, cov, ones).diagonal[0] for tangent in (False, True))
        return float(value), float(slope)

    def excess(variance: float) -> float:
        value, slope = moments(variance)
        return (variance - b_var) * slope / value - 1 if value else -1.0

    low = b_var or _TINY_VARIANCE
    with np.errstate(all="ignore"):
        if (gap := excess(low)) > -0.99:  # with no bias and σ(0) = 0, a variance of 0 stays
            slope = moments(low)[1]
            return 1 / slope if slope > 1e3 * _TINY_VARIANCE else None
        with suppress(AccuracyError):  # an integral may give out at a large variance
            while low < _HUGE_VARIANCE * max(b_var, 1) and (gap := excess(2 * low)) <= 0:
                low *= 2
        if gap > 0:
            return 1 / moments(brentq(excess, low, 2 * low, xtol=1e-13 * low))[1]
        # Where σ has no scale of its own, as Relu, a bias makes the variance grow without end at the edge.
        return 1 / moments(low)[1] if gap > -1e-6 else None
