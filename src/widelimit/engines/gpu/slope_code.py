"""The generated kernels of a backward pass. A thread takes one element of one pair through one layer.

Going forward, each layer's input is `kept`, and its output goes `out` to the next one. Going back, its output's slopes
come from the next one, and those of its input take the input's place. The `other` tensor is that of the layer which
ran last, and `ys` and `xs` are its lines. `images` has the start of each pair's fields in `first` and `second`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.stages import Pool
from widelimit.engines.compiled.taping import Tape, Taped, TapedMaths
from widelimit.engines.compiled.tracing import Raw, State, Traced, mapped, registers
from widelimit.engines.gpu.layers import Layer
from widelimit.engines.gpu.source import Source, Value
from widelimit.engines.gpu.tensors import gather_function, gathered_terms, place_function
from widelimit.engines.operations import applied
from widelimit.networks.maths import Summary
from widelimit.networks.plan import Affine, Nonlinear

STRIPES = 1024  # every element adds to a setting's slope, so it has this many sums, and few threads meet at one
PARAMETERS = (
    "first, second, settings, of_first, of_second, of_settings, images, seeds, "
    "first_field, first_setting, rows, columns, taps, ys, xs, other, kept, out"
)


class LayerCode:
    """Its texts are those of the two directions. A tensor holds each pair's values together, register by register."""

    def __init__(self, bits: int, body: Body, layer: Layer, before: "LayerCode | None") -> None:
        self.layer, self._bits, self._body, self._before = layer, bits, body, before
        self.inputs: list[tuple[int, bool]] = []  # which output of the layer before each is, and whether it is gathered
        with self._kernel() as source:
            values: list[Value] = []

            def read(output: int, gathered: bool) -> Value:
                assert before
                self.inputs.append((output, gathered))
                values.append(self._other(before.layer, output, before.outputs, layer.gathers if gathered else None))
                return values[-1]

            self._outgoing: State[Value] = self._through(body.maths(), read, lambda value, _: value)
            self.outputs: int = len(registers(self._outgoing))
            for tensor, stored in (("kept", values), ("out", registers(self._outgoing))):
                for at, value in enumerate(stored):
                    source.line(f"{tensor}[{self._index(at, len(stored))}] = {value.name}")
        self.forward = source.text

    def backward(self, after: "LayerCode | None") -> str:
        with self._kernel() as source:
            tape = Tape[Value]()

            def read(output: int, gathered: bool) -> Taped[Value]:
                place = f"kept[{self._index(self.inputs.index((output, gathered)), len(self.inputs))}]"
                taped = tape.input(source.value(place), lambda slope: source.line(f"{place} = {slope.name}"))
                taped.add_slope(taped.value.constant(0))  # so that it is overwritten even if nothing depends on it
                return taped

            state = self._through(self._body.maths(TapedMaths), read, tape.input)
            if after:
                for at, (output, gathered) in enumerate(after.inputs):
                    slope = self._other(after.layer, at, len(after.inputs), after.layer.returns if gathered else None)
                    registers(state)[output].add_slope(slope)
            else:
                for at, end in enumerate(state):
                    if isinstance(end, Traced):
                        share = end.scale / self._body.planes.stages[-1].terms
                        end.raw.add_slope(source.value(f"real(seeds[pair, {at}] * {share!r})"))
            tape.rewind()
        return source.text

    @contextmanager
    def _kernel(self) -> Iterator[Source]:
        self._source = source = Source(self._bits)
        elements, across = self.layer.elements, self.layer.lines[1]
        threads = f"for index in range(cuda.grid(1), len(images) * {elements}, cuda.gridsize(1))"
        with source.kernel("layer", PARAMETERS), source.block(threads):
            source.line(f"pair, element = index // {elements}, index % {elements}")
            source.line(f"y, x = at(element // {across.size}), at(element % {across.size})")
            source.line("py, qy, px, qx = rows[y, 0], rows[y, 1], columns[x, 0], columns[x, 1]")
            source.line(f"p, q = py * {across.positions} + px, qy * {across.positions} + qx")
            source.line("a, b = images[pair, 0] + first_field, images[pair, 1] + first_field")
            yield source

    def _index(self, register: int, count: int) -> str:
        return f"at((pair * {count} + {register}) * {self.layer.elements} + element)"

    def _other(self, owner: Layer, register: int, count: int, step: Affine | Pool | None) -> Value:
        if not step:  # an open branch passes a convolution, which then keeps the size
            return self._source.value(f"other[{self._index(register, count)}]")
        gather = gather_function(self._source, step, place_function(self._source), owner.lines[1].size, 1)
        start = f"(pair * {count} + {register}) * {owner.elements}"
        return self._source.value(f"{gather}(other, {start}, taps, ys, xs, py, qy, px, qx)")

    def _add(self, array: str, index: str, slope: Value) -> None:
        with self._source.block(f"if len(of_{array}) > 1"):  # one that is not wanted has only its spare element
            self._source.line(f"cuda.atomic.add(of_{array}, {index}, wide({slope.name}))")

    def _through(
        self,
        maths: TracedMaths[Raw],
        read: Callable[[int, bool], Raw],
        enter: Callable[[Value, Callable[[Value], None]], Raw],
    ) -> State[Raw]:
        """`enter` makes a register of a value, given what receives its slope."""
        source, body, (first_field, first_setting) = self._source, self._body, self.layer.offsets

        def field(array: str, index: str) -> Raw:
            return enter(source.value(f"{array}[at({index})]"), partial(self._add, array, index))

        def setting(at: int) -> Raw:
            index = f"(first_setting + {at - first_setting})"
            stripe = f"{index} * {STRIPES} + index % {STRIPES}"
            return enter(source.value(f"settings[at{index}]"), partial(self._add, "settings", stripe))

        def summaries(placed: Placed, _: Nonlinear) -> tuple[Summary, Summary]:
            count, start = len(body.summaries[placed.number]), placed.fields - first_field
            places = (f"* {count} + {start + at}" for at in range(count))
            fields = [(field("first", f"a + p {at}"), field("second", f"b + q {at}")) for at in places]
            return body.summaries_in(placed, fields)

        if self._before and (step := self.layer.gathers):
            incoming = self._before._outgoing
            output, passing = registers(incoming).index, 0 if isinstance(step, Pool) else len(incoming) - 2
            state = mapped(incoming[:passing], lambda value: read(output(value), False))
            state += mapped(incoming[passing:], lambda value: read(output(value), True), 1 / gathered_terms(step))
        else:
            state = body.start(enter(self._products(), self._to_pixels))
        for placed in self.layer.operations:
            same = placed.same(lambda: enter(source.value("cuda.selp(p == q, real(1), real(0))"), lambda _: None))
            state = applied(maths, placed.traced(setting), state, partial(summaries, placed), same)
        return state

    @contextmanager
    def _channels(self) -> Iterator[tuple[Value, Value]]:
        """A loop, with each one's two pixels, which are at i and j."""
        source, channels = self._source, self._body.channels
        with source.block(f"for channel in range({channels})"):
            source.line(f"i, j = a + p * {channels} + channel, b + q * {channels} + channel")
            yield source.value("first[at(i)]"), source.value("second[at(j)]")

    def _products(self) -> Value:
        self._source.line("total = wide(0)")
        with self._channels() as (first, second):
            term = first.choose("==", second, 1, first.constant(0)) if self._body.vocabulary else first * second
            self._source.line(f"total += wide({term.name})")
        return self._source.value("real(total)")

    def _to_pixels(self, slope: Value) -> None:
        if not self._body.vocabulary:
            with self._channels() as (first, second):
                self._add("first", "i", slope * second)
                self._add("second", "j", slope * first)
