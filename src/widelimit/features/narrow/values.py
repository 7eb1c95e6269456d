"""One copy's values between two layers, in generated code, and the scratch memory that holds them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Pointer
from widelimit.networks.geometry import Taps

Shape: TypeAlias = tuple[int, int, int]  # channels, height, width
Read: TypeAlias = Callable[[Index, Index, Index], Vec]

_MOST_UNROLLED_TERMS = 8
_SLOT_GAP = 17  # vectors; slots a power of two apart would share their cache lines' places


@dataclass(frozen=True)
class Values:
    """Nothing is computed until they are read, so an activation, a pool and the next padding make one pass."""

    shape: Shape
    read: Read
    slots: frozenset[int] = frozenset()  # those that `read` needs

    def mapped(self, function: Callable[[Vec], Vec]) -> "Values":
        return replace(self, read=lambda c, y, x: function(self.read(c, y, x)))

    def combined(self, other: "Values", function: Callable[[Vec, Vec], Vec]) -> "Values":
        """`other` may have one channel for all."""

        def read(c: Index, y: Index, x: Index) -> Vec:
            return function(self.read(c, y, x), other.read(c if other.shape[0] > 1 else 0, y, x))

        return Values(self.shape, read, self.slots | other.slots)


class Buffer(NamedTuple):
    start: Pointer
    form: Format
    shape: Shape
    slots: frozenset[int]
    finish: Callable[[Vec], Vec] = lambda value: value  # what is written goes through it

    def _place(self, c: Index, y: Index, x: Index) -> Index:
        return (c * self.shape[1] + y) * self.shape[2] + x

    def moved(self, c: Index, y: Index, x: Index) -> "Buffer":
        """With this place as its origin. Constant indices from there cost no instruction."""
        return self._replace(start=self.start + self._place(c, y, x))

    def read(self, c: Index, y: Index, x: Index) -> Vec:
        return Vec.load(self.start, self.form, [self._place(c, y, x)])

    def write(self, value: Vec, c: Index, y: Index, x: Index) -> None:
        self.finish(value).store(self.start, [self._place(c, y, x)])

    def values(self, shape: Shape) -> Values:
        return Values(shape, self.read, self.slots)


class Scratch:
    """Slots of one size. The lowest free one is used again, so that it is still in cache."""

    def __init__(self, code: Code, form: Format) -> None:
        self.code, self.form, self.zero = code, form, Vec.of(code, 0, form)
        self._start, self._stride = code.pointer_argument("scratch", form.type), code.integer_argument("stride")
        self._held: frozenset[int] = frozenset()
        self.slots = self.slot_size = 0  # so far; the size is in vectors

    def buffer(self, shape: Shape, *needed: Values | Buffer) -> Buffer:
        taken = self._held.union(*(one.slots for one in needed))
        slot = min(set(range(len(taken) + 1)) - taken)
        self.slots, self.slot_size = max(self.slots, slot + 1), max(self.slot_size, math.prod(shape) + _SLOT_GAP)
        return Buffer(self._start + self._stride * slot, self.form, shape, frozenset([slot]))

    @contextmanager
    def holding(self, kept: Values | Buffer) -> Iterator[None]:
        before, self._held = self._held, self._held | kept.slots
        yield
        self._held = before

    def over(self, count: int, step: int = 1) -> Iterator[Index]:
        """Like `range`, but the body of the `for` becomes a loop of the generated code."""
        if count <= step:
            yield from range(0, count, step)
            return
        with self.code.loop(0, count, step) as index:
            yield index

    def fill(self, target: Buffer, shape: Shape, read: Read) -> None:
        channels, height, width = shape
        step = math.gcd(width, 4)
        for c in self.over(channels):
            for y in self.over(height):
                for left in self.over(width, step):
                    for x, value in [(left + at, read(c, y, left + at)) for at in range(step)]:
                        target.write(value.converted(self.form), c, y, x)

    def stored(self, values: Values) -> Buffer:
        self.fill(target := self.buffer(values.shape, values), values.shape, values.read)
        return target

    def concatenated(self, first: Values, second: Values) -> Values:
        target = self.buffer(shape := (first.shape[0] + second.shape[0], *first.shape[1:]), first, second)
        self.fill(target, first.shape, first.read)
        self.fill(target.moved(first.shape[0], 0, 0), second.shape, second.read)
        return target.values(shape)

    def resampled(self, values: Values, taps: Taps, axis: int) -> Values:
        """Along axis 1 or 2. Each of its outputs gets code of its own."""
        if taps.is_identity:
            return values

        def along(place: tuple[Index, ...], index: int) -> Any:
            return *place[:axis], index, *place[axis + 1 :]

        def read(terms: list[tuple[int, float]], *place: Index) -> Vec:
            return sum((source.read(*along(place, at)) * weight for at, weight in terms if weight), self.zero)

        source = self.stored(values)
        target = self.buffer(along(values.shape, taps.outputs), source)
        for t, row in enumerate(zip(taps.sources, taps.weights, strict=True)):
            terms = list(zip(*row, strict=True))
            self.fill(target.moved(*along((0, 0, 0), t)), along(values.shape, 1), partial(read, terms))
        return target.values(target.shape)

    def total(self, count: int, term: Callable[[Index], Vec]) -> Vec:
        """In float64 if it is long, since float32 would lose more than all the other steps together."""
        if count <= _MOST_UNROLLED_TERMS:
            return sum(map(term, range(1, count)), term(0))
        total = Variable(Vec.of(self.code, 0, self.form.wide))
        for at in self.over(count):
            total.set(total.get() + term(at).widened())
        return total.get()
