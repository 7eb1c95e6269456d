"""The inner products of two blocks of rows, a part at a time.

BLAS would take all cores for the whole tile, which then leaves the cache, and its idle threads would spin beside the
fused pass. Here the thread that runs the pass over a part makes that part first.
"""

import math
from functools import cache, partial

from widelimit._llvm.machine import Program, aligned_zeros, compiled
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code
from widelimit._util.checks import Array
from widelimit._util.threads import interruptible

ROWS_PER_PART = 384  # they share the cost of each panel
_ROWS_TOGETHER = 6
_VECTORS_ACROSS = {4: 2, 8: 4}  # by lanes, so that the sums fill three quarters of the registers
_TERMS_TOGETHER = 256  # as in BLAS, so the sums round no worse
_MOST_TERMS = 4096  # beyond it a part's rows leave the cache, and the pass is a small share of the work
_FEWEST_ROWS, _FEWEST_ENTRIES = 128, 1 << 18


def beats_blas(x1: Array, x2: Array, form: Format) -> bool:
    """Where vectors are narrow, BLAS may have a matrix unit."""
    large = min(len(x1), len(x2)) >= _FEWEST_ROWS and len(x1) * len(x2) >= _FEWEST_ENTRIES
    return large and form.lanes in _VECTORS_ACROSS and x1.shape[1] <= _MOST_TERMS


class Products:
    """x1 @ x2.T, of contiguous float64 rows."""

    def __init__(self, x1: Array, x2: Array, form: Format) -> None:
        self._x1, self._x2, self._program, self.terms = x1, x2, _program(form), x1.shape[1]
        together = math.ceil(self.terms / math.ceil(self.terms / _TERMS_TOGETHER))
        self._panel_shape = together, _VECTORS_ACROSS[form.lanes] * form.lanes

    def fill(self, out: Array, top: int, left: int) -> None:
        """The part that starts at this row and column. It is whole panels wide, and so may reach beyond x2."""
        x1, x2, panel = self._x1[top:], self._x2[left:], aligned_zeros(self._panel_shape, out.dtype)
        self._program(x1, x2, panel, out, *out.shape, len(x2), self.terms, len(panel), out.strides[0] // 8)


@cache
def _program(form: Format) -> Program:
    """Some terms of a few samples of x2 are copied side by side, as a *panel*, which all the rows then meet."""
    code, across = Code(), range(_VECTORS_ACROSS[form.lanes])
    x1, x2, panel, out = (code.pointer_argument(name, "double") for name in ("x1", "x2", "panel", "out"))
    rows, columns, samples, terms, together, stride = map(
        code.integer_argument, ("rows", "columns", "samples", "terms", "together", "stride")
    )
    panel = panel.to(form.type)
    with code.loop(0, columns, len(across) * form.lanes) as column, code.loop(0, terms, together) as first:
        count = together.at_most(terms - first)
        with code.loop(0, len(across)) as vector:
            chosen = [(column + vector * form.lanes + lane).at_most(samples - 1) for lane in range(form.lanes)]
            starts = [x2 + (sample * terms + first) for sample in chosen]
            with code.loop(0, count) as term:
                Vec.gather(starts, form, term).store(panel, [term * len(across) + vector])

        with code.loop(0, rows, _ROWS_TOGETHER) as top:
            # The last row stands in for those beyond it, so all places are read before any is written.
            lines = [(top + line).at_most(rows - 1) for line in range(_ROWS_TOGETHER)]
            starts = [x1 + (line * terms + first) for line in lines]
            places = [(out + (line * stride + column)).to(form.type) for line in lines]
            for place in places:
                for at in range(len(across) + 1):  # NumPy's arrays do not start on a cache line
                    (place + at).prefetch()
            sums = [Variable(Vec.join([Vec.of(code, 0, form)] * len(across))) for _ in lines]
            with code.loop(0, count) as term:
                values = Vec.load(panel + term * len(across), form, across)
                for total, start in zip(sums, starts, strict=True):
                    total.set(total.get() + values * Vec.broadcast(start, form, [term]))
            with code.when(code.compare("sgt", first, 0)):
                for total, place in zip(sums, places, strict=True):
                    total.set(total.get() + Vec.load(place, form, across))
            for total, place in zip(sums, places, strict=True):
                total.get().store(place, across)
    return interruptible(partial(compiled, code.text(form.bits * form.lanes)))
