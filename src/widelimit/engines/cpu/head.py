"""The fused pass of fully connected layers, on all cores. Each SIMD lane is one entry of a row."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from widelimit._llvm.machine import Program, compiled
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index
from widelimit._util.checks import Array, spans
from widelimit._util.threads import interruptible, run_all, thread_count
from widelimit.engines.accuracy.guard import Watched, nowhere
from widelimit.engines.compiled.head import Head
from widelimit.networks.plan import Step, is_long

_VECTORS_TOGETHER = 4
_ENTRIES_PER_TASK = 1 << 18


class _Pass:
    """A doubtful entry becomes NaN, and so does its row's vector in `marks`."""

    variable = Variable

    def __init__(self, head: Head, form: Format, watched: Watched) -> None:
        self._code = code = Code()
        self._format, self._together = form, range(1 if any(map(is_long, head.nonlinear)) else _VECTORS_TOGETHER)
        covs, ntks, self._first, self._second, marks, self._settings = (
            code.pointer_argument(name, "double") for name in ("cov", "ntk", "first", "second", "marks", "settings")
        )
        start, stop, end, stride, self._n1, self._n2, self._turns = map(
            code.integer_argument, ("start", "stop", "end", "stride", "n1", "n2", "turns")
        )
        self._script, self._turn = code.pointer_argument("script", "i32"), list[Index]([0, 0, 0])
        block = len(self._together) * form.lanes
        with code.loop(start, stop) as self._row, code.loop(0, end, block) as self._column:
            entries, carried = ((array + (self._row * stride + self._column)).to(form.type) for array in (covs, ntks))
            ntk = Vec.load(carried, form, self._together) if head.carries_ntk else None
            result, self.script = head.traced(self, Vec.load(entries, form, self._together), ntk, watched)
            result.store(entries, self._together)
            mark = marks.to(form.type) + (self._row - start)
            sum(result.split(), Vec.load(mark, form, [0])).store(mark, [0])
        self.text = code.text(form.bits * form.lanes)

    @contextmanager
    def turns(self) -> Iterator[None]:
        with self._code.loop(0, self._turns) as turn:
            outside, self._turn = self._turn, [self._script.integer(3 * turn + at) for at in range(3)]
            yield
        self._turn = outside

    def case(self, number: int) -> AbstractContextManager[None]:
        return self._code.when(self._code.compare("eq", self._turn[0], number))

    def field(self, at: int) -> tuple[Vec, Vec]:
        form, field = self._format, self._turn[1] + at
        first = Vec.broadcast(self._first, form, [self._n1 * field + self._row])
        return first, Vec.load((self._second + (self._n2 * field + self._column)).to(form.type), form, self._together)

    def setting(self, at: int) -> Vec:
        return Vec.broadcast(self._settings, self._format, [self._turn[2] + at])


class CpuHead(Head):
    def __init__(
        self, steps: tuple[Step, ...], vector_bits: int, *, tangent: bool, carries_ntk: bool, scale: float
    ) -> None:
        super().__init__(steps, tangent=tangent, carries_ntk=carries_ntk, scale=scale)
        self._format = Format(64, vector_bits // 64)
        self._programs: dict[Watched, tuple[Program, Array]] = {}

    def apply(
        self, first: Array, second: Array, cov: Array, ntk: Array, wanted: Array, watched: Watched = nowhere
    ) -> Array | None:
        if watched not in self._programs:
            code = _Pass(self, self._format, watched)
            self._programs[watched] = interruptible(partial(compiled, code.text)), code.script
        (program, script), (height, width), lanes = self._programs[watched], cov.shape, self._format.lanes
        block, doubtful, found = _VECTORS_TOGETHER * lanes, np.zeros(cov.shape, bool), list[bool]()
        whole, sizes = width - width % block, (first.shape[1], second.shape[1], len(script), script)

        def note(part: tuple[slice, slice]) -> None:
            if (lost := np.isnan(cov[part]) & wanted[part]).any():
                doubtful[part] = lost
                found.append(True)

        def work(rows: slice) -> None:
            if len(used := np.flatnonzero(wanted[rows, :whole].any(axis=0))):
                marks, end, stride = np.zeros((rows.stop - rows.start, lanes)), int(used[-1]) + 1, cov.strides[0] // 8
                program(cov, ntk, first, second, marks, self.settings, rows.start, rows.stop, end, stride, *sizes)
                if np.isnan(marks).any():
                    note((rows, slice(end)))

        if whole < width:  # the ragged last columns go through a padded copy
            rest, marks = np.zeros((2, height, block)), np.zeros((height, lanes))
            rest[:, :, : width - whole] = cov[:, whole:], ntk[:, whole:]
            program(*rest, first, second[:, whole:], marks, self.settings, 0, height, width - whole, block, *sizes)
            cov[:, whole:] = rest[0, :, : width - whole]
            note(np.s_[:, whole:])
        if whole:
            run_all(work, spans(height, max(1, _ENTRIES_PER_TASK // whole)), threads=thread_count())
        return doubtful if found else None
