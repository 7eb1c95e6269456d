"""The body of a rewritten plan as stages: flat lists of operations, each of which ends in a pool.

A pool takes every open branch with it. So the branches of a join take turns, and reach each pool together.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.operations import Branch, Operation, Swap, flattened
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Join,
    Mask,
    Nonlinear,
    Plan,
    Resample,
    Step,
    Windows,
    axis_maps,
)

LARGEST_FLOAT32_POOL = 9  # a larger window adds so many terms that it sums in float64
MOST_FLOAT32_CHANNELS = 8  # and so do the products of more channels

Pool: TypeAlias = Average | Resample
Maps: TypeAlias = tuple[Window | Taps, ...]  # one for each axis


class Axis(NamedTuple):
    inputs: int
    outputs: int  # fewer after a valid convolution
    cyclic: bool  # a circular convolution joins the displacements d and d − inputs


class Numbered(NamedTuple):
    operation: Operation | Swap
    number: int = 0  # a nonlinear step's place among those of the plan, which may run in another order here


@dataclass(frozen=True)
class Stage:
    steps: tuple[Numbered, ...]
    axes: tuple[Axis, Axis]
    end: Pool | Collapse
    waiting: int  # the open branches that enter it
    masked: bool  # whether only the plane d = 0 leaves it

    @property
    def convolutions(self) -> list[Windows]:
        return _convolutions(self.steps)

    @property
    def terms(self) -> int:
        """By which each sum at its end is divided."""
        if isinstance(self.end, Collapse):
            return math.prod(axis.outputs for axis in self.axes) ** (1 + self.end.all_pairs)
        return area(self.end.windows) ** 2 if isinstance(self.end, Average) else 1


def area(maps: Maps) -> int:
    return maps[0].size * maps[1].size


def transposed(windows: Windows) -> Windows:
    return tuple(replace(w, before=w.span - 1 - w.before, inputs=w.outputs, outputs=w.inputs) for w in windows)


def links(linear: Window | Taps) -> tuple[Array, Array]:
    """Each output's sources and weights. A window's are 1, or 0 in the padding, and it is divided by its size later."""
    if isinstance(linear, Taps):
        return np.array(linear.sources), np.array(linear.weights)
    places = linear.stride * np.arange(linear.outputs)[:, None] + np.arange(0, linear.span, linear.dilation)
    sources = (places - linear.before) % linear.inputs
    return sources, 1.0 * (linear.circular | (sources == places - linear.before))


def is_weighted(linear: Window | Taps) -> bool:
    return not np.isin(links(linear)[1], (0, 1)).all()


def pools_of(steps: Iterable[Step]) -> list[Pool | Collapse]:
    """Of one way through the steps."""
    inner = (pools_of(step.second) if isinstance(step, Join) else [step] for step in steps)
    return [step for some in inner for step in some if isinstance(step, Pool | Collapse)]


def split_stages(plan: Plan) -> list[Stage]:
    stages: list[Stage] = []
    size, waiting = plan.image, 0

    def close(steps: list[Numbered], end: Pool | Collapse | None) -> None:
        nonlocal size, waiting
        windows = _convolutions(steps)
        rows, columns = (_axis(size[at], [both[at] for both in windows]) for at in (0, 1))
        unchanged = Average(tuple(Window(1, 1, 0, axis.outputs, axis.outputs) for axis in (rows, columns)))
        stages.append(Stage(tuple(steps), (rows, columns), end or unchanged, waiting, masked=end is None))
        if isinstance(pool := end or unchanged, Pool):
            size = tuple(one.outputs for one in axis_maps(pool))
        waiting += _opened(steps)

    for piece, end in zip(_pieces(plan.body, itertools.count()), pools_of(plan.body), strict=False):
        steps: list[Numbered] = []
        for step in piece:
            steps.append(step)
            if isinstance(step.operation, Mask) and plan.pooled and not waiting + _opened(steps):
                close(steps, None)
                steps = []
        close(steps, end)
    return stages


def _pieces(steps: Iterable[Step], numbers: Iterator[int]) -> list[list[Numbered]]:
    """What runs before each pool, and after the last."""
    pieces: list[list[Numbered]] = [[]]
    for step in steps:
        if isinstance(step, Join):
            first, *others = _in_turns(step, numbers)
            pieces[-1] += first
            pieces += others
        elif isinstance(step, Pool | Collapse):
            pieces.append([])
        else:
            (operation,) = flattened([step])
            pieces[-1].append(Numbered(operation, next(numbers) if isinstance(step, Nonlinear) else 0))
    return pieces


def _in_turns(join: Join, numbers: Iterator[int]) -> list[list[Numbered]]:
    """Between turns, the second branch's tensors lie on top of the first's."""
    pieces, lower, upper = [], 1, 1
    for first, second in zip(_pieces(join.first, numbers), _pieces(join.second, numbers), strict=True):
        turn = [Numbered(Swap(upper, lower)), *first, Numbered(Swap(lower + _opened(first), upper))] if first else []
        pieces.append(turn + second)
        lower, upper = lower + _opened(first), upper + _opened(second)
    pieces[0].insert(0, Numbered(Branch.FORK))
    pieces[-1].append(Numbered(Branch.MULTIPLY if join.how == "product" else Branch.JOIN))
    return pieces


def _opened(steps: Iterable[Numbered]) -> int:
    return sum(step.opens for step, _ in steps if isinstance(step, Branch))


def _convolutions(steps: Iterable[Numbered]) -> list[Windows]:
    return [step.windows for step, _ in steps if isinstance(step, Affine) and step.windows]


def _axis(inputs: int, windows: list[Window]) -> Axis:
    return Axis(inputs, windows[-1].outputs if windows else inputs, any(window.circular for window in windows))
