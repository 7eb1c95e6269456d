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
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.cpu.bands import Bands
from widelimit.engines.cpu.fields import FieldLayout, Operation
from widelimit.engines.cpu.functions import VectorMaths, float32_arc_cosine
from widelimit.engines.cpu.pair_code import UNROLLED_CHANNELS, Pair, Role
from widelimit.engines.cpu.planes import (
    LARGEST_UNROLLED_WINDOW,
    Buffer,
    Extent,
    Frame,
    Plane,
    Sink,
    Source,
    State,
    Workspace,
)
from widelimit.engines.cpu.stages import Line, Schedule
from widelimit.networks.plan import Affine, Average, is_kinked, is_long, walk

# Below this 1 − |cos θ|, float32's rounding error of 3e-7 would cost the NTK's factor more than 1e-5.
SMALLEST_FLOAT32_GAP = 5e-5

_ROWS_TOGETHER = 2  # more spills registers under AVX2, and is no faster under AVX-512


class ImageCode:
    def __init__(self, schedule: Schedule, layout: FieldLayout, form: Format, role: Role, *, tangent: bool) -> None:
        self._schedule, self._layout, self._format, self._role = schedule, layout, form, role
        self._tangent = tangent
        self._code = code = Code()
        self._workspace = Workspace(code.pointer_argument("workspace", "i8"))
        samples, pack = code.pointer_argument("samples", form.scalar), code.pointer_argument("pack", form.type)
        self._lines, targets, rows = (code.pointer_argument(name, "i32") for name in ("lines", "targets", "rows"))
        count = code.integer_argument("count")
        out, stop = code.pointer_argument("out", form.wide.type), code.pointer_argument("stop", "i8")

        # The workspace holds the bands between stages, and then the plane buffers, as they are asked for.
        self._bands = Bands(code, schedule, form, self._workspace, targets, 2 if tangent else 1)
        band_bytes = self._workspace.bytes
        self._buffers: dict[tuple[int, int], int] = {}

        with code.loop(0, count) as turn:
            sample = samples + rows.integer(turn) * layout.size
            self._pair = Pair(code, layout, form, role, sample, pack + turn * layout.size if role == "both" else pack)
            code.clear(self._workspace.start, band_bytes)
            results = self._results(stop)
            for at, result in enumerate(results):
                result.store(out, [turn * len(results) + at])
        self.text = code.text(form.bits * form.lanes)
        self.workspace_bytes, self.field_scales = self._workspace.bytes, self._pair.field_scales

    def _results(self, stop: Pointer) -> list[Vec]:
        code, form, stages = self._code, self._format, self._schedule.stages
        self._totals = [Variable(Vec.of(code, 0, form.wide)) for _ in range(2)]
        smallest_gap = Variable(Vec.of(code, 1, form))
        watch = self._tangent and form.bits == 32 and any(is_kinked(s) for stage in stages for s in walk(stage.steps))
        self._maths = VectorMaths(float32_arc_cosine(tangent=self._tangent), smallest_gap if watch else None)
        self._pooled: State = []  # what the last stage that was written added to its bands or to the totals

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
        plane, incoming = Plane(number, down, across, recording=False), self._pooled
        if self._role != "both":
            self._plane(plane, incoming, rows, columns)
            return
        displacement = rows.p + rows.q + columns.p + columns.q
        for relation in ("eq", "ne"):
            with self._code.when(self._code.compare(relation, displacement, 0)):
                self._plane(replace(plane, recording=relation == "eq"), incoming, rows, columns)

    def _plane(self, plane: Plane, incoming: State, rows: Any, columns: Any) -> None:
        """A plane's way through its stage: one sweep from its source, and one more for each convolution."""
        stage = self._schedule.stages[plane.stage]
        sweeps: list[list[Operation]] = [[]]
        for operation in self._layout.operations[plane.stage]:
            if isinstance(operation.step, Affine) and operation.step.windows:
                sweeps.append([])
            sweeps[-1].append(operation)

        state: State = []
        source = (
            self._bands.source(plane, incoming, rows.source + columns.source) if plane.stage else self._products(plane)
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
                sink = self._bands.sink(plane, rows, columns) if isinstance(stage.end, Average) else self._total_sink
            height = plane.rows.length.at_most(lead) if lead and not state else plane.rows.length
            state = self._sweep(plane, height, source, operations, sink)

        if isinstance(stage.end, Average):
            terms = math.prod(window.size for window in stage.end.windows) ** 2
        else:
            terms = math.prod(axis.outputs for axis in stage.axes) ** (2 if stage.end.all_pairs else 1)
        self._pooled = [replace(kind, scale=kind.scale / terms) if isinstance(kind, Vec) else kind for kind in state]

    def _products(self, plane: Plane) -> Source:
        return self._pair.products(plane, tangent=self._tangent)

    def _leading_rows(self, plane: Plane, sweeps: list[list[Any]]) -> int:
        """If the first convolution can make the pixels' products as it goes, the rows that it needs beforehand.

        On their own the products wait for memory. Inside its sweep, the activation's arithmetic fills that wait.
        """
        if plane.stage or sweeps[0] or len(sweeps) == 1 or self._layout.channels > UNROLLED_CHANNELS:
            return 0
        down, across = sweeps[1][0].step.windows
        zero_padded = down.before and across.outputs == across.inputs and not (down.circular or across.circular)
        return _ROWS_TOGETHER + down.after if zero_padded else 0

    def _with_products_ahead(self, plane: Plane, source: Source, products: Buffer, lead: int) -> Source:
        def start(ys: list[Int]) -> Callable[[Int], State]:
            # Near the end this makes the last row again. No output has replaced it, since outputs move up.
            ahead = [(y + lead).at_most(plane.rows.length - 1) for y in ys]
            take, make = source(ys), self._products(plane)(ahead)

            def column(x: Int) -> State:
                state = take(x)
                products.write(ahead, x, make(x)[0])
                return state

            return column

        return start

    def _sweep(self, plane: Plane, height: Int, source: Source, operations: list[Operation], sink: Sink) -> State:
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

    def _convolution(self, plane: Plane, step: Any, state: State) -> tuple[Plane, Source]:
        skips, current = state[:-2], state[-2:]
        buffers = list(dict.fromkeys(value for value in current if isinstance(value, Buffer)))
        for buffer in buffers:
            buffer.pad(step.windows, plane.rows, plane.columns)

        def source(ys: list[Int]) -> Callable[[Int], State]:
            filters = {buffer: buffer.box_filter(step.windows, plane.rows, plane.columns, ys) for buffer in buffers}

            def column(x: Int) -> State:
                means = {buffer: means(x) for buffer, means in filters.items()}
                return [*skips, *(means.get(value, value) for value in current)]

            return column

        return replace(
            plane, rows=plane.rows.filtered(step.windows[0]), columns=plane.columns.filtered(step.windows[1])
        ), source

    def _apply(self, plane: Plane, operation: Operation, state: State, ys: list[Int], x: Int) -> State:
        step, (*skips, cov, ntk) = operation.step, state
        if step == "fork":
            return [*state, cov, ntk]
        if step == "join":
            skip_cov, skip_ntk = (value.read(ys, x) if isinstance(value, Buffer) else value for value in skips[-2:])
            return [*skips[:-2], cov + skip_cov, None if ntk is None else ntk + skip_ntk]
        if isinstance(step, Affine):
            return [*skips, *step.apply(cov, ntk)]
        summaries = self._pair.summaries(self._maths, plane, operation, cov, ys, x)
        return [*skips, *step.apply(self._maths, cov, ntk, *summaries)]

    def _buffer_sink(self, plane: Plane, before: State, operations: list[Any]) -> Sink:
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
                self._buffers[plane.stage, number] = self._workspace.reserve(frame.size * self._format.bytes)
            origin = self._buffers[plane.stage, number] + frame.origin * self._format.bytes
            return Buffer(number, self._workspace.start, origin, frame.stride, value)

        def keep(ys: list[Int], x: Int, state: State) -> State:
            places = itertools.chain(
                (partial(buffer.overwritten, operations[0].step.windows[0]) for buffer in spent if in_place),
                (partial(fresh, number) for number in itertools.count() if number not in busy),
            )
            kept = {value: next(places)(value) for value in dict.fromkeys(state) if isinstance(value, Vec)}
            for value, buffer in kept.items():
                buffer.write(ys, x, value)
            return [kept.get(value, value) for value in state]

        return lambda ys: partial(keep, ys)

    def _total_sink(self, ys: list[Int]) -> Callable[[Int, State], State]:
        def accumulate(x: Int, state: State) -> State:
            # Sum in float64: the terms are nearly equal, and the solve amplifies their differences.
            for total, value in zip(self._totals, state, strict=True):
                if isinstance(value, Vec):
                    total.set(total.get() + replace(reduce(add, value.split()).widened(), scale=1.0))
            return state

        return accumulate
