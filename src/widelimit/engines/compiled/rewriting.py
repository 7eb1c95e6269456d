"""A plan rewritten as an equal one that planes can run, and run with less work."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import assert_never

import numpy as np

from widelimit.engines.compiled.stages import Pool
from widelimit.engines.mixing import along
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.maths import ArrayMaths, Term
from widelimit.networks.plan import (
    Affine,
    Attend,
    Average,
    Collapse,
    Drop,
    Gather,
    Join,
    Mask,
    Normalize,
    Plan,
    Pointwise,
    Resample,
    Scale,
    Shift,
    Step,
    axis_maps,
    walk,
)

# So that values stay near their true sizes, and cannot jump over the range in which an underflow is noticed.
_MOST_LATE_FACTORS, _MOST_LATE_DIGITS = 10, 30


def rewritten(plan: Plan) -> tuple[tuple[Pool | Collapse, ...], Plan]:
    """Its leading pools and flattening, which are far cheaper on the inputs than on their pairs, and the rest."""
    # The period of a circular convolution is the size of its whole stage.
    circular = any(one.circular for step in walk(plan.body) if isinstance(step, Affine) for one in step.windows or ())
    body, head = list(_with_late_factors(_unstrided(plan.body, keep_size=circular))), plan.head
    if body and isinstance(body[-1], Scale):
        head = (body.pop(), *head)
    image, channels, leading = plan.image, plan.channels, list[Pool | Collapse]()
    while body and isinstance(step := body[0], Pool | Collapse):
        leading.append(step)
        del body[0]
        if isinstance(step, Pool):
            image = tuple(one.outputs for one in axis_maps(step))
        else:
            image, channels = (1, 1), channels * (1 if step.all_pairs else math.prod(image))
    return tuple(leading), Plan(image, channels, tuple(body), head, plan.vocabulary)


def after_leading_steps(xp: ArrayMaths, plan: Plan, steps: tuple[Pool | Collapse, ...], x: Term) -> Term:
    """The inputs of the rewritten plan, from those of this one."""
    x = x.reshape(len(x), *plan.image, plan.channels)
    for step in steps:
        if isinstance(step, Pool):
            for axis, linear in enumerate(axis_maps(step), 1):
                x = along(xp, x, axis, linear)
        elif step.all_pairs:
            x = x.mean(axis=(1, 2))
    return x


def _with_late_factors(steps: Iterable[Step]) -> Iterator[Step]:
    """A factor that is data costs an instruction for every element, so it waits for a step that it cannot pass.

    Weights with no bias leave Affine(1, 0), which has no settings.
    """
    waiting: list[float] = []

    def due() -> Iterator[Step]:
        if waiting:
            yield Scale(math.prod(waiting))
            waiting.clear()

    for step in steps:
        match step:
            case Scale():
                waiting.append(step.factor)
            case Affine(b_var=0, fan_in=None):
                digits = sum(abs(math.log10(factor)) for factor in (*waiting, step.w_var) if factor)
                if len(waiting) >= _MOST_LATE_FACTORS or digits > _MOST_LATE_DIGITS:
                    yield from due()
                waiting.append(step.w_var)
                yield Affine(1, 0, step.windows)
            case Affine():
                factor = math.prod(waiting)
                yield replace(step, w_var=factor * step.w_var, fan_in=step.fan_in and factor * step.fan_in)
                waiting.clear()
            case Average() | Resample() | Gather() | Collapse() | Mask() | Drop():
                yield step
            case Pointwise() | Normalize() | Shift() | Attend() | Join():
                if not all(map(_is_homogeneous, walk([step], joins=True))):
                    yield from due()
                if isinstance(step, Join):
                    step = Join(tuple(_with_late_factors(step.first)), tuple(_with_late_factors(step.second)), step.how)
                yield step
            case _:
                assert_never(step)
    yield from due()


def _is_homogeneous(step: Step) -> bool:
    """Whether a factor on Σ and Θ can come after it as well as before."""
    if isinstance(step, Pointwise):
        return step.activation._homogeneous
    if isinstance(step, Join):
        return step.how != "product"
    return (
        step.b_var == step.biases == 0 if isinstance(step, Affine) else not isinstance(step, Normalize | Shift | Attend)
    )


def _unstrided(steps: Iterable[Step], *, keep_size: bool) -> Iterator[Step]:
    """Only pools may skip or add positions. With `keep_size`, only they may change the size at all."""
    for step in steps:
        if isinstance(step, Join):
            first, second = (tuple(_unstrided(branch, keep_size=True)) for branch in (step.first, step.second))
            yield from _collapsed_together(Join(first, second, step.how))
        elif isinstance(step, Affine) and step.windows:
            zeros, windows, picks = zip(*(_split(window, keep_size) for window in step.windows), strict=True)
            if any(zeros):
                yield Resample(tuple(map(_padded, step.windows, zeros)))
            yield replace(step, windows=windows if any(window.size > 1 for window in windows) else None)
            if any(pick.outputs < pick.inputs for pick in picks):
                yield Average(picks)
        else:
            yield step


def _split(window: Window, keep_size: bool) -> tuple[int, Window, Window]:
    """A convolution with a stride is one without, at every s-th position. A pool of size 1 picks those.

    The number is how many zeros must first lengthen the input, at each end, if the padding is too wide for a plane.
    """
    used = (window.outputs - 1) * window.stride + 1
    zeros = window.before if used > window.inputs or window.before >= window.span else 0
    inputs = window.inputs + 2 * zeros
    outputs = inputs if keep_size or zeros or window.stride > 1 else window.outputs
    plain = replace(window, stride=1, before=window.before - zeros, inputs=inputs, outputs=outputs)
    return zeros, plain, Window(1, window.stride if window.outputs > 1 else 1, 0, outputs, window.outputs)


def _padded(window: Window, zeros: int) -> Taps:
    return Taps.of(window.inputs, np.arange(-zeros, window.inputs + zeros)[:, None])


def _collapsed_together(join: Join) -> list[Step]:
    """A sum of branches that end their positions alike is summed first. Their factors can come before that end."""
    ends, branches = [], []
    for branch in (join.first, join.second):
        last = max((at for at, step in enumerate(branch) if not isinstance(step, Scale)), default=0)
        ends.append(branch[last : last + 1])
        branches.append(branch[:last] + branch[last + 1 :])
    alike = ends[0] == ends[1] and any(isinstance(step, Collapse) for step in ends[0])
    return [Join(branches[0], branches[1], join.how), *ends[0]] if alike and join.how != "product" else [join]
