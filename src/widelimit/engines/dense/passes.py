"""The generated code of a run: one pass over a pair's tensors. Each SIMD lane is one entry of a row."""

import itertools
import math
from typing import TypeAlias

from widelimit._llvm.vectors import Vec
from widelimit._llvm.writer import Code, Pointer
from widelimit.engines.arc_cosine import float64_arc_cosine
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.tracing import Traced, with_traced_settings
from widelimit.engines.dense.layout import VECTORS_ACROSS, program_of, vector_format
from widelimit.engines.operations import Operation, applied
from widelimit.networks.maths import Term
from widelimit.networks.plan import Diagonal, Nonlinear, is_kinked, is_long, summary_size

_FEWER_TERMS = {32: 10, 64: 6}  # at a kink, by bits. That leaves errors of 2e-8 and 1e-11.

# For Σ and Θ, after those of any waiting branches: the number of its tensor, a constant as text, or None for no Θ.
Places: TypeAlias = tuple[int | str | None, ...]


class Pass:
    """`program(first, second, settings, *gaps, rows, columns, first's row length, row length, *inputs, *outputs)`.

    Each sample has a row for each field. Unless it is `pooled`, a tensor is one row, which holds the pairs p = q.
    In `after`, the numbers of the outputs follow those of the inputs. In float32, Θ becomes NaN where a kink meets
    less than either sample's gap.
    """

    def __init__(self, operations: tuple[Operation, ...], before: Places, pooled: bool, bits: int) -> None:
        code, form, long = Code(), vector_format(bits), any(map(is_long, operations))
        down, across = 2 if pooled and not long else 1, 1 if long else VECTORS_ACROSS
        names = "first", "second", "settings", "gap1", "gap2"
        first, second, settings, *gaps = (code.pointer_argument(name, form.scalar) for name in names)
        rows, columns, first_length, length = map(code.integer_argument, ("rows", "columns", "left", "length"))
        count = len({place for place in before if isinstance(place, int)})
        inputs = [code.pointer_argument(f"input{at}", form.scalar) for at in range(count)]
        maths = TracedMaths[Vec](float64_arc_cosine(_FEWER_TERMS[bits]))
        fields, numbers = itertools.count(), itertools.count()

        def vectors(starts: list[Pointer]) -> list[Pointer]:
            return [(start + column).to(form.type) + vector for vector in range(across) for start in starts]

        def loaded(starts: list[Pointer]) -> Traced[Vec]:
            return Traced(Vec.join([Vec.load(place, form, [0]) for place in vectors(starts)]))

        def field() -> tuple[Traced[Vec], Traced[Vec]]:
            number = next(fields)
            own, others = first + first_length * number, loaded([second + length * number] * down)
            return Traced(Vec.broadcast(own, form, lines)) if pooled else loaded([own]), others

        def through(operation: Operation, state: list[Term]) -> list[Term]:
            traced = with_traced_settings(operation, lambda _: Vec.broadcast(settings, form, [next(numbers)]))
            terms = [field() for _ in range(summary_size(operation))] if isinstance(operation, Nonlinear) else []
            summaries = tuple(one for one, _ in terms), tuple(other for _, other in terms)
            if not isinstance(operation, Diagonal):
                return applied(maths, traced, state, lambda _: summaries)
            p, q = field()
            same = Traced(q.raw.choose("==", p.raw, 1, p.raw.constant(0)), nonnegative=True)
            return applied(maths, traced, state, lambda _: summaries, same)

        with code.loop(0, rows, down) as top, code.loop(0, columns, across * form.lanes) as column:
            lines = [(top + line).at_most(rows - 1) for line in range(down)]  # the last may be made again
            tensors = [loaded([one + line * length for line in lines]) for one in inputs]
            state: list[Term] = [tensors[one] if isinstance(one, int) else one and float(one) for one in before]
            for operation in operations:
                state = through(operation, state)
                if bits == 32 and is_kinked(operation) and isinstance(ntk := state[-1], Traced):
                    least = Vec.maximum(*(Vec.broadcast(gap, form, [0]) for gap in gaps))
                    state[-1] = ntk.holding(maths.gaps[-1].choose("<", least, math.nan, ntk.raw))
            # A formula may give a constant. Only Θ may stay one, and only if it is 0.
            state = [
                Traced(Vec.of(code, one, form)) if isinstance(one, int | float) and (one or at % 2 == 0) else one
                for at, one in enumerate(state)
            ]
            tensors = list(dict.fromkeys([*tensors, *(value for value in state if isinstance(value, Traced))]))
            for number, value in enumerate(tensors[count:]):
                output = code.pointer_argument(f"output{number}", form.scalar)
                places = vectors([output + line * length for line in lines])
                for place, part in zip(places, itertools.cycle(value.at().split())):
                    part.store(place, [0])
        self.after: Places = tuple(
            tensors.index(value) if isinstance(value, Traced) else None if value is None else "0" for value in state
        )
        self.outputs, self.program = len(tensors) - count, program_of(code)
