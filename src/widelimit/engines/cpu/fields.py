"""Where a sample keeps what the compiled engines read.

A sample is a flat vector of *fields*: its pixels, then each nonlinear step's summary of its variance at every
position, then each such step's largest variance. A *pack* interleaves the fields of one sample per lane.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from widelimit.engines.cpu.stages import Stage
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import Affine, Nonlinear, Step, Sum


class Operation(NamedTuple):
    step: Affine | Nonlinear | Literal["fork", "join"]
    fields: int = 0  # a nonlinear step's offset among the fields
    peak: int = 0  # and that of its largest variance


class FieldLayout:
    """Each stage's steps as a flat list, with the place of their fields in a sample."""

    def __init__(self, stages: list[Stage], channels: int) -> None:
        self.channels = channels
        self.pixels = self._summaries_end = stages[0].axes[0].inputs * stages[0].axes[1].inputs * channels
        self._peaks = itertools.count()
        self.operations = []
        for stage in stages:
            self._positions = stage.axes[0].inputs * stage.axes[1].inputs
            self.operations.append(list(self._flattened(stage.steps)))
        self.peaks = slice(self._summaries_end, self._summaries_end + next(self._peaks))
        self.size = self.peaks.stop

    def _flattened(self, steps: tuple[Step, ...]) -> Iterator[Operation]:
        for step in steps:
            if isinstance(step, Sum):
                yield from (Operation("fork"), *self._flattened(step.branch), Operation("join"))
            elif isinstance(step, Affine):
                self._positions = math.prod(w.outputs for w in step.windows) if step.windows else self._positions
                yield Operation(step)
            elif isinstance(step, Nonlinear):
                yield Operation(step, self._summaries_end, next(self._peaks))
                self._summaries_end += self._positions * len(step.summarize(NUMPY, 1.0))
