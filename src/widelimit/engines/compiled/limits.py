"""What is too large to compile or to run. All of it is known from the plan, before any work."""

import math

from widelimit._util.arguments import argument
from widelimit._util.errors import ResourceError
from widelimit.engines.compiled.rewriting import rewritten
from widelimit.engines.compiled.stages import Pool, pools_of, split_stages
from widelimit.networks.interface import integrated_name
from widelimit.networks.lowering import collapses
from widelimit.networks.plan import (
    Affine,
    Attend,
    Collapse,
    Gather,
    Join,
    Normalize,
    Plan,
    Pointwise,
    Step,
    axis_maps,
    nonlinear_steps,
    summary_size,
    walk,
)

_MOST_LAYERS = 1000
_MOST_CONVOLUTIONS = 100  # a few minutes of LLVM, whose time grows as the square of the code
_LONG_FORMULA = 5  # its code, in ordinary formulas, of which two count as a convolution
_LARGEST_SIDE = 512  # of a square image whose pairs of positions all count


def obstacle(plan: Plan) -> str | None:
    """Why a plan has to take the dense engine, if it does."""
    if name := integrated_name(plan.steps):
        return f"{name}, which has no closed form"
    check_depth(plan)
    if plan.kept:
        return "positions that are kept"
    if len(plan.image) > 2:
        return "three spatial axes"
    _, rest = rewritten(plan)
    if cause := next(filter(None, map(_without_planes, walk(rest.body, joins=True))), None):
        return cause
    return "code too long to compile" if _too_long_to_compile(plan) else None


def _without_planes(step: Step) -> str | None:
    if isinstance(step, Attend | Gather):
        return "attention" if isinstance(step, Attend) else "a graph"
    if isinstance(step, Join):
        if collapses(step):
            return "branches that end in vectors"
        if pools_of(step.first) != pools_of(step.second):
            return "branches whose pools or strides differ"
    return None


def _too_long_to_compile(plan: Plan) -> bool:
    formulas = [_LONG_FORMULA if summary_size(step) > 2 else 1 for step in nonlinear_steps(plan.body)]
    linear = len(list(walk(plan.body))) - len(formulas)
    return max(_convolutions(plan), sum(formulas) // 2, linear // 4) > _MOST_CONVOLUTIONS


def _convolutions(plan: Plan) -> int:
    """Or the pools, if they are more."""
    steps = list(walk(plan.body))
    filters = sum(bool(step.windows) for step in steps if isinstance(step, Affine))
    return max(filters, sum(isinstance(step, Pool) for step in steps))


def check_depth(plan: Plan) -> None:
    kinds = list(map(type, walk(plan.steps)))
    layers = max(_convolutions(plan), kinds.count(Pointwise), kinds.count(Normalize))
    if layers > _MOST_LAYERS:
        raise ResourceError(
            f"The network has {layers:,} layers, and the compiled engines take at most {_MOST_LAYERS:,}. Use fewer, or "
            f"a Kernel with {argument('engine', 'reference')}, which is slow but takes any depth."
        )


def check_size(plan: Plan) -> None:
    """Of a rewritten plan."""
    pairs, lines = 0, [1, 1]  # the most displacements, along each axis
    for stage in reversed(split_stages(plan)):
        for at, axis in enumerate(stage.axes):
            if isinstance(stage.end, Collapse):
                lines[at] = 2 * axis.inputs if stage.end.all_pairs else 1
            else:
                pool = axis_maps(stage.end)[at]
                spread = min(2 * pool.size - 1, -(-pool.inputs // pool.outputs))
                lines[at] = 1 if stage.masked else (lines[at] - 1) * spread + 2 * pool.size - 1
        pairs = max(pairs, math.prod(a.inputs * min(a.inputs, n) for a, n in zip(stage.axes, lines, strict=True)))
    if pairs > _LARGEST_SIDE**4:
        raise ResourceError(
            f"The exact kernel of two inputs of {plan.image[0]:,} × {plan.image[1]:,} relates {pairs:.2g} pairs of "
            f"positions. The limit is {_LARGEST_SIDE**4:.2g}, as in images of {_LARGEST_SIDE} × {_LARGEST_SIDE}. Use "
            "smaller inputs, begin the network with an AvgPool, or use RandomFeatures."
        )
