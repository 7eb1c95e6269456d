"""Generated code for the bands between stages: a pool adds planes to them, and the next stage takes its planes out."""

from collections.abc import Callable
from functools import partial

from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Index, Int, Pointer
from widelimit.engines.compiled.stages import LARGEST_FLOAT32_POOL, Pool, area, is_weighted
from widelimit.engines.compiled.tracing import State, mapped, registers
from widelimit.engines.cpu.buffers import Sink, Source, Workspace
from widelimit.engines.cpu.schedule import Line, Schedule
from widelimit.networks.plan import axis_maps

_CACHED_BYTES = 4_000_000  # larger bands have left the cache by the time that the next plane adds to them


class Bands:
    def __init__(
        self, schedule: Schedule, form: Format, workspace: Workspace, tables: tuple[Pointer, Pointer], tangent: bool
    ) -> None:
        self._code, self._schedule, self._format = workspace.start.code, schedule, form
        self._workspace, (self._targets, self._weights) = workspace.start, tables
        self._tensors = [(1 + tangent) * (1 + stage.waiting) for stage in schedule.stages]
        self._pools = [axis_maps(stage.end) for stage in schedule.stages if isinstance(stage.end, Pool)]
        self._formats = [form, *(form if area(pool) <= LARGEST_FLOAT32_POOL else form.wide for pool in self._pools)]
        sizes = zip(schedule.band_sizes, self._tensors, self._formats, strict=True)
        self._starts = [workspace.reserve(size * tensors * band.bytes) for size, tensors, band in sizes]

    def source(self, stage: int, pooled: State[Vec], offset: Int) -> Source:
        """`pooled` is what the stage before gave to its sink."""
        form, row_size = self._formats[stage], self._schedule.row_sizes[stage]
        bands, mean = (self._workspace + self._starts[stage]).to(form.type), 1 / self._schedule.stages[stage - 1].terms

        def take(ys: list[Int], x: Int, tensor: Vec) -> Vec:
            at = [(offset + y * row_size + x) * self._tensors[stage] + registers(pooled).index(tensor) for y in ys]
            value = Vec.load(bands, form, at).converted(self._format)
            Vec.join([Vec.of(self._code, 0, form)] * len(ys)).store(bands, at)  # the next band in this slot adds to it
            return value

        return lambda ys: lambda x: mapped(pooled, partial(take, ys, x), mean)

    def sink(self, stage: int, rows: Line[Int], columns: Line[Int]) -> Sink:
        form, tensors = self._formats[stage + 1], self._tensors[stage + 1]
        weighted = any(map(is_weighted, self._pools[stage]))
        distant = self._schedule.band_sizes[stage + 1] * tensors * form.bytes > _CACHED_BYTES

        def accumulate(downs: list[Int], starts: list[Pointer], at: Index, state: State[Vec]) -> State[Vec]:
            column = self._targets.integer(columns.targets + at) * tensors
            for tensor, value in enumerate(registers(state)):
                value = value.converted(form)
                if weighted:
                    down = Vec.broadcast(self._weights, form.wide, [rows.targets + y for y in downs])
                    across = Vec.broadcast(self._weights, form.wide, [columns.targets + at])
                    value = value * (down * across).converted(form)
                # Row by row, since two rows may share a target.
                for start, part in zip(starts, value.split(), strict=True):
                    (Vec.load(start, form, [column + tensor]) + part).store(start, [column + tensor])
                    if distant:
                        start.prefetch(self._targets.integer(columns.coming + at) * tensors + tensor)
            return state

        def to_rows(downs: list[Int]) -> Callable[[Index, State[Vec]], State[Vec]]:
            offsets = (self._targets.integer(rows.targets + at) * tensors for at in downs)
            starts = [(self._workspace + self._starts[stage + 1]).to(form.type) + offset for offset in offsets]
            return partial(accumulate, downs, starts)

        def to_every_window(ys: list[Int], x: Int, state: State[Vec]) -> State[Vec]:
            with self._code.loop(0, rows.fan_out) as down:
                add = to_rows([y * rows.fan_out + down for y in ys])
                with self._code.loop(0, columns.fan_out) as across:
                    return add(x * columns.fan_out + across, state)

        return lambda ys: partial(to_every_window, ys) if self._schedule.overlapping[stage] else to_rows(ys)
