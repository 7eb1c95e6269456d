"""A plan rewritten as an equal one that planes can run, and run with less work."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import assert_never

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
    Window,
    walk,
)

# So that values stay near their true sizes, and cannot jump over the range in which an underflow is noticed.
_MOST_LATE_FACTORS, _MOST_LATE_DIGITS = 10, 30


def rewritten(plan: Plan) -> tuple[tuple[Average | Collapse, ...], Plan]:
    """Its leading pools and flattening, which are far cheaper on the inputs than on their pairs, and the rest."""
    body, head, leading = list(_with_late_factors(plan.body)), plan.head, list[Average | Collapse]()
    if body and isinstance(body[-1], Scale):
        head = (body.pop(), *head)
    image, channels = plan.image, plan.channels
    while body and isinstance(step := body[0], Average | Collapse):
        leading.append(step)
        del body[0]
        if isinstance(step, Average):
            image = step.windows[0].outputs, step.windows[1].outputs
        else:
            image, channels = (1, 1), channels * (1 if step.all_pairs else math.prod(image))
    return tuple(leading), Plan(image, channels, tuple(body), head)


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
                yield from _unstrided(Affine(1, 0, step.windows))
            case Affine():
                factor = math.prod(waiting)
                yield from _unstrided(
                    replace(step, w_var=factor * step.w_var, fan_in=step.fan_in and factor * step.fan_in)
                )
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


def _unstrided(step: Affine) -> list[Step]:
    """A convolution with a stride is one without, at every s-th position. A pool of size 1 picks those."""
    if not step.windows or all(window.stride == 1 for window in step.windows):
        return [step]
    (rows, picked_rows), (columns, picked_columns) = map(_split_stride, step.windows)
    return [replace(step, windows=(rows, columns)), Average((picked_rows, picked_columns))]


def _split_stride(window: Window) -> tuple[Window, Window]:
    padded = window.circular or window.before > 0 or window.after > 0
    positions = window.inputs if padded else window.inputs - window.size + 1
    return replace(window, stride=1, outputs=positions), Window(1, window.stride, 0, positions, window.outputs)
