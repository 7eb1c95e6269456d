"""The body of a plan as segments. Each is one kernel, and only what lies between two of them touches the card's memory.

A thread takes one pair of images down a strip of one plane, a few columns wide, with every layer's unfinished sums in
registers. Its strip begins wider by the reach of the convolutions, so it needs nothing from any other thread.
"""

from dataclasses import dataclass, field

import numpy as np

from widelimit._util.checks import Array
from widelimit.engines.compiled.body import Body, Placed
from widelimit.engines.compiled.stages import LARGEST_FLOAT32_POOL, Maps, Pool, area
from widelimit.networks.plan import Affine, Average, Collapse, Windows, axis_maps

ABSENT = -(1 << 30)  # the offset of a line that nothing needs
LONGEST_REACH = 6  # of a segment's convolutions together; more would not fit in the registers

Size = tuple[int, int]


def outputs(maps: Maps) -> Size:
    return maps[0].outputs, maps[1].outputs


@dataclass
class Lines:
    """One axis of a tensor in memory. The pair of positions (p, q) is at offsets[q − p + positions − 1] + p."""

    positions: int
    displacements: list[int]

    def __post_init__(self) -> None:
        needed = np.sort(self.displacements)
        ends = np.cumsum(self.positions - np.abs(needed))
        self.size, self.offsets = int(ends[-1]), np.full(2 * self.positions - 1, ABSENT)
        self.offsets[needed + self.positions - 1] = ends - self.positions + np.maximum(needed, 0)

    def pairs(self) -> Array:
        """The (p, q) at each place."""
        shifts = np.repeat(needed := np.sort(self.displacements), self.positions - np.abs(needed))
        first = np.arange(self.size) - self.offsets[shifts + self.positions - 1]
        return np.column_stack([first, first + shifts])


@dataclass
class Segment:
    size: Size  # of the planes that enter its operations
    displacements: tuple[list[int], list[int]]  # of those planes
    reads: list[Lines]  # the tensor before it, along each axis
    # A pool or convolution that it applies as it reads, by loops. That serves those that cannot stream.
    gathers: Affine | Pool | None = None
    operations: list[Placed] = field(default_factory=list)
    end: Average | Collapse | None = None  # None stores the planes as they are
    writes: list[Lines] = field(default_factory=list)

    @property
    def convolutions(self) -> list[Windows]:
        """Those that it streams."""
        return [placed.windows for placed in self.operations[isinstance(self.gathers, Affine) :] if placed.windows]

    @property
    def offsets(self) -> tuple[int, int]:
        """Of its first field and its first setting."""
        return (self.operations[0].fields, self.operations[0].settings) if self.operations and self.reads else (0, 0)

    @property
    def last_size(self) -> Size:
        return outputs(self.convolutions[-1]) if self.convolutions else self.size

    @property
    def lag(self) -> int:
        """The rows by which its output trails its input."""
        return sum(down.size - 1 - down.before for down, _ in self.convolutions)

    def tasks(self, strip: int) -> Array:
        """Each strip's two displacements and first column. Neighbours read the same rows of both images."""
        width, (rows, columns) = self.last_size[1], self.displacements
        starts = [(dx, x) for dx in sorted(columns) for x in range(max(0, -dx), width - max(0, dx), strip)]
        return np.column_stack([np.repeat(rows, len(starts)), np.tile(starts, (len(rows), 1))]).astype(np.int64)


def split_segments(body: Body) -> list[Segment]:
    stages, planes = body.planes.stages, body.planes.displacements
    segments = [Segment((stages[0].axes[0].inputs, stages[0].axes[1].inputs), planes[0], [])]

    def begin(stage: int, size: Size, gathers: Affine | Pool | None = None) -> None:
        if gathers and len(segments) > 1 and not (segments[-1].operations or segments[-1].gathers):
            segments.pop()  # it would only copy
        maps, read = gathers and axis_maps(gathers), planes[stage - isinstance(gathers, Pool)]
        segments[-1].writes = [Lines(maps[at].inputs if maps else size[at], read[at]) for at in (0, 1)]
        segments.append(Segment(size, planes[stage], segments[-1].writes, gathers))

    for number, (stage, operations) in enumerate(zip(stages, body.operations, strict=True)):
        for placed in operations:
            if isinstance(step := placed.operation, Affine) and (windows := step.windows):
                if any(one.circular or one.dilation > 1 for one in windows) or _reach([windows]) > LONGEST_REACH:
                    begin(number, outputs(windows), step)
                elif _reach([*segments[-1].convolutions, windows]) > LONGEST_REACH:
                    begin(number, segments[-1].last_size)
            segments[-1].operations.append(placed)
        if isinstance(stage.end, Collapse) or (isinstance(stage.end, Average) and _adds_in_place(stage.end.windows)):
            segments[-1].end = stage.end
        if isinstance(stage.end, Pool):
            begin(number + 1, outputs(axis_maps(stage.end)), None if segments[-1].end else stage.end)
    return segments


def _reach(convolutions: list[Windows]) -> int:
    return max(sum(windows[axis].size - 1 for windows in convolutions) for axis in (0, 1))


def _adds_in_place(pool: Windows) -> bool:
    apart = all(window.size <= window.stride and window.before == 0 >= window.after for window in pool)
    return apart and area(pool) <= LARGEST_FLOAT32_POOL
