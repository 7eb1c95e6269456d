"""The body of a plan as stages, and the displacement planes that each needs.

Index Σ[p, q] by p and the displacement d = q − p. A stride-1 convolution never mixes displacements, so each plane
of fixed d can pass through a whole stage on its own. Only the pool that ends the stage mixes planes. Everything
separates by axis: a plane is a displacement of rows and one of columns.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit.networks.plan import Affine, Average, Collapse, Plan, Step, Window, Windows, walk

LARGEST_FLOAT32_POOL = 9  # a larger window adds so many terms that it sums in float64
MOST_FLOAT32_CHANNELS = 8  # and so do the products of more channels


class Axis(NamedTuple):
    inputs: int
    outputs: int  # fewer after a valid convolution
    cyclic: bool  # a circular convolution joins the displacements d and d − inputs


@dataclass(frozen=True)
class Stage:
    steps: tuple[Step, ...]
    axes: tuple[Axis, Axis]
    end: Average | Collapse

    @property
    def terms(self) -> int:
        """Of each mean at its end."""
        if isinstance(self.end, Average):
            return area(self.end.windows) ** 2
        return math.prod(axis.outputs for axis in self.axes) ** (1 + self.end.all_pairs)


def area(windows: Windows) -> int:
    return windows[0].size * windows[1].size


def convolutions(steps: tuple[Step, ...]) -> list[Windows]:
    return [step.windows for step in walk(steps) if isinstance(step, Affine) and step.windows]


def split_stages(plan: Plan) -> list[Stage]:
    stages: list[Stage] = []
    size, steps = plan.image, tuple[Step, ...]()

    def axes(steps: tuple[Step, ...]) -> tuple[Axis, Axis]:
        rows, columns = (_axis(size[at], [windows[at] for windows in convolutions(steps)]) for at in (0, 1))
        return rows, columns

    for step in plan.body:
        if isinstance(step, Average | Collapse):
            stages.append(Stage(steps, axes(steps), step))
            steps = ()
            if isinstance(step, Average):
                size = step.windows[0].outputs, step.windows[1].outputs
            continue
        if any(axis.cyclic and axis.outputs < axis.inputs for axis in axes((*steps, step))):
            # A valid convolution changes the period of a circular one. A pool of size 1 regroups the planes.
            rows, columns = (Window(1, 1, 0, axis.outputs, axis.outputs) for axis in axes(steps))
            stages.append(Stage(steps, axes(steps), Average((rows, columns))))
            size, steps = (rows.outputs, columns.outputs), ()
        steps += (step,)
    return stages


def _axis(inputs: int, windows: list[Window]) -> Axis:
    return Axis(inputs, windows[-1].outputs if windows else inputs, any(window.circular for window in windows))


class Planes:
    """The planes that reach the result.

    For an image paired with `itself`, the displacements d and −d have the same sum, so the rows may be `halved`.
    """

    def __init__(self, stages: list[Stage], *, itself: bool = False) -> None:
        self.stages = stages
        self.halved = itself and stages[-1].end == Collapse(all_pairs=True) and not stages[-1].axes[0].cyclic
        # For each stage, along the rows and along the columns, nearest first.
        self.displacements = list(zip(self._needed(0, self.halved), self._needed(1, False), strict=True))
        self.elements = sum(map(_work, stages, self.displacements))  # times steps, for one pair

    def _needed(self, at: int, halved: bool) -> list[list[int]]:
        needed: list[list[int]] = []
        for stage in reversed(self.stages):
            length = stage.axes[at].outputs
            reached = np.zeros(2 * length - 1, bool)  # negative displacements count from the end
            if isinstance(stage.end, Average):
                pool = stage.end.windows[at]
                centres = pool.stride * np.array(needed[0])
                for offset in range(1 - pool.size, pool.size):
                    reached[centres + offset] = True
            else:
                reached[: 1 if not stage.end.all_pairs else length if halved else None] = True
            if stage.axes[at].cyclic:
                reached[1:length] = reached[length:] = reached[1:length] | reached[length:]
            signed = np.flatnonzero(np.roll(reached, length - 1)) - (length - 1)
            needed.insert(0, sorted(signed.tolist(), key=abs))
        return needed


def _work(stage: Stage, displacements: tuple[list[int], list[int]]) -> int:
    lengths = (sum(axis.inputs - abs(d) for d in each) for axis, each in zip(stage.axes, displacements, strict=True))
    return math.prod(lengths) * (1 + len(list(walk(stage.steps))))
