"""Generated products of matrices that are too small for BLAS, which would spend its time on packing them."""

from functools import cache

from widelimit._llvm.machine import Program
from widelimit._llvm.vectors import Variable, Vec
from widelimit._llvm.writer import Code
from widelimit.engines.dense.layout import VECTORS_ACROSS, program_of, vector_format

_ROWS_TOGETHER = 6  # their sums and the operands then take 15 registers


@cache
def matrix_product() -> Program:
    """out = a b, as (a, a's step down, a's step across, b, out, rows, terms, columns, row length of b and out)."""
    code, form, across = Code(), vector_format(), range(VECTORS_ACROSS)
    a, (down, along) = code.pointer_argument("a", "double"), map(code.integer_argument, ("down", "along"))
    b, out = (code.pointer_argument(name, "double") for name in ("b", "out"))
    rows, terms, columns, length = map(code.integer_argument, ("rows", "terms", "columns", "length"))
    with code.loop(0, rows, _ROWS_TOGETHER) as top:
        lines = [(top + line).at_most(rows - 1) for line in range(_ROWS_TOGETHER)]  # the last may be made again
        starts = [a + line * down for line in lines]
        with code.loop(0, columns, VECTORS_ACROSS * form.lanes) as column:
            sums = [Variable(Vec.join([Vec.of(code, 0, form)] * VECTORS_ACROSS)) for _ in lines]
            with code.loop(0, terms) as term:
                values = Vec.load((b + (term * length + column)).to(form.type), form, across)
                for total, start in zip(sums, starts, strict=True):
                    total.set(total.get() + values * Vec.broadcast(start, form, [term * along]))
            for total, line in zip(sums, lines, strict=True):
                total.get().store((out + (line * length + column)).to(form.type), across)
    return program_of(code)


@cache
def column_products() -> Program:
    """Each column of a times that of b, as (a, b, out, terms, columns, row length)."""
    code, form = Code(), vector_format()
    a, b, out = (code.pointer_argument(name, "double") for name in ("a", "b", "out"))
    terms, columns, length = map(code.integer_argument, ("terms", "columns", "length"))
    with code.loop(0, columns, form.lanes) as column:
        total = Variable(Vec.of(code, 0, form))
        with code.loop(0, terms) as term:
            left, right = (Vec.load((one + (term * length + column)).to(form.type), form, [0]) for one in (a, b))
            total.set(total.get() + left * right)
        total.get().store((out + column).to(form.type), [0])
    return program_of(code)
