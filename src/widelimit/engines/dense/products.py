"""Generated products of matrices that are too small for BLAS, which would spend its time on packing them."""

from functools import cache

from widelimit._llvm.machine import Program
from widelimit._llvm.vectors import Variable, Vec
from widelimit._llvm.writer import Code, Int
from widelimit.engines.dense.layout import VECTORS_ACROSS, program_of, vector_format

_ROWS_TOGETHER = 6  # their sums and the operands then take 15 registers


def matrix_product(rows: int) -> Program:
    """out = a b, as (a, a's step down, a's step across, b, out, rows, terms, columns, row length of b and out)."""
    return _matrix_product(rows % _ROWS_TOGETHER)


@cache
def _matrix_product(rest: int) -> Program:
    code, form, across = Code(), vector_format(), range(VECTORS_ACROSS)
    a, (down, along) = code.pointer_argument("a", "double"), map(code.integer_argument, ("down", "along"))
    b, out = (code.pointer_argument(name, "double") for name in ("b", "out"))
    rows, terms, columns, length = map(code.integer_argument, ("rows", "terms", "columns", "length"))

    def strip(top: Int, height: int) -> None:
        starts = [a + (top + line) * down for line in range(height)]
        with code.loop(0, columns, VECTORS_ACROSS * form.lanes) as column:
            sums = [Variable(Vec.join([Vec.of(code, 0, form)] * VECTORS_ACROSS)) for _ in starts]
            with code.loop(0, terms) as term:
                values = Vec.load((b + (term * length + column)).to(form.type), form, across)
                for total, start in zip(sums, starts, strict=True):
                    total.set(total.get() + values * Vec.broadcast(start, form, [term * along]))
            for line, total in enumerate(sums):
                total.get().store((out + ((top + line) * length + column)).to(form.type), across)

    with code.loop(0, rows - rest, _ROWS_TOGETHER) as top:
        strip(top, _ROWS_TOGETHER)
    strip(rows - rest, rest)
    return program_of(code)


@cache
def sparse_product() -> Program:
    """The same where most of a is 0, as (a, its step down, b, out, rows, terms, columns, row length, scratch)."""
    code, form, across = Code(), vector_format(), range(VECTORS_ACROSS)
    a, down = code.pointer_argument("a", "double"), code.integer_argument("down")
    b, out = (code.pointer_argument(name, "double") for name in ("b", "out"))
    rows, terms, columns, length = map(code.integer_argument, ("rows", "terms", "columns", "length"))
    found, count = code.pointer_argument("found", "i64"), code.variable("i64")
    block, bits = VECTORS_ACROSS * form.lanes, a.to("i64")
    with code.loop(0, rows) as row:
        count.write("0")
        with code.loop(0, terms) as term:  # with no branch, which could not be predicted
            found.write(term.name, before := Int(code, count.read()))
            kept = code.value(f"zext i1 {code.compare('ne', Int(code, bits.read(row * down + term)), 0)} to i64")
            count.write((before + Int(code, kept)).name)
        with code.loop(0, columns, block) as column:
            total = Variable(Vec.join([Vec.of(code, 0, form)] * VECTORS_ACROSS))
            with code.loop(0, Int(code, count.read())) as turn:
                term = Int(code, found.read(turn))
                values = Vec.load((b + (term * length + column)).to(form.type), form, across)
                total.set(total.get() + values * Vec.broadcast(a, form, [row * down + term]))
            total.get().store((out + (row * length + column)).to(form.type), across)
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
