"""Generated code for the bands between stages: a pool adds planes to them, and the next stage takes its planes out."""

from functools import partial

from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.compiled.planes import LARGEST_FLOAT32_POOL, area
from widelimit.engines.compiled.tracing import State, mapped, registers
from widelimit.engines.cpu.buffers import Sink, Source, Workspace
from widelimit.engines.cpu.schedule import Line, Schedule
from widelimit.networks.plan import Average


class Bands:
    def __init__(
        self, code: Code, schedule: Schedule, form: Format, workspace: Workspace, targets: Pointer, tensors: int
    ) -> None:
        self._code, self._schedule, self._format = code, schedule, form
        self._workspace, self._targets, self._tensors = workspace.start, targets, tensors
        self._pools = [stage.end.windows for stage in schedule.stages if isinstance(stage.end, Average)]
        self._formats = [form, *(form if area(pool) <= LARGEST_FLOAT32_POOL else form.wide for pool in self._pools)]
        sizes = zip(schedule.band_sizes, self._formats, strict=True)
        self._starts = [workspace.reserve(size * tensors * band.bytes) for size, band in sizes]

    def source(self, stage: int, pooled: State[Vec], offset: Int) -> Source:
        """`pooled` is what the stage before gave to its sink."""
        form, row_size = self._formats[stage], self._schedule.row_sizes[stage]
        bands, mean = (self._workspace + self._starts[stage]).to(form.type), 1 / self._schedule.stages[stage - 1].terms

        def take(ys: list[Int], x: Int, tensor: Vec) -> Vec:
            at = [(offset + y * row_size + x) * self._tensors + registers(pooled).index(tensor) for y in ys]
            value = Vec.load(bands, form, at).converted(self._format)
            Vec.join([Vec.of(self._code, 0, form)] * len(ys)).store(bands, at)  # the next band in this slot adds to it
            return value

        return lambda ys: lambda x: mapped(pooled, partial(take, ys, x), mean)

    def sink(self, stage: int, rows: Line[Int], columns: Line[Int]) -> Sink:
        form, overlapping = self._formats[stage + 1], any(window.size > window.stride for window in self._pools[stage])

        def row_start(at: Index) -> Pointer:
            offset = self._targets.integer(rows.targets + at) * self._tensors
            return (self._workspace + self._starts[stage + 1]).to(form.type) + offset

        def accumulate(starts: list[Pointer], at: Index, state: State[Vec]) -> State[Vec]:
            column = self._targets.integer(columns.targets + at) * self._tensors
            for tensor, value in enumerate(registers(state)):
                # Row by row, since two rows may share a target.
                for start, part in zip(starts, value.converted(form).split(), strict=True):
                    (Vec.load(start, form, [column + tensor]) + part).store(start, [column + tensor])
            return state

        def to_every_window(ys: list[Int], x: Int, state: State[Vec]) -> State[Vec]:
            with self._code.loop(0, rows.fan_out) as down:
                starts = [row_start(y * rows.fan_out + down) for y in ys]
                with self._code.loop(0, columns.fan_out) as across:
                    return accumulate(starts, x * columns.fan_out + across, state)

        return lambda ys: partial(to_every_window, ys) if overlapping else partial(accumulate, list(map(row_start, ys)))
