"""The order in which the CPU computes its planes, and where each element goes in a pool.

Along one axis the pairs of one displacement form a *line*, and a plane is a line of rows times a line of columns. The
pooled tensor is never whole in memory: all planes of one row line form a *band*, and a band is consumed as soon as it
is complete. The lines of a large image are cut into overlapping *pieces*, and planes whose pieces cover the same part
of it follow each other, so that this part stays in cache.

The backward pass needs the pooled tensors again. Its schedule keeps them *whole*, and runs one stage after the other.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from widelimit._util.checks import Array
from widelimit._util.memory import require
from widelimit.engines.compiled.planes import Planes
from widelimit.engines.compiled.stages import Axis, Pool, Stage, is_weighted, links
from widelimit.networks.geometry import Taps, Window
from widelimit.networks.plan import axis_maps

Number = TypeVar("Number")
_PIECE = 36  # a square of this side, of a pack of images, about fills a core's own cache


def _start(axis: Axis, line: int) -> tuple[int, int, int]:
    """A line's length at the stage's input, and its first p and q. On a cyclic axis, d and d − inputs are one line."""
    return (axis.inputs, 0, line) if axis.cyclic else (axis.inputs - abs(line), max(0, -line), max(0, line))


class _Feed(NamedTuple):
    """Where a line's elements go in a pool: element `at` is added to element `position` of the line `line`."""

    at: Array
    line: Array
    position: Array
    weight: Array | None = None  # if not all are 1


_NO_FEED = _Feed(*np.zeros((3, 0), np.int32))


def _feeds(planes: Planes, at: int) -> list[dict[int, _Feed]]:
    """For each stage, by line, with 0 first."""
    feeds: list[dict[int, _Feed]] = []
    consumer = None
    for stage, displacements in zip(planes.stages[::-1], planes.displacements[::-1], strict=True):
        axis = stage.axes[at]
        lines = [d for d in displacements[at] if d >= 0 or not axis.cyclic]
        if consumer and isinstance(stage.end, Pool):
            feeds.insert(0, _feeding(axis, lines, axis_maps(stage.end)[at], consumer, list(feeds[0])))
        else:
            feeds.append(dict.fromkeys(lines, _NO_FEED))
        consumer = axis
    return feeds


def _turns(keys: Array) -> Array:
    """The place of each of the sorted keys among its equals."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def _uses(pool: Window | Taps) -> tuple[Array, Array]:
    """Each input's outputs and weights."""
    sources, weights = links(pool)
    output, tap = np.nonzero(weights)
    order = np.argsort(sources[output, tap], kind="stable")
    output, tap = output[order], tap[order]
    turn = _turns(source := sources[output, tap])
    outputs, shares = np.zeros((2, pool.inputs, turn.max(initial=0) + 1))
    outputs[source, turn], shares[source, turn] = output, weights[output, tap]
    return outputs.astype(int), shares


def _feeding(axis: Axis, lines: list[int], pool: Window | Taps, consumer: Axis, wanted: list[int]) -> dict[int, _Feed]:
    (outputs, weights), weighted = _uses(pool), is_weighted(pool)
    feeds = {}
    for d in lines:
        length, p, q = _start(axis, d)
        along = np.arange(length - (axis.inputs - axis.outputs))
        first, second = p + along, (q + along) % axis.inputs
        products = weights[first, :, None] * weights[second, None, :]
        at, i, j = np.nonzero(products)
        ps, qs = outputs[first[at], i], outputs[second[at], j]
        line, position = ((qs - ps) % consumer.inputs, ps) if consumer.cyclic else (qs - ps, np.minimum(ps, qs))
        keep = np.isin(line, wanted)
        elements, targets, places = (values[keep].astype(np.int32) for values in (at, line, position))
        feeds[d] = _Feed(elements, targets, places, products[at, i, j][keep] if weighted else None)
    return feeds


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

    for stage in range(len(lines)):
        yield from visit(stage, 0)
    for d in lines[-1]:
        yield from visit(len(lines) - 1, d)


class Line(NamedTuple, Generic[Number]):
    """One record of the table that generated code reads."""

    stage: Number
    length: Number
    p: Number
    q: Number
    source: Number  # its offset in the bands that the stage reads
    targets: Number  # where its table starts: for each element, `fan_out` offsets in the next stage's bands
    fan_out: Number
    coming: Number  # where the table of a column line starts that runs a little later
    cut_before: Number  # 1 if the line goes on there, and otherwise 0
    cut_after: Number


class _Cuts(NamedTuple):
    """How the first stage's lines are cut along one axis. A piece needs margins, since each convolution spoils some."""

    longest: int
    before: int
    after: int

    def pieces(self, line: Line[int]) -> Iterator[Line[int]]:
        inner = line.length - self.before - self.after
        count = max(1, -(-inner // self.longest))
        for at in range(count):
            start, stop = (inner * end // count for end in (at, at + 1))
            yield line._replace(
                length=stop - start + self.before + self.after,
                p=line.p + start,
                q=line.q + start,
                targets=line.targets + start * line.fan_out,
                cut_before=int(at > 0),
                cut_after=int(at < count - 1),
            )


def _cuts(planes: Planes, at: int) -> _Cuts | None:
    stage = planes.stages[0]
    axis, windows = stage.axes[at], [both[at] for both in stage.convolutions]
    longest = max(_PIECE, _PIECE**2 // stage.axes[1 - at].inputs)
    before = sum(window.before for window in windows)
    after = sum(window.span - 1 for window in windows) - before
    reused = len(planes.displacements[0][1]) > 8
    worth_it = reused and axis.inputs > 1.3 * longest and before + after <= longest / 4
    return _Cuts(longest, before, after) if worth_it and not axis.cyclic else None


def schedule_of(planes: Planes, *, whole: bool = False) -> "Schedule":
    """Long sequences take seconds to schedule, so plans that differ only in their steps share one."""
    stages = tuple(replace(stage, steps=()) for stage in planes.stages)
    return _schedule(stages, planes.halved, (None, None) if whole else (_cuts(planes, 0), _cuts(planes, 1)), whole)


@lru_cache(maxsize=8)
def _schedule(stages: tuple[Stage, ...], halved: bool, cuts: tuple[_Cuts | None, ...], whole: bool) -> "Schedule":
    return Schedule(Planes(list(stages), itself=halved), cuts, whole)


class Schedule:
    """The row lines in running order, each stage's column lines, and the memory of the bands between stages.

    Row 0 and column 0 of the bands are never read. Elements that no window needs are added there, without a branch.
    `weights` has one for each of the `targets`, unless all are 1.
    """

    def __init__(self, planes: Planes, cuts: tuple[_Cuts | None, ...], whole: bool) -> None:
        self.cuts, self.whole, self._table_size = cuts, whole, 0
        self.stages, self.halved, self.displacements = planes.stages, planes.halved, planes.displacements
        self.columns: list[range] = []  # each stage's records
        self.row_sizes: list[int] = []  # elements in one row of each stage's input bands
        self.band_sizes = [0] * len(self.stages)  # elements in all of each stage's input bands that are live at once
        self._records: list[Line[int]] = []
        self._tables: list[Array] = []
        self._weights: dict[int, Array] = {}  # by where they start
        self.overlapping = [False] * len(self.stages)  # whether an element may have several targets in its pool
        self._add_columns(_feeds(planes, 1))
        self._add_bands(_feeds(planes, 0))
        self.bands = range(self.columns[-1].stop, len(self._records))
        self.rows = [[at for at in self.bands if self._records[at].stage == stage] for stage in range(len(self.stages))]
        # Offsets have 32 bits.
        require(64 * max(self.band_sizes), 64 << 30, "One pair of inputs of this size", "Use smaller inputs.")
        room = np.zeros(max(map(len, self._tables)), np.int32)  # a `coming` table may be shorter than the current one
        self.lines, self.targets = np.array(self._records, np.int32), np.concatenate([*self._tables, room])
        self.weights = np.ones(len(self.targets) if self._weights else 1)
        for start, table in self._weights.items():
            self.weights[start : start + table.size] = table.ravel()
        del self._records, self._tables, self._weights

    def lines_of(self, planes: Planes) -> Array:
        """The table of `lines`, in which those that these planes lack belong to no stage."""
        lines = self.lines.copy()
        table, is_column = Line(*lines.T), np.arange(len(lines)) < self.bands.start
        for stage, both in enumerate(planes.displacements):
            in_rows, in_columns = (np.isin(table.q - table.p, one) for one in both)
            table.stage[(table.stage == stage) & ~np.where(is_column, in_columns, in_rows)] = -1
        return lines

    def _pieces(self, stage: int, axis: int, d: int, source: int, feed: _Feed, targets: Array) -> list[Line[int]]:
        (length, p, q), turn = _start(self.stages[stage].axes[axis], d), _turns(feed.at)
        table = np.zeros((length, 0 if feed is _NO_FEED else turn.max(initial=0) + 1), np.int32)
        table[feed.at, turn] = targets
        start, self._table_size = self._table_size, self._table_size + table.size
        self.overlapping[stage] |= table.shape[1] > 1
        if feed.weight is not None:
            self._weights[start] = np.zeros(table.shape)
            self._weights[start][feed.at, turn] = feed.weight
        self._tables.append(table.ravel())
        line = Line(stage, length, p, q, source, start, table.shape[1], start, 0, 0)
        return list(cuts.pieces(line)) if not stage and (cuts := self.cuts[axis]) else [line]

    def _add_columns(self, lines: list[dict[int, _Feed]]) -> None:
        offsets = []  # indexed by displacement, negative ones from the end
        for stage, feeds in zip(self.stages, lines, strict=True):
            *starts, size = itertools.accumulate((_start(stage.axes[1], d)[0] for d in feeds), initial=1)
            offsets.append(np.zeros(2 * stage.axes[1].inputs, int))
            offsets[-1][list(feeds)] = starts
            self.row_sizes.append(size)
        for number, feeds in enumerate(lines):
            pieces = []
            for d, feed in feeds.items():
                targets = offsets[number + 1][feed.line] + feed.position if len(feed.at) else feed.at
                found = self._pieces(number, 1, d, offsets[number][d] if number else 0, feed, targets)
                pieces += [((d != 0, d < 0, at), piece) for at, piece in enumerate(found[:: -1 if d > 0 else 1])]
            self.columns.append(range(len(self._records), len(self._records) + len(pieces)))
            ordered = [piece for _, piece in sorted(pieces, key=lambda keyed: keyed[0])]
            later = zip(ordered, itertools.islice(itertools.cycle(ordered), 2, None), strict=False)
            self._records += [piece._replace(coming=other.targets) for piece, other in later]

    def _add_bands(self, lines: list[dict[int, _Feed]]) -> None:
        slots: list[dict[int, int]] = [{} for _ in self.stages]  # of the live bands, by displacement

        def offset(stage: int, slot: int) -> int:
            return (1 + slot * self.stages[stage].axes[0].inputs) * self.row_sizes[stage]

        def start(stage: int, d: int) -> int:
            """Of a band. One that nothing feeds gets a slot too, which holds zeros."""
            if d not in (live := slots[stage]):
                live[d] = min(set(range(len(live) + 1)) - set(live.values()))
                self.band_sizes[stage] = max(self.band_sizes[stage], offset(stage, len(live)))
            return offset(stage, live[d])

        order = _demand_order(lines)
        for number, d in sorted(order, key=lambda band: (band[0], band[1] != 0, band[1])) if self.whole else order:
            feed, after = lines[number][d], number + 1
            targets = np.zeros(len(feed.at), int)
            for line in np.unique(feed.line).tolist():
                into = feed.line == line
                targets[into] = start(after, line) + feed.position[into].astype(int) * self.row_sizes[after]
            self._records += self._pieces(number, 0, d, start(number, d) if number else 0, feed, targets)
            if not self.whole:
                slots[number].pop(d, None)
