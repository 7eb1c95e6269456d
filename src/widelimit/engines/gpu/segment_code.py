"""The generated kernel of one segment.

`first` and `second` hold the images' fields, interleaved by PACK images, and `pairs` the start of each pair's two in
them. A warp is one task for LANES pairs, and tensors interleave those pairs. `ends` receives each pair's Σ and Θ, and
its least gap at a kink. Offsets count from the segment's first, so repeated layers share a kernel.
"""

import math
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.maths import TracedMaths
from widelimit.engines.compiled.stages import MOST_FLOAT32_CHANNELS, Pool, area
from widelimit.engines.compiled.tracing import State, Traced, mapped, registers
from widelimit.engines.gpu.segments import Segment, Size, outputs
from widelimit.engines.gpu.source import Source, Value
from widelimit.engines.gpu.tensors import gather_function, gathered_terms, place_function, pooled
from widelimit.engines.operations import applied, floats_of
from widelimit.networks.geometry import Window
from widelimit.networks.maths import Term
from widelimit.networks.plan import Affine, Average, Collapse, Nonlinear, Windows

LANES, PACK = 32, 8
LARGEST_INDEX = (1 << 31) - 1  # in a tensor
PARAMETERS = (
    "first, second, settings, pairs, count, first_field, first_setting, tasks, rows_in, columns_in, tensor_in, "
    "rows_out, columns_out, tensor_out, taps, ends"
)

Row: TypeAlias = dict[int, State[Value]]  # by column, counted from the strip's first


def _names(values: list[Value]) -> list[str]:
    return [value.name for value in values]


class _Level(NamedTuple):
    """The planes between two convolutions, in one turn of the loop over rows."""

    size: Size
    columns: range
    row: str
    inside: str  # a bit for each of the columns that lies in the plane

    def holds(self, column: int) -> str:
        return f"({self.inside} & {1 << (column - self.columns.start)}) != 0"


class SegmentCode:
    def __init__(self, bits: int, body: Body, segment: Segment, incoming: State[Value], strip: int) -> None:
        """`incoming` is the last segment's `outgoing`: what its tensor holds. It is empty for the first."""
        self._source = source = Source(bits)
        self._body, self._segment, self._incoming, self._strip = body, segment, incoming, strip
        self._place = place_function(source)
        (height, _), line = segment.last_size, source.line
        threads = f"(count + {LANES - 1}) // {LANES} * len(tasks) * {LANES}"
        with (
            source.kernel("segment", PARAMETERS),
            source.block(f"for index in range(cuda.grid(1), {threads}, cuda.gridsize(1))"),
        ):
            line(f"lane, task, group = index % {LANES}, index // {LANES} % len(tasks), index // {LANES} // len(tasks)")
            line(f"pair = group * {LANES} + lane")
            with source.block("if pair < count"):
                line(f"a, b = pairs[pair, 0] + first_field * {PACK}, pairs[pair, 1] + first_field * {PACK}")
                line("dy, dx, x = tasks[task, 0], tasks[task, 1], tasks[task, 2]")
                line("top, gap, total0, total1 = max(0, -dy), real(1), wide(0), wide(0)")
                with source.loop(f"for y in range(top, {height + segment.lag} - max(0, dy))") as self._before:
                    self.outgoing = self._one_row()
                self._finish()
        self.text = source.text

    def _once(self, expression: str) -> str:
        """A variable that is set before the loop over rows."""
        self._before.append(f"{(name := self._source.name())} = {expression}")
        return name

    def _one_row(self) -> State[Value]:
        segment, across = self._segment, [windows[1] for windows in self._segment.convolutions]
        columns = range(-sum(w.before for w in across), self._strip + sum(w.size - 1 - w.before for w in across))
        level = self._level(segment.size, columns, "y")
        row = self._read(level) if self._incoming else self._products(level)
        for number, placed in enumerate(segment.operations):
            if placed.windows and not (number == 0 and isinstance(segment.gathers, Affine)):
                level, row = self._convolve(level, row, placed.windows)
            row = self._through(level, row, placed)
        return self._add_up(level, row, segment.end) if isinstance(segment.end, Collapse) else self._write(level, row)

    def _level(self, size: Size, columns: range, row: str) -> _Level:
        edges = "max(0, -dx)", f"{size[1]} - max(0, dx)"
        low, high = (f"(1 << min(max({edge} - x - {columns.start}, 0), {len(columns)}))" for edge in edges)
        bits, rows = self._once(f"int32({high} - {low})"), self._once(f"uint32({size[0]} - abs(dy))")
        inside = self._source.let(f"cuda.selp(uint32(({row} - top) & 0xFFFFFFFF) < {rows}, {bits}, int32(0))")
        return _Level(size, columns, row, inside)

    def _field_starts(self, level: _Level, offset: int, count: int) -> tuple[str, str]:
        """Where both images keep the strip's first column. Beyond the plane, this is a neighbour or the margin."""
        let, width = self._source.let, level.size[1]
        first = self._once(f"a + ({offset} + x * {count}) * {PACK}")
        second = self._once(f"b + ({offset} + (dy * {width} + dx + x) * {count}) * {PACK}")
        row = let(f"{level.row} * {width * count * PACK}")
        return let(f"{first} + {row}"), let(f"{second} + {row}")

    def _products(self, level: _Level) -> Row:
        source, channels = self._source, self._body.channels
        with source.function("product", ["first", "second", "a", "b"]) as product:
            term = "first[at(a + {0})] * second[at(b + {0})]".format
            if self._body.vocabulary:
                term = "cuda.selp(first[at(a + {0})] == second[at(b + {0})], real(1), real(0))".format
            if channels <= MOST_FLOAT32_CHANNELS:
                source.line(f"return {' + '.join(term(channel * PACK) for channel in range(channels))}")
            else:  # in float64, as the rounding errors of many channels would add up
                source.line("total = wide(0)")
                with source.block(f"for channel in range(0, {channels * PACK}, {PACK})"):
                    source.line(f"total += wide({term('channel')})")
                source.line("return real(total)")
        a, b = self._field_starts(level, 0, channels)
        calls = {
            at: f"{product}(first, second, {a} + {at * channels * PACK}, {b} + {at * channels * PACK})"
            for at in level.columns
        }
        return {at: self._body.start(source.value(call)) for at, call in calls.items()}

    def _through(self, level: _Level, row: Row, placed: Placed) -> Row:
        source, body = self._source, self._body
        maths: TracedMaths[Value] = body.maths()
        field, setting = self._segment.offsets
        places = range(placed.settings, placed.settings + len(floats_of(placed.operation)))
        settings = {at: Value(source, self._once(f"settings[first_setting + {at - setting}]")) for at in places}
        operation, fields = placed.traced(settings.__getitem__), list[tuple[Value, Value]]()
        same = placed.same(lambda: Value(source, self._once("cuda.selp(abs(dy) + abs(dx) == 0, real(1), real(0))")))

        def apply(state: State[Value]) -> State[Value]:
            return applied(maths, operation, state, lambda _: body.summaries_in(placed, fields), same)

        if not isinstance(operation, Nonlinear):
            return {at: apply(state) for at, state in row.items()}

        # One function for all columns, or Numba would take minutes.
        count, shared = len(body.summaries[placed.number]), ["first", "second", *_names(list(settings.values()))]
        with source.function("step", [*shared, "a", "b", *_names(registers(row[0][-2:]))]) as function:
            for offset in range(0, count * PACK, PACK):
                fields.append((source.value(f"first[at(a + {offset})]"), source.value(f"second[at(b + {offset})]")))
            after, gaps = apply(row[0][-2:]), maths.gaps * body.watches_gaps(source.bits)
            results = registers(after) + gaps
            source.line(f"return {', '.join(_names(results))},")
        starts = self._field_starts(level, placed.fields - field, count)

        def call(at: int, state: State[Value]) -> State[Value]:
            shifted = (f"{start} + {at * count * PACK}" for start in starts)
            values = source.let(f"{function}({', '.join([*shared, *shifted, *_names(registers(state[-2:]))])})")
            for gap in gaps:
                source.line(f"gap = min(gap, cuda.selp({level.holds(at)}, {values}[{results.index(gap)}], real(1)))")
            return state[:-2] + mapped(after, lambda result: source.value(f"{values}[{results.index(result)}]"))

        return {at: call(at, state) for at, state in row.items()}

    def _convolve(self, level: _Level, row: Row, windows: Windows) -> tuple[_Level, Row]:
        """The box filter. Its result is some rows behind its input, and skip connections wait with it."""
        source, (down, across) = self._source, windows
        lag = down.size - 1 - down.before
        columns = range(level.columns.start + across.before, level.columns.stop - (across.size - 1 - across.before))
        padded = {at: self._zero_outside(level, at, state[-2:]) for at, state in row.items()}

        def delayed(value: Value, turns: int, summing: bool) -> Value:
            """The value of so many turns ago, or the sum from then until now."""
            kept = [self._once("real(0)") for _ in range(turns)]
            results = [f"{name} + {value.name}" if summing else name for name in kept]
            result = source.value([*results, value.name][0])
            for name, following in zip(kept, [*results[1:], value.name], strict=False):
                source.line(f"{name} = {following}")
            return result

        def filtered(at: int) -> State[Value]:
            taps = zip(*(registers(padded[at + offset - across.before]) for offset in range(across.size)), strict=True)
            sums = {value: reduce(add, terms) for value, terms in zip(registers(padded[at]), taps, strict=True)}
            means = mapped(padded[at], lambda value: delayed(sums[value], down.size - 1, True), 1 / area(windows))
            return mapped(row[at][:-2], lambda value: delayed(value, lag, False)) + means

        result = {at: filtered(at) for at in columns}
        return self._level(outputs(windows), columns, source.let(f"{level.row} - {lag}")), result

    def _zero_outside(self, level: _Level, column: int, state: State[Value]) -> State[Value]:
        inside = self._source.let(level.holds(column))
        return mapped(state, lambda value: value.into(f"cuda.selp({inside}, {{0}}, real(0))"))

    def _read(self, level: _Level) -> Row:
        source, (rows, columns), stored = self._source, self._segment.reads, registers(self._incoming)
        stride = len(stored) * LANES
        start = self._once(f"group * {rows.size * columns.size * stride} + lane")
        step, row = self._segment.gathers, {at: list[Term]() for at in level.columns}
        kept = len(self._incoming) if not step else 0 if isinstance(step, Pool) else len(self._incoming) - 2

        def called(call: str, state: State[Value], factor: float = 1.0) -> State[Value]:
            return mapped(state, lambda value: source.value(call.format(stored.index(value) * LANES)), factor)

        if kept:
            with source.function("load", ["tensor", "index", "inside"]) as load:
                source.line("return tensor[at(index)] if inside else real(0)")
            across = self._once(f"columns_in[dx + {columns.positions - 1}] + x")
            down = self._once(f"rows_in[dy + {rows.positions - 1}]")
            here = source.let(f"{start} + (({down} + y) * {columns.size} + {across}) * {stride}")
            for at, state in row.items():
                call = f"{load}(tensor_in, {here} + {at * stride} + {{}}, {level.holds(at)})"
                state += called(call, self._incoming[:kept])
        if step:
            function = gather_function(source, step, self._place, columns.size, stride)
            gather = f"{function}(tensor_in, {start} + {{}}, taps, rows_in, columns_in"
            terms = gathered_terms(step)
            for at, state in row.items():
                state += called(f"{gather}, y, y + dy, x + {at}, x + {at} + dx)", self._incoming[kept:], 1 / terms)
        return row

    def _write(self, level: _Level, row: Row) -> State[Value]:
        """Into the next segment's tensor: added to a pool's sums, or stored."""
        source, (rows, columns), end = self._source, self._segment.writes, self._segment.end
        pool = end.windows if isinstance(end, Average) else None
        down, across = pool or [Window(1, 1, 0, 1, 1)] * 2
        stride = len(registers(row[0])) * LANES
        with source.function("put", ["tensor", "index", "value", "inside"]) as put, source.block("if inside"):
            # An atomic checks even an unsigned index for being negative, unless the compiler can see that it is not.
            source.line(
                f"cuda.atomic.add(tensor, index & {LARGEST_INDEX}, value)" if pool else "tensor[at(index)] = value"
            )
        start = self._once(f"group * {rows.size * columns.size * stride} + lane")
        positions = pooled(down, level.row, f"({level.row} + dy)")
        target = source.let(f"{self._place}(rows_out, {rows.positions}, {positions})")
        here = source.let(f"{start} + {target} * {columns.size * stride}")
        with source.block(f"if {target} >= 0"):
            for at, state in row.items():
                positions = pooled(across, f"(x + {at})", f"(x + {at} + dx)")
                column = self._once(f"int32(max({self._place}(columns_out, {columns.positions}, {positions}), -1))")
                for k, name in enumerate(_names(registers(state))):
                    source.line(f"{put}(tensor_out, {here} + {column} * {stride} + {k * LANES}, {name}, {column} >= 0)")
        return [replace(v, scale=v.scale / area((down, across)) ** 2) if isinstance(v, Traced) else v for v in row[0]]

    def _add_up(self, level: _Level, row: Row, end: Collapse) -> State[Value]:
        inside = [self._zero_outside(level, at, state) for at, state in row.items()]
        terms = math.prod(level.size) ** (1 + end.all_pairs)
        for k, values in enumerate(zip(*inside, strict=True)):
            if isinstance(total := values[0] and reduce(add, values), Traced):
                # In float64 from here on: the terms are nearly equal, and the solve amplifies their differences.
                self._source.line(f"total{k} += wide({total.raw.name}) * {total.scale / terms!r}")
        return []

    def _finish(self) -> None:
        for k in range((1 + self._body.tangent) * isinstance(self._segment.end, Collapse)):
            self._source.line(f"cuda.atomic.add(ends, (pair, {k}), total{k})")
        if self._body.watches_gaps(self._source.bits):
            self._source.line("cuda.atomic.min(ends, (pair, 2), wide(gap))")
