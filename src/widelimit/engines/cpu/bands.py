"""Generated code for the bands between stages: a pool adds planes to them, and the next stage takes its planes out."""

import math
from functools import partial
from typing import Any

from widelimit._llvm.vectors import Format, Vec
from widelimit._llvm.writer import Code, Index, Int, Pointer
from widelimit.engines.cpu.planes import Plane, Sink, Source, State, Workspace
from widelimit.engines.cpu.stages import Schedule, Stage
from widelimit.networks.plan import Average

LARGEST_FLOAT32_POOL = 9  # a larger window adds so many terms that it sums in float64


def _pool_format(stage: Stage, form: Format) -> Format:
    assert isinstance(stage.end, Average)
    return form if math.prod(window.size for window in stage.end.windows) <= LARGEST_FLOAT32_POOL else form.wide


class Bands:
    def __init__(
        self, code: Code, schedule: Schedule, form: Format, workspace: Workspace, targets: Pointer, tensors: int
    ) -> None:
        self._code, self._schedule, self._format = code, schedule, form
        self._workspace, self._targets, self._tensors = workspace.start, targets, tensors
        self._formats = [form, *(_pool_format(stage, form) for stage in schedule.stages[:-1])]
        sizes = zip(schedule.band_sizes, self._formats, strict=True)
        self._starts = [workspace.reserve(size * tensors * band.bytes) for size, band in sizes]

    def source(self, plane: Plane, kinds: State, offset: Int) -> Source:
        form, row_size = self._formats[plane.stage], self._schedule.row_sizes[plane.stage]
        bands = (self._workspace + self._starts[plane.stage]).to(form.type)

        def take(tensor: int, ys: list[Int], x: Int) -> Vec:
            at = [(offset + y * row_size + x) * self._tensors + tensor for y in ys]
            value = Vec.load(bands, form, at).converted(self._format).like(kinds[tensor])
            zeros = Vec.join([Vec.of(self._code, 0, form)] * len(ys))
            zeros.store(bands, at)  # the next band to use this slot adds to it
            return value

        return lambda ys: (
            lambda x: [take(at, ys, x) if isinstance(kind, Vec) else kind for at, kind in enumerate(kinds)]
        )

    def sink(self, plane: Plane, rows: Any, columns: Any) -> Sink:
        end, form = self._schedule.stages[plane.stage].end, self._formats[plane.stage + 1]
        assert isinstance(end, Average)
        overlapping = any(window.size > window.stride for window in end.windows)

        def row_start(at: Index) -> Pointer:
            offset = self._targets.integer(rows.targets + at) * self._tensors
            return (self._workspace + self._starts[plane.stage + 1]).to(form.type) + offset

        def accumulate(starts: list[Pointer], at: Index, state: State) -> State:
            column = self._targets.integer(columns.targets + at) * self._tensors
            for tensor, value in enumerate(state):
                if isinstance(value, Vec):
                    # Row by row, since two rows may share a target.
                    for start, part in zip(starts, value.converted(form).split(), strict=True):
                        (Vec.load(start, form, [column + tensor]).like(part) + part).store(start, [column + tensor])
            return state

        def to_every_window(ys: list[Int], x: Int, state: State) -> State:
            with self._code.loop(0, rows.fan_out) as down:
                starts = [row_start(y * rows.fan_out + down) for y in ys]
                with self._code.loop(0, columns.fan_out) as across:
                    return accumulate(starts, x * columns.fan_out + across, state)

        return lambda ys: partial(to_every_window, ys) if overlapping else partial(accumulate, list(map(row_start, ys)))
