"""What is too large to compile or to run. All of it is known from the plan, before any work."""

import itertools
import math
from collections.abc import Iterator

from widelimit._util.errors import ResourceError
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Nonlinear,
    Normalize,
    Plan,
    Pointwise,
    Step,
    Sum,
    is_long,
    walk,
)

_MOST_LAYERS = 1000
_MOST_UNROLLED = 4  # equal layers in a row
_LONGEST_CODE = 400  # in fully connected layers: a few minutes of LLVM, whose time grows as the square of the code
_LONG_FORMULA, _CONVOLUTION = 5, 4  # their code, in the same unit
_LINEAR_STEPS = 2  # that count as one layer, where few activations come between them
_LARGEST_SIDE = 512  # of a square image whose pairs of positions all count


def repeats(steps: tuple[Step, ...]) -> Iterator[tuple[tuple[Step, ...], int]]:
    """Fully connected steps as pieces of code, and how often each runs: many equal layers in a row become a loop."""
    starts = sorted({0, len(steps), *(at for at, step in enumerate(steps) if isinstance(step, Affine | Sum))})
    for layer, copies in itertools.groupby(steps[start:stop] for start, stop in itertools.pairwise(starts)):
        count = len(list(copies))
        yield (layer, count) if count > _MOST_UNROLLED else (layer * count, 1)


def _code_length(steps: tuple[Step, ...]) -> float:
    formulas = [_LONG_FORMULA if is_long(step) else 1 for step in walk(steps) if isinstance(step, Nonlinear)]
    return max(sum(formulas), (len(list(walk(steps))) - len(formulas)) / _LINEAR_STEPS)


def too_long_to_compile(plan: Plan, *, loops: bool = True) -> bool:
    head = sum(_code_length(piece) * min(count, 2 if loops else count) for piece, count in repeats(plan.head))
    return max(int(head), _CONVOLUTION * max(_convolutions(plan), _code_length(plan.body) // 2)) > _LONGEST_CODE


def _convolutions(plan: Plan) -> int:
    """Or the pools, if they are more."""
    windowed = [type(step) for step in walk(plan.body) if isinstance(step, Affine | Average) and step.windows]
    return max(windowed.count(Affine), windowed.count(Average))


def check_depth(plan: Plan) -> None:
    kinds = list(map(type, walk(plan.steps)))
    dense = sum(isinstance(step, Affine) for piece, _ in repeats(plan.head) for step in walk(piece))  # a loop's once
    layers = max(_convolutions(plan), kinds.count(Pointwise), kinds.count(Normalize), dense - 1)
    if layers > _MOST_LAYERS:
        raise ResourceError(
            f"The network has {layers:,} layers, and the compiled engines take at most {_MOST_LAYERS:,}. Use fewer, or "
            'a Kernel with engine="reference", which is slow but takes any depth.'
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
