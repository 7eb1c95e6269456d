"""The values on which formulas run to write code. A back end supplies the instructions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeAlias, TypeVar

from widelimit._llvm.polynomials import Ring
from widelimit.engines.operations import Operation, floats_of, with_floats
from widelimit.networks.maths import Term
from widelimit.networks.plan import Pointwise

_LARGEST_SCALE = 2.0**16  # so that registers stay near their true values, well inside float32's range


class Register(Ring, Protocol):
    """A back end's value. Each operation writes an instruction."""

    @property
    def bits(self) -> int: ...
    def constant(self, number: float) -> Self: ...
    def __neg__(self) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def choose(self, relation: str, bound: Self | float, then: Self | float, otherwise: Self) -> Self: ...
    def maximum(self, other: Self | float) -> Self: ...
    def minimum(self, other: Self | float) -> Self: ...
    def copysign(self, sign: Self) -> Self: ...
    def abs(self) -> Self: ...
    def sqrt(self) -> Self: ...
    def exp(self) -> Self: ...
    def expm1(self) -> Self: ...
    def arcsin(self) -> Self: ...


Raw = TypeVar("Raw", bound=Register)
Other = TypeVar("Other", bound=Register)


@dataclass(frozen=True, eq=False)
class Traced(Generic[Raw]):
    """`scale` times a register. The scale is positive and known while tracing, so a constant factor costs nothing."""

    raw: Raw
    scale: float = 1.0
    nonnegative: bool = False
    setting: float | None = None  # the value for now, if it is a setting that the code reads as data

    def holding(self, raw: Other) -> Traced[Other]:
        return Traced(raw, self.scale, self.nonnegative)

    def at(self, scale: float = 1.0) -> Raw:
        """The register multiplied out to the given scale."""
        return self.raw if math.isclose(self.scale, scale, rel_tol=1e-15) else self.raw * (self.scale / scale)

    def aligned(self, other: Traced[Raw] | float) -> Raw | float:
        return other.at(self.scale) if isinstance(other, Traced) else other / self.scale

    def _in_range(self) -> Traced[Raw]:
        return self if 1 / _LARGEST_SCALE <= self.scale <= _LARGEST_SCALE else Traced(self.at(), 1.0, self.nonnegative)

    def __neg__(self) -> Traced[Raw]:
        return Traced(-self.raw, self.scale)

    def __add__(self, other: Traced[Raw] | float) -> Traced[Raw]:
        if other == 0:
            return self
        return Traced(self.raw + self.aligned(other), self.scale, self.nonnegative and is_nonnegative(other))

    def __sub__(self, other: Traced[Raw] | float) -> Traced[Raw]:
        return Traced(self.raw - self.aligned(other), self.scale)

    def __rsub__(self, other: float) -> Traced[Raw]:
        return Traced(self.raw.constant(other) - self.at())

    def __mul__(self, other: Traced[Raw] | float) -> Term:
        """Times 0 it is the number 0, which is what Θ is before the first weights."""
        nonnegative = self.nonnegative and is_nonnegative(other)
        if not isinstance(other, Traced):
            raw = -self.raw if other < 0 else self.raw
            return Traced(raw, self.scale * abs(other), nonnegative)._in_range() if other else 0.0
        if self.setting is not None:  # it takes in the other's scale, once for a whole loop
            return Traced(self.at(1 / other.scale) * other.raw, 1.0, nonnegative)
        return Traced(self.raw * other.raw, self.scale * other.scale, nonnegative)._in_range()

    def __truediv__(self, other: Traced[Raw] | float) -> Traced[Raw]:
        if not isinstance(other, Traced):
            return self * (1 / other)
        nonnegative = self.nonnegative and other.nonnegative
        return Traced(self.raw / other.raw, self.scale / other.scale, nonnegative)._in_range()

    def __rtruediv__(self, other: float) -> Traced[Raw]:
        return Traced(self.raw.constant(1), nonnegative=True) / self * other

    def __pow__(self, exponent: int) -> Traced[Raw]:
        return functools.reduce(operator.mul, [self] * exponent)

    __radd__ = __add__
    __rmul__ = __mul__


def is_nonnegative(value: Traced[Raw] | float) -> bool:
    return value.nonnegative if isinstance(value, Traced) else value >= 0


# Σ and Θ, after those of any open skip connections. Θ is None for the NNGP, and 0.0 before the first weights.
State: TypeAlias = list[Traced[Raw] | float | None]


def registers(state: State[Raw]) -> list[Raw]:
    """Each once, in the order in which memory holds them. After the first weights, Σ and Θ share one."""
    return list(dict.fromkeys(value.raw for value in state if isinstance(value, Traced)))


def mapped(state: State[Raw], change: Callable[[Raw], Other], factor: float = 1.0) -> State[Other]:
    """With every register replaced by a linear function of it: a copy, or a sum that `factor` makes a mean."""
    changed = {raw: change(raw) for raw in registers(state)}
    return [value.holding(changed[value.raw]) * factor if isinstance(value, Traced) else value for value in state]


def with_traced_settings(operation: Operation, load: Callable[[int], Raw]) -> Operation:
    """Only an activation's settings may be negative."""
    values, nonnegative = floats_of(operation).values(), not isinstance(operation, Pointwise)
    return with_floats(operation, (Traced(load(at), 1.0, nonnegative, value) for at, value in enumerate(values)))
