"""Reverse differentiation of traced formulas. It works on registers, so it needs to know nothing of their scales."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Generic

from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.tracing import Raw, Traced
from widelimit.networks.maths import Summary

_TIE = 1e-6  # in float32, a smaller gap may be all rounding error


class Tape(Generic[Raw]):
    """The operations on one element, in their order."""

    def __init__(self) -> None:
        self._steps: list[tuple[Taped[Raw], Callable[[Raw], object]]] = []

    def input(self, value: Raw, receive: Callable[[Raw], object] = lambda _: None) -> Taped[Raw]:
        """`receive` gets its slope, if anything depends on it."""
        self._steps.append((taped := Taped(self, value), receive))
        return taped

    def rewind(self) -> None:
        """Write the code that takes the slopes of the results back to the inputs."""
        while self._steps:
            taped, receive = self._steps.pop()
            if taped.slope is not None:
                receive(taped.slope)


def _over(top: Raw, bottom: Raw) -> Raw:
    """An infinite slope counts as 0, as in `TorchMaths`."""
    return bottom.choose("==", 0, 0, top / bottom)


def _sign(x: Raw) -> Raw:
    return x.constant(1).copysign(x)


def _plain(operand: Taped[Raw] | float) -> Raw | float:
    return operand.value if isinstance(operand, Taped) else operand


class Taped(Generic[Raw]):
    """A register that remembers how it was made. The compiler drops the values and slopes that nothing uses."""

    def __init__(self, tape: Tape[Raw], value: Raw) -> None:
        self.tape, self.value = tape, value
        self.slope: Raw | None = None

    def add_slope(self, slope: Raw) -> None:
        self.slope = slope if self.slope is None else self.slope + slope

    def _made(self, value: Raw, *operands: tuple[Taped[Raw] | float, Callable[[Raw], Raw]]) -> Taped[Raw]:
        def receive(slope: Raw) -> None:
            for operand, rule in operands:
                if isinstance(operand, Taped):
                    operand.add_slope(rule(slope))

        return self.tape.input(value, receive)

    @property
    def bits(self) -> int:
        return self.value.bits

    def constant(self, number: float) -> Taped[Raw]:
        return Taped(self.tape, self.value.constant(number))

    def __neg__(self) -> Taped[Raw]:
        return self._made(-self.value, (self, lambda g: -g))

    def __add__(self, other: Taped[Raw] | float) -> Taped[Raw]:
        return self._made(self.value + _plain(other), (self, lambda g: g), (other, lambda g: g))

    def __sub__(self, other: Taped[Raw] | float) -> Taped[Raw]:
        return self._made(self.value - _plain(other), (self, lambda g: g), (other, lambda g: -g))

    def __mul__(self, other: Taped[Raw] | float) -> Taped[Raw]:
        x, y = self.value, _plain(other)
        return self._made(x * y, (self, lambda g: g * y), (other, lambda g: g * x))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Taped[Raw] | float) -> Taped[Raw]:
        y = (other if isinstance(other, Taped) else self.constant(other)).value
        ratio = self.value / y
        return self._made(ratio, (self, lambda g: _over(g, y)), (other, lambda g: _over(-g * ratio, y)))

    def choose(
        self, relation: str, bound: Taped[Raw] | float, then: Taped[Raw] | float, otherwise: Taped[Raw]
    ) -> Taped[Raw]:
        def chosen(one: Raw | float, other: Raw) -> Raw:
            return self.value.choose(relation, _plain(bound), one, other)

        rules = (then, lambda g: chosen(g, g.constant(0))), (otherwise, lambda g: chosen(0, g))
        return self._made(chosen(_plain(then), otherwise.value), *rules)

    def maximum(self, other: Taped[Raw] | float) -> Taped[Raw]:
        return self.choose("<", other, other, self)

    def minimum(self, other: Taped[Raw] | float) -> Taped[Raw]:
        return self.choose(">", other, other, self)

    def copysign(self, sign: Taped[Raw]) -> Taped[Raw]:
        x = self.value
        return self._made(x.copysign(sign.value), (self, lambda g: x.choose("<", 0, -g, g) * _sign(sign.value)))

    def abs(self) -> Taped[Raw]:
        return self._made(self.value.abs(), (self, lambda g: g * _sign(self.value)))

    def sqrt(self) -> Taped[Raw]:
        root = self.value.sqrt()
        return self._made(root, (self, lambda g: _over(g * 0.5, root)))

    def exp(self) -> Taped[Raw]:
        power = self.value.exp()
        return self._made(power, (self, lambda g: g * power))

    def expm1(self) -> Taped[Raw]:
        return self._made(self.value.expm1(), (self, lambda g: g * self.value.exp()))

    def arcsin(self) -> Taped[Raw]:
        x = self.value
        return self._made(x.arcsin(), (self, lambda g: _over(g, ((-x + 1) * (x + 1)).sqrt())))


def _fixed(term: Traced[Taped[Raw]]) -> Traced[Taped[Raw]]:
    return term.holding(Taped(term.raw.tape, term.raw.value))


def _sloping_like(term: Traced[Taped[Raw]], tangent: Traced[Taped[Raw]]) -> Traced[Taped[Raw]]:
    return term.holding(term.raw.tape.input(term.raw.value, tangent.at(term.scale).add_slope))


class TapedMaths(TracedMaths[Taped[Raw]]):
    def arc_cosine(
        self, cov: Traced[Taped[Raw]], first: Summary, second: Summary
    ) -> tuple[Traced[Taped[Raw]], Traced[Taped[Raw]]]:
        """The slopes are the exact function's. Those of its polynomials would be longer, and less accurate."""
        value, _ = super().arc_cosine(cov, first, second)
        norms, inverse, stretch = first[0] * second[0], _fixed(first[1] * second[1]), self._stretch
        # In this form, a blank input is orthogonal to all others, which gives it the mean of its slopes.
        u = self._snap(((self.abs(cov) * inverse).at(1 / stretch) - stretch).abs())
        rest = self._rest(cov, u, u.sqrt())
        sine = (u * (u * (-1 / (stretch * math.pi) ** 2) + 2 / stretch / math.pi**2)).sqrt()  # over π
        # At parallel inputs the angle is the tip of a cone. It counts as constant there, for the same reason.
        steepness = Traced(u.choose(">", _TIE * (u.bits == 32), inverse.raw / sine, u.constant(0)), inverse.scale)
        turn = _fixed(steepness / math.pi**2) * (cov - _fixed(cov * inverse) * norms)
        return _sloping_like(value, cov * _fixed(rest) + norms * _fixed(Traced(sine))), _sloping_like(rest, turn)
