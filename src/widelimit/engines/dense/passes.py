"""The generated code of a run: one pass in float64 over tensors of the shape (sheets, rows, columns).

Each SIMD lane is one entry of a row. The last vectors of a row reach into the next, which is written afterwards. So
every array needs `SLACK` values after its end, and no output may be an input.
"""

import itertools
from typing import TypeAlias

from widelimit._llvm.machine import compiled, host
from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code
from widelimit._util.forking import unforked
from widelimit.engines.arc_cosine import float64_arc_cosine
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.tracing import Traced, with_traced_settings
from widelimit.engines.operations import Operation, applied
from widelimit.networks.maths import Term
from widelimit.networks.plan import Diagonal, Nonlinear, is_long, summary_size

_VECTORS_TOGETHER = 4
SLACK = 8 * _VECTORS_TOGETHER

# For Σ and Θ, after those of any waiting branches: the number of its tensor, or "zero", or None for the NNGP's Θ.
Places: TypeAlias = tuple[int | str | None, ...]


class Pass:
    """`program(first, second, settings, sheets, rows, columns, *inputs, *outputs)`.

    The two samples' fields have the shapes (fields, sheets, rows) and (fields, sheets, columns). In `after`, the
    numbers of the outputs follow those of the inputs.
    """

    def __init__(self, operations: tuple[Operation, ...], before: Places) -> None:
        code, form = Code(), Format(64, host().vector_bits // 64)
        together = range(1 if any(map(is_long, operations)) else _VECTORS_TOGETHER)
        first, second, settings = (code.pointer_argument(name, "double") for name in ("first", "second", "settings"))
        sheets, rows, columns = map(code.integer_argument, ("sheets", "rows", "columns"))
        count = len({place for place in before if isinstance(place, int)})
        inputs = [code.pointer_argument(f"input{at}", "double") for at in range(count)]
        maths = TracedMaths[Vec](float64_arc_cosine())
        fields, numbers = itertools.count(), itertools.count()

        def field() -> tuple[Traced[Vec], Traced[Vec]]:
            line = sheets * next(fields) + sheet
            across = (second + (line * columns + column)).to(form.type)
            return Traced(Vec.broadcast(first, form, [line * rows + row])), Traced(Vec.load(across, form, together))

        def through(operation: Operation, state: list[Term]) -> list[Term]:
            traced = with_traced_settings(operation, lambda _: Vec.broadcast(settings, form, [next(numbers)]))
            terms = [field() for _ in range(summary_size(operation))] if isinstance(operation, Nonlinear) else []
            summaries = tuple(one for one, _ in terms), tuple(other for _, other in terms)
            if not isinstance(operation, Diagonal):
                return applied(maths, traced, state, lambda _: summaries)
            p, q = field()
            same = Traced(q.raw.choose("==", p.raw, 1, p.raw.constant(0)), nonnegative=True)
            return applied(maths, traced, state, lambda _: summaries, same)

        block = len(together) * form.lanes
        with code.loop(0, sheets) as sheet, code.loop(0, rows) as row, code.loop(0, columns, block) as column:
            at = (sheet * rows + row) * columns + column
            tensors = [Traced(Vec.load((one + at).to(form.type), form, together)) for one in inputs]
            state: list[Term] = [tensors[one] if isinstance(one, int) else one and 0.0 for one in before]
            for operation in operations:
                state = through(operation, state)
            # A formula may give a constant, or a value that is the same along the row.
            state = [Traced(Vec.of(code, one, form)) if isinstance(one, int | float) and one else one for one in state]
            tensors = list(dict.fromkeys([*tensors, *(value for value in state if isinstance(value, Traced))]))
            for number, value in enumerate(tensors[count:]):
                output, parts = code.pointer_argument(f"output{number}", "double") + at, value.at().split()
                Vec.join(parts * (len(together) // len(parts))).store(output.to(form.type), together)
        self.after: Places = tuple(
            tensors.index(value) if isinstance(value, Traced) else None if value is None else "zero" for value in state
        )
        self.outputs = len(tensors) - count
        with unforked():  # or each thread would compile its own
            self.program = compiled(code.text(form.bits * form.lanes))
