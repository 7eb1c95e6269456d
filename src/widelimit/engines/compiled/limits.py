"""What is too large to compile or to run. All of it is known from the plan, before any work."""

import math

from widelimit._util.arguments import argument
from widelimit._util.errors import ResourceError
from widelimit.networks.geometry import sliding
from widelimit.networks.interface import integrated_name
from widelimit.networks.plan import (
    Affine,
    Attend,
    Average,
    Collapse,
    Diagonal,
    Gather,
    Join,
    Normalize,
    Plan,
    Pointwise,
    Resample,
    Step,
    is_long,
    nonlinear_steps,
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
    if cause := next(filter(None, map(_without_planes, walk(plan.body, joins=True))), None):
        return cause
    if plan.vocabulary:
        return "tokens"
    return "code too long to compile" if _too_long_to_compile(plan) else None


def _without_planes(step: Step) -> str | None:
    if isinstance(step, Attend | Gather):
        return "attention" if isinstance(step, Attend) else "a graph"
    if isinstance(step, Join):
        inner = list(walk([step]))
        windows = [window for one in inner if isinstance(one, Affine) for window in one.windows or ()]
        moves = any(isinstance(one, Average | Collapse) for one in inner) or any(w.inputs != w.outputs for w in windows)
        return "branches" if step.first or step.how != "sum" or moves else None
    if isinstance(step, Average):
        return "a padded pool" if any(window.before or window.after > 0 for window in step.windows) else None
    if isinstance(step, Affine):
        usual = (
            w in (sliding(w.inputs, w.size, w.stride, padding) for padding in ("same", "valid", "circular"))
            for w in step.windows or ()
        )
        return None if all(usual) else "a dilation or an unusual padding"
    return "a map over positions" if isinstance(step, Resample | Diagonal) else None


def _too_long_to_compile(plan: Plan) -> bool:
    formulas = [_LONG_FORMULA if is_long(step) else 1 for step in nonlinear_steps(plan.body)]
    linear = len(list(walk(plan.body))) - len(formulas)
    return max(_convolutions(plan), sum(formulas) // 2, linear // 4) > _MOST_CONVOLUTIONS


def _convolutions(plan: Plan) -> int:
    """Or the pools, if they are more."""
    windowed = [type(step) for step in walk(plan.body) if isinstance(step, Affine | Average) and step.windows]
    return max(windowed.count(Affine), windowed.count(Average))


def check_depth(plan: Plan) -> None:
    kinds = list(map(type, walk(plan.steps)))
    layers = max(_convolutions(plan), kinds.count(Pointwise), kinds.count(Normalize))
    if layers > _MOST_LAYERS:
        raise ResourceError(
            f"The network has {layers:,} layers, and the compiled engines take at most {_MOST_LAYERS:,}. Use fewer, or "
            f"a Kernel with {argument('engine', 'reference')}, which is slow but takes any depth."
        )


def check_size(plan: Plan) -> None:
    pairs = math.prod(length * min(length, 2 * _reach(plan, axis) + 1) for axis, length in enumerate(plan.image))
    if pairs > _LARGEST_SIDE**4:
        raise ResourceError(
            f"The exact kernel of two inputs of {plan.image[0]:,} × {plan.image[1]:,} relates {pairs:.2g} pairs of "
            f"positions. The limit is {_LARGEST_SIDE**4:.2g}, as in images of {_LARGEST_SIDE} × {_LARGEST_SIDE}. Use "
            "smaller inputs, begin the network with an AvgPool, or use RandomFeatures."
        )


def _reach(plan: Plan, axis: int) -> int:
    """The largest displacement that a pool brings into the result."""
    reach = plan.image[axis] if Collapse(all_pairs=True) in plan.body else 0
    for step in reversed(plan.body):
        if isinstance(step, Average):
            reach = step.windows[axis].stride * reach + step.windows[axis].size - 1
    return reach
