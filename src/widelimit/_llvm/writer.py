"""A writer for one LLVM function: integers, pointers, loops and branches.

It writes text, because the text is the key of the compiled-code cache and so is made again in every process.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

ENTRY_POINT = "run"

_NAME = re.compile(r"(?<=%)[a-z]+\d*|^[a-z]+\d+", re.MULTILINE)  # of a value or a label
_DEFINED = re.compile(r"^%?(\w+)(?: =|:)", re.MULTILINE)
_MOST_COPIES = 2  # of a shared block that are compiled in place, where they run fastest


@dataclass(frozen=True)
class Int:
    """A 64-bit integer that is known only at run time."""

    code: Code
    name: str

    def __str__(self) -> str:
        return self.name

    def _with(self, operation: str, other: Index) -> Int:
        return Int(self.code, self.code.value(f"{operation} nsw i64 {self}, {other}"))

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._with("add", other)

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._with("sub", other)

    def __mul__(self, other: Index) -> Int:
        return self if other == 1 else self._with("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def remainder(self, divisor: int) -> Int:
        return Int(self.code, self.code.value(f"urem i64 {self}, {divisor}"))

    def at_most(self, limit: Index) -> Int:
        return Int(self.code, self.code.intrinsic("llvm.smin.i64", "i64", str(self), str(limit)))

    def wrapped(self, length: int) -> Int:
        """This value modulo `length`, given that it is below twice that."""
        inside = self.code.compare("slt", self, length)
        return Int(self.code, self.code.value(f"select i1 {inside}, i64 {self}, i64 {self - length}"))


Index: TypeAlias = Int | int


@dataclass(frozen=True)
class Pointer:
    code: Code
    name: str
    type: str  # of the elements that an index counts

    def __add__(self, index: Index) -> Pointer:
        return self.code.pointer(self.code.value(f"getelementptr {self.type}, ptr {self.name}, i64 {index}"), self.type)

    def to(self, element_type: str) -> Pointer:
        return Pointer(self.code, self.name, element_type)

    def read(self, index: Index = 0) -> str:
        return self.code.value(f"load {self.type}, ptr {(self + index).name}, align 4")

    def write(self, value: str, index: Index = 0) -> None:
        self.code.do(f"store {self.type} {value}, ptr {(self + index).name}, align 4")

    def prefetch(self, index: Index = 0) -> None:
        """Into the second level of the cache. Any address will do."""
        self.code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.do(f"call void @llvm.prefetch.p0(ptr {(self + index).name}, i32 0, i32 2, i32 1)")

    def integer(self, index: Index = 0) -> Int:
        """An element of an int32 table."""
        return Int(self.code, self.code.value(f"sext i32 {self.to('i32').read(index)} to i64"))


class Code:
    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._pointers: set[str] = set()
        self._shared: list[str] = []  # each use of a shared block, as a function's parameters and body
        self._given: dict[int, Int] | None = None

    def pointer(self, name: str, element_type: str) -> Pointer:
        self._pointers.add(name)
        return Pointer(self, name, element_type)

    def pointer_argument(self, name: str, element_type: str) -> Pointer:
        self._arguments.append(f"ptr noalias %{name}")
        return self.pointer(f"%{name}", element_type)

    def integer_argument(self, name: str) -> Int:
        self._arguments.append(f"i64 %{name}")
        return Int(self, f"%{name}")

    def variable(self, value_type: str) -> Pointer:
        """A mutable local. LLVM keeps it in a register."""
        name = f"%local{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {value_type}")
        return self.pointer(name, value_type)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def declare(self, function: str) -> None:
        self._declarations[f"declare {function}"] = None

    def intrinsic(self, name: str, value_type: str, *operands: str) -> str:
        """Call an LLVM intrinsic whose operands and result have one type."""
        self.declare(f"{value_type} @{name}({', '.join([value_type] * len(operands))})")
        return self.value(f"call {value_type} @{name}({', '.join(f'{value_type} {one}' for one in operands)})")

    def compare(self, relation: str, left: Index, right: Index) -> str:
        return self.value(f"icmp {relation} i64 {left}, {right}")

    def clear(self, start: Pointer, size: int) -> None:
        """Write zeros over `size` bytes, a multiple of 64."""
        with self.loop(0, size // 64) as at:
            start.to("<16 x i32>").write("zeroinitializer", at)

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        label, counter = f"loop{next(self._numbers)}", self.variable("i64")
        counter.write(str(start))
        self.do(f"br label %{label}.test\n{label}.test:")
        index = Int(self, counter.read())
        self.do(f"br i1 {self.compare('slt', index, stop)}, label %{label}, label %{label}.end\n{label}:")
        yield index
        counter.write(str(index + step))
        self.do(f"br label %{label}.test\n{label}.end:")

    @contextmanager
    def shared(self) -> Iterator[None]:
        """A block that is compiled once, however often it is written. It may read outer integers and pointers."""
        outer = self._lines, self._variables
        self._lines, self._variables, self._given = [], [], {}
        yield
        body, numbers = "\n".join(self._variables + self._lines), {x.name: n for n, x in self._given.items()}
        (self._lines, self._variables), self._given = outer, None

        # Names that it uses and does not define become its parameters.
        used = dict.fromkeys(_NAME.findall(body))
        defined = set(_DEFINED.findall(body))
        kinds = {name: "ptr noalias" if f"%{name}" in self._pointers else "i64" for name in used if name not in defined}
        function = f"({', '.join(f'{kind} %{name}' for name, kind in kinds.items())}) #0 {{\n{body}"

        # Numbered in the order of their appearance, the names of equal blocks are equal.
        renamed = {name: f"n{at}" for at, name in enumerate(used)}
        self._shared.append(function := _NAME.sub(lambda name: renamed[name[0]], function))
        arguments = (f"{kind} {numbers.get(f'%{name}', f'%{name}')}" for name, kind in kinds.items())
        self.do(f"call void @block{self._shared.index(function)}({', '.join(arguments)})")

    def given(self, number: int) -> Index:
        """A number in which the uses of a shared block differ."""
        if self._given is None:
            return number
        return self._given.setdefault(number, Int(self, f"%given{next(self._numbers)}"))

    def text(self, vector_bits: int) -> str:
        # The code must not call the C library, even for memset. Without the widths, LLVM halves 512-bit vectors.
        widths = f'"min-legal-vector-width"="{vector_bits}" "prefer-vector-width"="{vector_bits}"'
        lines = [*self._declarations, f'attributes #0 = {{ nounwind "no-builtins" {widths} }}']
        for block, uses in Counter(self._shared).items():
            placed = block.replace("#0", "#0 noinline" if uses > _MOST_COPIES else "#0 alwaysinline")
            lines.append(f"define internal void @block{self._shared.index(block)}{placed}\nret void\n}}")
        header = f"define void @{ENTRY_POINT}({', '.join(self._arguments)}) #0 {{"
        return "\n".join([*lines, header, *self._variables, *self._lines, "ret void", "}"])
