"""Generated code for the fields of a pair of images: reading them, recording them, and adding up their slopes."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, Literal, NamedTuple, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Index, Int, Pointer
from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.maths import Kink, TracedMaths
from widelimit.engines.compiled.stages import MOST_FLOAT32_CHANNELS
from widelimit.engines.compiled.taping import Tape, Taped, TapedMaths
from widelimit.engines.compiled.tracing import State
from widelimit.engines.cpu.buffers import Plane
from widelimit.engines.operations import applied
from widelimit.networks.maths import Summary, Term
from widelimit.networks.plan import Nonlinear, is_kinked

Role: TypeAlias = Literal["first", "second", "both"]  # which image of a pair the pack holds
_SIDES: tuple[Role, Role] = "first", "second"


def _places(plane: Plane, offset: Index, count: int, ys: list[Int], x: Int) -> tuple[list[Int], list[Int]]:
    """Of one of `count` interleaved fields in the two images, at the positions that these elements relate."""
    rows, columns = plane.rows, plane.columns
    first = [(rows.first(y) * columns.positions + columns.first(x)) * count + offset for y in ys]
    return first, [(rows.second(y) * columns.positions + columns.second(x)) * count + offset for y in ys]


class Lanes(NamedTuple):
    """Which pairs a vector holds: each of a *pack* of images with each of a few samples. Both are interleaved."""

    format: Format
    role: Role
    abreast: int = 1  # the samples

    @property
    def of_sample(self) -> Format:
        return Format(self.format.bits, self.abreast)

    @property
    def of_pack(self) -> Format:
        return Format(self.format.bits, self.format.lanes // self.abreast)


class Pair:
    _maths: type[TracedMaths[Any]] = TracedMaths

    def __init__(self, body: Body, lanes: Lanes, sample: Pointer, pack: Pointer, settings: Pointer) -> None:
        self._body, self._lanes, self._format, self._role = body, lanes, lanes.format, lanes.role
        self._sample, self._pack, self._settings = sample, pack, settings

    def _loaded(self, side: Role, places: list[Int]) -> Vec:
        every, abreast = range(self._format.lanes), self._lanes.abreast
        if self._role in (side, "both"):
            return Vec.load(self._pack, self._lanes.of_pack, places).picked(lane // abreast for lane in every)
        return Vec.load(self._sample, self._lanes.of_sample, places).picked(lane % abreast for lane in every)

    # The values that formulas see.

    def _field(self, side: Role, places: list[Int]) -> Any:
        return self._loaded(side, places)

    def _setting(self, at: Index) -> Any:
        return Vec.broadcast(self._settings, self._format, [at])

    def _products(self, plane: Plane, ys: list[Int], x: Int) -> Any:
        channels = self._body.channels

        def product(channel: Index) -> Vec:
            first, second = map(self._loaded, _SIDES, _places(plane, channel, channels, ys, x))
            return first.choose("==", second, 1, first.constant(0)) if self._body.vocabulary else first * second

        if channels <= MOST_FLOAT32_CHANNELS:
            return reduce(add, map(product, range(channels)))
        total = Variable(product(0).widened())
        with self._pack.code.loop(1, channels) as channel:
            total.set(total.get() + product(channel).widened())
        return total.get().converted(self._format)

    def _constant(self, value: Vec) -> Any:
        return value

    def _record(self, placed: Placed, var: Term, terms: Summary, places: list[list[Int]]) -> None:
        for term, at in zip(terms, places, strict=True):
            term.raw.store(self._pack, at)
        peak = [self._pack.code.given(self._body.peaks.start + placed.number)]
        var.at().maximum(Vec.load(self._pack, self._format, peak)).store(self._pack, peak)

    def products(self, plane: Plane) -> Callable[[list[Int]], Callable[[Int], State[Any]]]:
        return lambda ys: lambda x: self._body.start(self._products(plane, ys, x))

    def through(
        self, plane: Plane, placed: Placed, state: State[Any], ys: list[Int], x: Int
    ) -> tuple[State[Any], list[Kink[Vec]]]:
        """The state after one operation, and its kink if it has one."""
        maths, given = self._body.maths(self._maths), self._pack.code.given

        def places(count: int) -> list[tuple[list[Int], list[Int]]]:
            return [_places(plane, given(placed.fields) + at, count, ys, x) for at in range(count)]

        def read(_: Nonlinear) -> tuple[Summary, Summary]:
            both = places(len(self._body.summaries[placed.number]))
            return self._body.summaries_in(placed, [tuple(map(self._field, _SIDES, one)) for one in both])

        def record(step: Nonlinear) -> tuple[Summary, Summary]:
            terms = step.summarize(maths, var := maths.maximum(state[-2], 0))  # type: ignore[arg-type]
            self._body.summaries[placed.number] = terms = maths.stretched(terms) if is_kinked(step) else terms
            self._record(placed, var, terms, [first for first, _ in places(len(terms))])
            return terms, terms

        def on_diagonal() -> Any:
            here = self._pack.code.compare("eq", plane.displacement(), 0)
            ones = Vec.join([Vec.of(self._pack.code, 1, self._format)] * len(ys))
            return self._constant(ones.each(f"select i1 {here}, {{type}} {{0}}, {{type}} zeroinitializer"))

        same = placed.same(on_diagonal, itself=self._role == "both")
        operation = placed.traced(lambda at: self._setting(given(at)))
        return applied(maths, operation, state, record if plane.recording else read, same), maths.kinks


class Wanted(NamedTuple):
    """Which slopes the code adds up."""

    sample: bool
    pack: bool
    settings: bool


class SlopePair(Pair):
    """Its values are on a tape, and their slopes are added to arrays that have a whole vector for each field."""

    _maths = TapedMaths

    def __init__(self, pair: Pair, wanted: Wanted, of_sample: Pointer, of_pack: Pointer, of_settings: Pointer) -> None:
        super().__init__(pair._body, pair._lanes, pair._sample, pair._pack, pair._settings)
        self._wanted, self._of_sample, self._of_pack, self._of_settings = wanted, of_sample, of_pack, of_settings
        self._tape = Tape[Vec]()
        self.rewind = self._tape.rewind

    def input(self, value: Vec, store: Callable[[Vec], None]) -> Taped[Vec]:
        """A value whose slope is stored even if it is 0."""
        taped = self._tape.input(value, store)
        taped.add_slope(Vec.join([value.constant(-0.0)] * len(value.registers)))  # the one 0 that costs no addition
        return taped

    def _add(self, side: Role, places: list[Int], slope: Vec) -> None:
        in_pack = self._role in (side, "both")
        if self._wanted.pack if in_pack else self._wanted.sample:
            slopes = self._of_pack if in_pack else self._of_sample
            (Vec.load(slopes, self._format, places) + slope).store(slopes, places)

    def _field(self, side: Role, places: list[Int]) -> Taped[Vec]:
        return self._tape.input(self._loaded(side, places), partial(self._add, side, places))

    def _setting(self, at: Index) -> Taped[Vec]:
        def accumulate(slope: Vec) -> None:
            if self._wanted.settings:  # in float64, since every element adds to it
                total = Vec.load(self._of_settings, self._format.wide, [at]) + reduce(add, slope.split()).widened()
                total.store(self._of_settings, [at])

        return self._tape.input(super()._setting(at), accumulate)

    def _products(self, plane: Plane, ys: list[Int], x: Int) -> Taped[Vec]:
        channels = self._body.channels

        def to_channel(slope: Vec, channel: Index) -> None:
            first, second = _places(plane, channel, channels, ys, x)
            self._add("first", first, slope * self._loaded("second", second))
            self._add("second", second, slope * self._loaded("first", first))

        def to_pixels(slope: Vec) -> None:
            if channels > MOST_FLOAT32_CHANNELS:
                with self._pack.code.loop(0, channels) as at:
                    to_channel(slope, at)
            elif not self._body.vocabulary:
                for channel in range(channels):
                    to_channel(slope, channel)

        return self._tape.input(super()._products(plane, ys, x), to_pixels)

    def _constant(self, value: Vec) -> Taped[Vec]:
        return Taped(self._tape, value)

    def _record(self, placed: Placed, var: Term, terms: Summary, places: list[list[Int]]) -> None:
        for term, at in zip(terms, places, strict=True):
            term.raw.add_slope(Vec.load(self._of_pack, self._format, at))
