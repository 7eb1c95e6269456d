"""How far a network magnifies rounding error, sample by sample, and the precision that it is held to.

A kernel is a power series in the cosine of the two inputs of any step, and its coefficients add up to at most its
diagonal. So it is steepest at parallel inputs, and at a *gap* of 1 − |cos θ| its slope is below 1 / gap in any network.
The model here follows each sample beside a parallel copy. Where rounding stays small even there, every pair is safe.
Otherwise pairs are safe whose gap is wide enough at every step.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, assert_never

import numpy as np

from widelimit._util.checks import Array
from widelimit.networks.interface import is_own_value
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import (
    Affine,
    Attend,
    Average,
    Collapse,
    Drop,
    Gather,
    Join,
    Mask,
    Nonlinear,
    Normalize,
    Plan,
    Pointwise,
    Resample,
    Scale,
    Shift,
    Step,
    is_integrated,
    is_kinked,
    nonlinear_steps,
    walk,
)
from widelimit.networks.quadrature import ACCURACY
from widelimit.networks.series import original

_FLOAT32_DEPTH = 9  # of a body, beyond which its layers' errors add up to more than float32's usual precision
_WORST_CANCELLATION = 1e17  # beyond it, the variance that shows it is itself rounding error
_SNAPPED = 16  # roundings: a smaller gap counts as 0


def depth_of(steps: Iterable[Step]) -> int:
    kinds = [isinstance(step, Affine) for step in walk(steps) if isinstance(step, Affine | Nonlinear)]
    return max(kinds.count(False), kinds.count(True) - 1, 1)


def stated_precision(steps: tuple[Step, ...], tangent: bool, *, compiled: bool) -> float:
    """Each step adds its rounding to Σ, and Θ has a factor from each of these Σ."""
    depth, flat = depth_of(steps), list(map(original, walk(steps)))
    growth = depth**2 if tangent else depth
    integration = ACCURACY * growth * any(map(is_integrated, flat))
    if any(is_integrated(step) and not is_own_value(step) for step in flat):
        return integration
    body = flat[: max((at for at, step in enumerate(flat) if isinstance(step, Collapse)), default=0)]
    if all(isinstance(step, Average | Collapse | Scale) for step in body):
        return max(integration, 1e-13 * growth)
    # Flat regions make some positions of most images parallel, and there a kink takes the square root of rounding.
    in_float64 = 1e-7 * depth**1.5 if tangent and any(map(is_kinked, flat)) else 1e-10 * growth
    kinks = [step.slopes(np.ones(1)).kink for step in nonlinear_steps(body) if is_kinked(step)]
    layers = depth_of(body) * max([1, *(math.pi * kink for kink in kinks)])  # Abs has twice the error of Relu
    return max(integration, in_float64, compiled * float32_precision(tangent) * max(1, layers / _FLOAT32_DEPTH))


def float32_precision(tangent: bool) -> float:
    return 1e-5 if tangent else 1e-6


class Sensitivity(NamedTuple):
    """Relative errors, one for each sample, in units of one step's rounding."""

    cov: Array  # of Σ beside the parallel copy, at the worst step
    ntk: Array  # of Θ there, kinks aside
    kinks: Array  # at a small angle θ, kinks add this over θ to that of Θ
    kink_roots: Array  # and at most this times the square root of the rounding
    jumps: Array  # the number of steps that take the square root of an error in Σ
    variance: Array  # of the sample's own variance, once a step has made it, at the worst step
    steepest: Array  # of Σ, in a single step
    sharpest: Array  # of Σ or Θ, in a single step
    cancellation: Array  # in pools

    def of(self, samples: Array | slice) -> "Sensitivity":
        return Sensitivity._make(part[samples] for part in self)

    def fragile(self, rounding: float, precision: float) -> Array:
        """Whether steps other than kinks can magnify the rounding beyond the precision."""
        error = rounding ** (0.5**self.jumps)
        jumps_into_kinks = (self.jumps > 0) & (self.kink_roots * np.sqrt(error) > precision)
        return ~(error * np.maximum(self.cov, self.ntk) <= precision / 2) | jumps_into_kinks

    def safe_gaps(self, rounding: float, precision: float, depth: int) -> Array:
        """The least gap at which a pair is sure to be accurate, or −1 if any is. Unless `fragile`, only kinks count."""
        anywhere = depth * rounding * self.cancellation / precision
        at_kinks = np.where(
            self.kink_roots * math.sqrt(rounding) > precision, (self.kinks * rounding / precision) ** 2 / 2, -1
        )
        return np.where(self.fragile(rounding, precision), anywhere, np.minimum(at_kinks, anywhere))


class _State(NamedTuple):
    var: Array  # an upper bound, which ignores cancellation
    cov: Array  # errors, as in Sensitivity
    variance: Array
    pooled: float  # the number of positions averaged since the variance was last measured


def sensitivity(
    plan: Plan, tangent: bool, start: Array, variances: list[Array], end: Array | None, *, truncated: bool = False
) -> Sensitivity:
    """From each sample's largest variance at the `start`, at every nonlinear step, and at the `end` of any body.

    If `truncated`, the errors of series count too, in units of float64's rounding.
    """
    walker, ones = _Walker(len(start), iter(variances), math.prod(plan.image), truncated), np.ones(len(start))
    with np.errstate(all="ignore"):
        state = _State(start, ones * (1 + math.sqrt(plan.channels) / 16), ones, 1)
        if plan.body and end is not None:
            state = walker.measured(walker.follow(plan.body, state), end)
        walker.follow(plan.head, state)
    found = walker.found
    return found if tangent else found._replace(ntk=0 * ones, kinks=0 * ones, kink_roots=0 * ones)


def _joined(step: Join, first: _State, second: _State) -> _State:
    if step.how == "product":
        errors = first.cov + second.cov, first.variance + second.variance
        return _State(first.var * second.var, *errors, first.pooled * second.pooled)
    share = second.var * NUMPY.reciprocal(var := first.var + second.var)
    cov, own = (one + share * (other - one) for one, other in zip(first[1:3], second[1:3], strict=True))
    return _State(var, cov, own, max(first.pooled, second.pooled))


class _Walker:
    def __init__(self, count: int, variances: Iterator[Array], positions: int, truncated: bool) -> None:
        self._variances, self._positions, self._truncated = variances, positions, truncated
        self.found = Sensitivity(np.ones(count), *np.zeros((4, count)), *np.ones((4, count)))

    def follow(self, steps: tuple[Step, ...], state: _State) -> _State:
        for step in steps:
            match step:
                case Affine():
                    area, var = math.prod(window.size for window in step.windows or ()), step.w_var * state.var
                    share = var * NUMPY.reciprocal(var + step.b_var)  # a bias dilutes the error
                    state = _State(var + step.b_var, state.cov * share, state.variance * share, state.pooled * area)
                case Scale():
                    state = state._replace(var=step.factor * state.var)
                case Average():
                    state = state._replace(pooled=state.pooled * math.prod(window.size for window in step.windows))
                case Resample():
                    gain, taps = math.prod(one.gain for one in step.maps), math.prod(one.size for one in step.maps)
                    state = state._replace(var=gain**2 * state.var, pooled=state.pooled * taps)
                case Collapse() | Gather():
                    state = state._replace(pooled=state.pooled * self._positions)
                case Attend():  # the rounding of a logit is the relative error of its weight
                    logits = 1 + 2 * step.sharpness * state.var
                    errors = state.cov + logits * state.variance, state.variance + logits
                    state = _State(state.var, *errors, state.pooled * self._positions)
                case Mask():
                    pass
                case Shift():
                    state = state._replace(var=state.var + step.var)
                case Drop():
                    state = state._replace(var=state.var * (1 + step.excess))
                case Join():
                    state = _joined(step, self.follow(step.first, state), self.follow(step.second, state))
                case Pointwise() | Normalize():
                    state = self._through(step, self.measured(state, next(self._variances)))
                case _:
                    assert_never(step)
        return state

    def measured(self, state: _State, var: Array) -> _State:
        if state.pooled == 1:
            return state._replace(var=var)
        # Independent terms lose no more than a factor of their number. Any more is cancellation.
        loss = np.where(state.var > 0, state.var / (state.pooled * var), 1).clip(1, _WORST_CANCELLATION)
        self.found.cancellation[:] *= loss
        np.maximum(self.found.cov, state.cov * loss, out=self.found.cov)
        return _State(var, state.cov * loss, state.variance, 1)

    def _through(self, step: Nonlinear, state: _State) -> _State:
        found, error = self.found, state.cov + 1
        slopes = step.slopes(state.var)
        in_cov, in_ntk = (self._truncated * one / NUMPY.rounding for one in slopes.errors)
        after = _State(slopes.var, error * slopes.cov + in_cov, state.variance * slopes.variance + 1 + in_cov, 1)
        found.jumps[:] += slopes.jump
        found.ntk[:] += error * slopes.bend + in_ntk
        if slopes.kink:
            found.kinks[:] += error * slopes.kink
            found.kink_roots[:] += np.sqrt(2 * (error + _SNAPPED)) * slopes.kink
        for worst, value in (
            (found.cov, after.cov),
            (found.variance, after.variance),
            (found.steepest, slopes.cov),
            (found.sharpest, np.maximum(slopes.cov, slopes.bend)),
        ):
            np.maximum(worst, value, out=worst)
        return after
