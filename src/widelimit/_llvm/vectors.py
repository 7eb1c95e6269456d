"""SIMD values in generated code, with Python's arithmetic operators."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from widelimit._llvm.polynomials import ARCSIN_SERIES, ARTANH_SERIES, EXPM1_SERIES, horner, shortened
from widelimit._llvm.writer import Code, Index, Pointer

_RELATIONS = {"<": "olt", ">": "ogt", "==": "oeq"}
_LN2_HEAD = 0.693359375  # few bits, so that its multiples are exact
_LN2_REST = -2.1219444005469058e-4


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
    """Several registers hold independent work. Each operation is written for all in turn, which hides its latency."""

    code: Code
    format: Format
    registers: tuple[str, ...]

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

    @classmethod
    def gather(cls, arrays: Sequence[Pointer], form: Format, index: Index) -> Vec:
        """A scalar of each array, in its own lane."""
        code, register = arrays[0].code, "poison"
        for lane, array in enumerate(arrays):
            register = code.value(
                f"insertelement {form.type} {register}, {form.scalar} {array.read(index)}, i32 {lane}"
            )
        return cls(code, form, (register,))

    def store(self, array: Pointer, indices: Iterable[Index]) -> None:
        for register, index in zip(self.registers, indices, strict=True):
            array.write(register, index)

    @property
    def bits(self) -> int:
        return self.format.bits

    def constant(self, number: float) -> Vec:
        return Vec.of(self.code, number, self.format)

    def split(self) -> list[Vec]:
        return [replace(self, registers=(register,)) for register in self.registers]

    @staticmethod
    def join(parts: Sequence[Vec]) -> Vec:
        return replace(parts[0], registers=tuple(register for part in parts for register in part.registers))

    def _map(self, emit: Callable[..., str], others: Sequence[Vec | float]) -> Vec:
        operands = [(one if isinstance(one, Vec) else self.constant(one)).registers for one in (self, *others)]
        count = max(map(len, operands))
        rows = zip(*(registers * (count // len(registers)) for registers in operands), strict=True)
        return Vec(self.code, self.format, tuple(emit(*row) for row in rows))

    def each(self, instruction: str, *others: Vec | float) -> Vec:
        """One instruction on the registers, which it names {0}, {1}, ..."""
        return self._map(lambda *row: self.code.value(instruction.format(*row, type=self.format.type)), others)

    def intrinsic(self, name: str, *others: Vec) -> Vec:
        form = self.format
        return self._map(
            lambda *row: self.code.intrinsic(f"llvm.{name}.v{form.lanes}f{form.bits}", form.type, *row), others
        )

    def picked(self, lanes: Iterable[int]) -> Vec:
        """A vector of these lanes, in this order."""
        mask = [f"i32 {lane}" for lane in lanes]
        shuffled = self.each(f"shufflevector {{type}} {{0}}, {{type}} poison, <{len(mask)} x i32> <{', '.join(mask)}>")
        return replace(shuffled, format=Format(self.bits, len(mask)))

    def folded(self, lanes: int) -> Vec:
        """The sum of its consecutive parts of so many lanes."""
        if (half := self.format.lanes // 2) < lanes:
            return self
        return (self.picked(range(half)) + self.picked(range(half, 2 * half))).folded(lanes)

    def converted(self, form: Format) -> Vec:
        if self.format == form:
            return self
        cast = "fpext" if form.bits > self.format.bits else "fptrunc"
        return replace(self.each(f"{cast} {{type}} {{0}} to {form.type}"), format=form)

    def widened(self) -> Vec:
        return self.converted(self.format.wide)

    def __neg__(self) -> Vec:
        return self.each("fneg {type} {0}")

    def __add__(self, other: Vec | float) -> Vec:
        return self.each("fadd contract {type} {0}, {1}", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self.each("fsub contract {type} {0}, {1}", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self.each("fmul contract {type} {0}, {1}", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Vec | float) -> Vec:
        return self.each("fdiv {type} {0}, {1}", other)

    def __rsub__(self, other: float) -> Vec:
        return self.constant(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.constant(other) / self

    def __pow__(self, exponent: int) -> Vec:
        return self if exponent == 1 else self * self ** (exponent - 1)

    def where(self, mask: Vec, then: Vec | float) -> Vec:
        return self.each(f"select <{self.format.lanes} x i1> {{1}}, {{type}} {{2}}, {{type}} {{0}}", mask, then)

    def choose(self, relation: str, bound: Vec | float, then: Vec | float, otherwise: Vec) -> Vec:
        """Per lane, `then` if this value stands in `relation` to `bound`."""
        return otherwise.where(self.each(f"fcmp {_RELATIONS[relation]} {{type}} {{0}}, {{1}}", bound), then)

    # A NaN in this value stays a NaN, so that an overflow cannot pass as a number.
    def maximum(self, other: Vec | float) -> Vec:
        return self.choose("<", other, other, self)

    def minimum(self, other: Vec | float) -> Vec:
        return self.choose(">", other, other, self)

    def abs(self) -> Vec:
        return self.intrinsic("fabs")

    def sqrt(self) -> Vec:
        return self.intrinsic("sqrt")

    def rough_reciprocal(self) -> Vec:
        """Of a positive float32, at most an eighth too large. Negating the bits negates the exponent."""
        integers = f"<{self.format.lanes} x i32>"
        return (
            self.each(f"bitcast {{type}} {{0}} to {integers}")
            .each(f"sub {integers} splat (i32 {254 << 23}), {{0}}")
            .each(f"bitcast {integers} {{0}} to {{type}}")
        )

    def copysign(self, sign: Vec) -> Vec:
        return self.intrinsic("copysign", sign)

    def exp(self) -> Vec:
        power, rest = self._exp_parts()
        return power * rest + power

    def expm1(self) -> Vec:
        power, rest = self._exp_parts()
        return power * rest + (power - 1)

    def _exp_parts(self) -> tuple[Vec, Vec]:
        """2ⁿ and expm1(r), where x = n ln 2 + r."""
        info, integers = np.finfo(self.format.dtype), f"<{self.format.lanes} x i{self.bits}>"
        bias = info.maxexp - 1
        # At these ends the bits of 2ⁿ are those of 0 and of infinity.
        x = self.maximum(-bias * math.log(2)).minimum((bias + 1) * math.log(2))
        rounder = 1.5 * 2**info.nmant + bias  # adding it leaves n + bias in the lowest bits
        rounded = x * (1 / math.log(2)) + rounder
        n = rounded - rounder
        r = x - n * _LN2_HEAD - n * _LN2_REST
        power = (
            rounded.each(f"bitcast {{type}} {{0}} to {integers}")
            .each(f"shl {integers} {{0}}, splat (i{self.bits} {info.nmant})")
            .each(f"bitcast {integers} {{0}} to {{type}}")
        )
        return power, r * horner(r, shortened(EXPM1_SERIES, -0.35, 0.35, 5 if self.bits == 32 else 11))

    def log(self, plus: float = 0) -> Vec:
        """Of the float64 x + `plus` = 2ⁿ m, as n ln 2 + 2 artanh((m − 1) / (m + 1)). The sum is never rounded."""
        integers, total = f"<{self.format.lanes} x i64>", self + plus
        bits = (total * math.sqrt(2)).each(f"bitcast {{type}} {{0}} to {integers}")
        bits = bits.each(f"and {integers} {{0}}, splat (i64 {0x7FF << 52})")
        power = bits.each(f"bitcast {integers} {{0}} to {{type}}")
        n = bits.each(f"lshr {integers} {{0}}, splat (i64 52)").each(f"sitofp {integers} {{0}} to {{type}}") - 1023
        ratio = (self + (plus - power)) / (total + power)
        result = n * math.log(2) + 2 * ratio * horner(ratio * ratio, shortened(ARTANH_SERIES, 0, 0.03, 7))
        return total.choose(">", 0, result, total.choose("==", 0, -math.inf, self.constant(math.nan)))

    def arcsin(self) -> Vec:
        """Of a value in [0, 1]. Beyond 1/2, arcsin x = π/2 − 2 arcsin √((1 − x) / 2)."""
        folded = self * -0.5 + 0.5
        square = self.choose(">", 0.5, folded, self * self)
        series = horner(square, shortened(ARCSIN_SERIES, 0, 0.25, 5 if self.bits == 32 else 12))
        return self.choose(">", 0.5, folded.sqrt() * series * -2 + math.pi / 2, self * series)


class Variable:
    """A mutable Vec, for values that are carried round a loop."""

    def __init__(self, initial: Vec) -> None:
        self._kind = initial
        self._slots = [initial.code.variable(initial.format.type) for _ in initial.registers]
        self.set(initial)

    def get(self) -> Vec:
        return replace(self._kind, registers=tuple(slot.read() for slot in self._slots))

    def set(self, value: Vec) -> None:
        for slot, register in zip(self._slots, itertools.cycle(value.registers)):
            slot.write(register)
