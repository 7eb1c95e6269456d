"""Generated code for the bands between stages: a pool adds planes to them, and the next stage takes its planes out."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from widelimit._llvm.vectors import Format, Variable, Vec
from widelimit._llvm.writer import Index, Int, Pointer
from widelimit.engines.compiled.stages import LARGEST_FLOAT32_POOL, Pool, area, is_weighted
from widelimit.engines.compiled.tracing import State, mapped, registers
from widelimit.engines.cpu.buffers import Sink, Workspace
from widelimit.engines.cpu.schedule import Line, Schedule
from widelimit.networks.plan import axis_maps

_CACHED_BYTES = 4_000_000  # larger bands have left the cache by the time that the next plane adds to them

# For one window of the pool that holds an element: its place in each row, and a product with its weight there.
_Visit: TypeAlias = Callable[[list[Pointer], Callable[[Vec], Vec]], None]


class Bands:
    """With a whole schedule, each tensor has its slopes `bytes` behind it."""

    def __init__(
        self, schedule: Schedule, form: Format, workspace: Workspace, tables: tuple[Pointer, Pointer], tangent: bool
    ) -> None:
        self._code, self._schedule, self._format = workspace.start.code, schedule, form
        self._workspace, (self._targets, self._weights) = workspace.start, tables
        self._tensors = [(1 + tangent) * (1 + stage.waiting) for stage in schedule.stages]
        self._pools = [axis_maps(stage.end) for stage in schedule.stages if isinstance(stage.end, Pool)]
        self._formats = [form, *(form if area(pool) <= LARGEST_FLOAT32_POOL else form.wide for pool in self._pools)]
        sizes = zip(schedule.band_sizes, self._tensors, self._formats, strict=True)
        self._sizes = [size * tensors * band.bytes for size, tensors, band in sizes]
        self._starts, self.bytes = list(map(workspace.reserve, self._sizes)), workspace.bytes
        workspace.reserve(self.bytes * schedule.whole)

    def _start(self, stage: int, *, slopes: bool = False) -> Pointer:
        return (self._workspace + (self._starts[stage] + slopes * self.bytes)).to(self._formats[stage].type)

    def source(
        self, stage: int, pooled: State[Vec], offset: Int, taped: Callable[..., Any] = lambda value, _: value
    ) -> Callable[[list[Int]], Callable[[Int], State[Any]]]:
        """`pooled` is what the stage before gave to its sink. `taped` gets each value, and a way to store its slope."""
        form, row_size = self._formats[stage], self._schedule.row_sizes[stage]
        bands, mean = self._start(stage), 1 / self._schedule.stages[stage - 1].terms

        def take(ys: list[Int], x: Int, tensor: Vec) -> Any:
            at = [(offset + y * row_size + x) * self._tensors[stage] + registers(pooled).index(tensor) for y in ys]
            value = Vec.load(bands, form, at).converted(self._format)
            if not self._schedule.whole:  # the next band in this slot adds to it
                Vec.join([Vec.of(self._code, 0, form)] * len(ys)).store(bands, at)
            return taped(value, lambda slope: slope.converted(form).store(self._start(stage, slopes=True), at))

        return lambda ys: lambda x: mapped(pooled, partial(take, ys, x), mean)

    def sink(self, stage: int, rows: Line[Int], columns: Line[Int]) -> Sink:
        form = self._formats[stage + 1]

        def accumulate(each_window: Callable[[Int, _Visit], None], x: Int, state: State[Vec]) -> State[Vec]:
            def add(places: list[Pointer], weighted: Callable[[Vec], Vec]) -> None:
                for tensor, value in enumerate(registers(state)):
                    # Row by row, since two rows may share a target.
                    for place, part in zip(places, weighted(value.converted(form)).split(), strict=True):
                        (Vec.load(place, form, [tensor]) + part).store(place, [tensor])

            each_window(x, add)
            return state

        return lambda ys: partial(accumulate, self._windows(stage, rows, columns, ys, slopes=False))

    def slopes(
        self, stage: int, tensors: int, rows: Line[Int], columns: Line[Int]
    ) -> Callable[[list[Int]], Callable[[Int], list[Vec]]]:
        """The transpose of `sink`."""
        form = self._formats[stage + 1]

        def gathered(each_window: Callable[[Int, _Visit], None], count: int, x: Int) -> list[Vec]:
            totals = [Variable(Vec.join([Vec.of(self._code, -0.0, form)] * count)) for _ in range(tensors)]

            def add(places: list[Pointer], weighted: Callable[[Vec], Vec]) -> None:
                for tensor, total in enumerate(totals):
                    total.set(total.get() + weighted(Vec.join([Vec.load(place, form, [tensor]) for place in places])))

            each_window(x, add)
            return [total.get().converted(self._format) for total in totals]

        return lambda ys: partial(gathered, self._windows(stage, rows, columns, ys, slopes=True), len(ys))

    def _windows(
        self, stage: int, rows: Line[Int], columns: Line[Int], ys: list[Int], *, slopes: bool
    ) -> Callable[[Int, _Visit], None]:
        """Start some rows. The result visits the windows of the pool that hold the elements in a column."""
        form, tensors = self._formats[stage + 1], self._tensors[stage + 1]

        def starts(downs: list[Int]) -> list[Pointer]:
            bands = self._start(stage + 1, slopes=slopes)
            return [bands + self._targets.integer(rows.targets + at) * tensors for at in downs]

        def one_window(downs: list[Int], starts: list[Pointer], at: Index, visit: _Visit) -> None:
            def weighted(value: Vec) -> Vec:
                if not any(map(is_weighted, self._pools[stage])):
                    return value
                down = Vec.broadcast(self._weights, form.wide, [rows.targets + y for y in downs])
                across = Vec.broadcast(self._weights, form.wide, [columns.targets + at])
                return value * (down * across).converted(form)

            column = self._targets.integer(columns.targets + at) * tensors
            visit([start + column for start in starts], weighted)
            for tensor in range(tensors if self._sizes[stage + 1] > _CACHED_BYTES else 0):
                for start in starts:
                    start.prefetch(self._targets.integer(columns.coming + at) * tensors + tensor)

        def every_window(x: Int, visit: _Visit) -> None:
            with self._code.loop(0, rows.fan_out) as down:
                places = starts(downs := [y * rows.fan_out + down for y in ys])
                with self._code.loop(0, columns.fan_out) as across:
                    one_window(downs, places, x * columns.fan_out + across, visit)

        return every_window if self._schedule.overlapping[stage] else partial(one_window, ys, starts(ys))
