"""Steps as a flat list, which is how all generated code runs them, and their settings as data."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias, assert_never

from widelimit.networks.maths import Maths, Summary, Term
from widelimit.networks.plan import (
    Adaptive,
    Affine,
    Attend,
    Average,
    Collapse,
    Diagonal,
    Drop,
    Gather,
    Join,
    Mask,
    Nonlinear,
    Normalize,
    Pointwise,
    Resample,
    Scale,
    Shift,
    Step,
    joined,
)

_ANY_SETTING = 0.3  # no whole number equals it, and no formula minds it


class Branch(Enum):
    FORK = "fork"  # a copy of Σ and Θ waits, while the first branch runs
    SWAP = "swap"  # the first branch's result waits instead, and the second branch runs
    JOIN = "join"
    MULTIPLY = "multiply"

    @property
    def opens(self) -> int:
        """The change in the number of waiting branches."""
        return {"fork": 1, "swap": 0}.get(self.value, -1)


@dataclass(frozen=True)
class Swap:
    """Like `Branch.SWAP`, for branches that have open ones inside: the `upper` go below the next `lower`."""

    upper: int
    lower: int


Operation: TypeAlias = Affine | Scale | Pointwise | Normalize | Diagonal | Branch  # each works on one element at a time
Mixing: TypeAlias = Average | Resample | Adaptive | Collapse


def in_order(steps: Iterable[Step]) -> Iterator[Operation | Mixing]:
    for step in steps:
        match step:
            case Join(first, second, how):
                yield Branch.FORK
                yield from (*in_order(first), Branch.SWAP) if first else ()
                yield from (*in_order(second), Branch.MULTIPLY if how == "product" else Branch.JOIN)
            case Affine() | Scale() | Pointwise() | Normalize() | Mask() | Shift() | Drop():
                yield step
            case Average() | Resample() | Attend() | Gather() | Collapse():
                yield step
            case _:
                assert_never(step)


def flattened(steps: Iterable[Step]) -> Iterator[Operation]:
    for step in in_order(steps):
        if isinstance(step, Mixing):
            raise AssertionError(f"{step} mixes planes, so it can only end a stage.")
        yield step


def _owner(operation: Operation | Swap) -> object:
    return operation.activation if isinstance(operation, Pointwise) else operation


def floats_of(operation: Operation | Swap) -> dict[str, float]:
    """Its settings. Whole numbers are part of the code."""
    return {name: value for name, value in vars(_owner(operation)).items() if isinstance(value, float)}


def with_floats(operation: Operation, values: Iterable[Term]) -> Operation:
    """With stand-ins for its settings, which no constructor would accept."""
    changed = copy.copy(operation)
    if isinstance(changed, Pointwise):
        vars(changed)["activation"] = copy.copy(changed.activation)
    vars(_owner(changed)).update(zip(floats_of(operation), values, strict=False))
    return changed


def without_floats(operation: Operation) -> Operation:
    """It is equal for operations that share their code."""
    return with_floats(operation, [_ANY_SETTING] * len(floats_of(operation)))


def applied(
    xp: Maths,
    operation: Operation | Swap,
    state: list[Term],
    summaries: Callable[[Nonlinear], tuple[Summary, Summary]],
    same: Term = 0.0,
) -> list[Term]:
    """`state` is Σ and Θ, after those of any open skip connections. A convolution finds its window's means there.

    `same` is for a `Diagonal` operation: 1 where it applies to the pair of positions, and 0 elsewhere.
    """
    *skips, cov, ntk = state
    match operation:
        case Branch.FORK:
            return [*state, cov, ntk]
        case Branch.SWAP:
            return applied(xp, Swap(1, 1), state, summaries)
        case Swap(upper, lower):
            start, middle = -2 * (upper + lower), -2 * upper
            return state[:start] + state[middle:] + state[start:middle]
        case Branch.JOIN | Branch.MULTIPLY:
            return [*skips[:-2], *joined(operation is Branch.MULTIPLY, *state[-4:])]
        case Mask() | Shift() | Drop():
            return [*skips, *operation.apply(cov, ntk, same)]
        case Affine() | Scale():
            return [*skips, *operation.apply(cov, ntk)]
        case Pointwise() | Normalize():
            return [*skips, *operation.apply(xp, cov, ntk, *summaries(operation))]
        case _:
            assert_never(operation)
