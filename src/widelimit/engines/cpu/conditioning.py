"""Which images are safe in float32.

A saturating or oscillating activation at a large variance, a very deep network, or a pool whose terms cancel, all
magnify rounding error. Nearly equal inputs suffer most, so the model here is an image paired with a copy of itself
whose covariance falls short by one rounding error at every nonlinear step, at the image's largest variance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit.core.checks import Array
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Affine, Average, Collapse, Nonlinear, Plan, Step, Sum, check_variance, is_kinked

_ROUNDING = float(np.finfo(np.float32).eps)
_LARGEST_NNGP_ERROR = 4e-6
_LARGEST_NTK_ERROR = 3e-5
_LARGEST_FIELD = 1e10  # float32 then holds a product of three with room to spare


class _Model(NamedTuple):
    var: Array  # an upper bound, which ignores cancellation
    error: Array  # of Σ, as a share of the variance
    ntk_error: Array
    pooled: float  # the number of positions averaged since the variance was last measured


def safe_in_float32(plan: Plan, pixels: Array, fields: Array, variances: list[Array], *, tangent: bool) -> Array:
    """`variances` are each image's largest at every nonlinear step and, in its place, at the end of the body."""
    brightest = np.abs(pixels).max(axis=1)
    measured = iter(variances)
    start = np.full(len(pixels), _ROUNDING)
    model = _follow(
        plan.body, _Model(brightest**2 / plan.channels, start, start, 1), measured, _positions(plan), _ROUNDING
    )
    model = _follow(plan.head, _measure(model, next(measured)), measured, 1, 0)
    in_range = _in_range(fields).all(axis=1) & _in_range(np.stack([brightest, *map(np.sqrt, variances)])).all(axis=0)
    return in_range & (model.error <= _LARGEST_NNGP_ERROR) & (model.ntk_error * tangent <= _LARGEST_NTK_ERROR)


def _positions(plan: Plan) -> int:
    return math.prod(plan.image)


def _in_range(values: Array) -> Array:
    return (values == 0) | ((np.abs(values) < _LARGEST_FIELD) & (np.abs(values) > 1 / _LARGEST_FIELD))


def _follow(
    steps: tuple[Step, ...], model: _Model, measured: Iterator[Array], positions: int, rounding: float
) -> _Model:
    for step in steps:
        if isinstance(step, Affine):
            area = math.prod(window.size for window in step.windows or ())
            var = step.w_var * model.var
            share = var * NUMPY.reciprocal(var + step.b_var)  # a bias dilutes the error
            model = _Model(var + step.b_var, model.error * share, model.ntk_error, model.pooled * area)
        elif isinstance(step, Average):
            model = model._replace(pooled=model.pooled * math.prod(window.size for window in step.windows))
        elif isinstance(step, Collapse):
            model = model._replace(pooled=model.pooled * positions)
        elif isinstance(step, Sum):
            branch = _follow(step.branch, model, measured, positions, rounding)
            var = model.var + branch.var
            error = (model.error * model.var + branch.error * branch.var) * NUMPY.reciprocal(var)
            model = _Model(var, error, branch.ntk_error, max(model.pooled, branch.pooled))
        else:
            model = _perturbed(step, _measure(model, next(measured)), rounding)
    return model


def _measure(model: _Model, var: Array) -> _Model:
    """Independent terms lose no more than a factor of their number. Any more is cancellation."""
    cancellation = np.maximum(np.where(model.var > 0, model.var / (model.pooled * var), 1), 1)
    return _Model(var, model.error * cancellation, model.ntk_error * cancellation, 1)


def _perturbed(step: Nonlinear, model: _Model, rounding: float) -> _Model:
    check_variance(step, model.var)
    summary, one = step.summarize(NUMPY, model.var), np.ones_like(model.var)
    var, factor = step.apply(NUMPY, model.var, one, summary, summary)
    cov, perturbed_factor = step.apply(NUMPY, model.var * (1 - model.error - rounding), one, summary, summary)
    # At a kink, the generated code itself reports the pairs that are too close.
    drift = 0 if is_kinked(step) else np.abs(factor - perturbed_factor) * NUMPY.reciprocal(factor)
    return _Model(var, np.abs(var - cov) * NUMPY.reciprocal(var), model.ntk_error + drift, 1)
