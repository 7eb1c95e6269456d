"""The fused pass of fully connected layers, on all cores. Each SIMD lane is one entry of a row."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from widelimit._llvm.machine import Program, compiled
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index
from widelimit._util.checks import Array, spans
from widelimit._util.threads import interruptible, run_brief
from widelimit.engines.accuracy.guard import Watched, nowhere
from widelimit.engines.compiled.head import Head
from widelimit.engines.cpu.products import ROWS_PER_PART, Products, beats_blas
from widelimit.networks.plan import Step, is_long

_VECTORS_TOGETHER = 4
_TERMS_PER_TASK = 1 << 27  # of inner products: a few milliseconds
_TERMS_PER_ENTRY = 512  # the pass counts as so many


class _Pass:
    """A doubtful entry becomes NaN, and so does its row's vector in `marks`."""

    variable = Variable

    def __init__(self, head: Head, form: Format, watched: Watched) -> None:
        self._code = code = Code()
        self._format, self._together = form, range(1 if any(map(is_long, head.nonlinear)) else _VECTORS_TOGETHER)
        covs, ntks, self._first, self._second, marks, self._settings = (
            code.pointer_argument(name, "double") for name in ("cov", "ntk", "first", "second", "marks", "settings")
        )
        rows, columns, stride, self._n1, self._n2, self._turns = map(
            code.integer_argument, ("rows", "columns", "stride", "n1", "n2", "turns")
        )
        self._script, self._turn = code.pointer_argument("script", "i32"), list[Index]([0, 0, 0])
        block = len(self._together) * form.lanes
        with code.loop(0, rows) as self._row, code.loop(0, columns, block) as self._column:
            entries, carried = ((array + (self._row * stride + self._column)).to(form.type) for array in (covs, ntks))
            ntk = Vec.load(carried, form, self._together) if head.carries_ntk else None
            result, self.script = head.traced(self, Vec.load(entries, form, self._together), ntk, watched)
            result.store(entries, self._together)
            mark = marks.to(form.type) + self._row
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
        self._block = _VECTORS_TOGETHER * self._format.lanes
        self._programs: dict[Watched, tuple[Program, Array]] = {}

    def apply(
        self, first: Array, second: Array, cov: Array, ntk: Array, wanted: Array, watched: Watched = nowhere
    ) -> Array | None:
        return self._run(first, second, cov, ntk, wanted, watched, None)

    def apply_to_products(
        self, x1: Array, x2: Array, first: Array, second: Array, out: Array, wanted: Array, watched: Watched
    ) -> Array | None:
        if beats_blas(x1, x2, self._format):
            return self._run(first, second, out, out, wanted, watched, Products(x1, x2, self._format))
        return self.apply(first, second, np.matmul(x1, x2.T, out=out), out, wanted, watched)

    def _run(
        self,
        first: Array,
        second: Array,
        cov: Array,
        ntk: Array,
        wanted: Array,
        watched: Watched,
        products: Products | None,
    ) -> Array | None:
        if watched not in self._programs:
            code = _Pass(self, self._format, watched)
            self._programs[watched] = interruptible(partial(compiled, code.text)), code.script
        (program, script), block = self._programs[watched], self._block
        doubtful, found = np.zeros(cov.shape, bool), list[bool]()
        sizes = first.shape[1], second.shape[1], len(script), script

        def through(top: int, left: int, covs: Array, ntks: Array) -> bool:
            """Whether any entry is doubtful."""
            if products:
                products.fill(covs, top, left)
            fields, marks = (first[:, top:], second[:, left:]), np.zeros((len(covs), self._format.lanes))
            program(covs, ntks, *fields, marks, self.settings, *covs.shape, covs.strides[0] // 8, *sizes)
            return not np.isfinite(marks).all()

        def work(part: tuple[slice, slice]) -> None:
            if not len(used := np.flatnonzero(wanted[part].any(axis=0))):
                return
            top, left, end = part[0].start, part[1].start, int(used[-1]) // block * block + block
            covs, ntks = cov[part][:, :end], ntk[part][:, :end]
            whole = covs.shape[1] // block * block
            marked = whole > 0 and through(top, left, covs[:, :whole], ntks[:, :whole])
            if ragged := covs.shape[1] - whole:  # the last columns go through a padded copy
                rest = np.zeros((2, len(covs), block))
                rest[:, :, :ragged] = covs[:, whole:], ntks[:, whole:]
                marked |= through(top, left + whole, *rest)
                covs[:, whole:] = rest[0, :, :ragged]
            if marked and (lost := wanted[part] & ~np.isfinite(cov[part])).any():
                doubtful[part] = lost
                found.append(True)

        run_brief(work, self._parts(len(cov), cov.shape[1], products.terms if products else 0))
        return doubtful if found else None

    def _parts(self, height: int, width: int, terms: int) -> Iterator[tuple[slice, slice]]:
        """Downwards first: threads then share their columns' samples, and do not wait for the same new pages."""
        entries = _TERMS_PER_TASK // (terms + _TERMS_PER_ENTRY)
        across = entries // min(height, ROWS_PER_PART) // self._block * self._block
        down = max(ROWS_PER_PART, entries // min(across, width))
        return ((rows, columns) for columns in spans(width, across) for rows in spans(height, down))
