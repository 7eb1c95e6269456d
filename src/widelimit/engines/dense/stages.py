"""A plan as the dense engine runs it: runs of operations that are fused, and the steps between them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.dense.passes import Pass, Places
from widelimit.engines.operations import Branch, Mixing, Operation, in_order, settings_of, without_settings
from widelimit.engines.propagation import position_numbers
from widelimit.networks.maths import NUMPY, Term
from widelimit.networks.plan import (
    Affine,
    Average,
    Collapse,
    Diagonal,
    Drop,
    Nonlinear,
    Plan,
    Resample,
    Scale,
    axis_maps,
    is_integrated,
)

_LONGEST_RUN = 16  # operations. Runs that repeat share their code, so a deep network compiles few.


@lru_cache(maxsize=256)
def _compiler(kind: tuple[Operation, ...]) -> Callable[[Places], Pass]:
    """Runs that differ only in their settings share one."""
    return cache(partial(Pass, kind))


class Run:
    """Operations on one pair of positions at a time."""

    def __init__(self, operations: list[Operation], image: tuple[int, ...]) -> None:
        self.operations, self._image = operations, image
        self.compiled = _compiler(tuple(map(without_settings, operations)))
        self.settings = np.array([value for one in operations for value in settings_of(one).values()])

    def fields(self, count: int, variances: Iterator[Array]) -> Array:
        """What its operations need of some samples, as (fields, samples, positions)."""
        terms: list[Term] = []
        for operation in self.operations:
            if isinstance(operation, Nonlinear):
                terms += operation.summarize(NUMPY, next(variances).reshape(count, -1))
            elif isinstance(operation, Diagonal):
                terms.append(position_numbers(self._image).ravel())
        fields = np.empty((len(terms), count, math.prod(self._image)))
        for field, term in zip(fields, terms, strict=True):
            field[:] = term
        return fields


class Swap(NamedTuple):
    """The next branch may have another shape, so no run goes across it."""


Stage: TypeAlias = Run | Swap | Mixing | Affine  # of an Affine, only its windows


def stages_of(plan: Plan) -> list[Stage]:
    stages: list[Stage] = []
    run: list[Operation] = [] if plan.vocabulary else [Scale(1 / plan.channels)]
    images = [plan.image]  # of the waiting branches, and then the current one

    def end_run(*following: Stage) -> None:
        stages.extend([*[Run(run.copy(), images[-1])] * bool(run), *following])
        run.clear()

    for step in in_order(plan.steps):
        if step is Branch.SWAP:
            end_run(Swap())
            images[-2:] = images[:-3:-1]
        elif isinstance(step, Mixing) or (isinstance(step, Affine) and step.windows):
            end_run(step)
            if isinstance(step, Affine | Average | Resample):
                images[-1] = tuple(axis.outputs for axis in axis_maps(step))
            elif isinstance(step, Collapse):
                images[-1] = (1,)
            run += [replace(step, windows=None)] if isinstance(step, Affine) else []
        elif not isinstance(step, Drop):
            alone = not isinstance(step, Branch) and is_integrated(step)
            if alone or len(run) == _LONGEST_RUN:
                end_run()
            run.append(step)
            if isinstance(step, Branch):
                images[-1:] = images[-1:] * (1 + step.opens)
            if alone:
                end_run()
    end_run()
    return stages
