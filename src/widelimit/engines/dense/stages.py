"""A plan as the dense engine runs it: runs of operations that are fused, and the steps between them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.accuracy.guard import Checked
from widelimit.engines.dense.layout import padded
from widelimit.engines.dense.passes import Pass, Places
from widelimit.engines.operations import Branch, Mixing, Operation, floats_of, in_order, without_floats
from widelimit.engines.propagation import position_numbers
from widelimit.networks.maths import NUMPY, Term
from widelimit.networks.plan import (
    Adaptive,
    Affine,
    Average,
    Collapse,
    Diagonal,
    Drop,
    Gather,
    Mask,
    Nonlinear,
    Plan,
    Resample,
    Scale,
    axis_maps,
)

_LONGEST_RUN = 16  # operations. Runs that repeat share their code, so a deep network compiles few.
_NEGLIGIBLE_WEIGHT = 1e-20  # of attention. Its products could be subnormal, which is slow.


@lru_cache(maxsize=256)
def _compiler(kind: tuple[Operation, ...]) -> Callable[[Places, bool, int], Pass]:
    """Runs that differ only in their settings share one."""
    return cache(partial(Pass, kind))


class Run:
    """Operations on one pair of positions at a time."""

    def __init__(self, operations: list[Operation]) -> None:
        self.operations, self.compiled = operations, _compiler(tuple(map(without_floats, operations)))
        self.settings = np.array([value for one in operations for value in floats_of(one).values()])


class Stage(NamedTuple):
    step: Run | Mixing | Affine | None  # of an Affine, only its windows. None swaps two branches.
    image: tuple[int, ...]  # before it


def stages_of(plan: Plan) -> list[Stage]:
    """The first Σ of tokens is all ones, with a mask that takes them for its positions."""
    stages: list[Stage] = []
    run: list[Operation] = [Mask()] if plan.vocabulary else [Scale(1 / plan.channels)]
    images = [plan.image]  # of the waiting branches, and then the current one

    def end_run(*following: Mixing | Affine | None) -> None:
        stages.extend(Stage(step, images[-1]) for step in [*[Run(run.copy())] * bool(run), *following])
        run.clear()

    for step in in_order(plan.steps):
        if step is Branch.SWAP:  # the next branch may have another shape
            end_run(None)
            images[-2:] = images[:-3:-1]
        elif isinstance(step, Mixing) or (isinstance(step, Affine) and step.windows):
            end_run(step)
            if isinstance(step, Affine | Average | Resample):
                images[-1] = tuple(axis.outputs for axis in axis_maps(step))
            elif isinstance(step, Collapse):
                images[-1] = (1,)
            run += [replace(step, windows=None)] if isinstance(step, Affine) else []
        elif not isinstance(step, Drop):
            if len(run) == _LONGEST_RUN:
                end_run()
            run.append(step)
            if isinstance(step, Branch):
                images[-1:] = images[-1:] * (1 + step.opens)
    end_run()
    return stages


class Samples(NamedTuple):
    checked: Checked
    stages: list[Stage]
    pixels: dict[int, Array]  # by bits, as (samples, channels, positions), padded
    data: dict[int, list[Array]]  # likewise, for each stage: a run's fields, or an adaptive step's matrix, transposed
    gaps: Array  # the least that a kink can take in float32

    @property
    def diagonal(self) -> Array:
        return self.checked.diagonal


def with_data(checked: Checked, stages: list[Stage], gaps: Array) -> Samples:
    count, plan = len(checked.diagonal), checked.plan
    pixels = np.reshape(checked.x[..., : plan.channels], (count, -1, plan.channels)).mT
    transposed = [padded(matrix.mT) for matrix in checked.mixers]
    checked = checked._replace(mixers=[matrix[..., : matrix.shape[1]].mT for matrix in transposed])  # one copy will do
    variances, mixers, tokens = iter(checked.variances), iter(transposed), [pixels[:, 0]] * bool(plan.vocabulary)

    # A graph's first sum over neighbours is far cheaper on its channels than on its pairs.
    if not plan.vocabulary and plan.body and isinstance(plan.body[0], Gather):
        pixels, stages = pixels @ next(mixers)[..., : pixels.shape[2]], [stages[0], *stages[2:]]

    def terms(stage: Stage, run: Run) -> Iterator[Term]:
        for operation in run.operations:
            if isinstance(operation, Nonlinear):
                yield from operation.summarize(NUMPY, next(variances).reshape(count, -1))
            elif isinstance(operation, Diagonal):
                yield tokens.pop() if tokens else position_numbers(stage.image).ravel()

    def data(stage: Stage) -> Array:
        if isinstance(stage.step, Adaptive):
            return next(mixers)
        shape = count, math.prod(stage.image)
        rows = (
            [np.broadcast_to(term, shape) for term in terms(stage, stage.step)] if isinstance(stage.step, Run) else []
        )
        return padded(np.stack(rows, axis=1)) if rows else np.empty((count, 0, 0))

    wide = list(map(data, stages))
    found = Samples(checked, stages, {64: padded(pixels)}, {64: wide}, gaps.astype(np.float32))
    if np.isfinite(gaps).any():
        found.pixels[32], found.data[32] = padded(pixels, 32), list(map(_narrowed, stages, wide))
    return found


def _narrowed(stage: Stage, data: Array) -> Array:
    narrow = padded(data[..., : math.prod(stage.image)], 32)
    if isinstance(stage.step, Adaptive):
        narrow[narrow < _NEGLIGIBLE_WEIGHT] = 0
    return narrow
