"""Generated code for the backward pass of a body. Its arguments are those of `ImageCode`, and then three more:

    run(..., sample_slopes, pack_slopes, setting_slopes)

`out` brings the slopes of a loss in each pair's Σ and Θ, and the three receive those in the fields and settings. The
stages run forward, and keep their pooled tensors whole. Then they run in reverse, and each plane is made again in
cache before its slopes go back through it.

In the role "both", the pack's slopes start as those that its pairs have left. The plane d = 0, from which the fields
came, runs last in each stage and takes them in. So the slopes in the pixels end up complete.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import TypeAlias

from widelimit._llvm.vectors import Vec
from widelimit._llvm.writer import Int, Pointer
from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.stages import Pool, area, transposed
from widelimit.engines.compiled.taping import Taped
from widelimit.engines.compiled.tracing import State, Traced, mapped, registers
from widelimit.engines.cpu.buffers import Buffer, Frame, Plane
from widelimit.engines.cpu.image_code import ImageCode
from widelimit.engines.cpu.pair_code import Lanes, SlopePair, Wanted
from widelimit.engines.cpu.schedule import Line, Schedule
from widelimit.networks.plan import Windows

# Given rows, then a column.
_Entering: TypeAlias = Callable[[list[Int]], Callable[[Int], State[Taped[Vec]]]]
_Leaving: TypeAlias = Callable[[list[Int]], Callable[[Int, State[Taped[Vec]]], None]]  # it gives the state its slopes
_Slopes: TypeAlias = tuple[dict[Vec, Buffer], dict[Vec, Buffer]]  # of the planes that skip a filter, and that pass it


class SlopeCode(ImageCode):
    _rows_together = 1  # two are no faster here, and take twice as long to compile

    def __init__(self, body: Body, schedule: Schedule, lanes: Lanes, wanted: Wanted) -> None:
        self._wanted = wanted
        super().__init__(body, schedule, lanes)

    def _frame(self, stage: int) -> Frame:
        filters = self._body.planes.stages[stage].convolutions
        return Frame.around(self._body.planes.stages[stage], filters + list(map(transposed, filters)))

    def _turn(self, turn: Int, out: Pointer, stop: Pointer) -> None:
        code, form, size, last = self._code, self._format, self._body.size, len(self._schedule.stages) - 1
        of_samples = code.pointer_argument("sampleslopes", self._lanes.of_sample.type) + turn * size
        of_pack = code.pointer_argument("packslopes", form.type) + turn * size * int(self._role == "both")
        of_settings = code.pointer_argument("settingslopes", form.wide.type)
        by_lane = (self._workspace.start + self._workspace.reserve(size * form.bytes)).to(form.type)
        self._taping, self._seeds = SlopePair(self._pair, self._wanted, by_lane, of_pack, of_settings), out

        pooled: list[State[Vec]] = [[]]  # what enters each stage
        for stage in range(last):
            for rows, columns in self._lines_of(stage, stop):
                pooled.append(self._plane(self._plane_at(stage, rows, columns), pooled[stage], rows, columns))
        for stage in reversed(range(last + 1)):
            for rows, columns in self._lines_of(stage, stop):
                for plane in self._variants(self._plane_at(stage, rows, columns)):
                    self._back(plane, pooled, rows, columns)
        if self._wanted.sample:
            with code.loop(0, size) as at:
                Vec.load(by_lane, form, [at]).folded(self._lanes.abreast).store(of_samples, [at])
                Vec.of(code, 0, form).store(by_lane, [at])

    def _lines_of(self, stage: int, stop: Pointer) -> Iterator[tuple[Line[Int], Line[Int]]]:
        """The body of the loops over its planes, in which d = 0 comes last."""
        rows, columns = self._schedule.rows[stage], self._schedule.columns[stage]
        with self._code.loop(0, len(rows)) as down, self._code.when(self._goes_on(stop)):
            row = self._line(down * -1 + rows[-1])
            with self._in_stage(row, stage), self._code.loop(0, len(columns)) as across:
                column = self._line(across * -1 + columns[-1])
                with self._in_stage(column, stage):
                    yield row, column

    def _back(self, plane: Plane, pooled: list[State[Vec]], rows: Line[Int], columns: Line[Int]) -> None:
        stage, sweeps, start = plane.stage, self._sweeps(plane.stage), rows.source + columns.source
        filters = self._body.planes.stages[stage].convolutions
        planes = list(itertools.accumulate(filters, Plane.filtered, initial=plane))

        kept: list[State[Vec]] = []  # the input of each filter
        for at, operations in enumerate(sweeps[:-1]):
            here = replace(planes[at], recording=False)
            with self._code.shared():
                if at:
                    source = self._convolution(planes[at - 1], filters[at - 1], kept[-1])
                else:
                    source = self._bands.source(stage, pooled[stage], start) if stage else self._pair.products(here)
                sink = self._buffer_sink(here, list(itertools.chain(*kept)), None)
                kept.append(self._sweep(here, here.rows.length, source, operations, sink))

        later: _Slopes = {}, {}
        for at in reversed(range(len(sweeps))):
            with self._code.shared():
                if at < len(filters):
                    leaving = self._through_filter(planes[at + 1], filters[at], kept[at], later)
                elif isinstance(self._schedule.stages[stage].end, Pool):
                    leaving = self._through_pool(stage, pooled[stage + 1], rows, columns)
                else:
                    leaving = self._through_totals
                if at:
                    busy = [*self._buffers(list(itertools.chain(*kept[:at]))), *later[0].values(), *later[1].values()]
                    places = self._free_buffers(stage, busy)
                    later = defaultdict(places.__next__), defaultdict(places.__next__)
                    entering = self._from_filter(planes[at - 1], filters[at - 1], kept[at - 1], later)
                else:
                    entering = self._from_pool(stage, pooled[stage], start) if stage else self._taping.products(plane)
                self._sweep_back(planes[at], entering, sweeps[at], leaving)

    def _sweep_back(self, plane: Plane, entering: _Entering, operations: list[Placed], leaving: _Leaving) -> None:
        for ys in self._row_groups(plane, plane.rows.length, operations):
            take, give = entering(ys), leaving(ys)
            with self._code.loop(0, plane.columns.length) as x:
                state = take(x)
                for placed in operations:
                    state, _ = self._taping.through(plane, placed, state, ys, x)
                give(x, state)
                self._taping.rewind()

    def _from_filter(self, plane: Plane, windows: Windows, state: State[Vec], slopes: _Slopes) -> _Entering:
        start = self._window_sums(plane, windows, {raw: self._stored[raw] for raw in registers(state[-2:])})

        def column(ys: list[Int], sums: dict[Vec, Callable[[Int], Vec]], x: Int) -> State[Taped[Vec]]:
            def skipping(raw: Vec) -> Taped[Vec]:
                return self._taping.input(self._stored[raw].read(ys, x), partial(slopes[0][raw].write, ys, x))

            def filtered(raw: Vec) -> Taped[Vec]:
                return self._taping.input(sums[raw](x), partial(slopes[1][raw].write, ys, x))

            return mapped(state[:-2], skipping) + mapped(state[-2:], filtered, 1 / area(windows))

        return lambda ys: partial(column, ys, start(ys))

    def _through_filter(self, plane: Plane, windows: Windows, kept: State[Vec], slopes: _Slopes) -> _Leaving:
        start = self._window_sums(plane, transposed(windows), slopes[1])

        def column(ys: list[Int], sums: dict[Vec, Callable[[Int], Vec]], x: Int, state: State[Taped[Vec]]) -> None:
            for raw, result in _counterparts(kept, state):
                skipped = [slopes[0][raw].read(ys, x)] if raw in slopes[0] else []
                result.add_slope(reduce(add, skipped + ([sums[raw](x)] if raw in sums else [])))

        return lambda ys: partial(column, ys, start(ys))

    def _from_pool(self, stage: int, pooled: State[Vec], start: Int) -> _Entering:
        return self._bands.source(stage, pooled, start, self._taping.input)

    def _through_pool(self, stage: int, pooled: State[Vec], rows: Line[Int], columns: Line[Int]) -> _Leaving:
        start = self._bands.slopes(stage, len(registers(pooled)), rows, columns)

        def column(slopes: Callable[[Int], list[Vec]], x: Int, state: State[Taped[Vec]]) -> None:
            for (_, result), slope in zip(_counterparts(pooled, state), slopes(x), strict=True):
                result.add_slope(slope)

        return lambda ys: partial(column, start(ys))

    def _through_totals(self, ys: list[Int]) -> Callable[[Int, State[Taped[Vec]]], None]:
        seeds = Vec.load(self._seeds, self._format.wide, range(2)).split()

        def column(x: Int, state: State[Taped[Vec]]) -> None:
            for seed, value in zip(seeds, state, strict=True):
                if isinstance(value, Traced):
                    share = (seed * (value.scale / self._schedule.stages[-1].terms)).converted(self._format)
                    value.raw.add_slope(Vec.join([share] * len(ys)))

        return column


def _counterparts(stored: State[Vec], state: State[Taped[Vec]]) -> list[tuple[Vec, Taped[Vec]]]:
    """Each register of a state that went to memory, with its like in another trace of the same operations."""
    found: dict[Vec, Taped[Vec]] = {}
    for old, new in zip(stored, state, strict=True):
        if isinstance(old, Traced) and isinstance(new, Traced):
            found.setdefault(old.raw, new.raw)
    return list(found.items())
