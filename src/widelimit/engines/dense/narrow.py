"""Which plans and samples take float32 up to their global pool, at twice the speed.

It pays where attention's products are most of the work, and is safe where the pool averages many roundings.
"""

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.guard import Checked
from widelimit.engines.compiled.conditioning import MOST_TOKENS, in_range, smooth_enough, widest_gaps
from widelimit.engines.operations import floats_of
from widelimit.networks.plan import (
    Affine,
    Attend,
    Collapse,
    Drop,
    Join,
    Nonlinear,
    Plan,
    Scale,
    Shift,
    is_kinked,
    nonlinear_steps,
    walk,
)

_POSITIONS = range(32, 257)  # fewer average too little, and more add up too many roundings
_MOST_CHANNELS = 256
_ROUNDING = 3 * float(np.finfo(np.float32).eps)  # of a product of matrices, on a flat sequence


def suits_float32(plan: Plan, tangent: bool) -> bool:
    steps = list(walk(plan.body[:-1], joins=True))
    attention = [step for step in steps if isinstance(step, Attend)]
    # Equal first tokens would be parallel at a kink, and so most pairs would be computed twice.
    if not attention or (tangent and any(step.causal for step in attention) and any(map(is_kinked, steps))):
        return False
    others = [
        step
        for step in steps
        if not isinstance(step, Attend | Drop) and not (isinstance(step, Join) and step.how == "sum")
    ]
    pointwise = [
        step
        for step in others
        if isinstance(step, Affine | Scale | Shift | Nonlinear) and not getattr(step, "windows", None)
    ]
    settings = np.array([1.0, *(abs(value) for step in pointwise for value in floats_of(step).values())])
    return (
        pointwise == others
        and plan.body[-1] == Collapse(all_pairs=True)
        and not nonlinear_steps(plan.head)
        and plan.image[-1] == plan.positions in _POSITIONS
        and plan.channels <= _MOST_CHANNELS
        and plan.vocabulary <= MOST_TOKENS
        and bool(in_range(np.sqrt(settings)))
    )


def float32_gaps(checked: Checked, precision: float) -> Array:
    """The least gap that each sample can take at a kink, or infinity if float32 will not do for it."""
    count, found = len(checked.diagonal), checked.sensitivity
    sizes = (np.abs(checked.x), *map(np.sqrt, checked.variances), np.sqrt(np.abs(checked.diagonal)))
    ranged = in_range(np.concatenate([size.reshape(count, -1) for size in sizes], axis=1))
    return np.where(ranged & smooth_enough(found, _ROUNDING), widest_gaps(found, precision), np.inf)
