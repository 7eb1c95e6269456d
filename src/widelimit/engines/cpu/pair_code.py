"""Generated code that reads the fields of a pair of images, and records those of an image paired with itself."""

from functools import reduce
from operator import add
from typing import Literal, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Index, Int, Pointer
from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.maths import Kink, TracedMaths
from widelimit.engines.compiled.stages import MOST_FLOAT32_CHANNELS
from widelimit.engines.compiled.tracing import State
from widelimit.engines.cpu.buffers import Plane, Source
from widelimit.engines.operations import applied
from widelimit.networks.maths import Summary, Term
from widelimit.networks.plan import Nonlinear, is_kinked

Role: TypeAlias = Literal["first", "second", "both"]  # which image of a pair the pack holds


class Pair:
    """A *pack* interleaves the fields of one sample per lane."""

    def __init__(self, body: Body, form: Format, role: Role, sample: Pointer, pack: Pointer, settings: Pointer) -> None:
        self._body, self._format, self._role = body, form, role
        self._sample, self._pack, self._settings = sample, pack, settings

    def _fields(self, plane: Plane, offset: Index, count: int, ys: list[Int], x: Int) -> tuple[Vec, Vec]:
        """One of `count` interleaved fields of the two images, at the positions that these elements relate."""
        rows, columns = plane.rows, plane.columns
        first = [(rows.first(y) * columns.positions + columns.first(x)) * count + offset for y in ys]
        second = [(rows.second(y) * columns.positions + columns.second(x)) * count + offset for y in ys]

        def field(role: Role, indices: list[Int]) -> Vec:
            if self._role in (role, "both"):
                return Vec.load(self._pack, self._format, indices)
            return Vec.broadcast(self._sample, self._format, indices)

        return field("first", first), field("second", second)

    def products(self, plane: Plane) -> Source:
        channels = self._body.channels

        def products(ys: list[Int], x: Int) -> State[Vec]:
            def product(channel: Index) -> Vec:
                first, second = self._fields(plane, channel, channels, ys, x)
                return first.choose("==", second, 1, first.constant(0)) if self._body.vocabulary else first * second

            if channels <= MOST_FLOAT32_CHANNELS:
                return self._body.start(reduce(add, map(product, range(channels))))
            total = Variable(product(0).widened())
            with self._pack.code.loop(1, channels) as channel:
                total.set(total.get() + product(channel).widened())
            return self._body.start(total.get().converted(self._format))

        return lambda ys: lambda x: products(ys, x)

    def through(
        self, plane: Plane, placed: Placed, state: State[Vec], ys: list[Int], x: Int
    ) -> tuple[State[Vec], list[Kink[Vec]]]:
        """The state after one operation, and its kink if it has one."""
        maths: TracedMaths[Vec] = self._body.maths()
        given = self._pack.code.given

        def read(_: Nonlinear) -> tuple[Summary, Summary]:
            count = len(self._body.summaries[placed.number])
            fields = [self._fields(plane, given(placed.fields) + at, count, ys, x) for at in range(count)]
            return self._body.summaries_in(placed, fields)

        def record(step: Nonlinear) -> tuple[Summary, Summary]:
            cov: Term = state[-2]
            var, peak = maths.maximum(cov, 0), [given(self._body.peaks.start + placed.number)]
            terms = step.summarize(maths, var)
            self._body.summaries[placed.number] = terms = maths.stretched(terms) if is_kinked(step) else terms
            places = (plane.rows.first(y) * plane.columns.positions + plane.columns.first(x) for y in ys)
            starts = [place * len(terms) + given(placed.fields) for place in places]
            for at, term in enumerate(terms):
                term.raw.store(self._pack, [start + at for start in starts])
            var.at().maximum(Vec.load(self._pack, self._format, peak)).store(self._pack, peak)
            return terms, terms

        def on_diagonal() -> Vec:
            here = self._pack.code.compare("eq", plane.displacement(), 0)
            ones = Vec.join([Vec.of(self._pack.code, 1, self._format)] * len(ys))
            return ones.each(f"select i1 {here}, {{type}} {{0}}, {{type}} zeroinitializer")

        same = placed.same(on_diagonal, itself=self._role == "both")
        operation = placed.traced(lambda at: Vec.broadcast(self._settings, self._format, [given(at)]))
        return applied(maths, operation, state, record if plane.recording else read, same), maths.kinks
