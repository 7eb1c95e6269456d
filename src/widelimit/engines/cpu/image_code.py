"""Generated code for the body of a plan: pairs of images in, their Σ and Θ out. Each SIMD lane is one pair.

    run(workspace, samples, pack, settings, lines, targets, weights, rows, count, out, stop)

pairs each of `count` chosen rows of `samples` with the pack. In the role "both" it instead pairs each of `count`
packs with itself, and fills in its fields on the way: the plane d = 0 holds the variances, and it comes first.
Per row or pack, `out` receives three float64 vectors: Σ, Θ, and the gap at the kinks (`gaps.py`).
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from operator import add

from widelimit._llvm.vectors import Variable, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.compiled.body import SMALLEST_FLOAT32_GAP, Body, Placed
from widelimit.engines.compiled.stages import MOST_FLOAT32_CHANNELS, Pool, area
from widelimit.engines.compiled.tracing import State, Traced, mapped, registers
from widelimit.engines.cpu.bands import Bands
from widelimit.engines.cpu.buffers import Buffer, Extent, Frame, Plane, Sink, Source, Workspace, is_looped
from widelimit.engines.cpu.gaps import LeastGap, MeanGap
from widelimit.engines.cpu.pair_code import Lanes, Pair
from widelimit.engines.cpu.schedule import Line, Schedule
from widelimit.engines.operations import Branch, Swap
from widelimit.networks.plan import Windows, is_long


class ImageCode:
    _rows_together = 2  # more spills registers under AVX2, and is no faster under AVX-512

    def __init__(self, body: Body, schedule: Schedule, lanes: Lanes) -> None:
        form, role, _ = self._lanes = lanes
        self._body, self._schedule, self._format, self._role = body, schedule, form, role
        self._code = code = Code()
        self._workspace = Workspace(code.pointer_argument("workspace", "i8"))
        samples = code.pointer_argument("samples", lanes.of_sample.type)
        pack = code.pointer_argument("pack", lanes.of_pack.type)
        settings = code.pointer_argument("settings", form.scalar)
        self._lines, targets = (code.pointer_argument(name, "i32") for name in ("lines", "targets"))
        weights, rows = code.pointer_argument("weights", "double"), code.pointer_argument("rows", "i32")
        count = code.integer_argument("count")
        out, stop = code.pointer_argument("out", form.wide.type), code.pointer_argument("stop", "i8")

        # The workspace holds the bands between stages, and then the plane buffers, as they are asked for.
        self._bands = Bands(schedule, form, self._workspace, (targets, weights), body.tangent)
        band_bytes = self._bands.bytes
        self._gap: LeastGap | None = None
        self._origins: dict[tuple[int, int], int] = {}  # by stage and number
        self._stored: dict[Vec, Buffer] = {}  # between sweeps, a register stands for the plane that it was written to

        with code.loop(0, count) as turn:
            sample, pack = samples + rows.integer(turn) * body.size, pack + turn * body.size * int(role == "both")
            self._pair = Pair(body, lanes, sample, pack, settings)
            code.clear(self._workspace.start, band_bytes)
            self._turn(turn, out + turn * 3, stop)
        self.text, self.workspace_bytes = code.text(form.bits * form.lanes), self._workspace.bytes

    def _turn(self, turn: Int, out: Pointer, stop: Pointer) -> None:
        code, form, stages, halved = self._code, self._format, self._schedule.stages, self._schedule.halved
        self._totals = [Variable(Vec.of(code, 0, form.wide)) for _ in range(2)]
        watching = self._body.watches_gaps(form.bits)
        gap = MeanGap(code, form, self._body.kinks) if watching and self._body.even else LeastGap(code, form)
        self._gap = gap if watching else None
        pooled: State[Vec] = []  # what the last stage that was written added to its bands or to the totals

        with code.loop(self._schedule.bands.start, self._schedule.bands.stop) as band:
            going = self._goes_on(stop)
            if watching:  # once every lane is bound for float64, the rest would be wasted
                trusted = gap.so_far().each("fcmp oge {type} {0}, {1}", SMALLEST_FLOAT32_GAP)
                bits = code.value(f"bitcast <{form.lanes} x i1> {trusted.registers[0]} to i{form.lanes}")
                going = code.value(f"and i1 {going}, {code.value(f'icmp ne i{form.lanes} {bits}, 0')}")
            with code.when(going):
                rows = self._line(band)
                for number, lines in enumerate(self._schedule.columns):
                    with self._in_stage(rows, number), code.loop(lines.start, lines.stop) as at:
                        columns, incoming = self._line(at), pooled
                        with self._in_stage(columns, number):
                            for plane in self._variants(self._plane_at(number, rows, columns)):
                                pooled = self._plane(plane, incoming, rows, columns)
                if halved:  # the totals are doubled below, but the band d = 0 has no mirror image
                    complete = code.compare("eq", rows.q - rows.p + rows.cut_after, 0)
                    with self._in_stage(rows, len(stages) - 1), code.when(complete):
                        for total in self._totals:
                            total.set(total.get() * 0.5)

        totals = [
            total.get() * (value.scale * (1 + halved) / stages[-1].terms if isinstance(value, Traced) else 0)
            for total, value in zip(self._totals, pooled, strict=True)
        ]
        Vec.join([*totals, gap.final().widened()]).store(out, range(3))

    def _in_stage(self, line: Line[Int], stage: int) -> AbstractContextManager[None]:
        return self._code.when(self._code.compare("eq", line.stage, stage))

    def _goes_on(self, stop: Pointer) -> str:
        return self._code.value(f"icmp eq i8 {self._code.value(f'load volatile i8, ptr {stop.name}')}, 0")

    def _line(self, at: Int) -> Line[Int]:
        return Line(*(self._lines.integer(at * len(Line._fields) + field) for field in range(len(Line._fields))))

    def _plane_at(self, number: int, rows: Line[Int], columns: Line[Int]) -> Plane:
        def extent(at: int, line: Line[Int]) -> Extent:
            axis, whole = self._schedule.stages[number].axes[at], number or not self._schedule.cuts[at]
            return Extent(axis, axis.inputs, line.length, line.p, line.q, (0, 0) if whole else line[-2:])

        return Plane(number, extent(0, rows), extent(1, columns), recording=False)

    def _variants(self, plane: Plane) -> Iterator[Plane]:
        """Each inside the branch that it runs in."""
        if self._role != "both":
            yield plane
            return
        displacement = plane.displacement()
        for relation in ("eq",) if self._schedule.displacements[plane.stage] == ([0], [0]) else ("eq", "ne"):
            with self._code.when(self._code.compare(relation, displacement, 0)):
                yield replace(plane, recording=relation == "eq")

    def _sweeps(self, stage: int) -> list[list[Placed]]:
        """One from its source, and one more for each convolution."""
        sweeps: list[list[Placed]] = [[]]
        for placed in self._body.operations[stage]:
            if placed.windows:
                sweeps.append([])
            sweeps[-1].append(placed)
        return sweeps

    def _plane(self, plane: Plane, incoming: State[Vec], rows: Line[Int], columns: Line[Int]) -> State[Vec]:
        """A plane's way through its stage."""
        stage, sweeps = plane.stage, self._sweeps(plane.stage)

        def sweep(plane: Plane, bottom: Int, source: Source, at: int, before: State[Vec]) -> State[Vec]:
            if at < len(sweeps) - 1:
                sink = self._buffer_sink(plane, before, sweeps[at][0].windows if at else None)
            elif isinstance(self._schedule.stages[stage].end, Pool):
                sink = self._all_loaded(self._bands.sink(stage, rows, columns))
            else:
                sink = self._total_sink
            return self._sweep(plane, bottom, source, sweeps[at], sink)

        start, lead = rows.source + columns.source, self._leading_rows(plane, sweeps)
        source = self._bands.source(stage, incoming, start) if stage else self._pair.products(plane)
        bottom = plane.rows.length
        if lead:
            bottom = bottom.at_most(plane.filtered(self._body.planes.stages[0].convolutions[0]).rows.start + lead)
        state = sweep(plane, bottom, source, 0, [])
        for at, windows in enumerate(self._body.planes.stages[stage].convolutions, 1):
            leads = lead and at == 1  # then it visits every column, for the products
            before = replace(plane, columns=plane.columns.uncut) if leads else plane
            after, plane = before.filtered(windows), plane.filtered(windows)
            with self._code.shared():
                source = self._convolution(before, windows, state)
                if leads:
                    source = self._with_products_ahead(after, source, self._buffers(state)[0], lead)
                state = sweep(after, after.rows.stop, source, at, state)
        return state

    def _buffers(self, state: State[Vec]) -> list[Buffer]:
        return [self._stored[raw] for raw in registers(state)]

    def _leading_rows(self, plane: Plane, sweeps: list[list[Placed]]) -> int:
        """If the first convolution can make the pixels' products as it goes, the rows that it needs beforehand.

        On their own the products wait for memory. Inside its sweep, the activation's arithmetic fills that wait.
        """
        windows = sweeps[1][0].windows if sweeps[1:] and not sweeps[0] else None
        if plane.stage or plane.recording or not windows or self._body.channels > MOST_FLOAT32_CHANNELS:
            return 0
        down = windows[0]
        zero_padded = down.before and all(one.outputs == one.inputs and not one.circular for one in windows)
        last = len(sweeps) == 2 and self._schedule.cuts[1]  # its spoiled columns would reach the pool
        return self._rows_together + down.after if zero_padded and not last else 0

    def _with_products_ahead(self, plane: Plane, source: Source, products: Buffer, lead: int) -> Source:
        def start(ys: list[Int]) -> Callable[[Int], State[Vec]]:
            # Near the end this makes the last row again. No output has replaced it, since outputs move up.
            ahead = [(y + lead).at_most(plane.rows.length - 1) for y in ys]
            take, make = source(ys), self._pair.products(plane)(ahead)

            def column(x: Int) -> State[Vec]:
                state = take(x)
                products.write(ahead, x, *registers(make(x)))
                return state

            return column

        return start

    def _row_groups(self, plane: Plane, bottom: Int, operations: list[Placed]) -> Iterator[list[Int]]:
        """The bodies of the loops over rows, which take several at a time."""
        alone = plane.recording or plane.rows.positions == 1 or any(is_long(one.operation) for one in operations)
        together = 1 if alone else self._rows_together
        whole = bottom - (bottom - plane.rows.start).remainder(together)
        blocks: list[tuple[Index, Index, int]] = [(plane.rows.start, whole, together), (whole, bottom, 1)]
        for start, stop, count in blocks[: 2 if together > 1 else 1]:
            with self._code.loop(start, stop, count) as y:
                yield [y + row for row in range(count)]

    def _sweep(self, plane: Plane, bottom: Int, source: Source, operations: list[Placed], sink: Sink) -> State[Vec]:
        """Take every element from the source through the operations to the sink."""
        for ys in self._row_groups(plane, bottom, operations):
            take, give = source(ys), sink(ys)
            with self._code.loop(plane.columns.start, plane.columns.stop) as x:
                state = take(x)
                for placed in operations:
                    state = self._apply(plane, placed, state, ys, x)
                state = give(x, state)
        return state

    def _window_sums(
        self, plane: Plane, windows: Windows, buffers: dict[Vec, Buffer]
    ) -> Callable[[list[Int]], dict[Vec, Callable[[Int], Vec]]]:
        for buffer in buffers.values():
            buffer.pad(windows, plane.rows, plane.columns)
        return lambda ys: {raw: one.box_filter(windows, plane.rows, plane.columns, ys) for raw, one in buffers.items()}

    def _convolution(self, plane: Plane, windows: Windows, state: State[Vec]) -> Source:
        start = self._window_sums(plane, windows, {raw: self._stored[raw] for raw in registers(state[-2:])})

        def source(ys: list[Int]) -> Callable[[Int], State[Vec]]:
            sums = start(ys)
            return lambda x: state[:-2] + mapped(state[-2:], lambda raw: sums[raw](x), 1 / area(windows))

        return source

    def _loaded(self, state: State[Vec], count: int, ys: list[Int], x: Int) -> State[Vec]:
        """With the last `count` values in registers."""
        start = len(state) - count
        last = mapped(state[start:], lambda raw: self._stored[raw].read(ys, x) if raw in self._stored else raw)
        return state[:start] + last

    def _all_loaded(self, sink: Sink) -> Sink:
        def start(ys: list[Int]) -> Callable[[Int, State[Vec]], State[Vec]]:
            give = sink(ys)
            return lambda x, state: give(x, self._loaded(state, len(state), ys, x))

        return start

    def _apply(self, plane: Plane, placed: Placed, state: State[Vec], ys: list[Int], x: Int) -> State[Vec]:
        if placed.operation is not Branch.FORK and not isinstance(placed.operation, Swap):
            state = self._loaded(state, 4 if isinstance(placed.operation, Branch) else 2, ys, x)
        after, kinks = self._pair.through(plane, placed, state, ys, x)
        if self._gap and isinstance(ntk := state[-1], Traced):
            for kink in kinks:
                self._gap.note(placed.number, kink, ntk.raw)
        return after

    def _frame(self, stage: int) -> Frame:
        return Frame.around(self._body.planes.stages[stage], self._body.planes.stages[stage].convolutions)

    def _free_buffers(self, stage: int, busy: Iterable[Buffer]) -> Iterator[Buffer]:
        frame, form, taken = self._frame(stage), self._format, {buffer.number for buffer in busy}
        for number in itertools.filterfalse(taken.__contains__, itertools.count()):
            if (key := (stage, number)) not in self._origins:
                self._origins[key] = self._workspace.reserve(frame.size * form.bytes) + frame.origin * form.bytes
            yield Buffer(number, self._workspace.start, self._origins[key], frame.stride, form)

    def _buffer_sink(self, plane: Plane, before: State[Vec], windows: Windows | None) -> Sink:
        """Write the values that are in registers over the planes that were filtered, which keeps them in cache."""
        spent = []
        if windows and not is_looped(windows):
            skips = self._buffers(before[:-2])
            spent = [buffer.overwritten(windows[0]) for buffer in self._buffers(before[-2:]) if buffer not in skips]

        def keep(ys: list[Int], x: Int, state: State[Vec]) -> State[Vec]:
            places = itertools.chain(spent, self._free_buffers(plane.stage, self._buffers(before)))
            for raw in registers(state):
                if raw not in self._stored:
                    self._stored[raw] = next(places)
                    self._stored[raw].write(ys, x, raw)
            return state

        return lambda ys: partial(keep, ys)

    def _total_sink(self, ys: list[Int]) -> Callable[[Int, State[Vec]], State[Vec]]:
        def accumulate(x: Int, state: State[Vec]) -> State[Vec]:
            # Sum in float64: the terms are nearly equal, and the solve amplifies their differences.
            for total, value in zip(self._totals, state, strict=True):
                if isinstance(value, Traced):
                    total.set(total.get() + reduce(add, value.raw.split()).widened())
            return state

        return accumulate
