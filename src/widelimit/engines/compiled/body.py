"""What both back ends compile for the body of a plan: its planes, its operations, and where those find their data.

A sample is a flat vector of *fields*: its pixels, then each nonlinear step's summary of its variance at every
position, then each such step's largest variance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widelimit.engines.arc_cosine import float32_arc_cosine, float32_quartic
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.compiled.stages import Stage, split_stages
from widelimit.engines.compiled.tracing import Raw, State, Traced, with_traced_settings
from widelimit.engines.operations import Branch, Operation, Swap, floats_of
from widelimit.networks.maths import Summary, Term
from widelimit.networks.plan import (
    Affine,
    Average,
    Drop,
    Mask,
    Nonlinear,
    Plan,
    Pointwise,
    Resample,
    Shift,
    Windows,
    is_kinked,
    summary_size,
)

# Below this 1 − |cos θ|, float32's rounding error of 3e-7 would cost the NTK's factor more than 1e-5.
SMALLEST_FLOAT32_GAP = 5e-5


class Placed(NamedTuple):
    operation: Operation | Swap
    settings: int  # its offset among the settings
    fields: int  # a nonlinear step's offset among the fields
    number: int  # and how many such steps come before it in the plan

    @property
    def windows(self) -> Windows | None:
        return self.operation.windows if isinstance(self.operation, Affine) else None

    def traced(self, setting: Callable[[int], Raw]) -> Operation | Swap:
        if isinstance(self.operation, Swap):
            return self.operation
        return with_traced_settings(self.operation, lambda at: setting(self.settings + at))

    def same(self, on_diagonal: Callable[[], Raw], *, itself: bool = False) -> Term:
        """For `applied`, from a value that is 1 in the plane d = 0, and 0 in the others."""
        needed = isinstance(self.operation, Mask | Shift) or (itself and isinstance(self.operation, Drop))
        return Traced(on_diagonal(), nonnegative=True) if needed else 0.0


class Body:
    def __init__(self, plan: Plan, tangent: bool) -> None:
        self.planes, self.tangent, self.channels = Planes(split_stages(plan)), tangent, plan.channels
        self.vocabulary = plan.vocabulary
        self.pixels = fields = plan.image[0] * plan.image[1] * plan.channels
        self.operations: list[list[Placed]] = []  # by stage
        settings, nonlinear = list[float](), 0
        for stage in self.planes.stages:
            positions = stage.axes[0].inputs * stage.axes[1].inputs
            self.operations.append([])
            for operation, number in stage.steps:
                self.operations[-1].append(placed := Placed(operation, len(settings), fields, number))
                settings += floats_of(operation).values()
                if placed.windows:
                    positions = placed.windows[0].outputs * placed.windows[1].outputs
                if isinstance(operation, Nonlinear):
                    fields, nonlinear = fields + positions * summary_size(operation), nonlinear + 1
        self.peaks, self.size = slice(fields, fields + nonlinear), fields + nonlinear
        self.settings = np.array([*settings, 0.0])  # a card takes no empty array
        self.summaries: dict[int, Summary] = {}  # as the code that records them traced them, which gives their scales
        self.kinks = [one.number for some in self.operations for one in some if is_kinked(one.operation)]
        self.even = all(map(_is_even, self.planes.stages))

    def start(self, products: Raw) -> State[Raw]:
        """From the pixels' products, summed over the channels. That of two tokens is whether they are equal."""
        return [Traced(products) / self.channels, 0.0 if self.tangent else None]

    def summaries_in(self, placed: Placed, fields: list[tuple[Raw, Raw]]) -> tuple[Summary, Summary]:
        """From each of the step's fields, in both samples."""
        terms = self.summaries[placed.number]
        first, second = (tuple(t.holding(pair[side]) for t, pair in zip(terms, fields, strict=True)) for side in (0, 1))
        return first, second

    def maths(self, kind: type[TracedMaths[Any]] = TracedMaths) -> TracedMaths[Any]:
        return kind(float32_arc_cosine(tangent=self.tangent), quartic=None if self.tangent else float32_quartic())

    def watches_gaps(self, bits: int) -> bool:
        """Whether the code must report the pairs that come too close to a kink."""
        return self.tangent and bool(self.kinks) and bits == 32


def _is_even(stage: Stage) -> bool:
    """Whether every element adds to the result about in proportion to its size."""

    def keeps_proportions(operation: Operation | Swap) -> bool:
        if isinstance(operation, Nonlinear):
            return isinstance(operation, Pointwise) and operation.activation._homogeneous
        return operation is not Branch.MULTIPLY and not isinstance(operation, Mask)

    pools = stage.end.windows if isinstance(stage.end, Average) else ()
    spans = [(axis.outputs, axis.inputs) for axis in stage.axes] + [
        (one.outputs * one.stride, one.inputs) for one in pools
    ]
    covered = all(3 * kept >= 2 * length for kept, length in spans) and all(one.stride <= one.size + 1 for one in pools)
    return covered and not isinstance(stage.end, Resample) and all(keeps_proportions(one) for one, _ in stage.steps)
