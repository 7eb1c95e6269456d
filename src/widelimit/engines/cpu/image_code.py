"""Generated code for the body of a plan: pairs of images in, their Σ and Θ out. Each SIMD lane is one pair.

`fields.py` describes samples and packs.

    run(workspace, samples, pack, lines, targets, rows, count, out, stop)

pairs each of `count` chosen rows of `samples` with the pack. In the role "both" it instead pairs each of `count`
packs with itself, and fills in its fields on the way: the plane d = 0 holds the variances, and it comes first.
Per row or pack, `out` receives three float64 vectors: Σ, Θ, and the least 1 − |cos θ| met at a kink.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, Literal, TypeAlias

from widelimit.core.llvm.vectors import Format, Variable, Vec
from widelimit.core.llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.cpu.fields import FieldLayout, Operation
from widelimit.engines.cpu.functions import VectorMaths, float32_arc_cosine
from widelimit.engines.cpu.planes import LARGEST_UNROLLED_WINDOW, Buffer, Extent, Frame
from widelimit.engines.cpu.stages import Line, Schedule, Stage
from widelimit.networks.maths import Summary
from widelimit.networks.plan import Affine, Average, is_kinked, is_long, walk

# Below this 1 − |cos θ|, float32's rounding error of 3e-7 would cost the NTK's factor more than 1e-5.
SMALLEST_FLOAT32_GAP = 5e-5

LARGEST_FLOAT32_POOL = 9  # a larger window adds so many terms that it sums in float64
UNROLLED_CHANNELS = 8
_ROWS_TOGETHER = 2  # more spills registers under AVX2, and is no faster under AVX-512


Role: TypeAlias = Literal["first", "second", "both"]  # which image of a pair the pack holds

# Σ and Θ, after those of any open skip connections. Θ is None for the NNGP, and 0.0 before the first weights.
_State: TypeAlias = list[Any]
_Source: TypeAlias = Callable[[list[Int]], Callable[[Int], _State]]  # given rows, then a column
_Sink: TypeAlias = Callable[[list[Int]], Callable[[Int, _State], _State]]


@dataclass(frozen=True)
class _Plane:
    stage: int
    rows: Extent
    columns: Extent
    recording: bool


class ImageCode:
    def __init__(self, schedule: Schedule, layout: FieldLayout, form: Format, role: Role, *, tangent: bool) -> None:
        self._schedule, self._layout, self._format, self._role = schedule, layout, form, role
        self._tangent, self._tensors = tangent, 2 if tangent else 1
        self._code = code = Code()
        self.field_scales: dict[int, list[float]] = {}  # by a step's `peak`: what its stored summary is a multiple of
        self._workspace = code.pointer_argument("workspace", "i8")
        samples, pack = code.pointer_argument("samples", form.scalar), code.pointer_argument("pack", form.type)
        self._lines, self._targets, rows = (code.pointer_argument(name, "i32") for name in ("lines", "targets", "rows"))
        count = code.integer_argument("count")
        out, stop = code.pointer_argument("out", form.wide.type), code.pointer_argument("stop", "i8")

        # The workspace holds the bands between stages, and then the plane buffers, as they are asked for.
        self.workspace_bytes = 0
        self._band_formats = [form, *(self._pool_format(stage) for stage in schedule.stages[:-1])]
        sizes = zip(schedule.band_sizes, self._band_formats, strict=True)
        self._bands = [self._reserve(size * self._tensors * band.bytes) for size, band in sizes]
        band_bytes = self.workspace_bytes
        self._buffers: dict[tuple[int, int], int] = {}

        with code.loop(0, count) as turn:
            self._sample = samples + rows.integer(turn) * layout.size
            self._pack = pack + turn * layout.size if role == "both" else pack
            code.clear(self._workspace, band_bytes)
            results = self._pair(stop)
            for at, result in enumerate(results):
                result.store(out, [turn * len(results) + at])
        self.text = code.text(form.bits * form.lanes)

    def _pool_format(self, stage: Stage) -> Format:
        assert isinstance(stage.end, Average)
        area = math.prod(window.size for window in stage.end.windows)
        return self._format if area <= LARGEST_FLOAT32_POOL else self._format.wide

    def _reserve(self, size: int) -> int:
        start = self.workspace_bytes
        self.workspace_bytes += -(-size // 64) * 64
        return start

    def _constant(self, number: float, form: Format) -> Vec:
        return Vec(self._code, form, (form.literal(number),))

    def _pair(self, stop: Pointer) -> list[Vec]:
        code, form, stages = self._code, self._format, self._schedule.stages
        self._totals = [Variable(self._constant(0, form.wide)) for _ in range(2)]
        smallest_gap = Variable(self._constant(1, form))
        watch = self._tangent and form.bits == 32 and any(is_kinked(s) for stage in stages for s in walk(stage.steps))
        self._maths = VectorMaths(float32_arc_cosine(tangent=self._tangent), smallest_gap if watch else None)
        self._pooled: _State = []  # what the last stage that was written added to its bands or to the totals

        with code.loop(self._schedule.bands.start, self._schedule.bands.stop) as band:
            going = code.value(f"icmp eq i8 {code.value(f'load volatile i8, ptr {stop.name}')}, 0")
            if watch:  # once every lane is bound for float64, the rest of the pair would be wasted
                trusted = smallest_gap.get().each(f"fcmp oge {{type}} {{0}}, {form.literal(SMALLEST_FLOAT32_GAP)}")
                bits = code.value(f"bitcast <{form.lanes} x i1> {trusted.registers[0]} to i{form.lanes}")
                going = code.value(f"and i1 {going}, {code.value(f'icmp ne i{form.lanes} {bits}, 0')}")
            with code.when(going):
                rows = self._line(band)
                for number, lines in enumerate(self._schedule.columns):
                    with code.when(code.compare("eq", rows.stage, number)), code.loop(lines.start, lines.stop) as at:
                        self._plane_variants(number, rows, self._line(at))
                if self._schedule.halved:  # the totals are doubled below, but the band d = 0 has no mirror image
                    last = code.compare("eq", rows.stage, len(stages) - 1)
                    with code.when(last), code.when(code.compare("eq", rows.p + rows.q, 0)):
                        for total in self._totals:
                            total.set(total.get() / 2)

        totals = [
            (total.get() * (kind.scale * (1 + self._schedule.halved) if isinstance(kind, Vec) else 0)).at_scale()
            for total, kind in zip(self._totals, self._pooled, strict=True)
        ]
        return [*totals, smallest_gap.get().widened()]

    def _line(self, at: Int) -> Any:
        return Line._make(self._lines.integer(at * len(Line._fields) + field) for field in range(len(Line._fields)))

    def _plane_variants(self, number: int, rows: Any, columns: Any) -> None:
        axes = self._schedule.stages[number].axes
        down, across = [
            Extent(a, a.inputs, line.length, line.p, line.q) for a, line in zip(axes, (rows, columns), strict=True)
        ]
        plane, incoming = _Plane(number, down, across, recording=False), self._pooled
        if self._role != "both":
            self._plane(plane, incoming, rows, columns)
            return
        displacement = rows.p + rows.q + columns.p + columns.q
        for relation in ("eq", "ne"):
            with self._code.when(self._code.compare(relation, displacement, 0)):
                self._plane(replace(plane, recording=relation == "eq"), incoming, rows, columns)

    def _plane(self, plane: _Plane, incoming: _State, rows: Any, columns: Any) -> None:
        """A plane's way through its stage: one sweep from its source, and one more for each convolution."""
        stage = self._schedule.stages[plane.stage]
        sweeps: list[list[Operation]] = [[]]
        for operation in self._layout.operations[plane.stage]:
            if isinstance(operation.step, Affine) and operation.step.windows:
                sweeps.append([])
            sweeps[-1].append(operation)

        state: _State = []
        source = (
            self._pooled_source(plane, incoming, rows.source + columns.source) if plane.stage else self._products(plane)
        )
        lead = self._leading_rows(plane, sweeps)
        for operations in sweeps:
            if state:
                plane, source = self._convolution(plane, operations[0].step, state)
                if lead and operations is sweeps[1]:
                    source = self._with_products_ahead(plane, source, state[0], lead)
            if operations is not sweeps[-1]:
                sink = self._buffer_sink(plane, state, operations)
            else:
                sink = self._pool_sink(plane, rows, columns) if isinstance(stage.end, Average) else self._total_sink
            height = plane.rows.length.at_most(lead) if lead and not state else plane.rows.length
            state = self._sweep(plane, height, source, operations, sink)

        if isinstance(stage.end, Average):
            terms = math.prod(window.size for window in stage.end.windows) ** 2
        else:
            terms = math.prod(axis.outputs for axis in stage.axes) ** (2 if stage.end.all_pairs else 1)
        self._pooled = [replace(kind, scale=kind.scale / terms) if isinstance(kind, Vec) else kind for kind in state]

    def _leading_rows(self, plane: _Plane, sweeps: list[list[Any]]) -> int:
        """If the first convolution can make the pixels' products as it goes, the rows that it needs beforehand.

        On their own the products wait for memory. Inside its sweep, the activation's arithmetic fills that wait.
        """
        if plane.stage or sweeps[0] or len(sweeps) == 1 or self._layout.channels > UNROLLED_CHANNELS:
            return 0
        down, across = sweeps[1][0].step.windows
        zero_padded = down.before and across.outputs == across.inputs and not (down.circular or across.circular)
        return _ROWS_TOGETHER + down.after if zero_padded else 0

    def _with_products_ahead(self, plane: _Plane, source: _Source, products: Buffer, lead: int) -> _Source:
        def start(ys: list[Int]) -> Callable[[Int], _State]:
            # Near the end this makes the last row again. No output has replaced it, since outputs move up.
            ahead = [(y + lead).at_most(plane.rows.length - 1) for y in ys]
            take, make = source(ys), self._products(plane)(ahead)

            def column(x: Int) -> _State:
                state = take(x)
                products.write(ahead, x, make(x)[0])
                return state

            return column

        return start

    def _sweep(self, plane: _Plane, height: Int, source: _Source, operations: list[Operation], sink: _Sink) -> _State:
        """Take every element from the source through the operations to the sink, several rows at a time."""
        code = self._code
        alone = plane.recording or plane.rows.positions == 1 or any(is_long(one.step) for one in operations)
        together = 1 if alone else _ROWS_TOGETHER
        whole = height - height.remainder(together)
        blocks: list[tuple[Index, Index, int]] = [(0, whole, together), (whole, height, 1)]
        for start, stop, count in blocks[: 2 if together > 1 else 1]:
            with code.loop(start, stop, count) as y:
                ys = [y + row for row in range(count)]
                take, give = source(ys), sink(ys)
                with code.loop(0, plane.columns.length) as x:
                    state = take(x)
                    for operation in operations:
                        state = self._apply(plane, operation, state, ys, x)
                    state = give(x, state)
        return state

    def _fields(self, plane: _Plane, offset: Index, count: int, ys: list[Int], x: Int) -> tuple[Vec, Vec]:
        """One of `count` interleaved fields of the two images, at the positions that these elements relate."""
        rows, columns = plane.rows, plane.columns
        first = [(rows.first(y) * columns.positions + columns.first(x)) * count + offset for y in ys]
        second = [(rows.second(y) * columns.positions + columns.second(x)) * count + offset for y in ys]

        def field(role: Role, indices: list[Int]) -> Vec:
            if self._role in (role, "both"):
                return Vec.load(self._pack, self._format, indices)
            return Vec.broadcast(self._sample, self._format, indices)

        return field("first", first), field("second", second)

    def _products(self, plane: _Plane) -> _Source:
        channels = self._layout.channels

        def products(ys: list[Int], x: Int) -> _State:
            def product(channel: Index) -> Vec:
                first, second = self._fields(plane, channel, channels, ys, x)
                return first * second

            if channels <= UNROLLED_CHANNELS:
                total = reduce(add, map(product, range(channels)))
            else:  # in float64, as the rounding errors of many channels would add up
                running = Variable(product(0).widened())
                with self._code.loop(1, channels) as channel:
                    running.set(running.get() + product(channel).widened())
                total = running.get().converted(self._format)
            return [total / channels, 0.0 if self._tangent else None]

        return lambda ys: lambda x: products(ys, x)

    def _pooled_source(self, plane: _Plane, kinds: _State, offset: Int) -> _Source:
        form, row_size = self._band_formats[plane.stage], self._schedule.row_sizes[plane.stage]
        bands = (self._workspace + self._bands[plane.stage]).to(form.type)

        def take(tensor: int, ys: list[Int], x: Int) -> Vec:
            at = [(offset + y * row_size + x) * self._tensors + tensor for y in ys]
            value = Vec.load(bands, form, at).converted(self._format).like(kinds[tensor])
            Vec.join([self._constant(0, form)] * len(ys)).store(bands, at)  # the next band to use this slot adds to it
            return value

        return lambda ys: (
            lambda x: [take(at, ys, x) if isinstance(kind, Vec) else kind for at, kind in enumerate(kinds)]
        )

    def _convolution(self, plane: _Plane, step: Any, state: _State) -> tuple[_Plane, _Source]:
        skips, current = state[:-2], state[-2:]
        buffers = list(dict.fromkeys(value for value in current if isinstance(value, Buffer)))
        for buffer in buffers:
            buffer.pad(step.windows, plane.rows, plane.columns)

        def source(ys: list[Int]) -> Callable[[Int], _State]:
            filters = {buffer: buffer.box_filter(step.windows, plane.rows, plane.columns, ys) for buffer in buffers}

            def column(x: Int) -> _State:
                means = {buffer: means(x) for buffer, means in filters.items()}
                return [*skips, *(means.get(value, value) for value in current)]

            return column

        return replace(
            plane, rows=plane.rows.filtered(step.windows[0]), columns=plane.columns.filtered(step.windows[1])
        ), source

    def _apply(self, plane: _Plane, operation: Operation, state: _State, ys: list[Int], x: Int) -> _State:
        step, (*skips, cov, ntk) = operation.step, state
        if step == "fork":
            return [*state, cov, ntk]
        if step == "join":
            skip_cov, skip_ntk = (value.read(ys, x) if isinstance(value, Buffer) else value for value in skips[-2:])
            return [*skips[:-2], cov + skip_cov, None if ntk is None else ntk + skip_ntk]
        if isinstance(step, Affine):
            return [*skips, *step.apply(cov, ntk)]
        return [*skips, *step.apply(self._maths, cov, ntk, *self._summaries(plane, operation, cov, ys, x))]

    def _summaries(self, plane: _Plane, operation: Any, cov: Vec, ys: list[Int], x: Int) -> tuple[Summary, Summary]:
        # Outside the recording plane only the terms' scales are used, and LLVM drops their instructions.
        var = self._maths.maximum(cov, 0)
        terms = operation.step.summarize(self._maths, var)
        if not plane.recording:
            loaded = [self._fields(plane, operation.fields + at, len(terms), ys, x) for at in range(len(terms))]
            first, second = (
                tuple(pair[side].like(t) for pair, t in zip(loaded, terms, strict=True)) for side in (0, 1)
            )
            return first, second
        self.field_scales[operation.peak] = [term.scale for term in terms]
        for at, term in enumerate(terms):
            term.store(self._pack, [(y * plane.columns.positions + x) * len(terms) + operation.fields + at for y in ys])
        peak = [self._layout.peaks.start + operation.peak]
        self._maths.maximum(var.at_scale(), Vec.load(self._pack, self._format, peak)).store(self._pack, peak)
        return terms, terms

    def _buffer_sink(self, plane: _Plane, before: _State, operations: list[Any]) -> _Sink:
        """Write the values that are in registers over the planes that were filtered, which keeps them in cache."""
        frame = Frame.around(self._schedule.stages[plane.stage])
        # A looped filter reads its columns again, so it cannot write over them.
        in_place = bool(before) and max(w.size for w in operations[0].step.windows) <= LARGEST_UNROLLED_WINDOW
        busy = {value.number for value in before if isinstance(value, Buffer)}
        spent = [
            value for value in dict.fromkeys(before[-2:]) if isinstance(value, Buffer) and value not in before[:-2]
        ]

        def fresh(number: int, value: Vec) -> Buffer:
            if (plane.stage, number) not in self._buffers:
                self._buffers[plane.stage, number] = self._reserve(frame.size * self._format.bytes)
            origin = self._buffers[plane.stage, number] + frame.origin * self._format.bytes
            return Buffer(number, self._workspace, origin, frame.stride, value)

        def keep(ys: list[Int], x: Int, state: _State) -> _State:
            places = itertools.chain(
                (partial(buffer.overwritten, operations[0].step.windows[0]) for buffer in spent if in_place),
                (partial(fresh, number) for number in itertools.count() if number not in busy),
            )
            kept = {value: next(places)(value) for value in dict.fromkeys(state) if isinstance(value, Vec)}
            for value, buffer in kept.items():
                buffer.write(ys, x, value)
            return [kept.get(value, value) for value in state]

        return lambda ys: partial(keep, ys)

    def _total_sink(self, ys: list[Int]) -> Callable[[Int, _State], _State]:
        def accumulate(x: Int, state: _State) -> _State:
            # Sum in float64: the terms are nearly equal, and the solve amplifies their differences.
            for total, value in zip(self._totals, state, strict=True):
                if isinstance(value, Vec):
                    total.set(total.get() + replace(reduce(add, value.split()).widened(), scale=1.0))
            return state

        return accumulate

    def _pool_sink(self, plane: _Plane, rows: Any, columns: Any) -> _Sink:
        end, form = self._schedule.stages[plane.stage].end, self._band_formats[plane.stage + 1]
        assert isinstance(end, Average)
        overlapping = any(window.size > window.stride for window in end.windows)

        def row_start(at: Index) -> Pointer:
            offset = self._targets.integer(rows.targets + at) * self._tensors
            return (self._workspace + self._bands[plane.stage + 1]).to(form.type) + offset

        def accumulate(starts: list[Pointer], at: Index, state: _State) -> _State:
            column = self._targets.integer(columns.targets + at) * self._tensors
            for tensor, value in enumerate(state):
                if isinstance(value, Vec):
                    # Row by row, since two rows may share a target.
                    for start, part in zip(starts, value.converted(form).split(), strict=True):
                        (Vec.load(start, form, [column + tensor]).like(part) + part).store(start, [column + tensor])
            return state

        def to_every_window(ys: list[Int], x: Int, state: _State) -> _State:
            with self._code.loop(0, rows.fan_out) as down:
                starts = [row_start(y * rows.fan_out + down) for y in ys]
                with self._code.loop(0, columns.fan_out) as across:
                    return accumulate(starts, x * columns.fan_out + across, state)

        return lambda ys: partial(to_every_window, ys) if overlapping else partial(accumulate, list(map(row_start, ys)))
