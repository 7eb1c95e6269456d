"""Generated code for one displacement plane: its buffers, its padding and the box filter of a convolution."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Index, Int, Pointer
from widelimit.engines.compiled.stages import Axis, Stage
from widelimit.engines.compiled.tracing import State
from widelimit.networks.plan import Window, Windows

_LARGEST_UNROLLED_WINDOW = 24

Source: TypeAlias = Callable[[list[Int]], Callable[[Int], State[Vec]]]  # given rows, then a column
Sink: TypeAlias = Callable[[list[Int]], Callable[[Int, State[Vec]], State[Vec]]]


@dataclass(frozen=True)
class Extent:
    """One axis of the plane being computed. Element t relates position p + t to position q + t."""

    axis: Axis
    positions: int  # in the image, at this point of the stage
    length: Int
    p: Int
    q: Int
    cut: tuple[Index, Index] = 0, 0  # 1 at an end beyond which the line goes on
    spoiled: tuple[int, int] = 0, 0  # the elements at such an end that convolutions have lacked taps for

    @property
    def start(self) -> Index:
        return self._lost(0)

    @property
    def stop(self) -> Int:
        return self.length - self._lost(1)

    def _lost(self, end: int) -> Index:
        return 0 if self.cut[end] == 0 else self.cut[end] * self.length.code.given(self.spoiled[end])

    def first(self, t: Int) -> Int:
        return self.p + t

    def second(self, t: Index) -> Int:
        return (self.q + t).wrapped(self.positions) if self.axis.cyclic else self.q + t

    @property
    def uncut(self) -> "Extent":
        return replace(self, cut=(0, 0))

    def filtered(self, window: Window) -> "Extent":
        length = self.length - (window.inputs - window.outputs)
        spoiled = self.spoiled[0] + window.before, self.spoiled[1] + window.after
        return replace(self, positions=window.outputs, length=length, spoiled=spoiled)

    def padded(self, window: Window, t: Index, offset: Index, value: Vec) -> Vec:
        """A filter tap, or 0 where it lies outside the second image. Only a cyclic line has such taps inside it."""
        if not self.axis.cyclic or window.circular or offset == window.before:
            return value
        inside = value.code.compare("ult", self.second(t) + (offset - window.before), self.positions)
        return value.each(f"select i1 {inside}, {{type}} {{0}}, {{type}} zeroinitializer")


@dataclass(frozen=True)
class Plane:
    stage: int
    rows: Extent
    columns: Extent
    recording: bool

    def filtered(self, windows: Windows) -> "Plane":
        return replace(self, rows=self.rows.filtered(windows[0]), columns=self.columns.filtered(windows[1]))

    def displacement(self) -> Int:
        """It is 0 only in the plane d = 0."""
        return (self.rows.q - self.rows.p) * (1 << 32) + self.columns.q - self.columns.p


@dataclass
class Workspace:
    """One thread's memory, which is laid out as the code is written."""

    start: Pointer
    bytes: int = 0

    def reserve(self, size: int) -> int:
        offset = self.bytes
        self.bytes += -(-size // 64) * 64
        return offset


class Frame(NamedTuple):
    """The layout of a stage's plane buffers: the largest plane, inside its padding."""

    origin: int
    stride: int
    size: int

    @classmethod
    def around(cls, stage: Stage, filters: list[Windows]) -> "Frame":
        top = sum(down.before for down, _ in filters)  # each convolution in place moves the plane up
        left = max((across.before for _, across in filters), default=0)
        bottom, right = (max((windows[at].after for windows in filters), default=0) for at in (0, 1))
        stride = left + stage.axes[1].inputs + right
        return cls(top * stride + left, stride, (top + stage.axes[0].inputs + bottom) * stride)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A plane in memory."""

    number: int
    workspace: Pointer
    origin: int  # in bytes
    stride: int
    format: Format

    def read(self, rows: Iterable[Index], column: Index) -> Vec:
        return Vec.load(self._start(), self.format, self._at(rows, column))

    def write(self, rows: Iterable[Index], column: Index, value: Vec) -> None:
        value.store(self._start(), self._at(rows, column))

    def overwritten(self, down: Window) -> "Buffer":
        """Where a convolution of this plane can write without a second buffer: over each window's top row."""
        return replace(self, origin=self.origin - down.before * self.stride * self.format.bytes)

    def _start(self) -> Pointer:
        return (self.workspace + self.workspace.code.given(self.origin)).to(self.format.type)

    def _at(self, rows: Iterable[Index], column: Index) -> list[Index]:
        return [row * self.stride + column for row in rows]

    def pad(self, windows: Windows, rows: Extent, columns: Extent) -> None:
        """Fill the border that a convolution reads, with zeros or the opposite edge."""
        code, zero = self.workspace.code, Vec.of(self.workspace.code, 0, self.format)
        down, across = windows

        # Nothing but wrapping ever overwrites the zeros on the left.
        left = -across.before if columns.axis.cyclic else 0
        for start, stop in ((left, 0), (columns.length, columns.length + across.after)):
            with code.loop(start, stop) as x, code.loop(0, rows.length) as y:
                self.write([y], x, self.read([y], _wrapped(x, across)) if across.circular else zero)
        for start, stop in ((-down.before, 0), (rows.length, rows.length + down.after)):
            with code.loop(start, stop) as y, code.loop(-across.before, columns.length + across.after) as x:
                self.write([y], x, self.read([_wrapped(y, down)], x) if down.circular else zero)

    def box_filter(self, windows: Windows, rows: Extent, columns: Extent, ys: list[Int]) -> Callable[[Int], Vec]:
        """Start consecutive rows. The result gives their window sums, and must be called for each x in turn."""
        down, across = windows
        if is_looped(windows):
            return partial(self._looped_sums, windows, rows, columns, ys)

        def column_sums(x: Index) -> Vec:
            cells = self.read([ys[0] + (row - down.before) for row in range(len(ys) + down.size - 1)], x).split()
            taps = [[rows.padded(down, y, o, cells[at + o]) for o in range(down.size)] for at, y in enumerate(ys)]
            # Odd rows add downward and even rows upward, so that LLVM finds the sum that two neighbours share.
            return Vec.join([reduce(add, row[:: 1 if at % 2 else -1]) for at, row in enumerate(taps)])

        # The sums so far of the next size − 1 windows. Each new column completes the first and joins the others.
        last, start = across.size - 1, columns.filtered(across).start
        leading = [column_sums(start + (offset - across.before)) for offset in range(last)]
        unfinished = [
            Variable(reduce(add, (columns.padded(across, x, o, leading[x + o]) for o in reversed(range(last - x)))))
            for x in range(last)
        ]

        def window_sums(x: Int) -> Vec:
            column = column_sums(x + (last - across.before))
            sums = [columns.padded(across, x + ahead, last - ahead, column) for ahead in range(across.size)]
            sums[:last] = [variable.get() + tap for variable, tap in zip(unfinished, sums, strict=False)]
            for variable, value in zip(unfinished, sums[1:], strict=True):
                variable.set(value)
            return sums[0]

        return window_sums

    def _looped_sums(self, windows: Windows, rows: Extent, columns: Extent, ys: list[Int], x: Int) -> Vec:
        """Each window on its own, in float64: so many terms would swell the code and the rounding error."""
        code, (down, across) = self.workspace.code, windows
        total = Variable(Vec.join([Vec.of(code, 0, self.format.wide)] * len(ys)))
        with code.loop(0, down.span, down.dilation) as dy, code.loop(0, across.span, across.dilation) as dx:
            cells = self.read([y + dy - down.before for y in ys], x + dx - across.before).split()
            taps = Vec.join([rows.padded(down, y, dy, cell) for y, cell in zip(ys, cells, strict=True)])
            total.set(total.get() + columns.padded(across, x, dx, taps).widened())
        return total.get().converted(self.format)


def is_looped(windows: Windows) -> bool:
    """Such a filter reads its columns again, so it cannot write over them."""
    return any(window.size > _LARGEST_UNROLLED_WINDOW or window.dilation > 1 for window in windows)


def _wrapped(t: Int, window: Window) -> Int:
    return (t + window.before * window.inputs).remainder(window.inputs)
