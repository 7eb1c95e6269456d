"""Steps as a flat list, which is how all generated code runs them, and their settings as data."""

import copy
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import TypeAlias, assert_never

from widelimit.networks.maths import Maths, Summary, Term
from widelimit.networks.plan import Affine, Average, Collapse, Nonlinear, Normalize, Pointwise, Scale, Step, Sum

_ANY_SETTING = 0.3  # no whole number equals it, and no formula minds it


class Branch(Enum):
    FORK = "fork"
    JOIN = "join"


Operation: TypeAlias = Affine | Scale | Pointwise | Normalize | Branch  # each works on one element at a time


def flattened(steps: Iterable[Step]) -> Iterator[Operation]:
    for step in steps:
        match step:
            case Sum():
                yield from (Branch.FORK, *flattened(step.branch), Branch.JOIN)
            case Affine() | Scale() | Pointwise() | Normalize():
                yield step
            case Average() | Collapse():
                raise AssertionError(f"{step} mixes planes, so it can only end a stage.")
            case _:
                assert_never(step)


def _owner(operation: Operation) -> object:
    return operation.activation if isinstance(operation, Pointwise) else operation


def settings_of(operation: Operation) -> dict[str, float]:
    """Its floats. Whole numbers are part of the code."""
    return {name: value for name, value in vars(_owner(operation)).items() if isinstance(value, float)}


def with_settings(operation: Operation, values: Iterable[Term]) -> Operation:
    """With stand-ins for its settings, which no constructor would accept."""
    changed = copy.copy(operation)
    if isinstance(changed, Pointwise):
        vars(changed)["activation"] = copy.copy(changed.activation)
    vars(_owner(changed)).update(zip(settings_of(operation), values, strict=False))
    return changed


def without_settings(operation: Operation) -> Operation:
    """It is equal for operations that share their code."""
    return with_settings(operation, [_ANY_SETTING] * len(settings_of(operation)))


def applied(
    xp: Maths, operation: Operation, state: list[Term], summaries: Callable[[Nonlinear], tuple[Summary, Summary]]
) -> list[Term]:
    """`state` is Σ and Θ, after those of any open skip connections. A convolution finds its window's means there."""
    *skips, cov, ntk = state
    match operation:
        case Branch.FORK:
            return [*state, cov, ntk]
        case Branch.JOIN:
            return [*skips[:-2], skips[-2] + cov, None if ntk is None else ntk + skips[-1]]
        case Affine() | Scale():
            return [*skips, *operation.apply(cov, ntk)]
        case Pointwise() | Normalize():
            return [*skips, *operation.apply(xp, cov, ntk, *summaries(operation))]
        case _:
            assert_never(operation)
