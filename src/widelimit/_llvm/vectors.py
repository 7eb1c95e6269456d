"""SIMD values in generated code, with Python's arithmetic operators, so that formulas can be traced."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from widelimit._llvm.writer import Code, Index, Pointer

_LARGEST_SCALE = 2.0**16  # so that registers stay near their true values, well inside float32's range


@dataclass(frozen=True)
class Format:
    """A vector type."""

    bits: int
    lanes: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"float{self.bits}")

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def scalar(self) -> str:
        return "float" if self.bits == 32 else "double"

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.scalar}>"

    @property
    def wide(self) -> Format:
        return Format(64, self.lanes)

    def literal(self, number: float) -> str:
        with np.errstate(over="ignore"):
            return f"splat ({self.scalar} 0x{struct.pack('>d', self.dtype.type(number)).hex()})"


@dataclass(frozen=True, eq=False)
class Vec:
    """`scale` times the contents of some registers.

    Several registers hold independent work: each operation is written for all of them in turn, which hides its
    latency. The scale is a positive number known while tracing, so multiplying by a constant costs nothing.
    """

    code: Code
    format: Format
    registers: tuple[str, ...]
    scale: float = 1.0
    nonnegative: bool = field(default=False, kw_only=True)

    @classmethod
    def of(cls, code: Code, number: float, form: Format) -> Vec:
        return cls(code, form, (form.literal(number),))

    @classmethod
    def load(cls, array: Pointer, form: Format, indices: Iterable[Index]) -> Vec:
        return cls(array.code, form, tuple(array.read(index) for index in indices))

    @classmethod
    def broadcast(cls, array: Pointer, form: Format, indices: Iterable[Index]) -> Vec:
        """Scalars of `array`, each copied to every lane."""
        return (
            cls.load(array, form, indices)
            .each(f"insertelement {{type}} poison, {form.scalar} {{0}}, i32 0")
            .each(f"shufflevector {{type}} {{0}}, {{type}} poison, <{form.lanes} x i32> zeroinitializer")
        )

    def store(self, array: Pointer, indices: Iterable[Index]) -> None:
        """Write the registers. Whoever reads them back restores the scale, with `like`."""
        for register, index in zip(self.registers, indices, strict=True):
            array.write(register, index)

    def like(self, other: Vec) -> Vec:
        return replace(self, scale=other.scale, nonnegative=other.nonnegative)

    def constant(self, number: float) -> Vec:
        return Vec(self.code, self.format, (self.format.literal(number),), nonnegative=number >= 0)

    def split(self) -> list[Vec]:
        return [replace(self, registers=(register,)) for register in self.registers]

    @staticmethod
    def join(parts: Sequence[Vec]) -> Vec:
        return replace(parts[0], registers=tuple(register for part in parts for register in part.registers))

    def _map(self, emit: Callable[..., str], others: Sequence[Vec]) -> Vec:
        operands = [value.registers for value in (self, *others)]
        count = max(map(len, operands))
        rows = zip(*(registers * (count // len(registers)) for registers in operands), strict=True)
        return Vec(self.code, self.format, tuple(emit(*row) for row in rows))

    def each(self, instruction: str, *others: Vec) -> Vec:
        """One instruction on the raw registers, which it names {0}, {1}, ... The result has scale 1."""
        return self._map(lambda *row: self.code.value(instruction.format(*row, type=self.format.type)), others)

    def intrinsic(self, name: str, *others: Vec) -> Vec:
        form = self.format
        return self._map(
            lambda *row: self.code.intrinsic(f"llvm.{name}.v{form.lanes}f{form.bits}", form.type, *row), others
        )

    def converted(self, form: Format) -> Vec:
        if self.format == form:
            return self
        cast = "fpext" if form.bits > self.format.bits else "fptrunc"
        return replace(self.each(f"{cast} {{type}} {{0}} to {form.type}").like(self), format=form)

    def widened(self) -> Vec:
        return self.converted(self.format.wide)

    def at_scale(self, scale: float = 1.0) -> Vec:
        """The same value, with its registers multiplied out to the given scale."""
        same = math.isclose(self.scale, scale, rel_tol=1e-15)
        result = self if same else self._times(self.constant(self.scale / scale))
        return replace(result, scale=scale, nonnegative=self.nonnegative)

    def aligned(self, other: Vec | float) -> Vec:
        return other.at_scale(self.scale) if isinstance(other, Vec) else self.constant(other / self.scale)

    def _times(self, other: Vec) -> Vec:
        return self.each("fmul contract {type} {0}, {1}", other)

    def _scaled(self, scale: float, nonnegative: bool) -> Vec:
        result = replace(self, scale=scale, nonnegative=nonnegative)
        return result if 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE else result.at_scale()

    def __neg__(self) -> Vec:
        return replace(self.each("fneg {type} {0}"), scale=self.scale)

    def __add__(self, other: Vec | float) -> Vec:
        if other == 0:
            return self
        other = self.aligned(other)
        total = self.each("fadd contract {type} {0}, {1}", other)
        return replace(total, scale=self.scale, nonnegative=self.nonnegative and other.nonnegative)

    def __sub__(self, other: Vec | float) -> Vec:
        return self + -other

    def __rsub__(self, other: float) -> Vec:
        return -self.at_scale() + other

    def __mul__(self, other: Vec | float) -> Vec:
        if isinstance(other, Vec):
            return self._times(other)._scaled(self.scale * other.scale, self.nonnegative and other.nonnegative)
        return -self * -other if other < 0 else self._scaled(self.scale * other, self.nonnegative)

    def __truediv__(self, other: Vec | float) -> Vec:
        if isinstance(other, Vec):
            quotient = self.each("fdiv {type} {0}, {1}", other)
            return quotient._scaled(self.scale / other.scale, self.nonnegative and other.nonnegative)
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> Vec:
        return self.constant(1) / self * other

    __radd__ = __add__
    __rmul__ = __mul__

    def choose(self, relation: str, bound: float, then: Vec, otherwise: Vec) -> Vec:
        """Per lane, `then` if this value stands in `relation` ("olt", "ogt") to `bound`, else `otherwise`."""
        mask = self.each(f"fcmp {relation} {{type}} {{0}}, {{1}}", self.aligned(bound))
        return otherwise.where(mask, otherwise.aligned(then))

    def where(self, mask: Vec, then: Vec) -> Vec:
        chosen = self.each(f"select <{self.format.lanes} x i1> {{1}}, {{type}} {{2}}, {{type}} {{0}}", mask, then)
        return replace(chosen, scale=self.scale, nonnegative=self.nonnegative and then.nonnegative)


class Variable:
    """A mutable Vec, for values that are carried round a loop."""

    def __init__(self, initial: Vec) -> None:
        self._kind = initial
        self._slots = [initial.code.variable(initial.format.type) for _ in initial.registers]
        self.set(initial)

    def get(self) -> Vec:
        return replace(self._kind, registers=tuple(slot.read() for slot in self._slots))

    def set(self, value: Vec) -> None:
        for slot, register in zip(self._slots, value.at_scale(self._kind.scale).registers, strict=True):
            slot.write(register)
