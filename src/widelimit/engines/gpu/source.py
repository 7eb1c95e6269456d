"""A writer for the Python source that numba-cuda compiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_LARGEST_EXPONENT = 709  # beyond it the simulator raises an error


class Source:
    """A module of kernels. In it, `real` is the working precision, `wide` is float64, and `at` makes an index."""

    def __init__(self, bits: int) -> None:
        self.bits, self._names, self._depth = bits, itertools.count(), 0
        # For float32, fast maths means the hardware's square root and exponential, which are good to 2e-7.
        self._options = f"fastmath={bits == 32}"
        self._lines = self._body = list[str]()
        self._helpers: list[str] = []

    @property
    def text(self) -> str:
        # An unsigned index spares the check for a negative one, so that constant offsets fold into the loads.
        types = f"float{self.bits} as real, float64 as wide, int32, uint32, uint64 as at"
        imports = ["import math", "from math import inf, nan", "from numba import cuda", f"from numpy import {types}"]
        return "\n".join([*imports, *self._helpers, *self._body, ""])

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def name(self, stem: str = "v") -> str:
        return f"{stem}{next(self._names)}"

    def let(self, expression: str) -> str:
        self.line(f"{(name := self.name())} = {expression}")
        return name

    def value(self, expression: str) -> Value:
        return Value(self, self.let(expression))

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def kernel(self, name: str, parameters: str) -> Iterator[None]:
        self.line(f"@cuda.jit(cache=True, {self._options})")
        with self.block(f"def {name}({parameters})"):
            yield

    @contextmanager
    def function(self, stem: str, parameters: Sequence[str]) -> Iterator[str]:
        """A device function, which Numba types once however often it is inlined. Yields its name."""
        outer, name = (self._lines, self._depth), self.name(stem)
        self._lines, self._depth = [f"@cuda.jit(device=True, {self._options})"], 0
        with self.block(f"def {name}({', '.join(parameters)})"):
            yield name
        self._helpers += self._lines
        self._lines, self._depth = outer

    @contextmanager
    def loop(self, head: str) -> Iterator[list[str]]:
        """A block. Yields a list for statements that must run before it, as the block finds out that it needs them."""
        start, before = len(self._lines), list[str]()
        with self.block(head):
            yield before
        self._lines[start:start] = ["    " * self._depth + statement for statement in before]


def constant(number: float) -> str:
    return f"real({float(number)!r})"


@dataclass(frozen=True)
class Value:
    """A variable. Elements beyond a plane's edge are computed and then discarded, so functions take any argument."""

    source: Source
    name: str

    @property
    def bits(self) -> int:
        return self.source.bits

    def into(self, pattern: str, *others: Value | float) -> Value:
        """An expression in which {0} is this value."""
        names = (other.name if isinstance(other, Value) else constant(other) for other in others)
        return self.source.value(pattern.format(self.name, *names))

    def constant(self, number: float) -> Value:
        return self.into("{1}", number)

    def __neg__(self) -> Value:
        return self.into("-{0}")

    def __add__(self, other: Value | float) -> Value:
        return self.into("{0} + {1}", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.into("{0} - {1}", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.into("{0} * {1}", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.into("{0} / {1}", other)

    def choose(self, relation: str, bound: Value | float, then: Value | float, otherwise: Value) -> Value:
        return self.into(f"cuda.selp({{0}} {relation} {{1}}, {{2}}, {{3}})", bound, then, otherwise)

    # In float64 a NaN stays a NaN, so that an overflow cannot pass as a number. float32 gets only safe images.
    def maximum(self, other: Value | float) -> Value:
        return self.into("max({0}, {1})", other) if self.bits == 32 else self.choose("<", other, other, self)

    def minimum(self, other: Value | float) -> Value:
        return self.into("min({0}, {1})", other) if self.bits == 32 else self.choose(">", other, other, self)

    def copysign(self, sign: Value) -> Value:
        return self.into("real(math.copysign({0}, {1}))", sign)

    def abs(self) -> Value:
        return self.into("abs({0})")

    def sqrt(self) -> Value:
        return self.into("real(math.sqrt(abs({0})))")

    def exp(self) -> Value:
        return self.minimum(_LARGEST_EXPONENT).into("real(math.exp({0}))")

    def expm1(self) -> Value:
        return self.minimum(_LARGEST_EXPONENT).into("real(math.expm1({0}))")

    def arcsin(self) -> Value:
        return self.maximum(-1).into("real(math.asin({0}))")


class Variable:
    """A value that is carried round a loop."""

    def __init__(self, initial: Value) -> None:
        self._held = initial.into("{0}")

    def get(self) -> Value:
        return self._held.into("{0}")

    def set(self, value: Value) -> None:
        value.source.line(f"{self._held.name} = {value.name}")
