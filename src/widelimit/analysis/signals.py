"""Following a few inputs through a network, one layer at a time, with the reference engine's formulas."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.errors import WidelimitError
from widelimit._util.memory import require
from widelimit._util.ragged import Ragged
from widelimit._util.rows import dense
from widelimit.engines.accuracy.guard import nowhere
from widelimit.engines.inputs import check_inputs
from widelimit.engines.propagation import Side, holds_all_pairs, pair_entries, products, self_entries, values_per_pair
from widelimit.networks.containers import Serial
from widelimit.networks.layers import Layer
from widelimit.networks.lowering import Signal, entering, lower
from widelimit.networks.maths import NUMPY
from widelimit.networks.plan import (
    Adaptive,
    Affine,
    Average,
    Collapse,
    How,
    Join,
    Mask,
    Nonlinear,
    Plan,
    Resample,
    Shift,
    Step,
    walk,
)

_MOST_SAMPLES, _FEWEST_SAMPLES, _USUAL_VALUES = 256, 3, 1 << 18
_LIVE_TENSORS = 18


class Stage(NamedTuple):
    """One layer. Its `positions` are those after it, along the plan's axes."""

    name: str
    steps: tuple[Step, ...]
    positions: tuple[int, ...]

    @property
    def is_fixed_map(self) -> bool:
        """Such as a pool."""
        return not any(isinstance(step, Affine | Nonlinear) for step in walk(self.steps))


class Inputs(NamedTuple):
    """Each sample's Σ with itself, and with the sample before it, as (n, 1, ...)."""

    plan: Plan
    own: Array
    cross: Array
    adjacency: Array | None = None


class _Shapeless(Signal):
    """With no shape, it still refuses what has no infinite-width limit."""

    def bend(self, step: Nonlinear) -> None:
        self.checked = True
        super().bend(step)
        self.checked = False

    def flatten(self) -> None:
        super().flatten()
        self.channels = 0

    def _check_branches(self, how: How, branches: list[Signal]) -> None:
        self.checked = True
        self.require(how != "concat" or all(one.channels for one in branches), "needs the input's shape. Pass x.")
        super()._check_branches(how, branches)
        self.checked = False


def shapeless_stages(net: Layer) -> list[Stage]:
    return _stages(net, _Shapeless((), 0, checked=False))


def flat_inputs(stages: Sequence[Stage], variance: float, correlation: float) -> tuple[list[Stage], Inputs]:
    """Two vectors. To a network with positions, they are the same at every position, and have no edges."""

    def unmixed(step: Step) -> Iterable[Step]:
        if isinstance(step, Average | Resample | Collapse | Adaptive):
            return []
        return [replace(step, windows=None) if isinstance(step, Affine) else step]

    own = np.full((2, 1), variance)
    flat = [Stage(stage.name, rewritten(stage.steps, unmixed), ()) for stage in stages]
    return flat, Inputs(Plan((1, 1), 1, (), ()), own, correlation * own)


def real_inputs(net: Layer, x: Array, memory: int) -> tuple[list[Stage], Inputs]:
    """Some of the checked samples. If their sizes differ, some of the most common size."""

    def plan_for(shape: tuple[int, ...]) -> Plan:
        return replace(lower(net, shape, keep_positions=bool(entering(shape).through(net).spatial)), kept=0)

    check_inputs("x", x, plan_for)
    groups = x.rows_by_shape() if isinstance(x, Ragged) else {x.shape[1:]: list(range(len(x)))}
    shape, rows = max(groups.items(), key=lambda group: len(group[1]))
    if len(rows) < 2:
        raise WidelimitError("A correlation needs two samples of one shape. Pass more in x, or leave x out.")
    per_pair = values_per_pair(plan := plan_for(shape))
    each, usual = 8 * (_LIVE_TENSORS * per_pair + 3 * math.prod(shape)), _USUAL_VALUES // per_pair
    require(2 * each, memory, f"Following two samples of shape {shape}", "Use smaller samples, or leave x out.")
    count = min(len(rows), _MOST_SAMPLES, max(_FEWEST_SAMPLES, usual), memory // each)
    few = x[np.sort(np.random.default_rng(0).choice(rows, count, replace=False))]
    few = next(few.groups(edges=plan.needs_edges))[1] if isinstance(few, Ragged) else dense(few, "propagation", memory)
    few = np.asarray(few, np.float64).reshape(count, 1, *plan.image, -1)
    own, cross = (products(NUMPY, plan, few, other) for other in (few, np.roll(few, 1, axis=0)))
    adjacency = few[:, :, 0, :, plan.channels :] if plan.needs_edges else None
    return _stages(net, entering(shape)), Inputs(plan, own, cross, adjacency)


def _stages(net: Layer, signal: Signal, number: str = "") -> list[Stage]:
    """A `Serial` is opened, and any other container is one layer."""
    if isinstance(net, Serial):
        numbered = ((layer, f"{number}.{at}".lstrip(".")) for at, layer in enumerate(net.layers, 1))
        return [stage for layer, label in numbered for stage in _stages(layer, signal, label)]
    start = len(signal.steps)
    signal.through(net, number)
    positions = signal._in_plan(signal.spatial, 1) if signal.spatial else ()
    return [Stage(f"{number or 1} {type(net).__name__}", tuple(signal.steps[start:]), positions)]


def rewritten(steps: Iterable[Step], change: Callable[[Step], Iterable[Step]]) -> tuple[Step, ...]:
    """With `change` applied inside joins too."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Join):
            result.append(Join(rewritten(step.first, change), rewritten(step.second, change), step.how))
        else:
            result += change(step)
    return tuple(result)


def _frozen(step: Step) -> Iterable[Step]:
    """With no trainable parameter, Θ is the covariance of a small change to the input."""
    if isinstance(step, Shift):
        return [Join((), (Affine(0.0, step.var, fan_in=0.0), Mask()))]
    return [replace(step, fan_in=0.0, biases=0) if isinstance(step, Affine) else step]


def follow(stages: Sequence[Stage], inputs: Inputs) -> Iterator[tuple[float, float, float]]:
    """The variance, the correlation and the gradient's gain: of the input, and then after each stage."""
    plan, own, cross, adjacency = inputs
    pooled, here = holds_all_pairs(plan, plan), np.arange(len(own))[:, None]
    change = np.ones_like(own)
    if pooled:  # the change is independent at each position
        change *= np.eye(math.prod(plan.image)).reshape(own.shape[2:])
    yield _statistics(own, cross, change, pooled)
    for stage in stages:
        part = replace(plan, body=rewritten(stage.steps, _frozen), head=())
        after = self_entries(NUMPY, part, False, own, adjacency=adjacency)
        change = self_entries(NUMPY, part, True, own, change, adjacency=adjacency).diagonal
        sides = (Side(part, after.variances, after.mixers, rows) for rows in (here, np.roll(here, 1)))
        cross = pair_entries(NUMPY, False, cross, next(sides), next(sides), nowhere)[0]
        shape = len(own), 1, *stage.positions * (1 + pooled)
        own, cross, change = (np.reshape(tensor, shape) for tensor in (after.diagonal, cross, change))
        yield _statistics(own, cross, change, pooled)


def _statistics(own: Array, cross: Array, change: Array, pooled: bool) -> tuple[float, float, float]:
    """Over all of a sample's positions, as if they were flattened."""

    def means(tensor: Array) -> Array:
        values = tensor.reshape(len(tensor), -1)
        return values[:, :: math.isqrt(values.shape[1]) + 1 if pooled else 1].mean(axis=1)

    norms = np.sqrt(variances := np.maximum(means(own), 0))
    cosines = (means(cross) / norms / np.roll(norms, 1))[(norms > 0) & (np.roll(norms, 1) > 0)]
    return variances.mean(), cosines.mean().clip(-1, 1) if len(cosines) else math.nan, means(change).mean()
