"""Generated products of matrices that are too small for BLAS, which would spend its time on packing them."""

from functools import cache

from widelimit._llvm.machine import Program
from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Int
from widelimit.engines.dense.layout import VECTORS_ACROSS, program_of, vector_format

_ROWS_TOGETHER = 6  # their sums and the operands then take 15 registers
_FLOAT32_TERMS = 16  # in one sum. Equal terms all round one way, so a longer one would drift.


def matrix_product(rows: int, bits: int) -> Program:
    """out = a b, as (a, a's step down, a's step across, b, out, rows, terms, columns, row length of b and out)."""
    return _matrix_product(rows % _ROWS_TOGETHER, bits)


@cache
def _matrix_product(rest: int, bits: int) -> Program:
    code, form, across = Code(), vector_format(bits), range(VECTORS_ACROSS)
    a, (down, along) = code.pointer_argument("a", form.scalar), map(code.integer_argument, ("down", "along"))
    b, out = (code.pointer_argument(name, form.scalar) for name in ("b", "out"))
    rows, terms, columns, length = map(code.integer_argument, ("rows", "terms", "columns", "length"))

    def add_terms(top: Int, height: int, column: Int, first: Index, last: Index) -> None:
        starts = [a + (top + line) * down for line in range(height)]
        sums = [Variable(Vec.join([Vec.of(code, 0, form)] * VECTORS_ACROSS)) for _ in starts]
        with code.loop(first, last) as term:
            values = Vec.load((b + (term * length + column)).to(form.type), form, across)
            for total, start in zip(sums, starts, strict=True):
                total.set(total.get() + values * Vec.broadcast(start, form, [term * along]))
        for line, total in enumerate(sums):
            place = (out + ((top + line) * length + column)).to(form.type)
            (total.get() if first == 0 else total.get() + Vec.load(place, form, across)).store(place, across)

    def strip(top: Int, height: int) -> None:
        with code.loop(0, columns, VECTORS_ACROSS * form.lanes) as column:
            add_terms(top, height, column, 0, terms if bits == 64 else terms.at_most(_FLOAT32_TERMS))
            if bits == 32:
                with code.loop(_FLOAT32_TERMS, terms, _FLOAT32_TERMS) as first:
                    add_terms(top, height, column, first, terms.at_most(first + _FLOAT32_TERMS))

    with code.loop(0, rows - rest, _ROWS_TOGETHER) as top:
        strip(top, _ROWS_TOGETHER)
    strip(rows - rest, rest)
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


@cache
def column_sums(bits: int) -> Program:
    """In float64, as (a, out, rows, columns, a's row length)."""
    code, form = Code(), Format(bits, vector_format().lanes)
    a, out = code.pointer_argument("a", form.scalar), code.pointer_argument("out", "double")
    rows, columns, length = map(code.integer_argument, ("rows", "columns", "length"))
    across = range(VECTORS_ACROSS)
    with code.loop(0, columns, VECTORS_ACROSS * form.lanes) as column:
        total = Variable(Vec.join([Vec.of(code, 0, form.wide)] * VECTORS_ACROSS))
        with code.loop(0, rows) as row:
            total.set(total.get() + Vec.load((a + (row * length + column)).to(form.type), form, across).widened())
        total.get().store((out + column).to(form.wide.type), across)
    return program_of(code)
