"""The body of a plan as stages, and the order in which their displacement planes are computed.

Index Σ[p, q] by p and the displacement d = q − p. A stride-1 convolution never mixes displacements, so each plane
of fixed d passes through a whole stage while it is in cache. Only the pool that ends the stage mixes planes.

Everything separates by axis. Along one axis the pairs of one displacement form a *line*, and a plane is a line of
rows times a line of columns. The pooled tensor is never whole in memory: all planes of one row line form a *band*,
and a band is consumed as soon as it is complete.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import budget, require
from widelimit.networks.plan import Affine, Average, Collapse, Plan, Step, Window, Windows, walk

_SMALL_TABLES = 10_000_000  # bytes


class Axis(NamedTuple):
    inputs: int
    outputs: int  # fewer after a valid convolution
    cyclic: bool  # a circular convolution joins displacements d and d − inputs into one line

    def start(self, displacement: int) -> tuple[int, int, int]:
        """A line's length at the stage's input, and its first p and q."""
        if self.cyclic:
            return self.inputs, 0, displacement
        return self.inputs - abs(displacement), max(0, -displacement), max(0, displacement)


@dataclass(frozen=True)
class Stage:
    steps: tuple[Step, ...]
    axes: tuple[Axis, Axis]
    end: Average | Collapse


def convolutions(steps: tuple[Step, ...]) -> list[Windows]:
    return [step.windows for step in walk(steps) if isinstance(step, Affine) and step.windows]


def split_stages(plan: Plan) -> list[Stage]:
    stages: list[Stage] = []
    size, steps = plan.image, tuple[Step, ...]()

    def axes(steps: tuple[Step, ...]) -> tuple[Axis, Axis]:
        rows, columns = (_axis(size[at], [windows[at] for windows in convolutions(steps)]) for at in (0, 1))
        return rows, columns

    for step in plan.body:
        if isinstance(step, Average | Collapse):
            stages.append(Stage(steps, axes(steps), step))
            steps = ()
            if isinstance(step, Average):
                size = step.windows[0].outputs, step.windows[1].outputs
            continue
        if any(axis.cyclic and axis.outputs < axis.inputs for axis in axes((*steps, step))):
            # A valid convolution changes the period of a circular one. A pool of size 1 regroups the lines.
            rows, columns = (Window(1, 1, 0, axis.outputs, axis.outputs) for axis in axes(steps))
            stages.append(Stage(steps, axes(steps), Average((rows, columns))))
            size, steps = (rows.outputs, columns.outputs), ()
        steps += (step,)
    return stages


def _axis(inputs: int, windows: list[Window]) -> Axis:
    return Axis(inputs, windows[-1].outputs if windows else inputs, any(window.circular for window in windows))


class _Feed(NamedTuple):
    """Where a line's elements go in a pool: element `at` is added to element `position` of the line `line`."""

    at: Array
    line: Array
    position: Array


_NO_FEED = _Feed(*np.zeros((3, 0), np.int32))


def _needed_lines(stages: list[Stage], axis: int, *, halved: bool = False) -> list[dict[int, _Feed]]:
    """For each stage, the displacements that reach the result, 0 first."""
    last = stages[-1].axes[axis]
    everything = range(0 if last.cyclic or halved else 1 - last.outputs, last.outputs)
    all_pairs = stages[-1].end == Collapse(all_pairs=True)
    lines = [dict.fromkeys(sorted(everything, key=abs) if all_pairs else [0], _NO_FEED)]
    for stage, consumer in zip(stages[-2::-1], stages[:0:-1], strict=True):
        assert isinstance(stage.end, Average)
        lines.insert(0, _feeding(stage.axes[axis], stage.end.windows[axis], consumer.axes[axis], list(lines[0])))
    return lines


def _feeding(axis: Axis, pool: Window, consumer: Axis, wanted: list[int]) -> dict[int, _Feed]:
    unwrapped = wanted + [d - consumer.inputs for d in wanted if consumer.cyclic and d]
    near = {pool.stride * d + offset for d in unwrapped for offset in range(1 - pool.size, pool.size)}
    candidates = {d % axis.inputs if axis.cyclic else d for d in near if abs(d) < axis.outputs}
    overlap = np.arange(-(-pool.size // pool.stride))
    job = f"Pooling all pairs of {axis.outputs:,} positions"
    _require_tables(32 * len(candidates) * axis.outputs * len(overlap) ** 2, job)

    def covering(positions: Array) -> tuple[Array, Array]:
        windows = positions[:, None] // pool.stride - overlap
        inside = (windows >= 0) & (windows < pool.outputs) & (positions[:, None] - windows * pool.stride < pool.size)
        return windows, inside

    lines = {}
    for d in sorted(candidates, key=lambda d: (abs(d), d)):
        length, p, q = axis.start(d)
        along = np.arange(length - (axis.inputs - axis.outputs))
        (ps, p_inside), (qs, q_inside) = covering(p + along), covering((q + along) % axis.inputs)
        at, i, j = np.nonzero(p_inside[:, :, None] & q_inside[:, None, :])
        ps, qs = ps[at, i], qs[at, j]
        line, position = ((qs - ps) % consumer.inputs, ps) if consumer.cyclic else (qs - ps, np.minimum(ps, qs))
        keep = np.isin(line, wanted)
        if keep.any():
            lines[d] = _Feed(*(values[keep].astype(np.int32) for values in (at, line, position)))
    return lines


def _require_tables(size: int, job: str) -> None:
    if size > _SMALL_TABLES:
        require(size, budget(None), job, "Use shorter inputs.")


def _demand_order(lines: list[dict[int, _Feed]]) -> Iterator[tuple[int, int]]:
    """(stage, displacement) of each band, after those that feed it. Displacement 0 leads in every stage."""
    feeders: dict[tuple[int, int], list[int]] = {}
    for stage, feeds in enumerate(lines):
        for d, feed in feeds.items():
            for line in np.unique(feed.line).tolist():
                feeders.setdefault((stage + 1, line), []).append(d)
    done = set()

    def visit(stage: int, d: int) -> Iterator[tuple[int, int]]:
        if (stage, d) not in done:
            done.add((stage, d))
            for feeder in feeders.get((stage, d), ()):
                yield from visit(stage - 1, feeder)
            yield stage, d

    for d in lines[-1]:
        yield from visit(len(lines) - 1, d)


class Line(NamedTuple):
    """One record of the table that generated code reads."""

    stage: int
    length: int
    p: int
    q: int
    source: int  # its offset in the bands that the stage reads
    targets: int  # where its table starts: for each element, `fan_out` offsets in the next stage's bands
    fan_out: int


class Schedule:
    """The row lines in running order, each stage's column lines, and the memory of the bands between stages.

    Row 0 and column 0 of the bands are never read. Elements that no window needs are added there, without a branch.
    For an image paired with `itself`, the bands d and −d have the same sum, so the schedule may be `halved`.
    """

    def __init__(self, stages: list[Stage], *, itself: bool = False) -> None:
        self.stages = stages
        self.halved = itself and stages[-1].end == Collapse(all_pairs=True) and not stages[-1].axes[0].cyclic
        self.columns: list[range] = []  # each stage's records
        self.row_sizes: list[int] = []  # elements in one row of each stage's input bands
        self.band_sizes = [0] * len(stages)  # elements in all of each stage's input bands that are live at once
        self.elements = 0  # plane elements times steps, per pair: a measure of the work
        self._records: list[Line] = []
        self._tables: list[Array] = []
        self._add_columns(_needed_lines(stages, 1))
        self._add_bands(_needed_lines(stages, 0, halved=self.halved))
        self.bands = range(self.columns[-1].stop, len(self._records))
        # Offsets have 32 bits.
        require(64 * max(self.band_sizes), 64 << 30, "One pair of inputs of this size", "Use smaller inputs.")
        self.lines, self.targets = np.array(self._records, np.int32), np.concatenate(self._tables)
        del self._records, self._tables

    def _add(self, stage: int, axis: int, d: int, source: int, at: Array, targets: Array) -> None:
        length, p, q = self.stages[stage].axes[axis].start(d)
        turn = np.arange(len(at)) - np.searchsorted(at, at)  # among the targets of one element
        table = np.zeros((length, turn.max(initial=-1) + 1), np.int32)
        table[at, turn] = targets
        start = self._records[-1].targets + len(self._tables[-1]) if self._records else 0
        self._records.append(Line(stage, length, p, q, source, start, table.shape[1]))
        self._tables.append(table.ravel())

    def _add_columns(self, lines: list[dict[int, _Feed]]) -> None:
        offsets = []  # indexed by displacement, negative ones from the end
        for stage, feeds in zip(self.stages, lines, strict=True):
            *starts, size = itertools.accumulate((stage.axes[1].start(d)[0] for d in feeds), initial=1)
            offsets.append(np.zeros(2 * stage.axes[1].inputs, int))
            offsets[-1][list(feeds)] = starts
            self.row_sizes.append(size)
        for number, feeds in enumerate(lines):
            self.columns.append(range(len(self._records), len(self._records) + len(feeds)))
            for d, feed in feeds.items():
                targets = offsets[number + 1][feed.line] + feed.position if len(feed.at) else feed.at
                self._add(number, 1, d, offsets[number][d] if number else 0, feed.at, targets)

    def _add_bands(self, lines: list[dict[int, _Feed]]) -> None:
        slots: list[dict[int, int]] = [{} for _ in self.stages]  # of the live bands, by displacement

        def offset(stage: int, slot: int) -> int:
            return (1 + slot * self.stages[stage].axes[0].inputs) * self.row_sizes[stage]

        for number, d in _demand_order(lines):
            feed, after = lines[number][d], number + 1
            targets = np.zeros(len(feed.at), int)
            for line in np.unique(feed.line).tolist():
                live = slots[after]
                if line not in live:
                    live[line] = min(set(range(len(live) + 1)) - set(live.values()))
                    self.band_sizes[after] = max(self.band_sizes[after], offset(after, len(live)))
                into = feed.line == line
                targets[into] = offset(after, live[line]) + feed.position[into].astype(int) * self.row_sizes[after]
            self._add(number, 0, d, offset(number, slots[number].pop(d)) if number else 0, feed.at, targets)
            steps = 1 + sum(1 for _ in walk(self.stages[number].steps))
            self.elements += self._records[-1].length * self.row_sizes[number] * steps
